"""What a robot's values are found to be, on what grounds, and how a person corrects that."""

import h5py
import numpy as np
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from robots import FPS, Take, take, written
from scipy.spatial.transform import Rotation

import retime_nb as rt
from retime_nb.edits.described import robot_of
from retime_nb.robot.dead_steps import dead_frames
from retime_nb.robot.description import Description, lines_of, parse_description
from retime_nb.robot.finding import robot_in
from retime_nb.robot.grasps import gripper_moves
from retime_nb.robot.meanings import Meaning
from retime_nb.robot.motion import Motion
from retime_nb.robot.robot import Robot

seeds = st.integers(0, 2**31)
kinds = st.sampled_from(["position", "velocity", "delta"])


def facts(values):
    return [(value.kind, value.grounds) for value in values]


def grippers(values):
    return [position for position, value in enumerate(values) if value.gripper]


@settings(max_examples=20)
@given(seeds, kinds, st.booleans(), st.sampled_from([0, 1e-4, 2e-3]), st.sampled_from([1, 57.3]))
def test_kind_gripper_and_lag_are_found(seed, kind, steady, noise, unit):
    takes = [take(seed + n, kind, noise, steady=steady) for n in range(3)]
    robot = robot_in([recorded.matrix * unit for recorded in takes], 6, FPS)
    assert facts(robot.action) == [(kind, "verified")] * 5 + [("position", "verified")]
    assert grippers(robot.values) == [5, 11] and robot.lag == 2 + (kind == "position")
    assert len(Motion(robot, takes[0].matrix * unit).grasps) == 2


@pytest.mark.parametrize("kind", ["position", "delta"])
def test_without_a_state_the_kind_is_a_guess(kind):
    actions = [take(n, kind, steady=True).action for n in range(3)]
    robot = robot_in(actions, 6, FPS)
    assert robot.action[0].is_rate == (kind == "delta")
    assert all(value.is_guessed for value in robot.action)
    stated = robot_in(actions, 6, FPS, action_type=kind, gripper_dims=["5"])
    assert facts(stated.action) == [(kind, "stated")] * 5 + [("position", "stated")]


def test_a_copy_of_the_commands_does_not_make_deltas_positions(tmp_path):
    takes = [take(n, "delta", steady=True) for n in range(3)]
    copied = robot_in([np.hstack([recorded.action] * 2) for recorded in takes], 6, FPS)
    assert facts(copied.action[:5]) == [("rate", "guessed")] * 5

    with h5py.File(tmp_path / "lab.hdf5", "w") as file:  # as Isaac Lab records it
        for number, recorded in enumerate(takes):
            file[f"data/demo_{number}/actions"] = recorded.action
            file[f"data/demo_{number}/obs/actions"] = recorded.action
            file[f"data/demo_{number}/obs/eef_pos"] = recorded.state
    robot = robot_of(rt.open_dataset(tmp_path / "lab.hdf5", fps=FPS))
    assert facts(robot.action[:5]) == [("delta", "verified")] * 5


def test_a_name_that_the_state_contradicts_is_not_believed(tmp_path):
    names = [*(f"{axis}_pos" for axis in "abcde"), "gripper"]
    path = written(tmp_path / "d", [take(n, "delta") for n in range(3)], names)
    assert facts(robot_of(rt.open_dataset(path)).action[:5]) == [("delta", "guessed")] * 5


def test_an_unnamed_base_velocity_is_not_verified_by_its_measured_twin():
    matrices = []
    for recorded in map(take, range(3)):
        base = np.zeros((len(recorded.action), 1))
        base[5:50] = 0.1
        matrices.append(np.hstack([recorded.action, base, recorded.state, np.roll(base, 2)]))
    robot = robot_in(matrices, 7, FPS, gripper_dims=["5"])
    assert facts(robot.action[4:]) == [
        ("position", "verified"),
        ("position", "stated"),
        ("rate", "guessed"),
    ]


def test_what_a_closed_gripper_carries_does_not_make_it_a_rate():
    matrices = []
    for recorded in (take(n, "delta") for n in range(3)):
        is_closed = recorded.action[:, 5:].round()
        cube = np.cumsum(is_closed * np.abs(recorded.action[:, :1]), axis=0)
        matrices.append(np.hstack([recorded.action[:, :3], is_closed, recorded.state[:, :3], cube]))
    gripper = robot_in(matrices, 4, FPS).action[3]
    assert (gripper.kind, gripper.grounds, gripper.gripper) == ("switch", "guessed", "guessed")


def test_two_unnamed_arms_have_two_grippers():
    pairs = [(take(n), take(n + 9)) for n in range(3)]
    matrices = [np.hstack([a.action, b.action[::-1], a.state, b.state[::-1]]) for a, b in pairs]
    assert grippers(robot_in(matrices, 12, FPS).values) == [5, 11, 17, 23]


@settings(max_examples=20)
@given(seeds, st.sampled_from([0.01, 0.3]))
def test_a_quaternion_is_told_from_joints_whose_length_happens_to_be_one(seed, size):
    rng = np.random.default_rng(seed)
    walk = size * rng.normal(0, 0.1, (100, 3)).cumsum(axis=0)
    turns = (Rotation.from_rotvec(walk) * Rotation.random(random_state=seed)).as_quat()
    joints = 0.5 + rng.normal(0, 3e-4, (100, 4))
    matrix = np.hstack([joints, walk + 3, turns]).astype("f4").astype(float)
    forms = [value.rotation for value in robot_in([matrix], 11, FPS).action]
    assert forms == [None] * 7 + ["quaternion"] * 4


@example([(0, 0, 0, 0)], 1, None)
@example([(0, 0, 0, last) for last in (0, 0, 0, 0, 0, 1e-30, 0.5, 0, 0, 0.5)], 4, None)
@given(
    st.lists(st.tuples(*[st.sampled_from([0, 1, -3, 0.5, 1e-30, 1e30])] * 4), min_size=1),
    st.integers(1, 4),
    st.sampled_from([None, 0.5, 10, 1000]),
)
@pytest.mark.filterwarnings("error")
def test_any_numbers_give_a_robot(rows, width, fps):
    matrix = np.array(rows, float)
    robot = Robot.parse(robot_in([matrix], width, fps).model_dump(mode="json"))
    assert dead_frames(Motion(robot, matrix)).shape == (len(rows),)
    assert parse_description(robot.description.as_mapping()) == robot.description


@pytest.mark.parametrize(
    ("name", "kind", "expected_grippers", "moves"),
    [
        ("cr5_tables_v21", "velocity", [6], 2),
        ("g1_tables_v21", "position", [*range(14, 26)], 3),
        ("so101_broken_v30", "position", [5], 3),
        ("aloha_cube_human.hdf5", "position", [6, 13], 5),
        ("pusht_small.zarr", "position", [], 0),
        ("bridge_rlds", "delta", [6], 1),
        ("robosuite_hdf5/stack.hdf5", "delta", [6], 2),
        ("robosuite_hdf5/wipe.hdf5", "delta", [], 0),
    ],
)
def test_real_robots(real, name, kind, expected_grippers, moves):
    dataset = rt.open_dataset(real / name)
    robot = robot_of(dataset)
    assert {value.kind for value in robot.action if not value.gripper} == {kind}
    assert not any(value.is_guessed for value in robot.action)
    assert grippers(robot.action) == expected_grippers
    assert np.median([len(Motion.of(episode, robot).grasps) for episode in dataset]) == moves


@pytest.mark.parametrize(("prefix", "kind"), [("delta_", "delta"), ("", "position")])
def test_real_rotations(real, prefix, kind):
    keys = f"action.{prefix}eef_position,action.{prefix}eef_quaternion,action.gripper_close"
    state = "state.eef_position,state.eef_rotation,state.eef_quaternion"
    robot = robot_of(
        rt.open_dataset(real / "franka_tables_v21", action_keys=keys, state_keys=state)
    )
    assert {(value.kind, value.rotation) for value in robot.action[3:7]} == {(kind, "quaternion")}
    assert not robot.action[3].is_guessed and robot.state[3].period == 2 * np.pi


def test_a_sensor_that_drops_out_is_bridged(tmp_path):
    takes = [take(n) for n in range(2)]
    takes[0].state[70:75, 1] = takes[1].state[:, 2] = np.nan
    cache = rt.score(written(tmp_path / "d", takes), tmp_path / "c", method="idle")
    assert not cache.failures and set(range(66, 100)) <= set(cache["d", 0].keep_indices)


# Grasps


@given(seeds, st.sampled_from([1, 6, 25]), st.sampled_from([0, 0.02, 0.06]))
def test_each_opening_and_closing_is_one_move(seed, ramp, noise):
    edges = [frame + side * ramp / 2 - 0.5 for frame in (50, 130, 200) for side in (-1, 1)]
    signal = np.interp(range(260), edges, [0, 1, 1, 0, 0, 1])
    found = gripper_moves(signal + np.random.default_rng(seed).normal(0, noise, 260), 6 * noise)
    assert len(found) == 3 and np.abs(found[:, 1] - [50, 130, 200]).max() <= ramp // 4 + 1


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_every_flip_of_a_switch_is_a_move(flips):
    values = np.array(flips, float)
    assert gripper_moves(values)[:, 1].tolist() == (np.flatnonzero(np.diff(values)) + 1).tolist()


# The description

grounds = st.sampled_from(["stated", "verified", "guessed"])
meanings = st.builds(
    Meaning,
    kind=st.sampled_from(["position", "velocity", "delta", "rate", "switch", "other"]),
    grounds=grounds,
    gripper=st.none() | grounds,
    rotation=st.sampled_from([None, "angle", "euler", "axis-angle", "quaternion", "6d"]),
    degrees=st.booleans(),
    added=st.booleans(),
    limit=st.sampled_from([0, 1, 0.05, 1e-5]),
)


@given(
    st.sampled_from(["action", "obs.q pos", "a[b]", "#x: y", "é"]), st.lists(meanings, max_size=6)
)
def test_any_description_survives_its_file(tmp_path, column, of_values):
    lines = lines_of(((column, index), meaning) for index, meaning in enumerate(of_values))
    description = Description(action_keys=["action"], state_keys=[], lines=lines)
    for name in ("edits.yaml", "edits.json"):
        rt.EditList(robot=description).save(tmp_path / name)
        assert rt.open_edits(tmp_path / name).robot == description


@pytest.fixture
def blind(tmp_path):
    """Deltas and a gripper, with no names and a state that shows nothing."""
    actions = [take(n, "delta").action for n in range(3)]
    return written(tmp_path / "blind", [Take(a, np.zeros((len(a), 1)), None) for a in actions])


@pytest.mark.parametrize("advice", ["lines", "options", "deleting"])
def test_a_guess_is_refused_and_each_advice_works(blind, tmp_path, retime, advice):
    path = tmp_path / "edits.yaml"
    call = ["convert", blind, tmp_path / "slow", "--to", "zarr", "--resample", 15]
    refused = retime(*call)
    assert refused.status == 2 and not (tmp_path / "slow").exists()
    if advice == "options":
        assert "--action-type delta (or velocity) --gripper-dims 5;" in refused.err
        call += ["--action-type", "delta", "--gripper-dims", 5]
    elif advice == "lines":
        lines = [line for line in refused.err.splitlines() if line.startswith("  ")]
        path.write_text("\n".join(["robot:", *lines]))
        call += ["--edits", path]
    else:
        assert "delete its `(guessed)`" in retime("curate", blind, "-o", path).out
        path.write_text(
            path.read_text().replace("rate (guessed)", "delta").replace(" (guessed)", "")
        )
        call += ["--edits", path]
    assert retime(*call).status == 0
    before, after = (
        rt.open_dataset(root).episode(0).actions for root in (blind, tmp_path / "slow")
    )
    assert np.allclose(after[:, :5].sum(axis=0), before[:, :5].sum(axis=0), atol=0.01)


@pytest.mark.parametrize("how", ["command", "shards", "python"])
def test_a_corrected_line_survives_curating_again(blind, tmp_path, retime, how):
    path = tmp_path / "edits.yaml"
    retime("curate", blind, "-o", path)
    path.write_text(path.read_text().replace("rate (guessed)", "Velocity"))
    if how == "python":
        rt.curate(blind).save(path)
    else:
        more = ["--work-dir", tmp_path / "work"] if how == "shards" else []
        assert retime("curate", blind, "-o", path, *more).status == 0
    assert yaml.safe_load(path.read_text())["robot"]["action[0:5]"] == "velocity (stated)"
    assert robot_of(rt.open_dataset(blind, edits=path)).action[0].kind == "velocity"
    overruled = rt.open_dataset(blind, edits=path, action_type="delta")
    assert robot_of(overruled).action[0].kind == "delta"


def test_another_datasets_description_is_not_taken_over(blind, tmp_path, retime):
    path = tmp_path / "edits.yaml"
    retime("curate", blind, "-o", path, "--action-type", "delta")
    assert (
        retime("curate", written(tmp_path / "d", list(map(take, range(3)))), "-o", path).status == 0
    )
    assert yaml.safe_load(path.read_text())["robot"]["action[0:5]"] == "position (verified)"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("action[9]: delta", r"line for action\[9\]"),
        ("actoin[0]: delta", r"are action\[0:6\]"),
        ("action[0-4]: delta", r"as action\[0:6\]"),
        ("action[0]: detla", "detla"),
        ("action[0]: [delta]", "Expected words"),
    ],
)
def test_a_mistaken_line_is_named(blind, tmp_path, line, words):
    (tmp_path / "edits.yaml").write_text(f"robot:\n  {line}")
    with pytest.raises(rt.UsageError, match=words):
        robot_of(rt.open_dataset(blind, edits=tmp_path / "edits.yaml"))
