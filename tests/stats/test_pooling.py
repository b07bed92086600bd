"""Merges, pooled statistics and runs refuse datasets whose values do not mean the same."""

import re
import shutil
from itertools import pairwise

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.demo.other_formats import example_droid
from retime_nb.stats.extents import extent_of, has_smaller_unit, is_displaced
from retime_nb.trainers import starvla_robots
from retime_nb.trainers.starvla_statistics import dataset_statistics

STATE = "observation.state"
JOINTS = ("pan", "lift", "elbow", "wrist", "gripper")
POSES = np.array([[0, -90, 90, 60], [60, 10, 15, 75], [10, -5, 30, 20], [0, -85, 80, 60]])
pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


def take(seed, poses=POSES):
    """An arm in degrees that visits some poses, and a gripper that closes from 1 to 0."""
    visited = poses + np.random.default_rng(seed).normal(0, 3, poses.shape)
    eased = (1 - np.cos(np.linspace(0, np.pi, 25)))[:, None] / 2
    arm = np.vstack([a + (b - a) * eased for a, b in pairwise(visited)])
    return np.c_[arm, np.repeat([1, 0, 1], 25)]


def late(rows):
    return rows[np.maximum(np.arange(len(rows)) - 1, 0)]


def positions(rows):
    return {"action": rows, STATE: late(rows)}


def deltas(rows):
    return {"action": np.c_[(rows - late(rows))[:, :4], rows[:, 4]], STATE: late(rows)}


def calibrated(joint, factor=1, offset=0):
    def columns(rows):
        rows[:, JOINTS.index(joint)] = factor * rows[:, JOINTS.index(joint)] + offset
        return positions(rows)

    return columns


def arm(root, columns=positions, fps=30, names=JOINTS, poses=POSES):
    episodes = [columns(take([number, *root.name.encode()], poses)) for number in range(5)]
    layout = Layout(fps, names=dict.fromkeys(episodes[0], names) if names else {})
    return write_lerobot_v3(root, [EpisodeArrays("stack", arrays) for arrays in episodes], layout)


def merge(roots, **more):
    return rt.convert(roots, roots[0].parent / "merged", "lerobot-v3", **more)


def measure(roots, **more):
    return rt.mixture_stats([rt.open_dataset(root) for root in roots], **more)


def train(roots, **more):
    run = {"datasets": roots, "normalize": {"action": "min_max"}, "num_workers": 0}
    return rt.build_dataloader(run | more)


def refusal(pool, roots, **more):
    with pytest.raises(rt.UsageError, match="pool-anyway") as caught:
        pool(roots, **more)
    return str(caught.value)


def named_in(message):
    return {joint for joint in JOINTS if f"({joint})" in message}


UNLIKE = {
    "offset": (calibrated("elbow", offset=90), {"elbow"}, "zero or direction"),
    "mirror": (calibrated("lift", -1), {"lift"}, "zero or direction"),
    "one value in radians": (calibrated("pan", np.pi / 180), {"pan"}, "unit"),
    "all in radians": (
        lambda rows: positions(np.c_[np.radians(rows[:, :4]), rows[:, 4]]),
        set(JOINTS[:4]),
        "unit",
    ),
    "gripper in percent": (calibrated("gripper", 100), {"gripper"}, "unit"),
    "gripper about zero": (calibrated("gripper", 2, -1), {"gripper"}, "range"),
    "gripper exchanged": (calibrated("gripper", -1, 1), {"gripper"}, "zero or direction"),
    "deltas": (deltas, set(JOINTS[:4]), "kind"),
}


@pytest.mark.parametrize("pool", [merge, measure, train])
@pytest.mark.parametrize("fault", UNLIKE)
def test_unlike_values_are_named_until_it_is_meant(tmp_path, pool, fault):
    columns, joints, what = UNLIKE[fault]
    roots = [arm(tmp_path / "new"), arm(tmp_path / "old", columns)]
    message = refusal(pool, roots)
    assert named_in(message) == joints
    assert re.search(f"another {what}. new has .*; old has ", message)
    assert not (tmp_path / "merged").exists()
    pool(roots, pool_anyway=True)


@pytest.mark.parametrize("pool", [merge, measure, train])
def test_another_task_of_the_same_robot_is_accepted(tmp_path, pool):
    elsewhere = np.array([[0, -90, 90, 60], [-70, -40, 120, 0], [-20, -60, 60, 30], POSES[-1]])
    pool([arm(tmp_path / "left"), arm(tmp_path / "right", poses=elsewhere)])


def test_a_value_that_rests_in_the_first_dataset_is_compared_among_the_others(tmp_path):
    changes = [calibrated("gripper", 0, 1), positions, calibrated("gripper", -1, 1)]
    roots = [arm(tmp_path / name, change) for name, change in zip("abc", changes, strict=True)]
    measure(roots[:2])
    assert re.search("b has .*; c has ", refusal(measure, roots))


def test_only_deltas_depend_on_the_frame_rate(tmp_path):
    measure([arm(tmp_path / "a"), arm(tmp_path / "b", fps=15)])
    roots = [arm(tmp_path / "fast", deltas), arm(tmp_path / "slow", deltas, fps=15)]
    assert "fast has deltas at 30 fps; slow has deltas at 15 fps" in refusal(measure, roots)
    assert merge(roots, resample=15).finished


@pytest.mark.parametrize("factor", [-1, 5])
def test_a_delta_of_another_sign_or_size_is_refused(tmp_path, factor):
    def scaled(rows):
        return deltas(rows) | {"action": deltas(rows)["action"] * [1, factor, 1, 1, 1]}

    message = refusal(measure, [arm(tmp_path / "a", deltas), arm(tmp_path / "b", scaled)])
    assert named_in(message) == {"lift"}
    assert re.search(
        f"a has .*lift move by 1 for .*; b has .*lift move by {1 / factor:g} for", message
    )


def test_the_lines_that_a_refusal_prints_confirm_a_guess(tmp_path):
    roots = [arm(tmp_path / name, lambda rows: {"action": rows}, names=None) for name in "ab"]
    message = refusal(merge, roots)
    assert "only a guess" in message
    lines = dict.fromkeys(line for line in message.splitlines() if line.startswith("  action"))
    (edits := tmp_path / "edits.yaml").write_text("\n".join(["robot:", *lines]))
    assert merge(roots, edits=[edits, edits]).finished


def test_the_commands_take_the_same_word(tmp_path, retime):
    roots = [arm(tmp_path / "new"), arm(tmp_path / "old", calibrated("elbow", offset=90))]
    commands = [["convert", *roots, tmp_path / to, "--to", to] for to in ("zarr", "lerobot-v2.1")]
    for command in [*commands, ["stats", *roots], ["stats", *roots, "--format", "openpi"]]:
        result = retime(*command)
        assert result.status == 2 and named_in(result.err) == {"elbow"}
        assert retime(*command, "--pool-anyway").status == 0
    assert retime("stats", *roots, "--embodiment", "new", "--embodiment", "old").status == 0
    config = tmp_path / "run.yaml"
    config.write_text(yaml.dump({"datasets": list(map(str, roots)), "pool_anyway": True}))
    assert retime("stats", "--config", config).status == 0


def test_values_are_compared_where_they_meet(tmp_path):
    def backwards(rows):
        return positions(rows[:, ::-1])

    def elbow_apart(rows):
        return positions(rows) | {"command": rows + np.array([0, 0, 90, 0, 0])}

    first = arm(tmp_path / "first")
    measure([first, arm(tmp_path / "backwards", backwards, names=JOINTS[::-1])])
    merge([first, tmp_path / "backwards"])
    shutil.rmtree(tmp_path / "merged")

    other = arm(tmp_path / "other", elbow_apart)
    mappings = [
        {"rename": {"other:command": "action"}, "drop": "other:action"},
        {"concat": {"other:action": "command"}, "drop": "other:command"},
    ]
    for mapping in mappings:
        assert named_in(refusal(merge, [first, other], **mapping)) == {"elbow"}
    commanded = rt.open_dataset(other, action_keys="command")
    assert named_in(refusal(merge, [first, commanded], drop="command")) == {"elbow"}
    assert merge([first, other], drop="command").finished


def test_a_curated_list_confirms_an_action_that_is_made_of_another_column(tmp_path):
    def with_unfollowed_command(rows):
        return positions(rows) | {"command": np.random.default_rng(0).normal(size=rows.shape)}

    roots = [arm(tmp_path / name, with_unfollowed_command) for name in "ab"]
    edits = [root.with_suffix(".yaml") for root in roots]
    for root, path in zip(roots, edits, strict=True):
        rt.curate(root).save(path)
    flags = {"edits": edits, "concat": {"action": "command"}}
    message = refusal(merge, roots, **flags)
    lines = dict.fromkeys(line for line in message.splitlines() if line.startswith("  command"))
    for path in edits:
        path.write_text(path.read_text().replace("robot:", "\n".join(["robot:", *lines])))
    assert merge(roots, **flags).finished


def test_starvlas_datasets_of_one_tag_are_compared(tmp_path):
    roots = [arm(tmp_path / "new"), arm(tmp_path / "old", calibrated("elbow", offset=90))]
    group = {"original_key": "action", "start": 0, "end": 5, "absolute": True, "dtype": "float32"}
    groups = {"action": {"action.arm": group}, "state": {}, "video": {}, "language": {}}
    robot = starvla_robots.Robot("arm", groups, {"action": [0]})

    def statistics(roots, **more):
        plan = rt.DrawPlan.from_config({"datasets": roots, "sample_format": "starvla"} | more)
        mixture = [starvla_robots.contents_of(robot, each) for each in plan.datasets.contents]
        return dataset_statistics(plan, [robot, robot], mixture, lambda parts, *_: parts[0])

    assert named_in(refusal(statistics, roots)) == {"elbow"}
    assert statistics(roots, pool_anyway=True)["arm"]["num_trajectories"] == 10


def test_a_presets_action_is_the_one_that_must_be_known(tmp_path):
    halves = [
        rt.open_dataset(example_droid(), name=name, episodes=episodes, action_type="velocity")
        for name, episodes in (("a", "0-3"), ("b", "4-7"))
    ]
    assert rt.convert(halves, tmp_path / "alike", "zarr", preset="droid").finished
    unlike = [halves[0], halves[1].options.model_copy(update={"action_type": "delta"})]
    with pytest.raises(rt.UsageError, match=r"action\[0\].*a has velocity.*b has delta"):
        rt.convert(unlike, tmp_path / "unlike", "zarr", preset="droid")


def test_datasets_without_an_action_are_compared_by_their_state(tmp_path):
    roots = [arm(tmp_path / name, lambda rows: {STATE: rows}) for name in "ab"]
    in_radians = arm(tmp_path / "c", lambda rows: {STATE: np.radians(rows)})
    assert "another unit" in refusal(merge, [roots[0], in_radians])
    assert merge(roots).episodes == 10


def test_a_merge_that_has_begun_goes_on(tmp_path):
    roots = [arm(tmp_path / "new"), arm(tmp_path / "old", calibrated("elbow", offset=90))]
    assert not merge(roots, pool_anyway=True, shard_count=2, shard_index=0).finished
    done = merge(roots)
    assert done.episodes == 10 and merge(roots) == done


def test_a_run_that_normalizes_nothing_only_goes_without_statistics(tmp_path):
    roots = [arm(tmp_path / "new"), arm(tmp_path / "old", calibrated("elbow", offset=90))]
    with pytest.warns(rt.RetimeWarning, match="is not written.*cannot share statistics"):
        train(roots, normalize={}, output_dir=tmp_path / "run")
    assert not (tmp_path / "run/dataset_statistics.json").exists()
    refusal(train, roots, output_dir=tmp_path / "run")


def test_a_run_of_a_release_that_compared_nothing_resumes(tmp_path):
    roots = [arm(tmp_path / "new"), arm(tmp_path / "old", calibrated("elbow", offset=90))]
    folder = tmp_path / "run"
    state = train(roots, pool_anyway=True, output_dir=folder).state_dict()
    stored = yaml.safe_load((folder / "retime_config.yaml").read_text())
    del stored["pool_anyway"]
    (folder / "retime_config.yaml").write_text(yaml.dump(stored))
    for _ in range(2):  # the first time writes the config anew
        train(roots, output_dir=folder).load_state_dict(state)
    refusal(train, roots, output_dir=folder, normalize={"action": "quantile"})


@given(st.integers(0, 99), st.integers(0, 3), st.floats(-3, 3), st.floats(-500, 500))
def test_a_verdict_does_not_depend_on_a_shared_unit_or_zero(seed, joint, exponent, zero):
    def extent(first_seed, factor=1, offset=0):
        numbers = [take(first_seed + number)[:, joint] * factor + offset for number in range(5)]
        return extent_of([10**exponent * (values + zero) for values in numbers])

    one, sibling, width = extent(seed), extent(seed + 5), 100 * 10**exponent
    assert not is_displaced(one, sibling, width) and not has_smaller_unit(one, sibling, width)
    shifted = extent(seed + 5, offset=120)
    assert is_displaced(one, shifted, width) and is_displaced(shifted, one, width)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"path": "cr5_tables_v21", "episodes": "0-19"}, {"episodes": "20-40"}),
        ({"path": "g1_small_v21", "episodes": "0-24"}, {"episodes": "25-49"}),
        ({"path": "g1_tables_v21", "episodes": "0"}, {"episodes": "1-19"}),
        ({"path": "gr1_v20", "episodes": "0-1"}, {"episodes": "2-4"}),
        ({"path": "bridge_rlds"}, {"split": "val"}),
        ({"path": "aloha_cube_human.hdf5"}, {"path": "aloha_insertion_human.hdf5"}),
    ],
)
def test_real_siblings_are_accepted(real, one, other):
    if one["path"].endswith(".hdf5"):
        one = one | {"state_keys": "obs.qpos"}
    datasets = [
        rt.open_dataset(**(options | {"path": real / options["path"], "name": name}))
        for name, options in (("one", one), ("other", one | other))
    ]
    rt.mixture_stats(datasets, images="none")
