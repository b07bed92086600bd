"""`retime push`, against a stand-in for the Hub on loopback."""

import json
import os
import pickle
import shutil
import socket
import subprocess
from unittest import mock

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.carrying import without_local_paths
from retime_nb.conversion.packets import _add_stream_like
from retime_nb.demo.hub import Answer, stand_in_hub
from retime_nb.publishing import pushing, uploading
from retime_nb.publishing.private_text import Redactor

NAME = "lab/cubes"
TOKEN = "hf_" + "aB3" * 12


@pytest.fixture
def hub(monkeypatch):
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1", f"A request would leave the stand-in, for {host}."
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with stand_in_hub() as hub:
        yield hub


def push(hub, copy, public=False, overwrite=False):
    return pushing.push_with(hub.api, copy, NAME, public, overwrite)


def fetched(hub, folder, revision):
    for name, content in hub.repositories[NAME].files_at(revision).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def original(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pushed")
    source = shutil.copytree(demo, folder / "cubes")
    (source / "README.md").write_text("---\nlicense: cc-by-4.0\n---\nRed cubes, by the lab.")
    (source / "LICENSE").write_text("Attribution 4.0")
    (folder / "edits.yaml").write_text(
        "episodes:\n  0: {cut: [[0, 7, a wait]]}\n  1: {cut: [[0, 5, a wait]]}\n"
        "  4: {drop: 'it fell | <script>`x`'}\n"
    )
    rt.convert(source, folder / "clean", "lerobot-v2.1", edits=folder / "edits.yaml")
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "work") / "clean"


def test_the_stand_in_lets_no_other_host_be_looked_up(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", look_up := mock.Mock())
    with stand_in_hub(), pytest.raises(RuntimeError, match="would leave the stand-in"):
        socket.getaddrinfo("hub.invalid", 443)
    assert not look_up.called


def test_the_command_makes_a_private_tagged_dataset_that_opens(hub, copy, retime_command, tmp_path):
    environment = os.environ | hub.environment | {"HF_HOME": str(tmp_path / "hf")}
    environment.pop("HF_LEROBOT_HOME", None)

    def retime(*arguments):
        command = [*retime_command, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    done = retime("push", copy, NAME)
    assert done.returncode == 0 and "its owner only" in done.stdout, done.stderr
    assert hub.repositories[NAME].is_private and list(hub.repositories[NAME].tags) == ["v2.1"]
    assert json.loads(retime("info", f"hf://{NAME}", "--json").stdout)["episodes"] == 5

    hub.interfere = lambda *request: Answer({}, 429, {"RateLimit": '"api";r=0;t=77'})
    assert "rate limit is reached (HTTP 429). Wait 77" in retime("info", "hf://lab/other").stderr
    hub.interfere = lambda *request: None
    environment["HF_TOKEN"] = TOKEN
    done = retime("push", copy, NAME)
    assert done.returncode == 1 and "hf auth login" in done.stderr and TOKEN not in done.stderr


def test_the_card(hub, copy):
    push(hub, copy)
    files = hub.repositories[NAME].files_at("v2.1")
    _, front_matter, card = files["README.md"].decode().split("---\n", 2)
    assert yaml.safe_load(front_matter)["license"] == "cc-by-4.0"
    assert "| `a wait` | a person | 12 | 2 |" in card
    assert r"| `it fell \| <script> x ` | a person | 4 |" in card
    assert "Red cubes, by the lab." in card and files["LICENSE"] == b"Attribution 4.0"
    assert "(retime_contact_sheet.jpg)" in card
    assert files["retime_contact_sheet.jpg"].startswith(b"\xff\xd8")


def test_an_update_sends_only_what_changed(hub, copy, tmp_path):
    push(hub, copy)
    commits = len(hub.repositories[NAME].commits)
    assert not push(hub, copy).uploaded and len(hub.repositories[NAME].commits) == commits

    hub.commit(NAME, {"paper.txt": b"added on the Hub"})
    edits = copy.parent / "edits.yaml"
    edits.write_text(edits.read_text() + "  5: {drop: blurred}\n")
    rt.convert(copy.parent / "cubes", copy, "lerobot-v2.1", edits=edits, update=True)
    done = push(hub, copy)
    assert not any(name.startswith(("data/", "videos/")) for name in done.uploaded)
    assert len(done.removed) == 3 and all("episode_000004" in name for name in done.removed)
    folder = fetched(hub, tmp_path / "fetched", "v2.1")
    assert len(rt.open_dataset(folder)) == 4 and (folder / "paper.txt").exists()


def test_it_goes_on_after_a_stop_at_any_request(hub, copy, monkeypatch):
    monkeypatch.setattr(uploading, "FILES_PER_COMMIT", 12)
    monkeypatch.setattr(pushing, "contact_sheet", lambda dataset: None)
    seen = set()

    def fail_once(method, path):
        repository = hub.repositories.get(NAME)
        kind = "upload" if path.startswith("/uploads") else path
        request = (method, kind, repository and len(repository.commits))
        if method in ("POST", "PUT") and "validate" not in path and request not in seen:
            seen.add(request)
            return Answer({"error": "stopped"}, 400)

    hub.interfere = fail_once
    stops = 0
    while NAME not in hub.repositories or not hub.repositories[NAME].tags:
        try:
            push(hub, copy)
        except rt.RetimeError as error:
            assert "Run this again" in str(error)
            stops += 1
    assert stops > 6 and len(hub.received) == len(set(hub.received))
    files = hub.repositories[NAME].files_at("v2.1")
    for path in [*copy.rglob("*.mp4"), *copy.rglob("*.parquet"), *copy.glob("meta/*")]:
        assert files[path.relative_to(copy).as_posix()] == path.read_bytes()


def test_a_rate_limit_is_reported_and_readers_keep_the_old_dataset(hub, copy):
    push(hub, copy)
    tags = dict(hub.repositories[NAME].tags)
    (copy / "README.md").write_text("New words.")
    limit = Answer({}, 429, {"Retry-After": "3600"})
    hub.interfere = lambda method, path: limit if "/commit/" in path else None
    with pytest.raises(rt.RetimeError, match=r"rate limit .* Wait 3600 seconds"):
        push(hub, copy)
    assert hub.repositories[NAME].tags == tags


def test_the_work_of_others_is_left_alone(hub, copy, demo, tmp_path):
    hub.api.create_repo(NAME, repo_type="dataset", private=False)
    with pytest.raises(rt.RetimeError, match="is public"):
        push(hub, copy)
    theirs = {"README.md": b"Ours.", "data/chunk-000/episode_000099.parquet": b"x", "a.txt": b"y"}
    before = hub.commit(NAME, theirs)
    with pytest.raises(rt.RetimeError, match="did not make it"):
        push(hub, copy, public=True)
    assert hub.repositories[NAME].commit_at() == before
    done = push(hub, copy, public=True, overwrite=True)
    assert done.removed == ["data/chunk-000/episode_000099.parquet"]

    hub.commit(NAME, {"README.md": b"Edited on the Hub."})
    with pytest.raises(rt.RetimeError, match=r"written README\.md"):
        push(hub, copy)
    assert push(hub, copy, overwrite=True).uploaded == ["README.md"]

    other = rt.open_dataset(demo, name="spheres", episodes=[0], cameras=[])
    with pytest.raises(rt.RetimeError, match="holds a copy of cubes"):
        push(hub, rt.convert(other, tmp_path / "spheres", "lerobot-v3").path)


def test_public_only_when_told(hub, copy):
    assert not push(hub, copy).is_public
    assert push(hub, copy, public=True).is_public and not hub.repositories[NAME].is_private


@pytest.mark.parametrize("to", ["lerobot-v3", "lerobot-v2.1"])
def test_nothing_private_goes_up(hub, tmp_path, monkeypatch, to):
    monkeypatch.setenv("LOGNAME", "adele")
    monkeypatch.setattr(socket, "gethostname", lambda: "rig7.example.org")
    source = tmp_path / "takes.hdf5"
    actions = np.random.default_rng(0).normal(size=(20, 3))
    with h5py.File(source, "w") as file:
        for number in range(2):
            group = file.create_group(f"data/demo_{number}")
            group["actions"] = actions + number
            group.attrs["model_file"] = '<mesh file="/home/adele/models/can.stl"/>'
            group.attrs["operator"], group.attrs["machine"] = "adele", "rig7"
            group.attrs["log"] = f"adele@rig wrote {tmp_path}/x.log\nwith {TOKEN}"
    edits = tmp_path / "edits.yaml"
    edits.write_text(f"episodes: {{1: {{task: see {tmp_path}/plan.txt}}}}  # adele, {TOKEN}")
    copy = rt.convert(rt.open_dataset(source, fps=20, edits=edits), tmp_path / "clean", to).path
    (copy / ".env").write_text(TOKEN)
    (copy / "README.md").write_text(f"adele has the takes in rig7:{tmp_path}/takes.", "utf-16")
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}

    done = push(hub, copy)
    assert done.left_out == [".env"]
    assert before == {path: path.read_bytes() for path in before}
    for name, content in hub.repositories[NAME].files_at().items():
        is_table = name.endswith(".parquet")
        text = str(pq.read_table(pa.BufferReader(content)).to_pylist() if is_table else content)
        assert not any(secret in text for secret in ("adele", "rig7", TOKEN, str(tmp_path))), name
    card = hub.repositories[NAME].files_at()["README.md"].decode()
    assert "someone has the takes in somewhere:takes." in card
    dataset = rt.open_dataset(fetched(hub, tmp_path / "fetched", done.tag))
    assert dataset.episode(1).task == "see plan.txt"
    assert dataset.episode(0).metadata["model_file"] == '<mesh file="can.stl"/>'
    assert np.array_equal(dataset.episode(1).actions, actions + 1)


def test_a_private_tag_of_a_video_stops_it_until_the_advice_is_followed(hub, demo, tmp_path):
    source = rt.convert(rt.open_dataset(demo, episodes=[0]), tmp_path / "raw", "lerobot-v2.1").path
    video = next(source.rglob("*.mp4"))
    with av.open(str(video)) as old, av.open(str(tmp_path / "tagged.mp4"), "w") as new:
        new.metadata["comment"] = "recorded to /home/adele/takes/0.mp4"
        stream = _add_stream_like(new, old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.dts is not None:
                packet.stream = stream
                new.mux(packet)
    (tmp_path / "tagged.mp4").replace(video)
    copy = rt.convert(source, tmp_path / "clean", "lerobot-v2.1").path
    with pytest.raises(rt.DataError, match="--update --crf 30"):
        push(hub, copy)
    assert not hub.repositories
    with pytest.warns(rt.RetimeWarning, match="other settings"):
        rt.convert(source, copy, "lerobot-v2.1", update=True, crf=30)
    assert push(hub, copy).uploaded


def test_private_bytes_stop_it_until_the_advice_is_followed(hub, demo, tmp_path):
    few = rt.open_dataset(demo, episodes=[0], cameras=[])
    source = rt.convert(few, tmp_path / "raw", "lerobot-v2.1").path
    info = json.loads((source / "meta/info.json").read_text())
    info["features"]["scene"] = {"dtype": "binary", "shape": [1], "names": None}
    (source / "meta/info.json").write_text(json.dumps(info))
    (path,) = source.glob("data/*/*.parquet")
    table = pq.read_table(path)
    scenes = pa.array([pickle.dumps("/home/adele/scene.usd")] * len(table))
    pq.write_table(table.append_column("scene", scenes), path)
    with pytest.warns(rt.RetimeWarning, match="columns of bytes"):
        copy = rt.convert(source, tmp_path / "clean", "lerobot-v3").path
    with pytest.raises(rt.DataError, match="--update --drop scene"):
        push(hub, copy)
    with pytest.warns(rt.RetimeWarning, match="other settings"):
        rt.convert(source, copy, "lerobot-v3", update=True, drop="scene")
    (copy / "LICENSE.pdf").write_bytes(b"%PDF\0/Users/adele/licence.docx")
    with pytest.raises(rt.DataError, match="Move it out"):
        push(hub, copy)
    assert not hub.repositories
    (copy / "LICENSE.pdf").unlink()
    push(hub, copy)
    assert "`--drop scene`" in hub.repositories[NAME].files_at()["README.md"].decode()


def test_a_login_that_names_the_robot_stays(monkeypatch):
    monkeypatch.setenv("LOGNAME", "aloha")
    redactor = pushing.redactor_for({"robot_type": "aloha", "features": {}})
    assert (
        redactor.prose("aloha, by aloha@rig in /home/aloha") == "aloha, by someone@somewhere in ~"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"C:\Users\Bo van Dyk\takes\1.mp4 is empty", "1.mp4 is empty"),
        (r"see \\nas\bo\takes\1.mp4.", "see 1.mp4."),
        ("/pool/vision/bo/1.mp4 and /home/bo, too", "1.mp4 and ~, too"),
        ("**/mnt/bo/lr=0.1/New folder (2)/1.mp4**", "**1.mp4**"),
        (
            r'{"log": "a\n/home/bo/1.mp4\nb", "by": "max"}',
            r'{"log": "a\n1.mp4\nb", "by": "someone"}',
        ),
        ("cp /mnt/bo/1.mp4 /mnt/bo/2.mp4 --to=out/a", "cp 1.mp4 2.mp4 --to=out/a"),
        ("/mnt/bo/takes https://example.org/max/a.html", "takes https://example.org/max/a.html"),
        ("videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4", None),
        ('{"max": 3} on /arm/camera/color. See videos/*/a/b/0.mp4', None),
    ],
)
def test_paths_as_people_write_them(text, expected):
    for as_carried in (text, without_local_paths(text, [])):
        assert Redactor("max").value(as_carried) == (expected or text)


folder = st.text("abcxyz_-.0é", min_size=1, max_size=8) | st.sampled_from(["My Data", "a b"])
folders = st.lists(folder, max_size=4)


@given(
    st.sampled_from(["/home/adele", "/mnt/adele", "/Users/adele", "~", "C:/Users/adele", "/root"]),
    folders,
    st.sampled_from(["{}", "see {} now", 'file="{}"', "[{}]", "file://{}", "at:{}", "a\n{}"]),
)
def test_a_path_keeps_only_its_last_part(top, between, frame):
    redactor = Redactor("adele")
    redacted = redactor.value(frame.format("/".join([top, *between, "take.mp4"])))
    assert redacted == frame.format("take.mp4") == redactor.value(redacted)
    assert without_local_paths(redacted, []) == redacted


@given(st.text(st.characters(exclude_characters="/\\@_'\"")).filter(lambda text: text != "max"))
def test_other_text_stays(text):
    assert Redactor("max").value(text) == text
