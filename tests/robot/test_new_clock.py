"""Values on a new clock keep their meaning."""

from itertools import groupby

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from retime_nb.dataset.windows import nearest
from retime_nb.files.errors import DataError
from retime_nb.robot.arrival import Retimed, require_arrival
from retime_nb.robot.resampling import Track, within_limits
from retime_nb.robot.rotations import from_quaternions, to_quaternions
from retime_nb.robot.values import Value

seeds = st.integers(0, 2**31)
kinds = st.sampled_from(["position", "velocity", "delta"])
steps = st.sampled_from([1, 1.25, 1.5, 2, 30 / 7, 3])
durations_of_a_row = st.sampled_from([0.1, 0.25, 1 / 3, 0.5, 0.9, 1, 2])
clocks = st.lists(durations_of_a_row, min_size=2, max_size=40)


def values_of(width, **facts):
    facts = {"grounds": "stated"} | facts
    return [
        Value(name=f"v{index}", column="action", index=index, **facts) for index in range(width)
    ]


def clock_of(durations):
    return np.append(0, np.cumsum(durations))


def on_clock(rows, durations, values, step=1):
    clock = clock_of(durations)
    return Track(rows, clock, values, step)(np.arange(0, clock[-1] - 1e-9, step))


def from_6d(rows):
    first, second = rows[:, :3], rows[:, 3:]
    return Rotation.from_matrix(np.stack([first, second, np.cross(first, second)], axis=1))


FORMS = {
    "axis-angle": (Rotation.as_rotvec, Rotation.from_rotvec),
    "euler": (lambda turns: turns.as_euler("xyz"), lambda rows: Rotation.from_euler("xyz", rows)),
    "quaternion": (Rotation.as_quat, Rotation.from_quat),
    "6d": (lambda turns: turns.as_matrix()[:, :2].reshape(-1, 6), from_6d),
}


def small_turns(seed, count):
    return Rotation.from_rotvec(np.random.default_rng(seed).normal(0, 0.08, (count, 3)))


@pytest.mark.parametrize("pitch", [-np.pi / 2, 0.3, np.pi / 2])
def test_euler_angles_are_found_even_at_a_pole(pitch):
    angles = np.array([[0.4, pitch, -1.1]])
    found = from_quaternions(to_quaternions(angles, "euler"), "euler")
    difference = Rotation.from_euler("xyz", found) * Rotation.from_euler("xyz", angles).inv()
    assert difference.magnitude() < 1e-6


@given(seeds, kinds, st.sampled_from([None, *FORMS]))
def test_a_clock_of_ones_changes_nothing(seed, kind, form):
    rows = FORMS[form or "euler"][0](small_turns(seed, 12))
    rows[5] *= -1 if form == "quaternion" else 1
    new = on_clock(rows, np.ones(12), values_of(rows.shape[1], kind=kind, rotation=form))
    assert np.allclose(new, rows, atol=0 if kind == "position" else 1e-12, rtol=0)


@given(seeds, clocks, steps, st.sampled_from(["position", "delta", "switch"]))
def test_a_guess_takes_the_nearest_row(seed, durations, step, kind):
    rows = np.random.default_rng(seed).normal(0, 1, (len(durations), 2))
    expected = on_clock(rows, durations, [], step)
    assert np.isin(expected, rows).all()
    for values in (values_of(2, kind=kind, grounds="guessed"), values_of(2, kind="other")):
        assert np.array_equal(on_clock(rows, durations, values, step), expected)


# Rates


@given(seeds, clocks, steps)
def test_rates_arrive_where_they_did(seed, durations, step):
    rows = np.random.default_rng(seed).normal(0, 1, (len(durations), 2))
    deltas = on_clock(rows, durations, values_of(2, kind="delta"), step)
    velocities = on_clock(rows, durations, values_of(2, kind="velocity"), step)
    assert np.allclose(deltas.sum(axis=0), rows.sum(axis=0))
    assert np.allclose(velocities.sum(axis=0) * step, rows.sum(axis=0))


@given(seeds, clocks, steps)
def test_deltas_in_whole_numbers_arrive_exactly(seed, durations, step):
    rows = np.random.default_rng(seed).integers(-2, 4, (len(durations), 2))
    new = on_clock(rows, durations, values_of(2, kind="delta"), step)
    assert new.dtype == rows.dtype and np.array_equal(new.sum(axis=0), rows.sum(axis=0))


@pytest.mark.parametrize("form", [None, "euler"])
@pytest.mark.parametrize("hole", [np.nan, np.inf])
def test_a_hole_spoils_only_the_step_that_spans_it(form, hole):
    rows = np.full((12, 3), 0.01)
    rows[4] = hole
    new = on_clock(rows, np.ones(12), values_of(3, kind="delta", rotation=form), step=2)
    assert np.isnan(new[2]).all() and np.allclose(np.delete(new, 2, axis=0), 0.02, atol=1e-3)


def in_turn(turns):
    total = Rotation.identity()
    for position in range(len(turns)):
        total = turns[position] * total
    return total


@given(seeds, clocks, steps, st.sampled_from(list(FORMS)))
def test_turns_compose(seed, durations, step, form):
    write, read = FORMS[form]
    turns = small_turns(seed, len(durations))
    values = values_of(write(turns).shape[1], kind="delta", rotation=form)
    new = on_clock(write(turns), durations, values, step)
    assert (in_turn(read(new)) * in_turn(turns).inv()).magnitude() < 1e-6


def test_turns_in_degrees_compose_and_added_ones_add():
    rows = small_turns(0, 12).as_rotvec()
    in_radians, in_degrees, added = (
        on_clock(rows * unit, np.ones(12), values_of(3, kind="delta", rotation="euler", **facts), 3)
        for unit, facts in [(1, {}), (180 / np.pi, {"degrees": True}), (1, {"added": True})]
    )
    assert np.allclose(in_degrees, np.degrees(in_radians))
    assert np.allclose(added, rows.reshape(4, 3, 3).sum(axis=1))
    assert not np.allclose(added, in_radians, atol=1e-3)


@given(seeds, clocks)
def test_rates_stay_within_their_limit(seed, durations):
    rows = np.random.default_rng(seed).normal(0, 0.5, (len(durations), 2)).clip(-1, 1)
    values = values_of(2, kind="delta", limit=1)
    new = on_clock(rows, within_limits(np.array(durations), rows, values), values)
    assert np.abs(new).max() <= 1 + 1e-9 and np.allclose(new.sum(axis=0), rows.sum(axis=0))


# Positions


@given(seeds, clocks)
def test_rotations_go_the_short_way(seed, durations):
    angle = 2.9 + 0.2 * np.arange(len(durations))
    clock = clock_of(durations)
    true = np.interp(np.arange(0, clock[-1] - 1e-9), clock[:-1], angle)

    wrapped = (angle[:, None] + np.pi) % (2 * np.pi) - np.pi
    new = on_clock(wrapped, durations, values_of(1, rotation="angle"))
    assert np.allclose(np.exp(1j * new[:, 0]), np.exp(1j * true)) and np.abs(new).max() <= np.pi

    signs = np.random.default_rng(seed).choice([-1, 1], (len(angle), 1))
    quaternions = Rotation.from_euler("z", angle[:, None]).as_quat() * signs
    new = on_clock(quaternions, durations, values_of(4, rotation="quaternion"))
    assert np.allclose(np.linalg.norm(new, axis=1), 1)
    errors = Rotation.from_quat(new) * Rotation.from_euler("z", -true[:, None])
    assert errors.magnitude().max() < 1e-3


def test_nothing_is_made_up_across_a_leap_a_hole_or_a_missing_quaternion():
    rows = np.array([[0], [1], [9], [np.nan], [10.0]])
    track = Track(rows, np.arange(6.0), values_of(1))
    assert track(np.array([0.25, 1.25, 2.25, 3.75])).ravel().tolist() == [0.25, 1, 9, 10]

    quaternions = np.array([[0, 0, 0, 0], [0, 0, 0, 0], [0.5, 0.5, 0.5, 0.5]])
    track = Track(quaternions, np.arange(4.0), values_of(4, rotation="quaternion"))
    assert np.array_equal(track(np.array([0.25, 1.25, 1.75])), quaternions)


# Switches


def commands_in(column):
    return [command for command, _ in groupby(column.ravel().tolist())]


@given(seeds, st.lists(durations_of_a_row, min_size=20, max_size=60), steps, st.floats(0, 1))
def test_no_command_is_skipped_on_any_grid(seed, durations, step, phase):
    rng = np.random.default_rng(seed)
    rows = np.zeros((len(durations), 1))
    rows[rng.choice(np.arange(1, len(rows)), 2, replace=False), 0] = 1, -1
    clock = clock_of(durations)
    assume(clock[-1] > 5 * step)
    times = np.arange(-phase * step, clock[-1] - 1e-6, step).clip(min=0)
    new = Track(rows, clock, values_of(1, kind="switch"), step)(times)
    assert commands_in(new) == commands_in(rows)


@given(st.integers(1, 29), st.integers(31, 59), steps)
def test_a_pulse_stays_one_row_at_a_lower_rate(closes, opens, step):
    rows = np.zeros((60, 1))
    rows[[closes, opens], 0] = 1, -1
    new = on_clock(rows, np.ones(60), values_of(1, kind="switch"), step)
    assert new[new != 0].tolist() == [1, -1]


@given(seeds, clocks, steps)
def test_rows_that_skip_no_command_are_the_nearest_ones(seed, durations, step):
    rows = (np.random.default_rng(seed).random((len(durations), 1)) < 0.15).cumsum(axis=0) % 2
    clock = clock_of(durations)
    nearest_rows = rows[nearest(clock[:-1], np.arange(0, clock[-1] - 1e-9, step))]
    assume(commands_in(nearest_rows) == commands_in(rows))
    assert np.array_equal(
        on_clock(rows, durations, values_of(1, kind="switch"), step), nearest_rows
    )


# Grippers that move gradually


@given(st.integers(2, 50), st.integers(1, 4), steps, st.floats(0, 1), st.sampled_from(["f4", "u1"]))
def test_a_quick_grasp_and_a_late_release_are_on_any_grid(start, frames, step, phase, dtype):
    opening = np.full((80, 1), 200, dtype)
    opening[start : start + frames] = opening[65:-1] = 20
    times = np.arange(-phase * step, 80 - 1e-6, step).clip(min=0)
    new = Track(opening, np.arange(81.0), values_of(1, gripper="stated"), step)(times)
    assert commands_in(new) == [200, 20, 200, 20, 200]


def test_a_gripper_that_only_jitters_is_left_to_its_rows():
    jitter = np.random.default_rng(0).normal(0, 1e-3, (90, 1))
    new = on_clock(jitter, np.ones(90), values_of(1, gripper="stated"), step=3)
    assert np.array_equal(new, jitter[::3])


# The check


def check(recorded, durations, new, values, step):
    retimed = Retimed(recorded, clock_of(durations), new, step)
    require_arrival(retimed, values, 100 + np.arange(len(recorded)), "episode 7")


@given(seeds, clocks, steps, st.sampled_from(["f2", "f4", "f8", "i2"]), kinds)
def test_rates_of_any_type_raise_no_false_alarm(seed, durations, step, dtype, kind):
    rows = np.random.default_rng(seed).normal(3, 20, (len(durations), 2)).astype(dtype)
    if rows.dtype.kind == "f":
        rows[seed % len(rows), 1] = np.nan
    values = values_of(2, kind=kind)
    check(rows, durations, on_clock(rows, durations, values, step), values, step)


@given(seeds, clocks, steps, st.sampled_from(list(FORMS)), st.sampled_from(["f4", "f8"]))
def test_composed_turns_pass_and_spoilt_ones_do_not(seed, durations, step, form, dtype):
    rows = FORMS[form][0](small_turns(seed, len(durations))).astype(dtype)
    values = values_of(rows.shape[1], kind="delta", rotation=form)
    new = on_clock(rows, durations, values, step)
    check(rows, durations, new, values, step)
    new[0, 1] += 0.01
    with pytest.raises(DataError, match="from its recorded pose"):
        check(rows, durations, new, values, step)


@given(seeds, steps, st.sampled_from([0.3, 1]), st.sampled_from([0, 0.03]))
def test_moves_of_any_size_raise_no_false_alarm(seed, step, duration, noise):
    rng = np.random.default_rng(seed)
    moments = np.cumsum(rng.integers(1, 12, 12) + np.tile([25, 0], 6))
    levels = np.repeat(rng.random(7), 2)[1:-1]
    opening = np.interp(range(moments[-1] + 1), moments, levels)[:, None]
    opening += rng.normal(0, noise, opening.shape)
    values, durations = values_of(1, gripper="stated"), np.full(len(opening), duration)
    assume(noise == 0 or abs(levels[-1] - levels[-2]) < 0.3)
    check(opening, durations, on_clock(opening, durations, values, step), values, step)


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"kind": "switch"}, r"changes 2 times, and on the new clock 0 times.*\[110, 111\]"),
        ({"gripper": "stated"}, r"grasps or releases.*\[109, 111\].*--resample a higher"),
        ({"gripper": "guessed"}, "name it in --gripper-dims"),
        ({"kind": "delta"}, "adds up to 1, and on the new clock, as float64, to 0"),
        ({"kind": "velocity"}, "adds up to 1,"),
    ],
)
def test_rows_that_are_merely_picked_are_refused(facts, words):
    pulse = np.eye(30)[:, [10]]
    with pytest.raises(DataError, match=rf"episode 7 cannot be re-timed: action\[0\].*{words}"):
        check(pulse, np.ones(30), pulse[::3], values_of(1, **facts), step=3)


def test_a_sum_that_its_type_cannot_hold_is_refused():
    rows, values = np.full((6, 1), 100, np.int8), values_of(1, kind="delta")
    with pytest.raises(DataError, match="as int8"):
        check(rows, np.ones(6), on_clock(rows, np.ones(6), values, 2), values, 2)


@pytest.mark.parametrize(
    ("form", "step", "words"),
    [("quaternion", [0.3, 0.1, 0, 1], "take out `quaternion`"), ("euler", [4, 0, 2], "`degrees`")],
)
def test_a_wrongly_described_rotation_is_refused(form, step, words):
    rows = np.tile(np.array(step, float), (8, 1))
    values = values_of(len(step), kind="delta", rotation=form)
    with pytest.raises(DataError, match=words):
        check(rows, np.ones(8), on_clock(rows, np.ones(8), values, 2), values, 2)
