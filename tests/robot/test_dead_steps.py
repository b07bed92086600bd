"""Which frames are dead, on simulated robots whose stops are known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import FPS, GRASP, LEAD_IN, PAUSE, TAIL, take

from retime_nb.robot.dead_steps import dead_frames
from retime_nb.robot.finding import robot_in
from retime_nb.robot.measures import encoder_counts
from retime_nb.robot.motion import Motion

seeds = st.integers(0, 2**31)
kinds = st.sampled_from(["position", "velocity", "delta"])


def dead_in_first(matrices, action_width, fps=FPS, **statements):
    robot = robot_in(matrices, action_width, fps, **statements)
    return dead_frames(Motion(robot, matrices[0]))


@settings(max_examples=25)
@given(seeds, kinds, st.booleans(), st.sampled_from([0, 1e-4, 1e-3]), st.sampled_from([FPS, None]))
def test_rests_are_dead_also_beside_a_grasp_and_work_is_not(seed, kind, steady, noise, fps):
    takes = [take(seed + n, kind, noise, steady=steady) for n in range(3)]
    is_dead = dead_in_first([recorded.matrix for recorded in takes], 6, fps)
    for rest in (LEAD_IN, PAUSE, TAIL):
        assert is_dead[rest[5] : rest[-2]].mean() > 0.95
    assert not is_dead[GRASP[7] : GRASP[15]].any() and is_dead[GRASP[18] : GRASP[-1]].mean() > 0.5
    assert is_dead[takes[0].travelling].mean() < (0.01 if steady else 0.08)


def keyboard(seed, frames=300):
    """Three axes and a gripper, moved by single key presses between stops of any length."""
    rng = np.random.default_rng(seed)
    presses = np.eye(4)[rng.integers(0, 4, frames)] * rng.choice([-1, 1, 1], (frames, 1))
    presses *= rng.random((frames, 1)) < 0.6
    presses[-1] = 0
    state = 1 + np.vstack([np.zeros(4), presses.cumsum(axis=0)]) * [0.01, 0.01, 0.01, 0.1]
    return np.hstack([state[1:], state[:-1]]), presses.any(axis=1)


@settings(max_examples=25)
@given(seeds)
def test_every_stop_of_a_keyboard_is_dead_and_no_press_is(seed):
    matrices, is_pressed = zip(*(keyboard(seed + n) for n in range(4)), strict=True)
    is_dead = dead_in_first(matrices, 4, fps=10, gripper_dims=["3"])
    end = np.flatnonzero(is_pressed[0])[-1] + 1
    assert np.array_equal(is_dead[:end], ~is_pressed[0][:end])
    assert not is_dead[end] and is_dead[end + 1 :].all()


@settings(max_examples=25)
@given(seeds, kinds, st.lists(st.integers(-10, 10), min_size=12, max_size=12))
def test_no_values_unit_matters(seed, kind, exponents):
    matrices = [take(seed + n, kind).matrix for n in range(3)]
    scaled = [matrix * 2.0 ** np.array(exponents) for matrix in matrices]
    assert np.array_equal(dead_in_first(scaled, 6), dead_in_first(matrices, 6))


@settings(max_examples=25)
@given(seeds, st.floats(0.01, 0.12))
def test_a_steady_creep_is_no_pause_at_any_speed(seed, share):
    joint = 1 + np.cumsum(np.repeat([0, 1, share, -1, 0], [30, 30, 150, 30, 30])) / 30
    matrix = joint[:, None] + np.random.default_rng(seed).normal(0, 5e-5, (270, 2))
    is_dead = dead_in_first([matrix], 1)
    assert is_dead[:25].all() and not is_dead[62:208].any()


@settings(max_examples=25)
@given(seeds, st.floats(0.001, 0.01))
def test_no_cut_makes_a_jump_however_slow_the_drift(seed, share):
    joint = 1 + np.cumsum(np.repeat([0, 1, share, -1, 0], [30, 30, 1500, 30, 30])) / 30
    matrix = joint[:, None] + np.random.default_rng(seed).normal(0, 1e-6, (len(joint), 2))
    assert np.abs(np.diff(joint[~dead_in_first([matrix], 1)])).max() < 2.01 / 30


def test_a_joint_that_is_constant_or_flickers_hides_no_pause():
    rng = np.random.default_rng(0)
    matrices = [take(n).matrix for n in range(6)]
    for matrix in matrices:
        matrix[:, [0, 6]] = 0.7
        matrix[:, [1, 7]] = 0.2 + 0.0015 * (rng.random((len(matrix), 2)) < 0.05)
    assert dead_in_first(matrices, 6)[PAUSE[8] : PAUSE[-3]].mean() > 0.9


def test_an_unused_rate_that_flickers_hides_no_pause():
    rng = np.random.default_rng(0)
    matrices = [take(n, "velocity").matrix for n in range(3)]
    for matrix in matrices:
        matrix[:, 4] = 0.001 * rng.choice([-1, 0, 0, 1], len(matrix))
        matrix[:, 10] = 1.5
    assert dead_in_first(matrices, 6, action_type="velocity")[PAUSE[8] : PAUSE[-3]].all()


def test_a_turn_in_radians_beside_millimetres_is_no_pause():
    matrices = [take(n).matrix for n in range(3)]
    for matrix in matrices:
        matrix[:, [0, 1, 2, 3, 6, 7, 8, 9]] *= 400
        turn = np.clip(np.arange(len(matrix)) - PAUSE.start, 0, 50) / 100
        matrix[:, [4, 10]] += turn[:, None]
    is_dead = dead_in_first(matrices, 6)
    assert not is_dead[PAUSE[2] : PAUSE[-2]].any() and is_dead[10:50].all()


@pytest.mark.parametrize("action_type", ["auto", "velocity"])
def test_a_steady_rate_that_the_arm_ignores_is_dead(action_type):
    """As in DROID, where the null-space term goes on while the operator has let go."""
    takes = [take(n, "velocity") for n in range(4)]
    for number, recorded in enumerate(takes):
        constant = np.random.default_rng(number).uniform(0.03, 0.12, 5)
        recorded.action[~recorded.travelling, :5] = constant
    is_dead = dead_in_first([recorded.matrix for recorded in takes], 6, action_type=action_type)
    assert is_dead[PAUSE[4] : PAUSE[-4]].all() and is_dead[: LEAD_IN[-4]].all()
    assert is_dead[takes[0].travelling].mean() < 0.03


@pytest.mark.parametrize("is_measured", [False, True])
def test_a_base_that_drives_while_the_arm_rests_is_not_dead(is_measured):
    matrices = []
    for recorded in map(take, range(3)):
        base = np.zeros((len(recorded.action), 1))
        base[5:50] = 0.1
        wheels = np.roll(base, 2) * is_measured
        matrices.append(np.hstack([recorded.action[:, :5], base, recorded.state, wheels]))
    is_dead = dead_in_first(matrices, 6, gripper_dims=["none"])
    assert not is_dead[5:50].any()
    assert is_dead[PAUSE[5] : PAUSE[-2]].all()


def test_a_gripper_that_nothing_measures_keeps_its_pause_and_no_other():
    is_dead = dead_in_first([take(n).matrix[:, :-1] for n in range(3)], 6, gripper_dims=["5"])
    assert not is_dead[GRASP].any() and is_dead[PAUSE[5] : PAUSE[-2]].all()


@pytest.mark.parametrize("values", [slice(0, 6), slice(6, 12), slice(0, 12)])
@pytest.mark.parametrize("rows", [1, 3, 12])
def test_zeros_before_the_first_true_row_go_with_the_lead_in(values, rows):
    matrices = [take(n).matrix for n in range(3)]
    for matrix in matrices:
        matrix[:rows, values] = 0
    motion = Motion(robot_in(matrices, 6, FPS), matrices[0])
    is_dead = dead_frames(motion)
    assert motion.corrupt_rows == rows and is_dead[: LEAD_IN[-1]].all()
    assert is_dead[take(0).travelling].mean() < 0.08


def test_a_first_command_that_the_robot_races_to_is_not_corrupt():
    matrices = [take(n).matrix for n in range(3)]
    matrices[0][:2, :5] -= 0.5
    matrices[0][:8, 6:11] -= np.interp(range(8), [2, 7], [0.5, 0])[:, None]
    assert Motion(robot_in(matrices, 6, FPS), matrices[0]).corrupt_rows == 0


def swaying(seed):
    rng = np.random.default_rng(seed)
    recorded = take(seed, noise=0)
    drift = rng.normal(0, 1.5e-4, (len(recorded.action) + 12, 7)).cumsum(axis=0)
    drift = drift[10:] + drift[5:-5] + drift[:-10]
    commands = np.column_stack([recorded.action[:, :5], np.ones((len(recorded.action), 2))])
    state = np.column_stack([recorded.state[:, :5], np.ones((len(recorded.action), 2))])
    return np.hstack([commands + drift[2:], state + drift[:-2]])


@settings(max_examples=10)
@given(seeds)
def test_a_swaying_robot_with_unused_joints_loses_its_lead_in_and_keeps_its_work(seed):
    is_dead = dead_in_first([swaying(seed + n) for n in range(8)], 7)
    assert is_dead[LEAD_IN].mean() > 0.8 and is_dead[PAUSE].mean() > 0.3
    assert is_dead[take(0).travelling].mean() < 0.08


@pytest.mark.parametrize("kind", ["position", "velocity"])
def test_a_slow_start_without_any_rest_is_no_sway(kind):
    speeds = np.linspace(0.1, 0.9, 100)[:, None] * [1, -2]
    places = 3 + speeds.cumsum(axis=0) / FPS
    matrix = np.hstack([places if kind == "position" else speeds, places])
    assert not dead_in_first([matrix], 2, action_type=kind).any()


def test_the_step_of_a_slow_steady_move_is_no_encoders_count():
    joint = np.interp(range(300), [0, 30, 270, 299], [1, 2, 2.5, 1])[:, None]
    assert encoder_counts([joint], spans=np.array([1.5])) == 0


def test_a_soft_arm_that_settles_after_its_deltas_is_dead_and_no_jump_is_made():
    deltas = np.repeat([0, 1.0, 0, -1, 0, 1, 0], 25)
    lagging = np.convolve(deltas, 0.15 * 0.85 ** np.arange(80))[: len(deltas)]
    place = np.cumsum(lagging) - lagging
    is_dead = dead_in_first([np.column_stack([deltas, place])], 1, 20, action_type="delta")
    assert is_dead[63:75].all() and not is_dead[25:58].any()
    assert np.abs(np.diff(place[~is_dead])).max() < 1.25


def test_the_tremor_of_a_hand_on_a_leader_arm_is_dead():
    matrices = [take(n, noise=0).matrix for n in range(3)]
    matrices[0][PAUSE, :5] += 0.002 * np.sin(np.arange(len(PAUSE)))[:, None]
    assert dead_in_first(matrices, 6)[PAUSE[12] : PAUSE[-10]].all()
