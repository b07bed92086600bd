"""The methods besides FrameSkip: what each promises, on generated and on real actions."""

import functools
import math
import shlex
import subprocess
import textwrap

import numpy as np
import pytest
import robots
from builders import data_file, edit_columns, make_dataset, record_lines
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.files.registry import METHODS
from retime_nb.methods.events import Events, event_scores
from retime_nb.methods.method import kept_frames
from retime_nb.robot.finding import robot_in
from retime_nb.robot.motion import Motion
from retime_nb.scoring.advice import fill_command

seeds, kinds = st.integers(0, 2**32), st.sampled_from(["position", "velocity"])


def motion(seed, kind, noise=0.003, width=5):
    """Four pauses with three steady moves between them, and which frames are paused."""
    rng = np.random.default_rng(seed)
    legs = [
        np.tile(leg % 2 * rng.uniform(0.5, 1, width) * rng.choice([-1, 1], width), (frames, 1))
        for leg, frames in enumerate(rng.integers(25, 70, 7))
    ]
    speeds = np.concatenate(legs)
    values = speeds if kind == "velocity" else speeds.cumsum(axis=0) / 100
    return values + rng.normal(0, noise / 3, values.shape), ~speeds.any(axis=1)


def gripper(length, changes, ramp=1, noise=0, seed=0):
    edges = [frame + side * ramp / 2 - 0.5 for frame in changes for side in (-1, 1)]
    levels = [(change + side) % 2 for change in range(len(changes)) for side in (0, 1)]
    return np.interp(range(length), edges, levels) + np.random.default_rng(seed).normal(
        0, noise, length
    )


def kept_by_events(actions, grippers, kind="auto", **settings):
    robot = robot_in([actions], actions.shape[1], 30, kind, list(map(str, grippers)))
    return kept_frames(Events(**settings), *event_scores(Motion(robot, actions)))


def written(path, episodes, names=()):
    recordings = [EpisodeArrays("task", {"action": a.astype(np.float32)}) for a in episodes]
    return write_lerobot_v3(path, recordings, Layout(30, names={"action": names} if names else {}))


@given(seeds, kinds, st.floats(0.02, 0.4))
def test_events_keeps_its_promises(seed, kind, ratio):
    arm, paused = motion(seed, kind)
    length = len(arm)
    actions = np.c_[gripper(length, [40, 150]), arm, 45 * gripper(length, [90], 8, 0.02, seed)]
    kept = kept_by_events(actions, [0, 6], kind, ratio=ratio)
    assert {0, 40, 150, length - 1} <= set(kept) and np.abs(kept - 90).min() <= 2
    assert len(kept) <= max(int(ratio * length), 5 + math.ceil(ratio * length / 2))
    assert np.diff(np.cumsum(~paused)[kept]).max() <= 2 / ratio + 6
    in_other_units = actions * 2.0 ** np.arange(-9, 12, 3)
    assert np.array_equal(kept_by_events(in_other_units, [0, 6], kind, ratio=ratio), kept)


@given(
    st.lists(st.tuples(*[st.sampled_from([0, 1, -3, 0.5, 1e-30, 1e30])] * 3), min_size=1),
    st.sampled_from([[], [2], [0, 1, 2]]),
    st.floats(1e-9, 2),
)
def test_events_takes_any_actions(rows, grippers, ratio):
    with np.errstate(invalid="raise", divide="raise"):
        kept = kept_by_events(np.array(rows, float), grippers, ratio=ratio).tolist()
    assert kept == sorted(set(kept)) and kept[0] == 0 and kept[-1] == len(rows) - 1
    assert len(kept) >= min(5, len(rows))


@pytest.mark.parametrize("name", ["cr5_v21", "gr1_v20", "so101_broken_v30", "rebot_v30"])
def test_events_on_real_actions_in_other_units(real, tmp_path, name):
    dataset = rt.open_dataset(real / name)
    columns = [{key: -0.5 * e[key] for key in ("action", "observation.state")} for e in dataset]
    layout = Layout(dataset.fps, names={key: dataset.dimension_names(key) for key in columns[0]})
    other = write_lerobot_v3(
        tmp_path / "other", [EpisodeArrays("", take) for take in columns], layout
    )
    cache = rt.score([dataset, other], tmp_path / "cache", method="events")
    for position, episode in enumerate(dataset):
        record = cache[name, episode.id]
        assert np.array_equal(record.keep_indices, cache["other", position].keep_indices)
        assert len(record.protected_indices) > 2 and not len(record.lost_rows)
        assert len(record.keep_indices) == len(episode) // 5


def test_events_says_when_it_exceeds_the_ratio(tmp_path, retime):
    arm, _ = motion(0, "position")
    changes = list(range(10, len(arm), 12))
    path = written(tmp_path / "d", [np.c_[arm[:, :2], gripper(len(arm), changes), arm[:, 2:]]])
    call = ["score", path, "--method", "events", "--ratio", 0.02, "-o"]
    done = retime(*call, tmp_path / "named", "--gripper-dims", 2)
    assert done.status == 0 and "keep more than the ratio" in done.err
    assert set(changes) <= set(rt.open_cache(tmp_path / "named")["d", 0].keep_indices)
    assert "--gripper-dims" in retime(*call, tmp_path / "unnamed").err
    wrong = retime(*call, tmp_path / "wrong", "--gripper-dims", 6)
    assert wrong.status == 2 and "0 to 5" in wrong.err and not (tmp_path / "wrong").exists()


@pytest.mark.parametrize("kind", ["position", "velocity"])
def test_idle_and_events_drop_the_frames_that_curate_cuts(tmp_path, kind):
    path = robots.written(tmp_path / "d", [robots.take(n, kind) for n in range(3)])
    is_left = rt.curate(path)[0].durations > 0
    idle, events = (rt.score(path, tmp_path / name, method=name) for name in ("idle", "events"))
    assert np.array_equal(idle["d", 0].keep_indices, np.flatnonzero(is_left))
    between_the_ends = events["d", 0].keep_indices[1:-1]
    assert is_left.mean() < 0.7 and np.count_nonzero(~is_left[between_the_ends]) <= 2


@pytest.mark.parametrize("method", list(METHODS)[1:])
def test_shards_pruning_and_training_work_for_each_method(demo, tmp_path, retime, method):
    assert (
        retime("score", demo, "-o", tmp_path / "a", "--method", method, "--shard-count", 2).status
        == 0
    )
    pruned = rt.prune(tmp_path / "a", tmp_path / "b", ratio=0.4)
    direct = rt.score(demo, tmp_path / "c", method=method, ratio=0.4)
    assert all(np.array_equal(pruned[key].keep_indices, direct[key].keep_indices) for key in direct)
    plan = rt.DrawPlan.from_config({"datasets": [demo], "temporal_proposal_path": direct.path})
    draws = plan.draws(np.arange(80))
    assert plan.proposal.rule == "uniform"
    pairs = zip(draws.episode.tolist(), draws.frame, strict=True)
    assert all(frame in direct[demo.name, id].keep_indices for id, frame in pairs)
    assert retime("report", direct.path, "-o", tmp_path / "r.html", "--max-episodes", 1).status == 0
    other = retime("score", demo, "-o", direct.path, "--no-vision", "--ratio", 0.4)
    assert other.status == 1 and f"method is '{method}'" in other.err


@pytest.mark.parametrize(
    ("options", "settings"), [({"gripper_dims": [6]}, {}), ({"gripper_dims": [6]},) * 2]
)
def test_the_advice_to_fill_a_cache_keeps_what_was_said_of_the_robot(
    demo, tmp_path, retime, options, settings
):
    dataset = rt.open_dataset(demo, **options)
    required = {"datasets": {demo.name: [0]}}
    cache = rt.score(dataset, tmp_path / "c", method="idle", required_draws=required, **settings)
    words = shlex.split(fill_command(cache.path, dataset.options, [1], "loss_weight_path"))
    assert retime(*words[1:]).status == 0 and len(record_lines(cache.path)) == 6


def test_uniform_and_random(tmp_path):
    path = written(tmp_path / "d", [np.zeros((41, 2))] * 2)
    uniform = rt.score(path, tmp_path / "u", method="uniform", ratio=0.22)
    assert uniform["d", 0].keep_indices.tolist() == list(range(0, 41, 5))
    caches = [rt.score(path, tmp_path / str(seed), method="random", seed=seed) for seed in (0, 1)]
    kept = {tuple(record.keep_indices) for cache in caches for record in cache.values()}
    assert len(kept) == 4 and {len(frames) for frames in kept} == {8}


def test_a_function_as_the_method(tmp_path):
    path, calls = make_dataset(tmp_path / "d"), []

    def by_state(episode, sign=1):
        calls.append(episode.id)
        return sign * episode["observation.state"][:, 0]

    cache = rt.score(path, tmp_path / "c", method=by_state)
    state = rt.open_dataset(path).episode(0)["observation.state"]
    assert set(cache["d", 0].keep_indices) == set(
        np.argsort(state[:, 0])[-max(5, len(state) // 5) :]
    )
    calls.clear()
    edit_columns(data_file(path, 0), **{"observation.state": lambda _: (-state).tolist()})
    rt.score(path, tmp_path / "c", method=by_state)
    assert calls == [0]
    with pytest.raises(rt.RetimeError, match="scorer is"):
        rt.score(path, tmp_path / "c", method=functools.partial(by_state, sign=-1))
    with pytest.raises(rt.UsageError, match="top level of a module"):
        rt.score(path, tmp_path / "s", method=by_state, shard_count=2)
    with pytest.warns(rt.RetimeWarning, match="one per frame"):
        assert not rt.score(path, tmp_path / "f", method=lambda episode: [1.0])


def test_a_scorer_from_the_working_folder_runs_in_shards(demo, tmp_path, retime_command):
    source = """
        def late(episode):
            assert episode.id != 3, "not this one"
            return episode.timestamps
    """
    (tmp_path / "Mine.py").write_text(textwrap.dedent(source))
    call = [*retime_command, "score", demo, "-o", "c", "--shard-count", "2", "--method"]
    done = subprocess.run([*call, "Mine:late"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "not this one" in done.stderr
    assert len(record_lines(tmp_path / "c")) == 5
    record = rt.open_cache(tmp_path / "c")[demo.name, 0]
    assert record.keep_indices[0] == len(record) - len(record) // 5
    done = subprocess.run([*call, "Mine:early"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "cannot be imported" in done.stderr
