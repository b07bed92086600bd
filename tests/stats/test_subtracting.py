"""The arithmetic of relative actions, against scipy's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import retime_nb as rt
from retime_nb.stats.pair_checks import InStep, jumping_dims, recorded_angle
from retime_nb.stats.subtracting import Angle, Relation, Turn

FORMS = {
    "xyzw": (Turn("quaternion", [3, 0, 1, 2]), lambda turns: turns.as_quat(canonical=True)),
    "wxyz": (
        Turn("quaternion", [0, 1, 2, 3]),
        lambda turns: turns.as_quat(canonical=True)[:, [3, 0, 1, 2]],
    ),
    "radians": (Turn("axis-angle", [0, 1, 2]), lambda turns: turns.as_rotvec()),
    "degrees": (Turn("axis-angle", [0, 1, 2], True), lambda turns: turns.as_rotvec(degrees=True)),
    "6d": (Turn("6d", list(range(6))), lambda turns: turns.as_matrix()[:, :2].reshape(-1, 6)),
}
SEEDS = st.integers(0, 999)


def transform_of(width, angles=(), turns=()):
    dims = list(range(width))
    return rt.Transform(relations={"a": Relation("s", dims, dims, tuple(angles), tuple(turns))})


def random_turns(count, seed):
    return Rotation.from_quat(np.random.default_rng(seed).normal(size=(count, 4)))


@given(st.sampled_from(list(FORMS)), st.booleans(), SEEDS)
def test_a_rotation_is_the_turn_from_the_state_about_the_fixed_axes(form, as_tensor, seed):
    turn, written = FORMS[form]
    turn = Turn(turn.form, turn.dims, turn.degrees, side=[1, 0, 0, 0])
    actions = random_turns(12, seed)
    states = random_turns(3, seed + 1000)
    wanted = written(actions * states[np.repeat(np.arange(3), 4)].inv()).reshape(3, 4, -1)
    values = {"a": written(actions).reshape(3, 4, -1), "s": written(states)}
    if turn.form == "quaternion":
        values["s"][1] *= -1
    if as_tensor:
        values = {key: torch.tensor(array) for key, array in values.items()}

    transform = transform_of(len(turn.dims), turns=[turn])
    sample = transform(values)
    assert type(sample["a"]) is type(values["a"])
    np.testing.assert_allclose(sample["a"], wanted, atol=1e-7)
    np.testing.assert_allclose(transform.inverse(sample)["a"], values["a"], atol=1e-7)


@given(st.sampled_from(["xyzw", "6d"]), SEEDS)
def test_an_unknown_order_still_gives_the_angle_and_the_way_back(form, seed):
    """A quaternion with w last is read with w first, and a matrix's columns as its rows."""
    states = random_turns(5, seed)
    small = Rotation.from_rotvec(np.random.default_rng(seed).normal(0, 0.1, (5, 3)))
    _, written = FORMS[form]
    turn, _ = FORMS["wxyz" if form == "xyzw" else form]
    poses = {"a": small * states, "s": states}
    values = {key: written(pose.inv() if form == "6d" else pose) for key, pose in poses.items()}

    transform = transform_of(len(turn.dims), turns=[turn])
    sample = transform(values)
    np.testing.assert_allclose(turn.angles(sample["a"]), small.magnitude(), atol=1e-7)
    undone = transform.inverse(sample)["a"]
    signs = np.sign((undone * values["a"]).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(undone * signs, values["a"], atol=1e-7)


@given(st.sampled_from([360, 2 * np.pi]), st.sampled_from([-0.5, 0]), st.booleans(), SEEDS)
def test_an_angle_goes_the_short_way_and_comes_back_in_its_range(period, start, as_tensor, seed):
    rng = np.random.default_rng(seed)
    state = rng.uniform(start, start + 1, (50, 1)) * period
    step = rng.uniform(-0.49, 0.49, (50, 1)) * period
    action = (state + step - start * period) % period + start * period
    values = {"a": torch.tensor(action) if as_tensor else action, "s": state}

    transform = transform_of(1, [recorded_angle(0, period, action)])
    sample = transform(values)
    np.testing.assert_allclose(sample["a"], step, atol=1e-9)
    np.testing.assert_allclose(transform.inverse(sample)["a"], action, atol=1e-9)


@pytest.mark.parametrize("command", [np.pi, -np.pi, 0, 2 * np.pi])
def test_a_command_at_the_end_of_its_range_stays_there_in_single_precision(command):
    action = np.full((500, 1), command, np.float32)
    state = command + np.random.default_rng(0).normal(0, 0.05, (500, 1))
    state = ((state + np.pi) % (2 * np.pi) - np.pi).astype(np.float32)
    transform = transform_of(1, [recorded_angle(0, 2 * np.pi, action)])
    undone = transform.inverse(transform({"a": action, "s": state}))["a"]
    np.testing.assert_allclose(undone, action, atol=1e-5)


@pytest.mark.parametrize("form", ["wxyz", "6d", "radians"])
def test_what_a_policy_predicts_becomes_a_rotation(form):
    turn, written = FORMS[form]
    state = written(random_turns(1, 0))[0]
    predicted = torch.zeros(2, len(turn.dims), dtype=torch.bfloat16, requires_grad=True)
    transform = transform_of(len(turn.dims), turns=[turn])
    command = transform.inverse({"a": predicted}, {"s": state.tolist()})["a"]
    np.testing.assert_allclose(command.detach(), [state, state], atol=1e-6)


def test_a_row_that_is_not_finite_stays_so():
    turn, _ = FORMS["wxyz"]
    sample = transform_of(4, turns=[turn])({"a": [[np.nan, 0, 0, 1]], "s": [1, 0, 0, 0]})
    assert np.isnan(sample["a"]).all()


@pytest.mark.parametrize("form", list(FORMS))
def test_only_a_change_of_sign_is_a_jump(form):
    turn, written = FORMS[form]
    (relation,) = transform_of(len(turn.dims), turns=[turn]).relations.values()
    turns = Rotation.from_euler("x", [[100], [120], [179], [181]], degrees=True)
    values = written(turns)
    assert not jumping_dims(relation, InStep(values[1:2], values[:1]))
    assert bool(jumping_dims(relation, InStep(values[3:], values[2:3]))) == (form != "6d")


def test_angles_that_do_not_wrap_are_subtracted_to_the_last_bit():
    action, state = np.random.default_rng(0).uniform(-1, 1, (2, 100, 1)).astype(np.float32)
    sample = transform_of(1, [Angle(0, 2 * np.pi)])({"a": action, "s": state})
    assert np.array_equal(sample["a"], action - state)
