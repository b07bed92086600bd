"""An edit keeps every label and grasp, and a split gives no recording to both sides."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from builders import data_file, edit_columns, make_dataset
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.edits.labels import edited_label

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


def write_edits(path, episodes):
    path.write_text(json.dumps({"episodes": episodes}))
    return path


@pytest.fixture
def labelled(tmp_path):
    """Three episodes, of which only the last row has labels. Episode 1 fails."""
    root = make_dataset(tmp_path / "labelled", (60, 61, 62), camera=None)
    for id in range(3):
        table = pq.read_table(data_file(root, id))
        is_last = np.arange(len(table)) == len(table) - 1
        succeeded = is_last & (id != 1)
        table = table.append_column("next.done", [is_last])
        table = table.append_column("next.success", [succeeded])
        table = table.append_column("next.reward", [succeeded.astype("f4")])
        pq.write_table(table, data_file(root, id))
    return root


def label_sums(dataset):
    keys = "next.done", "next.success", "next.reward"
    return [[episode[key].sum() for key in keys] for episode in dataset]


@pytest.mark.parametrize("resample", [None, 3])
@pytest.mark.parametrize(
    "edit", [{}, {"cut": [[45, 60]]}, {"speed": [[0, 60, 3]]}, {"speed": [[50, 60, 0.3]]}]
)
def test_each_label_keeps_its_sum(labelled, tmp_path, edit, resample):
    edits = write_edits(tmp_path / "edits.json", {0: edit, 1: {"cut": [[45, 61]]}})
    edited = rt.open_dataset(labelled, edits=edits, action_type="position")
    copy = rt.convert(edited, tmp_path / "copy", "lerobot-v3", resample=resample)
    expected = [[1, 1, 1], [1, 0, 0], [1, 1, 1]]
    assert label_sums(edited) == label_sums(rt.open_dataset(copy.path)) == expected


def test_success_only_reads_a_success_column_through_edits(labelled, tmp_path):
    edits = write_edits(tmp_path / "edits.json", {0: {"cut": [[45, 60]]}})
    copy = rt.convert(labelled, tmp_path / "copy", "lerobot-v3", edits=edits, success_only=True)
    assert [episode.metadata["source_episode"] for episode in rt.open_dataset(copy.path)] == [0, 2]


@given(st.sets(st.integers(0, 19)), st.lists(st.integers(0, 39), min_size=1))
def test_a_sparse_reward_keeps_its_sum_on_any_frames(events, frames):
    reward = np.zeros(40)
    for event in events:
        reward[2 * event] = event - 7.5
    assert edited_label("reward", reward, np.sort(frames), range(40)).sum() == reward.sum()


def test_a_lasting_label_stays_on_its_frames_unless_all_are_cut():
    dense, held = np.linspace(1, 2, 10), np.arange(10) >= 7
    frames = np.array([0, 2, 4])
    assert np.array_equal(edited_label("reward", dense, frames, range(10)), dense[frames])
    assert edited_label("success", held, frames, range(10)).tolist() == [False, False, True]
    assert not edited_label("success", held, frames, range(6)).any()  # it is another piece's


@pytest.mark.parametrize("closes", [True, False])
def test_a_gripper_after_small_turns_is_no_quaternion(tmp_path, closes):
    root = make_dataset(tmp_path / "deltas", [90] * 4, camera=None, fps=30)
    for id in range(4):
        phases = np.linspace(0, 3, 90)[:, None] * np.linspace(1, 2, 6) + id
        pose = 0.4 * np.sin(phases)
        gripper = np.where(closes & (abs(np.arange(90) - 44.5) < 15), 1.0, -1.0)
        action = np.column_stack([np.diff(pose, axis=0, append=pose[-1:]), gripper])
        state = np.column_stack([pose, gripper / 50])
        columns = {"action": action.tolist(), "observation.state": state.tolist()}
        changes = {key: lambda _, rows=rows: rows for key, rows in columns.items()}
        edit_columns(data_file(root, id), **changes)
    copy = rt.convert(root, tmp_path / "copy", "lerobot-v3", resample=15)
    for recorded, halved in zip(rt.open_dataset(root), rt.open_dataset(copy.path), strict=True):
        assert np.array_equal(halved.actions[:, 6], recorded.actions[::2, 6])
        assert np.allclose(halved.actions[:, :6].sum(0), recorded.actions[:, :6].sum(0), atol=1e-4)


@pytest.mark.parametrize("to", ["lerobot-v3", "lerobot-v2.1", "zarr"])
def test_the_pieces_of_a_recording_stay_on_one_side(tmp_path, to):
    root = make_dataset(tmp_path / "takes", [60] * 10, camera=None)
    edits = write_edits(tmp_path / "edits.json", {id: {"cut": [[20, 40]]} for id in range(10)})

    def held_out(entry):
        plan = rt.DrawPlan.from_config({"datasets": [entry], "validation_fraction": 0.2})
        (ids,) = plan.validation_episodes.values()
        return ids

    def assert_two_whole_recordings(recordings):
        assert len(recordings) == 4 and len(set(recordings)) == 2

    assert_two_whole_recordings([id % 1000 for id in held_out({"path": root, "edits": edits})])

    copy = rt.open_dataset(rt.convert(root, tmp_path / "copy", to, edits=edits).path)
    recording = {episode.id: episode.metadata["source_episode"] for episode in copy}
    assert_two_whole_recordings([recording[id] for id in held_out({"path": copy.path})])

    split = rt.convert(copy, tmp_path / "split", "lerobot-v3", validation_fraction=0.2)
    validation = rt.open_dataset(split.path, split="val")
    assert_two_whole_recordings([recording[e.metadata["source_episode"]] for e in validation])
