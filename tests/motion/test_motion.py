"""The robot's profile, its pauses and grippers, and values on a new clock."""

import h5py
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from robots import FPS, GRASP, LEAD_IN, PAUSE, TAIL, take, written
from scipy.spatial.transform import Rotation

import retime_nb as rt
from retime_nb.motion.fitting import fit_profile, profile_of
from retime_nb.motion.grippers import gripper_events, working_frames
from retime_nb.motion.paths import Motion, events_of
from retime_nb.motion.pauses import at_rest
from retime_nb.motion.profile import Value
from retime_nb.motion.resampling import Track

seeds, kinds = st.integers(0, 2**31), st.sampled_from(["position", "velocity", "delta"])


@settings(max_examples=20)
@given(seeds, kinds, st.booleans(), st.sampled_from([0, 1e-4, 2e-3]), st.sampled_from([1, 57.3]))
def test_kind_gripper_lag_and_rests_are_found(seed, kind, steady, noise, unit):
    takes = [take(seed + n, kind, noise, steady=steady) for n in range(3)]
    profile = profile_of([own.matrix * unit for own in takes], FPS, action_width=6)
    assert [value.kind for value in profile.action] == [kind] * 5 + ["position"] and profile.is_sure
    assert [value.grips for value in profile.values] == ([False] * 5 + [True]) * 2
    assert round(profile.lag_s * FPS) == 2 + (kind == "position")

    motion = Motion(profile, takes[0].matrix * unit)
    resting = at_rest(motion)
    assert len(events_of(motion)) == 2 and not resting[GRASP[8] : GRASP[13]].any()
    assert all(resting[own[8] : own[-3]].mean() > 0.9 for own in (LEAD_IN, PAUSE, TAIL))
    assert resting[takes[0].travelling].mean() < (0.01 if steady else 0.12)


@pytest.mark.parametrize("kind", ["position", "delta"])
def test_without_a_state_the_kind_is_a_guess_and_says_so(kind):
    actions = [take(n, kind, steady=True).action for n in range(3)]
    profile = profile_of(actions, FPS)
    assert profile.action[0].is_rate == (kind == "delta") and not profile.is_sure
    assert "--action-type" in str(profile) and profile_of(actions, FPS, action_type=kind).is_sure
    assert at_rest(Motion(profile, actions[0]))[take(0).travelling].mean() < 0.02


def test_a_copy_of_the_commands_does_not_make_deltas_positions(tmp_path):
    takes = [take(n, "delta", steady=True) for n in range(3)]
    copied = profile_of([np.hstack([own.action, own.action]) for own in takes], FPS, 6)
    assert copied.action[0].is_rate and not copied.is_sure

    with h5py.File(tmp_path / "lab.hdf5", "w") as file:  # as Isaac Lab records it
        for number, own in enumerate(takes):
            arrays = {"actions": own.action, "obs/actions": own.action, "obs/eef_pos": own.state}
            for key, values in arrays.items():
                file[f"data/demo_{number}/{key}"] = values
    profile = fit_profile(rt.open_dataset(tmp_path / "lab.hdf5", fps=FPS))
    assert profile.action[0].kind == "delta" and profile.is_sure


@given(seeds, st.floats(0.015, 0.12))
@settings(max_examples=20)
def test_a_steady_creep_is_no_pause_at_any_speed(seed, share):
    joint = np.cumsum(np.repeat([0, 1, share, -1, 0], [30, 30, 150, 30, 30])) / 30
    matrix = joint[:, None] + np.random.default_rng(seed).normal(0, 5e-5, (270, 1))
    resting = at_rest(Motion(profile_of([matrix], FPS, action_type="position"), matrix))
    assert resting[:25].all() and not resting[62:208].any()


def test_two_unnamed_arms_have_two_grippers():
    pairs = [(take(n), take(n + 9)) for n in range(3)]
    matrices = [np.hstack([a.action, b.action[::-1], a.state, b.state[::-1]]) for a, b in pairs]
    profile = profile_of(matrices, FPS, action_width=12)
    assert [at for at, value in enumerate(profile.values) if value.grips] == [5, 11, 17, 23]


def test_a_joint_that_is_constant_or_jitters_neither_hides_a_pause_nor_moves():
    rng, matrices = np.random.default_rng(0), [take(n).matrix for n in range(6)]
    for matrix in matrices:
        matrix[:, [0, 6]] = 0.7
        matrix[:, [1, 7]] = 0.2 + 0.0015 * (
            rng.random((len(matrix), 2)) < 0.05
        )  # an encoder's count
    profile = profile_of(matrices, FPS, action_width=6)
    assert [value.unused for value in profile.action] == [True, True, False, False, False, False]
    assert at_rest(Motion(profile, matrices[0]))[PAUSE[8] : PAUSE[-3]].mean() > 0.9


def test_a_turn_in_radians_beside_millimetres_is_no_pause():
    matrices = [take(n).matrix for n in range(3)]
    for matrix in matrices:
        matrix[:, [0, 1, 2, 3, 6, 7, 8, 9]] *= 400
        matrix[PAUSE.start :, [4, 10]] += (
            np.minimum(np.arange(len(matrix) - PAUSE.start), 50)[:, None] / 100
        )
    resting = at_rest(Motion(profile_of(matrices, FPS, action_width=6), matrices[0]))
    assert not resting[PAUSE[2] : PAUSE[-2]].any() and resting[10:50].all()


def test_a_move_whose_ends_noise_makes_equal_is_all_work():
    signal, events = np.array([0, 0.5, 0, 0, 0.5]), np.array([[2, 3, 4]])
    with np.errstate(all="raise"):
        assert working_frames(signal, events).tolist() == [2, 3, 4]


@example([(0, 0, 0, 0)], 1, None)
@example([(0, 0, 0, last) for last in (0, 0, 0, 0, 0, 1e-30, 0.5, 0, 0, 0.5)], 4, None)
@given(
    st.lists(st.tuples(*[st.sampled_from([0, 1, -3, 0.5, 1e-30, 1e30])] * 4), min_size=1),
    st.integers(1, 4),
    st.sampled_from([None, 0.5, 10, 1000]),
)
@pytest.mark.filterwarnings("error")
def test_any_numbers_give_a_profile(rows, width, fps):
    matrix = np.array(rows, float)
    profile = profile_of([matrix], fps, action_width=width)
    assert at_rest(Motion(profile.parse(profile.model_dump()), matrix)).shape == (len(rows),)


@pytest.mark.parametrize(
    ("name", "options", "kind", "grippers", "events"),
    [
        ("cr5_tables_v21", {}, "velocity", [6], 2),
        ("g1_tables_v21", {}, "position", [*range(14, 26)], 3),
        ("so101_broken_v30", {}, "position", [5], 3),
        ("aloha_cube_human.hdf5", {"fps": 50}, "position", [6, 13], 5),
        ("pusht_small.zarr", {}, "position", [], 0),
        ("bridge_rlds", {"fps": 5}, "delta", [6], 1),
        ("robosuite_hdf5/stack.hdf5", {}, "rate", [6], 2),
        ("robosuite_hdf5/wipe.hdf5", {}, "rate", [], 0),
    ],
)
def test_real_robots(real, name, options, kind, grippers, events):
    profile = fit_profile(dataset := rt.open_dataset(real / name, **options))
    assert {value.kind for value in profile.action if not value.grips} == {kind} and profile.is_sure
    assert [at for at, value in enumerate(profile.action) if value.grips] == grippers
    counts = [len(events_of(Motion(profile, profile.read(episode)))) for episode in dataset]
    assert np.median(counts) == events


def test_real_rotations(real):
    keys = "action.delta_eef_position,action.delta_eef_quaternion,action.gripper_close"
    state = "state.eef_position,state.eef_rotation,state.eef_quaternion"
    dataset = rt.open_dataset(real / "franka_tables_v21", action_keys=keys, state_keys=state)
    profile = fit_profile(dataset)
    assert [value.rotation for value in profile.action[3:7]] == ["quaternion"] * 4
    assert profile.action[3].kind == "delta" and profile.state[3].period == 2 * np.pi


def test_a_sensor_that_drops_out_is_bridged(tmp_path):
    takes = [take(n) for n in range(2)]
    takes[0].state[70:75, 1] = takes[1].state[:, 2] = np.nan
    cache = rt.score(written(tmp_path / "d", takes), tmp_path / "c", method="idle")
    assert not cache.failures and set(range(66, 100)) <= set(cache["d", 0].keep_indices)


# Grippers


@given(seeds, st.sampled_from([1, 6, 25]), st.sampled_from([0, 0.02, 0.06]))
def test_each_opening_and_closing_is_one_event(seed, ramp, noise):
    edges = [frame + side * ramp / 2 - 0.5 for frame in (50, 130, 200) for side in (-1, 1)]
    signal = np.interp(range(260), edges, [0, 1, 1, 0, 0, 1])
    found = gripper_events(signal + np.random.default_rng(seed).normal(0, noise, 260), 6 * noise)
    assert len(found) == 3 and np.abs(found[:, 1] - [50, 130, 200]).max() <= ramp // 4 + 1


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_every_flip_of_a_switch_is_an_event(flips):
    values = np.array(flips, float)
    assert gripper_events(values)[:, 1].tolist() == (np.flatnonzero(np.diff(values)) + 1).tolist()


# A new clock

clocks = st.lists(st.sampled_from([0.1, 0.25, 1 / 3, 0.5, 0.9, 1, 2]), min_size=2, max_size=40)


def labelled(width, **labels):
    return [Value(name="", column="", index=at, group=0, scale=6, **labels) for at in range(width)]


def on_clock(rows, durations, values, step=1):
    clock = np.append(0, np.cumsum(durations))
    return Track(rows, clock, values, step)(np.arange(0, clock[-1] - 1e-9, step))


FORMS = {
    "axis-angle": (Rotation.as_rotvec, Rotation.from_rotvec),
    "euler": (lambda r: r.as_euler("xyz"), lambda v: Rotation.from_euler("xyz", v)),
    "quaternion": (Rotation.as_quat, Rotation.from_quat),
    "6d": (
        lambda r: r.as_matrix()[:, :2].reshape(-1, 6),
        lambda v: Rotation.from_matrix(
            np.stack([v[:, :3], v[:, 3:], np.cross(v[:, :3], v[:, 3:])], 1)
        ),
    ),
}


@given(seeds, kinds, st.sampled_from(["", *FORMS]))
def test_a_clock_of_ones_changes_nothing(seed, kind, form):
    turns = Rotation.from_rotvec(np.random.default_rng(seed).normal(0, 0.1, (12, 3)))
    rows = FORMS[form or "euler"][0](turns)
    new = on_clock(rows, np.ones(12), labelled(rows.shape[1], kind=kind, rotation=form))
    assert np.allclose(new, rows, atol=1e-12 if kind != "position" else 0, rtol=0)


@given(seeds, clocks, st.sampled_from([1, 1.5, 3]))
def test_rates_arrive_where_they_did(seed, durations, step):
    rows = np.random.default_rng(seed).normal(0, 1, (len(durations), 2))
    deltas, velocities = (
        on_clock(rows, durations, labelled(2, kind=k), step) for k in ("delta", "velocity")
    )
    assert np.allclose(deltas.sum(axis=0), rows.sum(axis=0))
    assert np.allclose(velocities.sum(axis=0) * step, rows.sum(axis=0))


@given(seeds, clocks, st.sampled_from(list(FORMS)))
def test_turns_compose(seed, durations, form):
    def in_turn(turns):
        total = Rotation.identity()
        for at in range(len(turns)):
            total = turns[at] * total
        return total

    turns = Rotation.from_rotvec(np.random.default_rng(seed).normal(0, 0.08, (len(durations), 3)))
    rows = FORMS[form][0](turns)
    new = on_clock(rows, durations, labelled(rows.shape[1], kind="delta", rotation=form))
    assert (in_turn(FORMS[form][1](new)) * in_turn(turns).inv()).magnitude() < 1e-6


@given(seeds, clocks)
def test_rotations_go_the_short_way_and_switches_never_blur(seed, durations):
    rng, count = np.random.default_rng(seed), len(durations)
    angle = 2.9 + 0.2 * np.arange(count)
    clock = np.append(0, np.cumsum(durations))
    true = np.interp(np.arange(0, clock[-1] - 1e-9), clock[:-1], angle)

    wrapped = on_clock(
        ((angle + np.pi) % (2 * np.pi) - np.pi)[:, None], durations, labelled(1, period=2 * np.pi)
    )
    assert (
        np.allclose(np.exp(1j * wrapped[:, 0]), np.exp(1j * true))
        and np.abs(wrapped).max() <= np.pi
    )

    rows = Rotation.from_euler("z", angle[:, None]).as_quat() * rng.choice([-1, 1], (count, 1))
    new = on_clock(rows, durations, labelled(4, rotation="quaternion"))
    assert np.allclose(np.linalg.norm(new, axis=1), 1)
    assert (
        Rotation.from_quat(new) * Rotation.from_euler("z", -true[:, None])
    ).magnitude().max() < 1e-3

    switch = rng.choice([-1.0, 1], (count, 1))
    assert set(on_clock(switch, durations, labelled(1, switch=True)).ravel()) <= {-1, 1}
    assert set(on_clock(np.arange(count) * 7.0, durations, []) % 7) == {0}
