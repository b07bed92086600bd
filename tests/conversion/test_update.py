"""An updated copy equals a fresh one, encodes only what changed, and loses nobody's files."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from builders import (
    CAMERA,
    data_file,
    edit_columns,
    make_dataset,
    numbered,
    rows_of,
    shown,
    snapshot,
    video_file,
    write_lines,
    write_table,
    write_video,
)
from depth_datasets import stored_as
from hypothesis import given, settings
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion import cameras, lerobot_v3, replacement
from retime_nb.conversion.inventory import INVENTORY
from retime_nb.conversion.job import ConvertJob
from retime_nb.conversion.parameters import ConvertParameters
from retime_nb.files import folders
from retime_nb.shards.assignment import Shard

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")
FORMATS = ["lerobot-v3", "lerobot-v2.1", "zarr"]
SUPPORT = Path(__file__).parents[1] / "support"


def length_of(take):
    return 6 + take % 3


@cache
def video_of(take, codec):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "take.mp4")
        frames = [numbered(100 * take + row) for row in range(length_of(take))]
        write_video(path, frames, codec=codec)
        return path.read_bytes()


def record(root, takes, codec="av1"):
    """A dataset that has these takes in this order. Frame i of take t shows 100 t + i."""
    shutil.rmtree(root, ignore_errors=True)
    make_dataset(root, [length_of(take) for take in takes], camera=None)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"][CAMERA] = {"dtype": "video", "shape": [64, 64, 3]}
    (root / "meta/info.json").write_text(json.dumps(info))
    for id, take in enumerate(takes):
        rows = rows_of(take, length_of(take)) | {"episode_index": np.full(length_of(take), id)}
        write_table(data_file(root, id), pa.table(rows))
        video_file(root, id).parent.mkdir(parents=True, exist_ok=True)
        video_file(root, id).write_bytes(video_of(take, codec))
    return root


def takes_in(copy):
    return [shown(episode.frames(CAMERA, [0]))[0] // 100 for episode in rt.open_dataset(copy)]


def assert_fresh(copy, source, to, but=(), **options):
    """The copy has the bytes of a new one, and nothing is left beside it."""
    with tempfile.TemporaryDirectory() as folder:
        fresh = snapshot(rt.convert(source, Path(folder, "fresh"), to, **options).path)
    updated = {name: content for name, content in snapshot(copy).items() if str(name) not in but}
    fresh = {name: content for name, content in fresh.items() if str(name) not in but}
    assert set(updated) == set(fresh)
    stamped = (".zattrs", "meta/retime_conversion.json")  # the inventory has the rest of them
    assert {str(name) for name in fresh if updated[name] != fresh[name]} <= set(stamped)
    assert not list(copy.parent.glob(".*retime_update"))


def identities(root):
    files = [path for path in root.rglob("*") if path.is_file()]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def counts(done):
    return done.changes.kept, done.changes.written, done.changes.removed


EDITS = st.sampled_from(
    [{}, {}, {"drop": True}, {"task": "wave"}, {"cut": [[0, 1]]}, {"cut": [[4, 6]], "task": "nod"}]
)
TAKES = st.lists(st.tuples(st.integers(0, 4), EDITS), min_size=0, max_size=3)
STATES = st.fixed_dictionaries(
    {
        "monday": TAKES,
        "tuesday": st.none() | TAKES,
        "validation_fraction": st.sampled_from([0, 0, 0.4]),
    }
)
TARGETS = [
    ("lerobot-v3", "av1", {}),
    ("lerobot-v3", "h264-b-frames", {}),
    ("lerobot-v2.1", "av1", {}),
    ("lerobot-v2.1", "h264-b-frames", {"codec": "av1"}),
    ("lerobot-v3", "av1", {"codec": "images"}),
    ("zarr", "av1", {"resize": "32x32"}),
]


@pytest.mark.parametrize(("to", "codec", "options"), TARGETS)
@settings(max_examples=4)
@given(states=st.lists(STATES, min_size=2, max_size=3))
def test_after_any_changes_the_updated_copy_equals_a_fresh_one(to, codec, options, states):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        footage_before = set()
        for state in states:
            sources = []
            footage = []
            for name, always in (("monday", [(7, {}), (8, {})]), ("tuesday", [(9, {})])):
                if state[name] is None:
                    continue
                takes = state[name] + always
                root = record(Path(folder, name), [take for take, _ in takes], codec)
                edits = {id: edit for id, (_, edit) in enumerate(takes) if edit}
                root.with_suffix(".yaml").write_text(json.dumps({"episodes": edits}))
                sources.append(rt.open_dataset(root, edits=root.with_suffix(".yaml")))
                for episode in sources[-1]:
                    frames = tuple(episode.timeline.frames.tolist())
                    footage.append((takes[episode.recording.id][0], frames))
            asked = options | {"validation_fraction": state["validation_fraction"]}
            done = rt.convert(sources, copy, to, update=True, pool_anyway=True, **asked)
            assert_fresh(copy, sources, to, pool_anyway=True, **asked)
            if done.changes and done.changes.cameras:
                known = sum(each in footage_before for each in footage)
                assert done.changes.cameras.get("kept", 0) == known
            footage_before = set(footage)


@pytest.mark.parametrize("to", FORMATS)
def test_only_new_footage_is_decoded(retime, tmp_path, monkeypatch, to):
    source, copy = record(tmp_path / "in", [0, 1, 2], "h264-b-frames"), tmp_path / "copy"
    command = ["convert", source, copy, "--to", to, *["--codec", "av1"] * (to != "zarr")]
    assert "kept" not in retime(*command, "--update").out
    record(source, [3, 2, 0], "h264-b-frames")
    refusal = retime(*command)
    assert refusal.status == 1 and "Add --update" in refusal.err

    decoded = []
    frames_by_row = cameras.frames_by_row

    def noting(footage):
        decoded.append(footage.episode.id)
        return frames_by_row(footage)

    monkeypatch.setattr(cameras, "frames_by_row", noting)
    lines = [" ".join(line.split()) for line in retime(*command, "--update").out.splitlines()]
    assert {"episodes kept 2", "episodes written 1", "episodes removed or replaced 1"} <= set(lines)
    assert decoded == [0] and takes_in(copy) == [3, 2, 0]
    assert retime(*command).status == 0


@pytest.mark.parametrize("to", FORMATS)
def test_with_nothing_changed_no_file_is_touched(tmp_path, monkeypatch, to):
    source, copy = record(tmp_path / "in", [0, 1]), tmp_path / "copy"
    rt.convert(source, copy, to)
    before = identities(copy)
    record(source, [0, 1])  # the same, with other times
    assert counts(rt.convert(source, copy, to, update=True)) == (2, 0, 0)
    monkeypatch.setattr(ConvertJob, "run", lambda *_: pytest.fail("episodes were read again"))
    assert counts(rt.convert(source, copy, to, update=True)) == (2, 0, 0)
    assert identities(copy) == before and names_in(tmp_path) == ["copy", "in"]


def test_unchanged_files_stay_the_same_files(tmp_path):
    source, copy = record(tmp_path / "in", [0, 1]), tmp_path / "copy"
    rt.convert(source, copy, "lerobot-v2.1")
    before = identities(copy)
    rt.convert(record(source, [0, 1, 2]), copy, "lerobot-v2.1", update=True)
    after = identities(copy)
    for path in (data_file(copy, 1), video_file(copy, 1), copy / "meta/tasks.jsonl"):
        assert after[path] == before[path] and path.stat().st_nlink == 1


def test_a_packed_video_that_would_be_the_same_is_not_joined_again(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_v3, "MAX_VIDEO_S", 1.5)  # two takes to a file
    source, copy = record(tmp_path / "in", [0, 1, 3, 4]), tmp_path / "copy"
    rt.convert(source, copy, "lerobot-v3")
    before = identities(copy / "videos")
    for takes, joins in ([3, 4, 0, 1, 2], 1), ([4, 3, 0, 0, 2], 2):
        with mock.patch.object(lerobot_v3, "join_videos", wraps=lerobot_v3.join_videos) as join:
            rt.convert(record(source, takes), copy, "lerobot-v3", update=True)
        assert join.call_count == joins and takes_in(copy) == takes
        assert_fresh(copy, source, "lerobot-v3")
        if joins == 1:
            assert set(before.values()) < set(identities(copy / "videos").values())


@pytest.mark.parametrize("way", ["codes in mm", "tiff"])
@pytest.mark.parametrize("to", FORMATS)
def test_depth_is_kept(tmp_path, to, way):
    root, *_ = stored_as(way, tmp_path / "in")
    copy = rt.convert(rt.open_dataset(root, episodes=[1]), tmp_path / "copy", to).path
    cameras = rt.convert(root, copy, to, update=True).changes.cameras
    assert cameras["kept"] == len(rt.open_dataset(root).cameras)
    assert_fresh(copy, root, to)


def test_documents_follow_their_source_unless_the_user_has_changed_them(tmp_path):
    source, copy, edits = record(tmp_path / "in", [0, 1]), tmp_path / "copy", tmp_path / "e.yaml"
    edits.write_text("episodes: {0: {task: wave}}\n")
    (source / "README.md").write_text("Cubes")
    (source / "LICENSE").write_text("MIT")
    rt.convert(source, copy, "zarr", edits=edits)
    (source / "LICENSE").unlink()
    (source / "README.md").write_text("Red cubes")
    rt.convert(source, copy, "zarr", edits=edits, update=True)
    assert_fresh(copy, source, "zarr", edits=edits)
    assert "Red cubes" in (copy / "README.md").read_text() and not (copy / "LICENSE").exists()

    (copy / "README.md").write_text("My own card")
    edits.write_text("episodes: {0: {task: wave}}  # it says so aloud\n")
    with pytest.warns(rt.RetimeWarning, match="keeps your README.md"):
        rt.convert(source, copy, "zarr", edits=edits, update=True)
    assert (copy / "README.md").read_text() == "My own card"
    assert_fresh(copy, source, "zarr", but=["README.md"], edits=edits)
    (copy / "README.md").unlink()
    rt.convert(source, copy, "zarr", edits=edits, update=True)
    assert_fresh(copy, source, "zarr", edits=edits)


def refuse_link(*paths, **options):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("to", FORMATS)
def test_the_users_files_stay(tmp_path, monkeypatch, to, has_links):
    source, copy = record(tmp_path / "in", [0, 1]), tmp_path / "disk/copy"
    rt.convert(source, copy, to)
    names = ["notes.md", "meta/modality.json", "data/notes.txt", ".git/HEAD", "a/b/é.parquet"]
    for name in names:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_text(name)
    (copy / "empty").mkdir()
    (copy / "raw").symlink_to(source)
    (copy / "dangling").symlink_to("nowhere")
    copy.chmod(0o750)
    (tmp_path / "link").symlink_to(copy)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse_link)

    assert counts(rt.convert(record(source, [1, 2]), tmp_path / "link", to, update=True))[0] == 1
    assert [(copy / name).read_text() for name in names] == names
    assert (copy / "empty").is_dir() and (copy / "raw").readlink() == source
    assert (copy / "dangling").is_symlink() and (tmp_path / "link").is_symlink()
    assert copy.stat().st_mode & 0o777 == 0o750
    assert_fresh(copy, source, to, but=names)


def test_a_file_that_comes_at_the_last_moment_stays(tmp_path, monkeypatch):
    source, copy = record(tmp_path / "in", [0]), tmp_path / "copy"
    rt.convert(source, copy, "zarr")

    def write_and_replace(*paths):
        (copy / "late.txt").write_text("late")
        folders.replace_folder(*paths)

    monkeypatch.setattr(replacement, "replace_folder", write_and_replace)
    rt.convert(record(source, [0, 1]), copy, "zarr", update=True)
    assert (copy / "late.txt").read_text() == "late"


def test_a_copy_is_updated_from_inside(tmp_path, monkeypatch):
    source = record(tmp_path / "in", [0])
    monkeypatch.chdir(rt.convert(source, tmp_path / "copy", "zarr").path)
    rt.convert(record(source, [0, 1]), ".", "zarr", update=True)
    assert takes_in(".") == [0, 1]


def test_a_folder_that_retime_did_not_make_is_left_alone(tmp_path):
    source, other = record(tmp_path / "in", [0]), record(tmp_path / "other", [1])
    before = snapshot(tmp_path)
    with pytest.raises(rt.RetimeError, match="not empty"):
        rt.convert(source, other, "lerobot-v2.1", update=True)
    with pytest.raises(rt.RetimeError, match="would replace the input"):
        rt.convert(source, source, "lerobot-v2.1", update=True)
    assert snapshot(tmp_path) == before


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def tamper(copy, how):
    """Change a copy as another tool might, and return what has to be moved out of it."""
    name = {
        "video": f"videos/{CAMERA}/chunk-000/file-000.mp4",
        "rows": "data/chunk-000/episode_000001.parquet",
        "episode": "data/chunk-000/file-001.parquet",
        "statistics": "meta/stats.json",
        "frame": f"data/{CAMERA}/",
        "attributes": ".zattrs",
    }[how]
    if how == "video":
        flip_a_byte(copy / name)
    elif how == "rows":
        edit_columns(copy / name, reward=lambda _: [1.0] * length_of(1))
    elif how == "episode":
        shutil.copyfile(copy / "data/chunk-000/file-000.parquet", copy / name)
    elif how == "frame":
        flip_a_byte(copy / name / "3.0.0.0")
    else:
        (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | {"mine": {}}))
    return name


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize(
    ("to", "how"),
    [
        ("lerobot-v3", "video"),
        ("lerobot-v3", "episode"),
        ("lerobot-v3", "statistics"),
        ("lerobot-v2.1", "rows"),
        ("zarr", "frame"),
        ("zarr", "attributes"),
    ],
)
def test_a_copy_that_another_tool_changed_is_refused_with_advice_that_works(
    tmp_path, to, how, when
):
    source, copy = record(tmp_path / "in", [0, 1]), tmp_path / "copy"
    rt.convert(source, copy, to)
    if when == "during":
        record(source, [0, 1, 2])
        ConvertJob(ConvertParameters(source=source, target=copy, to=to, update=True))
    name = tamper(copy, how)
    before = snapshot(copy)
    with pytest.raises(rt.RetimeError, match=f"changed or added {name}. .*Move those out"):
        rt.convert(source, copy, to, update=True)
    assert snapshot(copy) == before
    (copy / name).rename(tmp_path / "moved")
    rt.convert(source, copy, to, update=True)
    assert_fresh(copy, source, to)


def test_any_lost_file_is_written_again(tmp_path):
    source, copy = record(tmp_path / "in", [0, 1]), tmp_path / "copy"
    for name in snapshot(rt.convert(source, copy, "lerobot-v3").path):
        (copy / name).unlink()
        rt.convert(source, copy, "lerobot-v3", update=True)
        assert_fresh(copy, source, "lerobot-v3")


@pytest.mark.parametrize(
    ("to", "options", "said", "kept"),
    [
        ("lerobot-v3", {"crf": 20}, "crf is None there and 20 here", 0),
        ("lerobot-v3", {"flip": "both"}, "flip is", 0),
        ("lerobot-v3", {"rename": {CAMERA: "front"}}, "rename is", 2),
        ("lerobot-v3", {"drop": "observation.state"}, "drop is", 2),
        ("lerobot-v2.1", {}, "to is 'lerobot-v3' there", 0),
        ("zarr", {}, "to is 'lerobot-v3' there", 0),
    ],
)
def test_other_settings_are_taken_and_said(tmp_path, to, options, said, kept):
    source, copy = record(tmp_path / "in", [0, 1]), tmp_path / "copy"
    rt.convert(source, copy, "lerobot-v3")
    with pytest.raises(rt.RetimeError, match="add --update"):
        rt.convert(source, copy, to, **options)
    with pytest.warns(rt.RetimeWarning, match=said):
        done = rt.convert(source, copy, to, update=True, **options)
    assert done.changes.cameras.get("kept", 0) == kept
    assert_fresh(copy, source, to, **options)


def test_shards_update_a_copy_that_stays_whole_meanwhile(tmp_path):
    source, copy = record(tmp_path / "in", [0, 1, 2]), tmp_path / "copy"
    before = snapshot(rt.convert(source, copy, "lerobot-v3").path)
    record(source, [4, 2, 0, 3, 1, 5, 6, 7])
    asked = ConvertParameters(source=source, target=copy, to="lerobot-v3", update=True)
    first, late = ConvertJob(asked), ConvertJob(asked)
    assert first.run_shard(Shard(1, 2))["staged"] and first.finish() is None
    assert snapshot(copy) == before
    done = rt.convert(source, copy, "lerobot-v3", update=True, shard_count=2, shard_index=0)
    assert counts(done) == (3, 5, 0) and done.changes.cameras["kept"] == 3
    assert not late.run_shard(Shard(0, 2)) and late.finish()["episodes"] == 8
    assert_fresh(copy, source, "lerobot-v3")


def test_an_unfinished_update_gives_way_to_one_with_other_settings(tmp_path):
    source, copy = record(tmp_path / "in", [0]), tmp_path / "copy"
    rt.convert(source, copy, "zarr")
    asked = ConvertParameters(source=source, target=copy, to="zarr", update=True, flip="both")
    ConvertJob(asked).run_shard(Shard(0, 1))
    assert counts(rt.convert(source, copy, "zarr", update=True)) == (1, 0, 0)
    assert_fresh(copy, source, "zarr")


def test_an_update_that_would_leave_no_episode_leaves_the_copy(tmp_path):
    source, copy = record(tmp_path / "in", [0]), tmp_path / "copy"
    before = snapshot(rt.convert(source, copy, "zarr").path)
    write_lines(source / "meta/tasks.jsonl", [{"task_index": 0, "task": ""}])
    with pytest.raises(rt.DataError, match="No episode is left"):
        rt.convert(source, copy, "zarr", update=True, require_task=True)
    assert snapshot(copy) == before and names_in(tmp_path) == ["copy", "in"]


@pytest.mark.parametrize("at_once", [True, False])
def test_a_failure_at_any_rename_leaves_a_whole_copy(tmp_path, monkeypatch, at_once):
    source, old = record(tmp_path / "in", [0]), tmp_path / "old"
    rt.convert(source, old, "lerobot-v2.1")
    (old / "notes.md").write_text("mine")
    new = rt.convert(record(source, [1, 0]), tmp_path / "new", "lerobot-v2.1").path
    (new / "notes.md").write_text("mine")
    if not at_once:
        monkeypatch.setattr(folders, "_exchange_at_once", lambda *_: False)
    left = [0]  # renames before the one that fails

    def failing(rename):
        def attempt(path, target):
            left[0] -= 1
            if left[0] == -1:
                raise OSError(errno.ENOSPC, "No space left on device")
            return rename(path, target)

        return attempt

    monkeypatch.setattr(Path, "rename", failing(Path.rename))
    monkeypatch.setattr(Path, "replace", failing(Path.replace))
    for number in range(100):
        copy = shutil.copytree(old, tmp_path / str(number) / "copy")
        left[0] = number
        try:
            rt.convert(source, copy, "lerobot-v2.1", update=True, num_workers=0)
        except rt.RetimeError as error:
            assert "Make room" in str(error) and snapshot(copy) in (snapshot(old), snapshot(new))
            rt.convert(source, copy, "lerobot-v2.1", update=True)
        assert snapshot(copy) == snapshot(new) and names_in(copy.parent) == ["copy"]
        if left[0] >= 0:
            break
    assert 8 < number < 99


@pytest.mark.parametrize(
    ("to", "exchange"),
    [("lerobot-v3", "at once"), ("lerobot-v2.1", "two renames"), ("zarr", "at once")],
)
def test_killed_at_any_point(tmp_path, to, exchange):
    source, old = record(tmp_path / "in", [0]), tmp_path / "old"
    rt.convert(source, old, to)
    (old / "notes.md").write_text("mine")
    new = rt.convert(record(source, [3, 0]), tmp_path / "new", to).path
    (new / "notes.md").write_text("mine")
    stride = {"lerobot-v3": "5", "lerobot-v2.1": "5", "zarr": "11"}[to]
    command = [SUPPORT / "interrupted_update.py", old, exchange, tmp_path / "killed", stride]
    command += ["convert", source, "TARGET", "--to", to, "--update"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    seen = []
    for run in (tmp_path / "killed").iterdir():
        assert snapshot(run / "copy") == snapshot(new)
        assert names_in(run) == ["after_kill", "copy"]
        after_kill = run / "after_kill/copy"
        if not after_kill.exists():
            seen.append("between")
            after_kill = run / "after_kill/.copy.retime_update/work/old"
        seen.append([snapshot(old), snapshot(new)].index(snapshot(after_kill)))
    assert seen.count(0) > 5 and seen.count(1) > 1
    assert ("between" in seen) == (exchange == "two renames")


def test_a_copy_without_its_inventory_is_converted_again_unless_its_counts_differ(tmp_path):
    source, copy = record(tmp_path / "in", [0, 1]), tmp_path / "copy"
    rt.convert(source, copy, "lerobot-v2.1")
    (copy / INVENTORY).write_bytes((copy / INVENTORY).read_bytes()[:-9])
    entries = (copy / "meta/episodes.jsonl").read_text()
    (copy / "meta/episodes.jsonl").write_text(entries.splitlines()[0])
    with pytest.raises(rt.RetimeError, match="was converted with 2"):
        rt.convert(source, copy, "lerobot-v2.1", update=True)
    (copy / "meta/episodes.jsonl").write_text(entries)
    with pytest.warns(rt.RetimeWarning, match="has no inventory"):
        assert counts(rt.convert(source, copy, "lerobot-v2.1", update=True)) == (0, 2, 2)
    assert_fresh(copy, source, "lerobot-v2.1")
