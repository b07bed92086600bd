"""`retime check` on the real datasets, and on the demo dataset spoiled in one way at a time."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from builders import (
    EPISODE_TABLE,
    PACKED_DATA,
    data_file,
    edit_columns,
    edit_info,
    make_dataset,
    numbered,
    rows_of,
    set_value,
    snapshot,
    video_file,
    writable_copy,
    write_table,
    write_video,
)
from hypothesis import given
from hypothesis import strategies as st
from lerobot_faults import INFO_KEYS, JSON, SURVIVABLE

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.conversion.video import Encoding
from retime_nb.demo.dataset import POSE_NAMES, demo_recording

DRIFT = {"timestamps_start", "timestamps_drift", "idle", "narrow_quantiles", "first_rows"}
TOP = "observation.images.top"
TOP_VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"


@pytest.mark.parametrize(
    ("name", "status", "kinds"),
    [
        ("cr5_v21", 0, DRIFT),
        ("cr5_v30", 0, DRIFT),
        (
            "gr1_v20",
            0,
            {"missing_camera", "standard_column", "timestamps_start", "constant", "count", "split"}
            | {"narrow_quantiles"},
        ),
        ("franka_tables_v21", 1, {"missing_camera", "no_action", "pickles", "count"}),
        ("rebot_v30", 0, {"gripper_units", "task_column", "idle"}),
        (
            "so101_broken_v30",
            1,
            {
                "count",
                "no_episode_table",
                "no_statistics",
                "missing_camera",
                "split",
                "task_column",
                "idle",
                "gripper_units",
            },
        ),
    ],
)
def test_the_real_datasets(real, retime, name, status, kinds):
    done = retime("check", real / name, "--json")
    result = json.loads(done.out)
    assert done.status == status and {finding["kind"] for finding in result["findings"]} == kinds
    assert all(f["place"] and f["message"] and f["remedy"] for f in result["findings"])
    assert not result["suspects"]
    assert ("25 constant dimensions" in done.out) == (name == "gr1_v20")


def test_the_demo_has_nothing_but_pauses(demo, retime):
    before, done = snapshot(demo), retime("check", demo)
    assert done.status == 0 and "0 errors, 0 warnings, 1 note" in done.out and "idle" in done.out
    assert snapshot(demo) == before


def redeclare(key, **changes):
    def change(root):
        features = json.loads((root / "meta/info.json").read_text())["features"]
        edit_info(root, features=features | {key: features.get(key, {}) | changes})

    return change


def column(key, change, file=PACKED_DATA):
    return lambda root: edit_columns(root / file, **{key: change})


def stamp(row, seconds):
    return column("timestamp", lambda t: np.float32([*t[:row], seconds, *t[row + 1 :]]))


def cut(path):
    return lambda root: (root / path).write_bytes((root / path).read_bytes()[:-300])


def stale(root):
    stats = json.loads((root / "meta/stats.json").read_text())
    stats[TOP]["mean"] = [[[100.0]]] * 3
    (root / "meta/stats.json").write_text(json.dumps(stats))


LFS = "version https://git-lfs.github.com/spec/v1\n"
FAULTS = [
    ("warning", "total_frames is 9", lambda r: edit_info(r, total_frames=9)),
    ("warning", "claims 9 episodes", lambda r: edit_info(r, total_episodes=9)),
    ("warning", "total_tasks is 9", lambda r: edit_info(r, total_tasks=9)),
    ("error", "fps is None", lambda r: edit_info(r, fps=None)),
    ("error", "declared with shape (6,)", redeclare("action", shape=[6])),
    ("warning", "stored as float32", redeclare("action", dtype="float64")),
    ("warning", "7 values and 1 names", redeclare("action", names=["x"])),
    ("error", "as 'float32', but there is no such", redeclare("force", dtype="float32", shape=[3])),
    ("warning", "'force' is not declared", column("force", lambda _: np.arange(561))),
    ("error", "Frames are 96 × 128", redeclare(TOP, shape=[128, 96, 3])),
    ("warning", "av1 is declared", redeclare(TOP, info={"video.codec": "AV1"})),
    ("warning", "30 are declared", redeclare(TOP, info={"video.fps": 30})),
    ("warning", "has no files", lambda r: (r / TOP_VIDEO).unlink()),
    ("error", "cannot be read as a video", cut(TOP_VIDEO)),
    ("error", "Git LFS pointer", lambda r: (r / TOP_VIDEO).write_text(LFS)),
    ("error", "Git LFS pointer", lambda r: (r / PACKED_DATA).write_text(LFS)),
    ("error", "is missing", lambda r: (r / PACKED_DATA).unlink()),
    ("error", "cannot be read as a parquet", cut(PACKED_DATA)),
    ("error", "cannot be read as a parquet", cut("meta/tasks.parquet")),
    ("error", "cannot be read as a parquet", cut(EPISODE_TABLE)),
    ("error", "file-001", lambda r: (r / "data/chunk-000/file-001.parquet").write_text("PAR1..")),
    (
        "warning",
        "is ignored",
        lambda r: shutil.copy(r / TOP_VIDEO, r / TOP_VIDEO.replace("file-000", "file-004")),
    ),
    ("error", "table gives 5 rows", column("length", lambda n: [5, *n[1:]], EPISODE_TABLE)),
    ("error", "is put at the rows", column("dataset_from_index", np.zeros_like, EPISODE_TABLE)),
    (
        "error",
        "s early",
        column(f"videos/{TOP}/to_timestamp", lambda t: [3.0, *t[1:]], EPISODE_TABLE),
    ),
    ("error", "tasks 5, 6", column("task_index", lambda t: np.array(t) + 5)),
    ("warning", "frame_index is 1 in row 0", column("frame_index", lambda t: np.array(t) + 1)),
    ("warning", "repeats in 1 rows, first in row 5", stamp(5, 0.4)),
    ("warning", "runs backwards", stamp(5, 0.1)),
    ("warning", "drift by up to 0.02 s", stamp(5, 0.52)),
    ("error", "'timestamp' is NaN", stamp(5, np.nan)),
    ("error", "first in row 7", lambda r: set_value(r / PACKED_DATA, "action", 7, float("inf"))),
    ("warning", "stored mean of 'observation.images.top'", stale),
    (
        "warning",
        "The stored max of 'action'",
        lambda r: set_value(r / PACKED_DATA, "action", 7, 3.0),
    ),
    ("warning", "no stored statistics", lambda r: (r / "meta/stats.json").unlink()),
    ("error", "stats.json cannot be read", cut("meta/stats.json")),
]


@pytest.mark.parametrize(("severity", "words", "spoil"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_each_fault_is_found(demo, tmp_path, retime, severity, words, spoil):
    spoil(root := writable_copy(demo, tmp_path / "spoiled"))
    done = retime("check", root, "--json")
    findings = json.loads(done.out)["findings"]
    assert {f["severity"] for f in findings if words in f["message"]} == {severity}
    assert done.status == (severity == "error") == retime("check", root).status


def test_averaged_quantiles_are_found_and_writing_mends_them(real, tmp_path, retime):
    root = writable_copy(real / "cr5_v30", tmp_path / "cr5")
    stats = rt.compute_stats(root, images="none")
    stored = json.loads((root / "meta/stats.json").read_text())
    for name in ("q01", "q99"):  # as LeRobot 0.6.1 aggregates them
        values = [episode["observation.state"][name] for episode in stats.episodes.values()]
        stored["observation.state"][name] = np.mean(values, axis=0).tolist()
    (root / "meta/stats.json").write_text(json.dumps(stored))
    assert "stale_statistics" in {finding.kind for finding in rt.check(root).findings}
    retime("stats", root, "--write")
    assert {finding.kind for finding in rt.check(root).findings} == DRIFT


def test_faults_of_single_files_name_their_episodes(tmp_path):
    root = make_dataset(tmp_path, (20,) * 5)
    video_file(root, 0).unlink()
    write_video(video_file(root, 1), map(numbered, range(23)))
    write_table(data_file(root, 2), pa.table(rows_of(2, 0)))
    edit_columns(data_file(root, 3), action=lambda rows: [row[:6] for row in rows])
    result = rt.check(root)
    found = {(finding.kind, *finding.episodes) for finding in result.findings}
    assert found >= {("unreadable", 0), ("video_length", 1), ("empty", 2), ("shape", 3)}
    assert sorted(result.exclude_episodes) == [0, 2, 3]


def test_suspects_are_ranked_and_ready_to_exclude(tmp_path, retime):
    def rows(number, picked):
        source = demo_recording(number, views=["top"])
        parts = (
            {k: v[picked(len(v))] for k, v in arrays.items()}
            for arrays in (source.columns, source.cameras)
        )
        return EpisodeArrays("stack", *parts)

    episodes = [rows(number, np.arange) for number in range(8)]
    episodes += [rows(8, lambda _: np.zeros(9, int)), rows(9, lambda n: np.tile(np.arange(n), 3))]
    episodes[2].columns["action"][:, 6] = 0
    episodes[4].cameras[TOP][15:] = episodes[4].cameras[TOP][15]
    episodes[6].cameras[TOP][:] = 0
    layout = Layout(10, names={"action": POSE_NAMES})
    root = write_lerobot_v3(tmp_path / "mixed", episodes, layout, Encoding("h264"))
    suspects = {
        suspect.episode: " ".join(suspect.reasons)
        for suspect in rt.check(root, vision=False).suspects
    }
    wanted = {6: "black", 4: "frozen", 8: "does not move", 9: "long", 2: "fewer grasps"}
    assert list(suspects) == list(wanted)
    assert all(words in suspects[id] for id, words in wanted.items())

    done = retime("check", root)
    flag = done.out.split("To leave them out: ")[1].split()
    assert (
        done.status == 0 and not json.loads(retime("check", root, "--json", *flag).out)["suspects"]
    )


@pytest.mark.parametrize(("version", "fault"), [(v, f) for v in SURVIVABLE for f in SURVIVABLE[v]])
def test_what_the_reader_survives_the_check_survives(tmp_path, version, fault):
    root = make_dataset(tmp_path, version=version)
    SURVIVABLE[version][fault](root)
    assert not rt.check(root).suspects


@given(
    st.dictionaries(
        st.sampled_from([*INFO_KEYS[1:], "total_frames", "total_tasks"]), JSON, max_size=2
    ),
    JSON,
)
def test_any_metadata_gives_findings_and_no_crash(tmp_path_factory, changes, statistics):
    root = make_dataset(tmp_path_factory.mktemp("fuzz"), (6,), camera=None)
    edit_info(root, **changes)
    (root / "meta/stats.json").write_text(json.dumps({"action": {"mean": statistics}}))
    try:
        dataset = rt.open_dataset(root)
    except rt.RetimeError:
        return
    assert "stale_statistics" in {finding.kind for finding in rt.check(dataset).findings}
