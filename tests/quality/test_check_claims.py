"""`retime check` tests what the metadata claims against the files, and its advice works."""

import json
import os
import re
import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import (
    CAMERA,
    EPISODE_TABLE,
    PACKED_DATA,
    actions_of,
    data_file,
    edit_columns,
    edit_info,
    make_dataset,
    numbered,
    shown,
    video_file,
    write_lines,
    write_video,
)

import retime_nb as rt

LENGTHS = (8,) * 4
FROM, TO = (f"videos/{CAMERA}/{end}_timestamp" for end in ("from", "to"))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """By version, a dataset with which the check finds no fault."""
    folder = tmp_path_factory.mktemp("sound")
    source = make_dataset(folder / "source", LENGTHS, "v3.0", codec="h264-long-gop")
    names = {"v3": "lerobot-v3", "v2": "lerobot-v2.1"}
    roots = {key: rt.convert(source, folder / key, to).path for key, to in names.items()}
    assert not any(rt.check(root).findings for root in roots.values())
    return roots


@pytest.fixture
def copy(sound, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda version="v3": shutil.copytree(sound[version], tmp_path / "my arm")


def table(**changes):
    return lambda root: edit_columns(root / EPISODE_TABLE, **changes)


def declared(key, **changes):
    def change(root):
        features = json.loads((root / "meta/info.json").read_text())["features"]
        edit_info(root, features=features | {key: features[key] | changes})

    return change


def modality(**content):
    return lambda root: (root / "meta/modality.json").write_text(json.dumps(content))


def rewritten(name, change):
    return lambda root: pq.write_table(change(pq.ParquetFile(root / name).read()), root / name)


def tasks(**columns):
    return lambda root: pq.write_table(pa.table(columns), root / "meta/tasks.parquet")


def copied(name, to):
    return lambda root: shutil.copy(root / name, root / to)


def stray_table(root):
    old = {"episode_index": [0, 1], f"videos/{CAMERA}/file_index": [0, 1]}
    pq.write_table(pa.table(old), root / "meta/episodes/episodes.parquet")


def of_another_version(root):
    (root / "meta/episodes/chunk-000").mkdir(parents=True)
    pq.write_table(pa.table({"episode_index": [0]}), root / EPISODE_TABLE)
    tasks(task_index=[0], task=["an old text"])(root)


# The version, the first finding's severity and words, and the fault. A copy mends each of these.
MENDED = [
    ("v3", "error", "runs into episode 2", table(**{TO: lambda t: [t[0], 1e18, *t[2:]]})),
    ("v3", "error", "said to be in", table(**{"data/file_index": lambda n: [0, 0, 3, 0]})),
    ("v3", "error", "ends at 9000 s", table(**{TO: lambda t: [*t[:3], 9000]})),
    ("v3", "warning", "valid values of length", table(length=lambda n: [-1, *n[1:]])),
    ("v3", "error", "rows lie at [8, 16]", table(dataset_from_index=lambda n: [0, 9, 16, 24])),
    ("v3", "error", "listed after", rewritten(EPISODE_TABLE, lambda t: t.take([1, 0, 2, 3]))),
    ("v3", "error", "index is 0 in row 8", lambda r: edit_columns(r / PACKED_DATA, index=restart)),
    ("v3", "error", "has the task_index 1", tasks(task_index=[1, 0], task=["other", "count"])),
    ("v3", "warning", "valid values of dataset_", rewritten(EPISODE_TABLE, lambda t: no_rows(t))),
    ("v3", "warning", "file_index is 2", table(**{"meta/episodes/file_index": lambda n: [2] * 4})),
    ("v3", "warning", "not the pandas index", tasks(task_index=[0], task=["count"])),
    ("v3", "warning", "needs meta/episodes.jsonl", lambda r: edit_info(r, codebase_version="v2.1")),
    ("v3", "warning", "fps is '10'", lambda r: edit_info(r, fps="10")),
    ("v3", "warning", "total_episodes is 0", lambda r: edit_info(r, total_episodes=0)),
    ("v3", "warning", "is in two", lambda r: edit_info(r, splits={"train": "0:4", "val": "3:4"})),
    ("v2", "error", "said to be in", lambda r: edit_info(r, chunks_size=2)),
    ("v2", "warning", "total_chunks is 5", lambda r: edit_info(r, total_chunks=5)),
]
OTHERS = [
    ("v3", "error", "where episode", table(**{FROM: lambda t: [*t[:3], t[2]]})),
    ("v3", "error", "where episode", table(**{FROM: lambda t: [*t[:3], t[1] + 0.3]})),
    ("v3", "error", "at 1e+18 s", table(**{FROM: lambda t: [*t[:3], 1e18]})),
    ("v3", "error", "takes the values 0:9", modality(action={"arm": {"start": 0, "end": 9}})),
    ("v3", "error", "Unknown camera", modality(video={"webcam": {"original_key": "webcam"}})),
    ("v3", "error", "Unknown column", modality(annotation={"human.task": {}})),
    ("v3", "error", "nested more", declared("action", names=json.loads("[" * 700 + "]" * 700))),
    ("v3", "error", "up to 100,000", lambda r: edit_info(r, fps=1e18)),
    (
        "v3",
        "error",
        "a range of",
        lambda r: edit_info(r, splits={"train": "0:" + "9" * 5000, "b": ""}),
    ),
    ("v3", "error", "caf", copied(PACKED_DATA, os.fsdecode(b"data/chunk-000/caf\xe9.parquet"))),
    ("v3", "warning", "three names", declared(CAMERA, names=None)),
    ("v3", "warning", "mixes up its axes", declared(CAMERA, names=["channels", "height", "width"])),
    ("v3", "warning", "video.height of 480", declared(CAMERA, info={"video.height": 480})),
    ("v3", "warning", "more than once", declared("action", names=[*"abcabcd"])),
    ("v3", "warning", "its rows have 'count'", table(tasks=lambda rows: [["stack"], *rows[1:]])),
    ("v3", "warning", "0 (1).parquet", copied(PACKED_DATA, PACKED_DATA.replace(".", " (1)."))),
    ("v3", "warning", "episodes.parquet is not read", stray_table),
    ("v2", "warning", "file-000.parquet is not read", of_another_version),
    ("v3", "note", "has left", lambda r: (r / "meta/.stats.json.0a1b2c3d.partial").touch()),
]


def restart(index):
    return np.array(index) % 8


def no_rows(rows):
    return rows.drop_columns(["dataset_from_index", "dataset_to_index"])


@pytest.mark.parametrize("fault", MENDED + OTHERS, ids=lambda fault: fault[2])
def test_each_false_claim_is_found(copy, retime, fault):
    version, severity, words, spoil = fault
    root = copy(version)
    spoil(root)
    result = json.loads(retime("check", root, "--json").out)
    assert {f["severity"] for f in result["findings"] if words in f["message"]} == {severity}
    assert result["findings"][0]["severity"] == severity
    if fault in MENDED:
        assert saved(retime, result["repair"]) == [0, 1, 2, 3]


def saved(retime, command):
    """The source's episodes in the sound copy that a command writes."""
    done = retime(*shlex.split(command)[1:])
    assert done.status == 0, done.err
    repaired = rt.open_dataset("my arm_repaired")
    ids = []
    assert not rt.check(repaired).findings
    for episode in repaired:
        ids += [id for id in range(9) if np.array_equal(episode.actions, actions_of(id, 8))]
        assert shown(episode.frames(CAMERA, [0, 7])) == [1000 * ids[-1], 1000 * ids[-1] + 7]
        assert episode.task == "count"
    return ids


def test_no_frame_comes_from_a_span_that_two_episodes_claim(copy):
    root = copy()
    table(**{FROM: lambda t: [*t[:3], t[1]], TO: lambda t: [*t[:3], t[1]]})(root)
    dataset = rt.open_dataset(root)
    assert [shown(dataset.episode(id).frames(CAMERA, [7])) for id in (0, 2)] == [[7], [2007]]
    for id, other in ((1, 3), (3, 1)):
        with pytest.raises(rt.DataError, match=f"where episode {other} lies too"):
            dataset.episode(id).frames(CAMERA, [0])
    assert rt.check(root).exclude_episodes == [1, 3]


@pytest.mark.parametrize(("version", "spoil"), [("v3", stray_table), ("v2", of_another_version)])
def test_a_stray_table_changes_nothing(copy, version, spoil):
    root = copy(version)
    spoil(root)
    episodes = [(e.task, *shown(e.frames(CAMERA, [1]))) for e in rt.open_dataset(root)]
    assert episodes == [("count", 1000 * id + 1) for id in range(4)]


def test_an_episode_in_two_tables_names_both(copy):
    root = copy()
    other = root / EPISODE_TABLE.replace("file-000", "file-001")
    pq.write_table(pa.table({"episode_index": [1], "data/file_index": [5]}), other)
    with pytest.raises(rt.DataError, match=r"file-001.parquet lists episode 1 as .*file-000"):
        rt.open_dataset(root)


@pytest.mark.parametrize("size", [0, 4, 300])
def test_the_whole_episodes_of_an_interrupted_recording_are_saved(copy, retime, size):
    root = copy()
    for name, whole in ((PACKED_DATA, 16), (EPISODE_TABLE, 2)):
        (root / name.replace("file-000", "file-001")).write_bytes((root / name).read_bytes()[:size])
        rewritten(name, lambda rows, whole=whole: rows.slice(0, whole))(root)
    assert "no footer" in retime("stats", root, "--no-images").err
    done = retime("check", root)
    assert done.status == 1 and saved(retime, re.search("retime convert .*", done.out)[0]) == [0, 1]


def test_rows_that_the_table_does_not_list(copy):
    root = copy()
    rewritten(EPISODE_TABLE, lambda rows: rows.slice(0, 3))(root)
    assert "rows of the episodes 3," in str(rt.check(root))


def test_a_copy_does_without_the_unusable_episodes(copy, retime):
    root = copy("v2")
    video_file(root, 1).write_bytes(b"")
    edit_columns(data_file(root, 3), action=lambda rows: [[np.nan] * 7, *rows[1:]])
    result = rt.check(root)
    assert sorted(result.exclude_episodes) == [1, 3] and saved(retime, result.repair) == [0, 2]
    assert rt.check(rt.open_dataset(root, exclude_episodes=result.exclude_episodes)).ok


@pytest.mark.parametrize("fault", ["no bytes", "black", "mostly black", "not a number"])
def test_one_bad_feature_costs_no_episode(copy, retime, fault):
    root = copy("v2")
    key = "observation.extra"
    features = json.loads((root / "meta/info.json").read_text())["features"]
    is_column = fault == "not a number"
    extra = {"dtype": "float64", "shape": [1]} if is_column else features[CAMERA]
    edit_info(root, features=features | {key: extra}, total_videos=4 if is_column else 8)
    for id in range(4):
        path = root / str(video_file(root, id)).replace(CAMERA, key)
        if is_column:
            edit_columns(data_file(root, id), **{key: lambda _: [np.nan] * 8})
            continue
        frames = np.stack([numbered(0x5500 + 255 * row) for row in range(8)])
        is_lit = fault == "mostly black" and id == 0
        write_video(path, frames if is_lit else np.zeros_like(frames))
        if fault == "no bytes":
            path.write_bytes(b"")
    result = rt.check(root)
    worst = result.findings[0]
    assert worst.subject == key and not result.suspects and "--exclude" not in str(result)
    command = f"retime convert 'my arm' 'my arm_repaired' --to lerobot-v3 --drop {key}"
    assert f"--drop {key}" in worst.remedy
    assert saved(retime, result.repair or command) == [0, 1, 2, 3]
    if not is_column:
        flag = re.search("`(--cameras .*?)`", worst.remedy)[1].split()
        assert "0 errors, 0 warnings" in retime("check", root, *flag).out


def test_the_most_harmful_comes_first(copy):
    root = copy("v2")
    edit_info(root, total_frames=3, total_tasks=9, fps="10")
    write_lines(root / "meta/episodes_stats.jsonl", [])
    write_video(video_file(root, 2), np.zeros((8, 64, 64, 3), np.uint8), codec="mpeg4")
    kinds = [finding.kind for finding in rt.check(root).findings]
    assert kinds[0] == "black_camera" and kinds[-2:] == ["count", "codec"]


def test_the_advice_on_statistics_works(copy, retime):
    root = copy()
    (root / "meta/stats.json").write_text(json.dumps({"action": {"mean": [5] * 7}}))
    commands = {re.search("`retime (.*)`", f.remedy)[1] for f in rt.check(root).findings}
    assert retime(*shlex.split(*commands)).status == 0 and not rt.check(root).findings


def with_actions(tmp_path, format, change):
    """Six episodes of 100 rows, whose actions `change` has spoiled."""
    actions = np.stack([actions_of(id, 100) + 1 for id in range(6)])
    change(actions)
    root = make_dataset(tmp_path / "arm", (100,) * 6, camera=None)
    for id, rows in enumerate(actions):
        edit_columns(data_file(root, id), action=lambda _, rows=rows: list(rows))
    return root if format == "lerobot" else rt.convert(root, tmp_path / "z", "zarr").path


@pytest.mark.parametrize("format", ["lerobot", "zarr"])
def test_a_spike_and_other_units_make_suspects(tmp_path, format):
    def change(actions):
        actions[3, 40, 2] = 4000
        actions[4] *= 57.3
        actions[5] /= 1000

    suspects = rt.check(with_actions(tmp_path, format, change)).suspects
    why = {suspect.episode: " ".join(suspect.reasons) for suspect in suspects}
    assert sorted(why) == [3, 4, 5] and "action[2] is 4000 in row 40" in why[3]
    assert ["other units" in why[id] for id in (3, 4, 5)] == [False, True, True]


def test_a_stray_reading_of_a_still_joint(tmp_path):
    def change(actions):
        actions[..., 3] = np.linspace(1.5686, 1.5696, 100)
        actions[2, 50, 3] = 0

    result = rt.check(with_actions(tmp_path, "lerobot", change))
    (finding,) = (finding for finding in result.findings if finding.kind == "narrow_quantiles")
    assert finding.episodes == (2,) and re.search(
        r"action\[3\].* reaches 0,.* -3,1", finding.message
    )


def test_a_copy_names_no_camera_that_it_lacks(copy):
    cameras = {"top": {"original_key": CAMERA}, "webcam": {}}
    root = copy()
    modality(video=cameras, action={"arm": {"start": 0, "end": 6}})(root)
    assert not rt.check(root).repair
    written = rt.open_dataset(rt.convert(root, "out", "lerobot-v3").path)
    assert rt.check(written).ok and written.camera_key("video.top") == CAMERA
