"""Which frames `--pace even` and `--speed` hurry, and which keep their pace."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import FPS, GRASP, LEAD_IN, PAUSE, take, written

import retime_nb as rt
from retime_nb.curation.pace import (
    SHORTEST,
    durations_of,
    excess,
    fit_pacing,
    gripping,
    pushing,
)
from retime_nb.robot.dead_steps import dead_frames
from retime_nb.robot.finding import robot_in
from retime_nb.robot.motion import Motion

NAMES = ["pan", "lift", "elbow", "flex", "roll", "gripper"]
CLOSING = GRASP[7:15]  # the frames in which a take's gripper is told to close
FRAMES = np.arange(300)
SLOW_ARM = np.interp(FRAMES, [0, 30, 270, 290], [0, 1, 2.5, 1.5]) + 1e-5 * np.sin(FRAMES**2)

pytestmark = pytest.mark.filterwarnings("ignore:At their top")


def motion_of(action, state, fps=FPS, **statements):
    matrix = np.column_stack([*action, *state])
    return Motion(robot_in([matrix], len(action), fps, **statements), matrix)


def paced(motion, speed):
    """The durations of an episode under its own pace, with 0 where it is cut."""
    is_cut = dead_frames(motion)
    durations = durations_of(motion, fit_pacing([motion], 1, speed), is_cut, np.zeros_like(is_cut))
    return np.where(is_cut, 0, durations)


@pytest.mark.parametrize("kind", ["position", "velocity", "delta"])
def test_an_even_pace_is_never_faster_than_the_recordings(tmp_path, kind):
    takes = [take(n, kind) for n in range(3)]
    path = written(tmp_path / "d", takes, NAMES)
    edits = rt.curate(path, pace="even")
    edits.save(listed := tmp_path / "edits.yaml")
    durations = rt.open_edits(listed)[0].durations
    assert (durations[CLOSING] == 1).all() and edits.chunk_length(100) < 90

    rt.convert(path, tmp_path / "clean", "zarr", edits=listed)
    new = rt.open_dataset(tmp_path / "clean").episode(0)["observation.state"][:, :5]
    steps = np.vstack([np.diff(recording.state[:, :5], axis=0) for recording in takes])
    assert abs(len(new) - durations.sum()) <= 1
    # Under rates, the last row begins the last step, and the arm's settling after it is cut.
    tolerance = 0.01 if kind == "position" else np.abs(steps).max()
    assert np.allclose(new[-1], takes[0].state[-1, :5], atol=tolerance)
    assert (np.abs(np.diff(new, axis=0)).max(axis=0) < 1.1 * np.abs(steps).max(axis=0)).all()


def test_a_speed_is_reached_or_said_to_be_missed(tmp_path, retime):
    takes = [take(n, lag=8) for n in range(6)]
    path = written(tmp_path / "d", takes, NAMES)
    done = retime("curate", path, "-o", tmp_path / "edits.yaml", "--speed", 3, "--json")
    totals = json.loads(done.out)
    assert totals["frames"] / totals["frames_after"] == pytest.approx(3, rel=0.02)
    assert "times the recorded ones" in done.err and "reaches only" not in done.err
    with pytest.warns(rt.RetimeWarning) as caught:
        edits = rt.curate(path, speed=10)
    assert "--speed 10 reaches only" in str(caught[0].message)
    assert (edits[0].durations[CLOSING] == 1).all()
    assert retime("curate", path, "--speed", 2, "--pace", "recorded").status == 2


def test_waiting_and_pushing_keep_their_pace(tmp_path):
    takes = [take(n) for n in range(3)]
    pushed = range(PAUSE.stop + 2, PAUSE.stop + 20)
    for recording in takes:
        rows = np.arange(len(recording.state))[:, None]
        things = np.clip(rows - [PAUSE.start, pushed.start], 0, [len(PAUSE) - 5, len(pushed)]) / 200
        recording.state = np.hstack([recording.state, things])
    durations = rt.curate(written(tmp_path / "d", takes), pace="even")[0].durations
    assert (durations[PAUSE[5] : PAUSE[-8]] == 1).all() and (durations[pushed] == 1).all()
    assert 0 < durations[LEAD_IN.stop + 2] < 0.5


@pytest.mark.parametrize("closing_frames", [3, 12, 24])
def test_a_command_keeps_its_lead_until_the_fingers_have_closed(closing_frames):
    fingers = np.interp(FRAMES, [152, 152 + closing_frames], [0.08, 0.02])
    motion = motion_of([SLOW_ARM, FRAMES >= 150], [SLOW_ARM, fingers], gripper_dims=["1"])
    durations = paced(motion, speed=2)
    assert (durations[149 : 153 + closing_frames] == 1).all()
    assert 0 < durations[146] < 0.5 and 0 < durations[162 + closing_frames] < 0.5


def test_fingers_that_yield_slowly_to_their_load_hold_nothing_back():
    told = (FRAMES >= 60) & (FRAMES < 250)
    fingers = np.interp(FRAMES, [61, 66, 251, 256], [0.08, 0.03, 0.045, 0.08])
    motion = motion_of([SLOW_ARM, told], [SLOW_ARM, fingers], gripper_dims=["1"])
    assert gripping(motion)[60:66].all() and not gripping(motion)[75:245].any()


def test_an_unmeasured_gripper_keeps_the_pause_in_which_it_may_close():
    arm = np.interp(FRAMES, [0, 100, 130, 300], [0, 1, 1, 0])
    motion = motion_of([arm, FRAMES >= 145], [arm], gripper_dims=["1"])
    durations = paced(motion, speed=2)
    assert (durations[103:128] == 1).all() and 0 < durations[165] < 0.7


def test_an_object_that_is_carried_past_a_stop_is_not_pushed():
    arm = np.interp(FRAMES, [0, 100, 110, 170, 200, 300], [0, 1, 1, 0.5, 0.5, 0])
    cube = np.where(FRAMES < 110, 1, arm)
    for told, is_pushed in [(FRAMES >= 105, False), (FRAMES >= 10, True)]:
        motion = motion_of([arm, told], [arm, cube], gripper_dims=["1"])
        assert (pushing(motion)[[140, 250]] == is_pushed).all()


def test_a_lone_key_press_is_not_hurried_once_its_stops_are_cut():
    presses = np.tile([1, 1, 1, 1, 1, 1, 0, 0, 1, 0, 0, 0], 10) * np.repeat([1, -1], 60)
    place = np.cumsum([0, *presses]) / 100
    durations = paced(motion_of([place[1:]], [place[:-1]], fps=10), speed=None)
    assert not durations[6:8].any() and durations[[8, 20, 32]] == pytest.approx(1)


def test_a_rate_stays_within_its_limit():
    velocity = np.interp(FRAMES, [10, 30, 100, 150, 250, 290], [0, 0.9, 0.5, -0.9, -0.5, 0])
    motion = motion_of([velocity], [np.cumsum(velocity) - velocity], action_type="velocity")
    limited = motion.robot.but(action=(motion.robot.action[0].but(limit=1),))
    moving = np.flatnonzero(np.abs(velocity) > 0.4)
    needed = np.abs(velocity[moving])
    assert (paced(motion, speed=3)[moving] < needed).any()
    assert (paced(Motion(limited, motion.matrix), speed=3)[moving] >= needed).all()


@pytest.mark.parametrize("length", [1, 2, 40])
def test_an_episode_without_motion_has_a_pace(length):
    recorded = take(0)
    motion = Motion(robot_in([recorded.matrix], 6, FPS), recorded.matrix[:length])
    pacing = fit_pacing([motion], 1, 2)
    is_cut = np.ones(length, bool)
    assert (durations_of(motion, pacing, is_cut, ~is_cut) == 1).all()
    assert np.isfinite(excess([motion], pacing, 1)).all()


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 99),
    kind=st.sampled_from(["position", "velocity", "delta"]),
    speed=st.floats(1, 6),
    unit=st.sampled_from([0.01, 57.3]),
)
def test_a_pace_is_bounded_and_does_not_depend_on_the_unit(seed, kind, speed, unit):
    recorded = take(seed, kind)
    units = [unit] * 5 + [1]
    motion = motion_of(recorded.action.T, recorded.state.T, gripper_dims=["5"])
    other = motion_of((recorded.action * units).T, (recorded.state * units).T, gripper_dims=["5"])
    durations = paced(motion, speed)
    kept = durations[durations > 0]
    assert kept.min() >= SHORTEST and kept.max() <= 1 and (durations[CLOSING] == 1).all()
    assert np.allclose(paced(other, speed), durations, atol=0.02)
