"""An edit keeps every label and grasp, and a split gives no recording to both sides."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from builders import data_file, edit_columns, make_dataset
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.edits.edited_timeline import even_times
from retime_nb.edits.label_roles import Role
from retime_nb.edits.labels import Label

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


def with_columns(root, columns_of, lengths=(60, 61, 62)):
    """Takes of a moving arm, with the columns that a function gives for an id and its frames."""
    recordings = []
    for id, length in enumerate(lengths):
        frame = np.arange(length)
        arm = np.sin((frame[:, None] + id) / [9, 13]).astype("f4")
        columns = {"action": arm, "observation.state": arm} | columns_of(id, frame)
        recordings.append(EpisodeArrays("stack", columns))
    return write_lerobot_v3(root, recordings, Layout(fps=30))


def named_anyhow(id, frame):
    """Episode 1 fails."""
    is_last = frame == frame[-1]
    won = is_last & (id != 1)
    held = (frame >= len(frame) - 5 - id) & (id != 1)
    gains = np.zeros(len(frame), "f4")
    gains[[1, 22, 23, 25, -2]] = 0.25, 1, 1, -0.5, 4
    return {
        "r": won.astype("f4"),
        "Erfolg": won,
        "outcome": won.astype("i8"),
        "observation.success": won.astype("f4"),
        "is_terminal": won,
        "eps_end": is_last,
        "anfang": frame == 0,
        "gewinn": gains,
        "ziele": np.column_stack([gains, 2 * won]).astype("f4"),
        "next.reward": held.astype("f4"),
        "goal_reached": held.astype("i8"),
        "gamma": 1 - won.astype("f4"),
        "kosten": won.astype("f4") - 1,
        "cost_reward": held.astype("f4") - 1,
        "stage_reward": np.select([held, frame > 30, frame > 15], [4.0, 2, 1]),
        "shaped_reward": np.where(won, 10, frame / 100 - 1),
        "touched_goal": (abs(frame - 33) < 2) & (id != 1),
    }


SUMMED = [
    "r",
    "Erfolg",
    "outcome",
    "observation.success",
    "is_terminal",
    "gewinn",
    "ziele",
    "next.reward",
]
MARKERS = ["eps_end", "anfang"]
FINAL = ["eps_end", "is_terminal", "goal_reached", "gamma", "kosten", "cost_reward", "stage_reward"]


def ordinary(id, frame):
    return {
        "force": np.where(frame == 46 + id, 8.5, 0),
        "fz": np.where(frame == 47, 8.5, np.sin(frame * 7) / 100),
        "subtask_index": frame // 50,
        "abschnitt": frame // (50 if id == 0 else 25),  # gets less far in the first episode
        "t": frame + 100,
        "dt": np.where(frame % 7 == 1, 34, 33),
        "gravity": np.full(len(frame), 9.81),
        "blinks": frame % 2 == 0,
        "dense_reward": np.cos(frame / 9),
        "recorded_frame": frame,
    }


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("labels") / "mixed"
    return with_columns(root, lambda id, frame: named_anyhow(id, frame) | ordinary(id, frame))


def assert_labels_survive(columns, recorded):
    for key in SUMMED + MARKERS:
        assert np.array_equal(columns[key].sum(axis=0), recorded[key].sum(axis=0)), key
    for key in FINAL:
        assert columns[key][-1] == recorded[key][-1], key
    for key in ("goal_reached", "stage_reward", "touched_goal"):
        assert columns[key].max() == recorded[key].max(), key
    assert (columns["shaped_reward"][-1] == 10) == recorded["Erfolg"].any()
    assert columns["anfang"][0] and columns["gamma"][:-1].all()


EDITS = [
    {"cut": [[0, 3], [45, 60]]},
    {"speed": [[0, 60, 3]]},
    {"speed": [[0, 2, 0.4], [20, 40, 7], [50, 60, 0.3]]},
    {"cut": [[50, 60]], "speed": [[10, 50, 1.7]]},
]


@pytest.mark.parametrize("resample", [None, 20, 4])
@pytest.mark.parametrize("edit", EDITS)
def test_labels_survive_whatever_their_names_and_nothing_else_moves(
    mixed, tmp_path, edit, resample
):
    edits = write_edits(tmp_path / "edits.json", {0: edit, 1: {"cut": [[45, 61]]}})
    edited = rt.open_dataset(mixed, edits=edits, action_type="position")
    copy = rt.open_dataset(
        rt.convert(edited, tmp_path / "copy", "lerobot-v3", resample=resample).path
    )
    for dataset in (edited, copy):
        for episode, recorded in zip(dataset, edited.recorded, strict=True):
            assert_labels_survive(episode, recorded)
            frames = episode["recorded_frame"]
            for key in ordinary(0, frames):
                assert np.array_equal(episode[key], recorded[key][frames]), key


@pytest.mark.parametrize("edit", EDITS)
def test_a_window_from_any_anchor_has_the_outcome(mixed, tmp_path, edit):
    edits = write_edits(tmp_path / "edits.json", {0: edit})
    episode = rt.open_dataset(mixed, edits=edits, action_type="position").episode(0)
    keys = ["Erfolg", "r", "goal_reached", "gamma"]
    for anchor in range(len(episode)):
        window = episode.window(anchor, dict.fromkeys(keys, np.arange(100) / 30))
        found = {key: window[key][~window[f"{key}_is_pad"]] for key in keys}
        assert found["Erfolg"].sum() == found["r"].sum() == 1
        assert [found[key][-1] for key in keys] == [1, 1, 1, 0]


def test_pieces_share_the_rewards_and_each_has_its_markers(mixed, tmp_path):
    edits = write_edits(tmp_path / "edits.json", {0: {"cut": [[20, 40], [50, 60]]}})
    edited = rt.open_dataset(mixed, edits=edits, action_type="position")
    first, second, recorded = edited.episode(0), edited.episode(1000), edited.recorded.episode(0)
    for key in SUMMED:
        assert np.array_equal(first[key].sum(0) + second[key].sum(0), recorded[key].sum(0)), key
    assert not any(first[key].any() for key in ("Erfolg", "is_terminal", "goal_reached"))
    assert second["goal_reached"][-1] == 1 and first["touched_goal"][-1]
    for piece in (first, second):
        assert np.flatnonzero(piece["anfang"]).tolist() == [0]
        assert np.flatnonzero(piece["eps_end"]).tolist() == [len(piece) - 1]

    copy = rt.convert(edited, tmp_path / "copy", "lerobot-v3", success_only=True)
    sources = [episode.metadata["source_episode"] for episode in rt.open_dataset(copy.path)]
    assert sources == [0, 0, 2]


def test_a_success_in_one_late_episode_survives(tmp_path):
    def rare(id, frame):
        return {"won": (frame == frame[-1]) & (id == 19)}

    root = with_columns(tmp_path / "rare", rare, [12] * 20)
    edits = write_edits(tmp_path / "edits.json", {19: {"cut": [[8, 12]]}})
    assert rt.open_dataset(root, edits=edits).episode(19)["won"].tolist() == [False] * 7 + [True]


@given(
    st.sets(st.integers(0, 39)),
    st.dictionaries(st.integers(0, 39), st.sampled_from([0.1, 0.5, 1, 3]), min_size=1),
    st.sampled_from([1, 1.5, 30 / 7]),
)
def test_a_sparse_reward_keeps_its_sum_on_any_clock(events, durations, step):
    reward = np.zeros(40)
    for event in events:
        reward[event] = event - 7.5
    kept = np.array(sorted(durations))
    clock = np.append(0, np.cumsum([durations[frame] for frame in kept]))
    label = Label(reward, [Role.SUM], kept, range(40))
    assert (
        label.rows().sum() == label.at(clock, step, even_times(clock, step)).sum() == reward.sum()
    )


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

    def assert_whole_recordings(recordings):
        assert recordings and sorted(recordings) == sorted(2 * held_out({"path": root}))

    assert_whole_recordings([id % 1000 for id in held_out({"path": root, "edits": edits})])

    copy = rt.open_dataset(rt.convert(root, tmp_path / "copy", to, edits=edits).path)
    recording = {episode.id: episode.metadata["source_episode"] for episode in copy}
    assert_whole_recordings([recording[id] for id in held_out({"path": copy.path})])

    split = rt.convert(copy, tmp_path / "split", "lerobot-v3", validation_fraction=0.2)
    validation = rt.open_dataset(split.path, split="val")
    assert_whole_recordings([recording[e.metadata["source_episode"]] for e in validation])


def with_gripper(root, commands_of):
    def columns(id, frame):
        arm = np.sin((frame[:, None] + id) / [9, 13])
        return {"action": np.column_stack([arm, commands_of(id, frame)]).astype("f4")}

    return with_columns(root, columns)


DESCRIBED = {"action[0:2]": "position", "action[2]": "gripper switch"}


def pulses(id, frame):
    return (frame == 20 + id) * 1.0 - (frame == 44 + id)


def test_pulses_are_in_a_copy_and_in_every_window_of_a_loader(tmp_path):
    root = with_gripper(tmp_path / "pulses", pulses)
    edits = tmp_path / "edits.json"
    edits.write_text(json.dumps({"robot": DESCRIBED, "episodes": {0: {"speed": [[5, 60, 3.5]]}}}))
    copy = rt.convert(root, tmp_path / "copy", "lerobot-v3", edits=edits, resample=7)
    for episode in rt.open_dataset(copy.path, episodes=[1, 2]):
        assert [command for command in episode.actions[:, 2] if command] == [1, -1]

    entry = {"path": root, "edits": edits, "episodes": [0]}
    run = {"datasets": [entry], "delta_timestamps": {"action": np.arange(25) / 30}}
    batch = next(iter(rt.build_dataloader(run | {"per_device_batch_size": 60})))
    is_early = batch["frame_index"] < 18
    assert is_early.sum() > 5
    for chunk in batch["action"][is_early]:
        assert [command for command in chunk[:, 2].tolist() if command] == [1, -1]


def test_a_lost_command_stops_a_copy_and_each_remedy_works(tmp_path):
    def flickering(id, frame):
        return (id == 1) & (frame % 2 == 1) & (frame > 10) & (frame < 50)

    root = with_gripper(tmp_path / "flicker", flickering)
    edits = tmp_path / "edits.json"
    edits.write_text(json.dumps({"robot": DESCRIBED}))
    with pytest.raises(rt.DataError, match=r"episode 1 cannot be re-timed: action\[2\]"):
        rt.convert(root, tmp_path / "copy", "lerobot-v3", edits=edits, resample=10)
    rt.convert(root, tmp_path / "faster", "lerobot-v3", edits=edits, resample=28)
    others = rt.open_dataset(root, edits=edits, exclude_episodes=[1])
    rt.convert(others, tmp_path / "without", "lerobot-v3", resample=10)
    with pytest.warns(rt.RetimeWarning, match="Skipped episode 1.*cannot be re-timed"):
        rt.convert(
            root, tmp_path / "skipped", "lerobot-v3", edits=edits, resample=10, skip_bad=True
        )

    edits.write_text(json.dumps({"robot": DESCRIBED, "episodes": {1: {"speed": [[0, 60, 3]]}}}))
    with pytest.raises(rt.DataError, match=r"episode 1 cannot be re-timed.*frames \[11, 50\]"):
        rt.compute_stats(rt.open_dataset(root, edits=edits))
    speeds = [[0, 11, 3], [11, 50, 1], [50, 60, 3]]
    edits.write_text(json.dumps({"robot": DESCRIBED, "episodes": {1: {"speed": speeds}}}))
    rt.compute_stats(rt.open_dataset(root, edits=edits))
