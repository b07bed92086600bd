"""A draw is a pure function, and selection moves only time."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import (
    data_file,
    edit_columns,
    make_dataset,
    numbered,
    set_value,
    video_file,
    write_lines,
    write_video,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import retime_nb as rt
from retime_nb.dataset.recording import Recording
from retime_nb.dataset.validation import for_validation
from retime_nb.files.randomness import hashed, permuted
from retime_nb.sampling import proposals
from retime_nb.sampling.config import load_config
from retime_nb.sampling.remapping import ProposedFrames
from retime_nb.sampling.states import OtherDrawsError, restore_state, save_state
from retime_nb.sampling.stream import interleave

LENGTHS = {"a": (20, 60, 40), "b": (30,) * 12}


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("draws")
    return [make_dataset(folder / name, lengths, camera=None) for name, lengths in LENGTHS.items()]


@pytest.fixture(scope="module")
def cache(roots, tmp_path_factory):
    return rt.score(roots, tmp_path_factory.mktemp("scores"), vision=False)


def plan_of(roots, weights=(1, 1), **run):
    entries = [{"path": root, "weight": w} for root, w in zip(roots, weights, strict=False)]
    return rt.DrawPlan.from_config({"datasets": entries, **run})


def triples(draws, frames="frame"):
    columns = (draws.dataset, draws.episode, getattr(draws, frames))
    return list(zip(*(column.ravel().tolist() for column in columns), strict=True))


def test_a_step_of_32_bits_gives_the_draws_of_that_update(roots):
    plan = plan_of(roots, per_device_batch_size=4096)
    assert plan.update(np.int32(2**20)).number.min() == 2**32


def test_known_draws(roots, cache):
    """Stored runs rest on these. They must never change."""
    numbers = [0, 1, 2, 3, 479, 480, 10**15]
    known = [(0, 1, 59), (1, 10, 2), (1, 11, 24), (1, 9, 19), (1, 5, 24), (0, 0, 11), (0, 1, 43)]
    assert triples(plan_of(roots).draws(numbers)) == known
    known = [(0, 1, 40), (1, 9, 28), (0, 1, 12), (1, 11, 12), (1, 2, 20), (1, 0, 11), (0, 1, 13)]
    assert triples(plan_of(roots, replacement=True, seed=7).draws(numbers)) == known
    equal = plan_of(roots, replacement=True, balance_trajectory_weights=False)
    known = [(0, 0, 16), (0, 0, 19), (1, 6, 8), (1, 7, 13), (0, 2, 18), (1, 0, 0), (0, 2, 30)]
    assert triples(equal.draws(numbers)) == known
    assert permuted(np.arange(3), 10**8, hashed(42)).tolist() == [89969074, 77461862, 31885772]
    moved = plan_of(roots, temporal_proposal_path=cache.path)
    assert moved.draws(numbers).frame.tolist() == [32, 17, 14, 16, 24, 8, 33]
    by_id = plan_of(roots, validation_fraction=0.25, validation_unit="episode")
    assert by_id.validation_episodes == {"a": [0], "b": [3, 4, 5]}
    assert plan_of(roots, validation_fraction=0.25).validation_episodes == {"a": [0], "b": [4, 6]}


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_permutations_are_permutations(size, seed):
    assert np.array_equal(np.sort(permuted(np.arange(size), size, hashed(seed))), np.arange(size))


@pytest.mark.parametrize("size", [2, 3, 7, 50])
def test_every_anchor_is_equally_likely_at_every_place(size):
    keys = hashed(1, np.arange(40_000))
    first, second = (permuted(np.full(40_000, place), size, keys) for place in (0, 1))
    for values, kinds in ((first, size), ((second - first) % size - 1, size - 1)):
        expected = 40_000 / kinds
        assert np.abs(np.bincount(values, minlength=kinds) - expected).max() < 5 * expected**0.5


@given(st.lists(st.integers(0, 30), min_size=1, max_size=7).filter(any), st.integers(0, 10**15))
def test_each_period_gives_each_dataset_its_share_in_order(weights, period):
    total = sum(weights)
    shares, numbers = [Fraction(w, total) for w in weights], period * total + np.arange(total)
    counts = {dataset: turns.tolist() for dataset, _, turns in interleave(numbers, shares)}
    assert counts == {
        d: list(range(period * w, (period + 1) * w)) for d, w in enumerate(weights) if w
    }


@given(st.lists(st.integers(0, 2**62 - 1), min_size=1, max_size=6), st.booleans())
def test_a_draw_does_not_depend_on_its_company(roots, numbers, replacement):
    plan = plan_of(roots, (0.3, 1), replacement=replacement)
    assert triples(plan.draws(numbers)) == [triples(plan.draws(n))[0] for n in numbers]


def test_no_frame_repeats_within_a_pass_and_passes_differ(roots):
    plan = plan_of(roots, (3, 1))
    drawn = triples(plan.draws(np.arange(40_000)))
    for dataset, lengths in enumerate(LENGTHS.values()):
        of_dataset = [triple for triple in drawn if triple[0] == dataset]
        size = sum(lengths)
        passes = [tuple(of_dataset[i : i + size]) for i in range(0, len(of_dataset) - size, size)]
        assert all(len(set(p)) == size for p in passes) and len(set(passes)) == len(passes)
    later_seed = triples(plan_of(roots, (3, 1), seed=43).draws(np.arange(120)))
    assert str(later_seed)[1:-1] not in str(drawn)


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(
    ("weights", "balance", "share", "epoch"),
    [((1, 1), True, 1 / 4, 480), ((1, 1), False, 1 / 2, 720), ((1, 0.5), True, 2 / 5, 300),
     ((3, 2), False, 3 / 5, 200), ((0, 2), True, 0, 360)],
)  # fmt: skip
def test_mixture_weights(roots, replacement, weights, balance, share, epoch):
    plan = plan_of(roots, weights, balance_dataset_weights=balance, replacement=replacement)
    found = (plan.draws(np.arange(60_000)).dataset == 0).mean()
    assert plan.epoch_draws == epoch and abs(found - share) < (0.01 if replacement else 1e-4)


@pytest.mark.parametrize(
    ("balance", "shares"), [(True, [1 / 6, 1 / 2, 1 / 3]), (False, [1 / 3] * 3)]
)
def test_episode_weights(roots, balance, shares):
    draws = plan_of(roots[:1], replacement=True, balance_trajectory_weights=balance).draws(
        range(60_000)
    )
    assert np.allclose(np.bincount(draws.episode) / 60_000, shares, atol=0.01)
    assert len(set(triples(draws))) == 120


@pytest.mark.filterwarnings("ignore:.*keep no usable frame")
@pytest.mark.parametrize("remap", ["next", "uniform"])
def test_a_proposal_moves_only_time_and_only_onto_anchors(roots, cache, remap):
    window = {"delta_timestamps": {"action": [0, 1.3]}, "pad": False}
    schedule = {"warmup_steps": 3, "per_device_batch_size": 5, "expected_world_size": 2}
    numbers = np.arange(6000)
    plan = plan_of(roots, temporal_proposal_path=cache.path, remap=remap, **window, **schedule)
    draws = plan.draws(numbers)
    assert triples(draws, "base_frame") == triples(plan_of(roots, **window).draws(numbers))
    assert "".join(".P"[int(p)] for p in draws.pruned[:160:10]) == "...PPPPP.PPPPP.P"
    kept, seen = {key: record.keep_indices for key, record in cache.items()}, Counter()
    for n, (dataset, episode, base) in enumerate(triples(draws, "base_frame")):
        name = "ab"[dataset]
        usable = [k for k in kept[name, episode] if k < LENGTHS[name][episode] - 13]
        assert draws.stayed[n] == (draws.pruned[n] and not usable)
        if not (draws.pruned[n] and usable):
            assert draws.frame[n] == base
        elif remap == "next":
            assert draws.frame[n] == min((k for k in usable if k >= base), default=usable[-1])
        else:
            assert draws.frame[n] in usable
            seen.update([draws.frame[n]] if (name, episode) == ("a", 1) else [])
    assert remap == "next" or max(seen.values()) < 2 * min(seen.values())


def write_weights(path, rows):
    names = ("dataset_name", "trajectory_id", "weights")
    pq.write_table(pa.Table.from_pylist([dict(zip(names, r, strict=True)) for r in rows]), path)
    return path


def test_a_table_of_weights(roots, tmp_path):
    spiky = np.zeros(60)
    spiky[[5, 17, 59]] = 1e300, 3e300, 9e300  # 59 is no anchor
    rows = [
        ("a", "0", np.zeros(20)),
        ("a", "1", spiky),
        ("a", "2", np.ones(40)),
        ("z", "0", [-1.0]),
    ]
    run = {"temporal_proposal_path": write_weights(tmp_path / "w.parquet", rows)}
    with pytest.warns(rt.RetimeWarning, match=r"1 episodes \(0\)"):
        plan = plan_of(roots[:1], pruned_per_full=None, drop_n_last_frames=1, **run)
    draws = plan.draws(np.arange(30_000))
    frames = draws.frame[draws.episode == 1]
    assert set(frames) == {5, 17} and abs((frames == 17).mean() - 0.75) < 0.015
    assert np.array_equal(draws.stayed, draws.episode == 0)
    assert np.array_equal(draws.frame[draws.stayed], draws.base_frame[draws.stayed])


@pytest.mark.parametrize(
    ("weights", "words"),
    [([[1.0] * 19], "expected 20"), ([[-1.0] * 20], "not negative"), ([[np.nan] * 20], "finite"),
     ([[1.0] * 20] * 2, "two rows"), ([[1.0] * 20], "1, 2 have no row")],
)  # fmt: skip
def test_bad_tables(roots, tmp_path, weights, words):
    path = write_weights(tmp_path / "w.parquet", [("a", 0, row) for row in weights])
    with pytest.raises(rt.RetimeError, match=words):
        plan_of(roots[:1], temporal_proposal_path=path)


def test_plan_score_trace(roots, tmp_path, retime):
    config, draws, cache = tmp_path / "run.yaml", tmp_path / "draws.json", tmp_path / "my cache"
    run = {"datasets": list(map(str, roots)), "per_device_batch_size": 2, "expected_world_size": 2}
    config.write_text(json.dumps(run | {"temporal_proposal_path": str(cache), "max_steps": 2}))
    planned = retime("plan", config, "--steps", 2, "-o", draws)
    touched = {(d, e) for d, e, _ in triples(rt.DrawPlan.from_config(run).draws(range(8)))}
    required = json.loads(draws.read_text())["datasets"]
    assert {("ab".index(name), id) for name in required for id in required[name]} == touched
    assert f"{len(required['b'])} of 12" in planned.out and not cache.exists()

    flags = ("--no-vision", "--weights", "1,0,0.5", "--required-draws", draws)
    assert retime("score", "--config", config, "-o", cache, *flags).status == 0
    traced = json.loads(retime("trace", config, "--step", 1, "--json").out)["draws"]
    assert [(d["draw"], d["rank"]) for d in traced] == [(4, 0), (5, 0), (6, 1), (7, 1)]
    assert all(
        d["frame"] in rt.open_cache(cache)[d["dataset"], d["episode"]].keep_indices for d in traced
    )
    short = rt.DrawPlan.from_config(config)
    with pytest.raises(rt.RetimeError, match="lacks episodes"):
        short.draws(range(500))

    # Without max_steps all episodes are needed, and the commands in the message supply them.
    endless = run | {"temporal_proposal_path": cache}
    follow_advice(endless, retime)
    assert restore_state(rt.DrawPlan.from_config(endless), save_state(short, 8)) == 8


def test_plan_stops_once_it_has_all_episodes(roots):
    assert plan_of(roots).required_episodes(10**15) == {"a": [0, 1, 2], "b": list(range(12))}


def test_failed_and_outdated_records_are_reported(tmp_path):
    root = make_dataset(tmp_path / "arm", camera=None)
    set_value(data_file(root, 0), "action", 3, float("nan"))
    run = {"datasets": [root], "temporal_proposal_path": tmp_path / "cache"}
    with pytest.warns(rt.RetimeWarning):
        rt.score(root, tmp_path / "cache", vision=False)
        set_value(data_file(root, 2), "action", 3, 0.5)
        with pytest.raises(
            rt.RetimeError, match=r"(?s)failed for 0.*exclude_episodes.*--episodes 2$"
        ):
            rt.DrawPlan.from_config(run)


def follow_advice(run, retime):
    """Run the commands in a plan's refusal, and return its words."""
    with pytest.raises(rt.RetimeError, match="lacks episodes") as error:
        rt.DrawPlan.from_config(run)
    for line in str(error.value).splitlines():
        if line.startswith("  retime "):
            assert retime(*shlex.split(line)[1:]).status == 0
    return str(error.value)


def drawn_frames(run, episode):
    draws = rt.DrawPlan.from_config(run | {"pruned_per_full": None}).draws(range(500))
    return set(draws.frame[draws.episode == episode].tolist())


@pytest.mark.parametrize("many", [2000, 0])  # with 0, the proposal is kept in the user's cache
@pytest.mark.parametrize(
    ("scored_on", "keys"),
    [
        ("observation.state", {}),
        ("observation.state", {"exclude_keys": ["observation.state"]}),
        ("observation.state", {"sample_format": "starvla"}),
        ("action", {"exclude_keys": ["action"]}),
    ],
)
def test_scores_of_other_action_keys_follow_the_data(
    tmp_path, retime, monkeypatch, many, scored_on, keys
):
    monkeypatch.setattr(proposals, "MANY_EPISODES", many)
    root, folder = make_dataset(tmp_path / "arm", camera=None), tmp_path / "cache"
    before = rt.score(rt.open_dataset(root, action_keys=scored_on), folder, vision=False)
    run = {"datasets": [root], "temporal_proposal_path": folder, **keys}
    assert drawn_frames(run, 1) == set(before["arm", 1].keep_indices)

    unscored = "action" if scored_on != "action" else "observation.state"
    set_value(data_file(root, 1), unscored, 9, 50.0)
    assert drawn_frames(run, 1) == set(before["arm", 1].keep_indices)

    set_value(data_file(root, 1), scored_on, 9, 70.0)
    with pytest.raises(rt.RetimeError, match="arm: 1 are not scored, or have changed"):
        rt.DrawPlan.from_config(run)
    if keys or many:  # the command starts a kernel, so only one case runs it
        rt.score(rt.open_dataset(root, action_keys=scored_on), folder, vision=False)
    else:
        follow_advice(run, retime)
    kept = set(rt.open_cache(folder)["arm", 1].keep_indices)
    assert drawn_frames(run, 1) == kept != set(before["arm", 1].keep_indices)


def test_a_proposal_that_was_kept_without_the_check_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(proposals, "MANY_EPISODES", 0)
    root, folder = make_dataset(tmp_path / "arm", camera=None), tmp_path / "cache"
    rt.score(rt.open_dataset(root, action_keys="observation.state"), folder, vision=False)
    set_value(data_file(root, 1), "observation.state", 9, 70.0)
    plan = rt.DrawPlan.from_config({"datasets": [root]})
    (entry,) = plan.manifest_entries
    unchecked = [ProposedFrames.join("uniform", 3, {})]
    unchecked[0].counts[:] = 0
    proposals.read_once(folder, "uniform", {"arm": entry.anchors}, ["earlier"], lambda: unchecked)
    with pytest.raises(rt.RetimeError, match="arm: 1 are not scored"):
        rt.DrawPlan.from_config({"datasets": [root], "temporal_proposal_path": folder})


def test_scores_of_columns_that_are_gone(tmp_path, retime):
    root = make_dataset(tmp_path / "arm", camera=None)
    for id in range(3):
        edit_columns(
            data_file(root, id), joints=lambda _, id=id: np.arange((20, 31, 25)[id]) ** 2.0
        )
    for name in ("joints", "observation.state"):
        rt.score(rt.open_dataset(root, action_keys=name), tmp_path / name, vision=False)
    for path in (data_file(root, id) for id in range(3)):
        pq.write_table(pq.read_table(path).drop(["joints", "observation.state"]), path)

    # The state had the values that the action has, so those scores are still right.
    run = {"datasets": [str(root)], "temporal_proposal_path": str(tmp_path / "observation.state")}
    assert drawn_frames(run, 0) == set(
        rt.open_cache(run["temporal_proposal_path"])["arm", 0].keep_indices
    )

    run["temporal_proposal_path"] = str(tmp_path / "joints")
    assert "scored on joints" in (words := follow_advice(run, retime)) and "new folder" in words
    (config := tmp_path / "run.yaml").write_text(json.dumps(run))
    assert retime("score", "--config", config, "-o", tmp_path / "new", "--no-vision").status == 0
    run["temporal_proposal_path"] = tmp_path / "new"
    assert drawn_frames(run, 0) == set(rt.open_cache(tmp_path / "new")["arm", 0].keep_indices)


def test_records_without_fingerprints(tmp_path, retime):
    root, folder = make_dataset(tmp_path / "arm", camera=None), tmp_path / "cache"
    cache = rt.score(rt.open_dataset(root, action_keys="observation.state"), folder, vision=False)
    kept, (log,) = set(cache["arm", 2].keep_indices), folder.glob("*.jsonl")
    records = [json.loads(line) | {"fingerprint": None} for line in log.read_text().splitlines()]
    write_lines(log, records)
    foreign = shutil.copytree(folder, tmp_path / "foreign", ignore=lambda *_: ["retime_cache.json"])
    run = {"datasets": [root], "temporal_proposal_path": folder}
    assert "arm: 0, 1, 2 are not scored" in follow_advice(run, retime)
    assert drawn_frames(run, 2) == kept

    set_value(data_file(root, 2), "observation.state", 9, 70.0)  # another tool's goes by length
    assert drawn_frames(run | {"temporal_proposal_path": foreign}, 2) == kept


@settings(max_examples=15)
@given(st.sampled_from(["action", "observation.state", "timestamp"]), st.integers(0, 8))
def test_a_named_manifest_notices_any_changed_value(tmp_path_factory, key, row):
    folder = tmp_path_factory.mktemp("changed")
    root = make_dataset(folder / "arm", (9,), camera=None)
    run = {"datasets": [root], "valid_anchor_manifest_path": folder / "manifest.json"}
    rt.DrawPlan.from_config(run)
    edit_columns(
        data_file(root, 0),
        **{key: lambda rows: [np.add(v, n == row).tolist() for n, v in enumerate(rows)]},
    )
    with pytest.raises(rt.RetimeError, match=r"1 changed \(0\)"):
        rt.DrawPlan.from_config(run)


def test_a_first_draw_imports_no_torch(roots):
    code = (
        "import sys, retime_nb as rt; rt.DrawPlan.from_config({'datasets': sys.argv[1]}).draws(0);"
        "print('torch' in sys.modules, end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", code, roots[0]]) == b"False"


@pytest.mark.parametrize("place", ["default", "named", "read-only"])
def test_a_second_start_reads_no_episode(tmp_path, monkeypatch, place):
    root = make_dataset(tmp_path / "arm")
    run = {"datasets": [root], "validation_fraction": 0.3}
    if place != "default":
        run["valid_anchor_manifest_path"] = tmp_path / "shared/manifest.json"
    expected = triples(rt.DrawPlan.from_config(run).draws(range(50)))
    if place == "read-only":  # by its permissions, a folder is never read-only for root
        stored = run["valid_anchor_manifest_path"].read_bytes()
        access = os.access
        monkeypatch.setattr(
            os, "access", lambda path, mode: path != tmp_path / "shared" and access(path, mode)
        )
    os.utime(data_file(root, 0))
    rt.DrawPlan.from_config(run)

    for name in ("__len__", "column", "task", "tasks"):
        monkeypatch.setattr(Recording, name, None)
    plan = rt.DrawPlan.from_config(run)
    assert triples(plan.draws(range(50))) == expected
    assert restore_state(plan, save_state(plan, 7)) == 7
    if place == "read-only":
        assert run["valid_anchor_manifest_path"].read_bytes() == stored


@given(
    st.lists(st.integers(0, 4), min_size=2, max_size=40), st.floats(0.01, 0.99), st.integers(0, 99)
)
def test_validation_takes_its_share_and_spares_each_tasks_last_episode(tasks, fraction, seed):
    count = len(tasks)
    marked = for_validation(np.arange(count), np.array(tasks), fraction, seed)
    assert marked.sum() == np.clip(int(fraction * count + 0.5), 1, count - 1)
    assert len(set(np.array(tasks)[~marked])) == min(len(set(tasks)), count - marked.sum())


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"seed": 1}, "seed"),
        ({"drop_n_last_frames": 1}, "anchors"),
        ({"validation_fraction": 0.2}, "anchors"),
        ({"weights": (1, 2)}, "weights"),
        ({"replacement": True}, "replacement"),
        ({"remap": "next"}, "proposal"),
        ({"temporal_proposal_path": None}, "proposal"),
        ({"warmup_steps": 9}, "warmup_steps"),
        ({"pruned_per_full": 2}, "pruned_per_full"),
        ({"gradient_accumulation_steps": 2}, "global_batch"),
        (
            {
                "per_device_batch_size": 4,
                "expected_world_size": 2,
                "gradient_accumulation_steps": 2,
            },
            None,
        ),
        ({"num_workers": 7, "image_size": 8, "max_steps": 5, "weights": (2, 2)}, None),
        ({"delta_timestamps": {"action": [0, 0.1]}}, None),
        ({"exclude_keys": ["observation.state"]}, None),
        ({"sample_format": "starvla"}, None),
    ],
)
def test_what_a_state_fingerprints(roots, cache, change, key):
    run = {"temporal_proposal_path": cache.path}
    state = json.loads(json.dumps(save_state(plan_of(roots, **run), 32)))
    if key is None:
        assert restore_state(plan_of(roots, **run | change), state) == 32
    else:
        with pytest.raises(rt.RetimeError, match=f"{key} is"):
            restore_state(plan_of(roots, **run | change), state)


@pytest.mark.parametrize("other_columns", [{}, {"exclude_keys": ["observation.state"]}])
@pytest.mark.parametrize(
    "edits",
    [
        {0: {"cut": [[50, 60]]}},
        {0: {"cut": [[0, 10]], "task": "other"}},
        {0: {"cut": [[0, 10]]}, 1: {"speed": [[0, 60, 3]]}},
    ],
)
def test_a_state_is_refused_under_other_edits_of_equal_lengths(tmp_path, edits, other_columns):
    root = make_dataset(tmp_path / "arm", (60, 60), camera=None)

    def plan_with(episodes, **keys):
        (tmp_path / "edits.json").write_text(json.dumps({"episodes": episodes}))
        entry = {"path": root, "edits": tmp_path / "edits.json", "action_type": "position"}
        return rt.DrawPlan.from_config({"datasets": [entry], **keys})

    first = {0: {"cut": [[0, 10]]}}
    state = json.loads(json.dumps(save_state(plan_with(first), 32)))
    assert restore_state(plan_with(first, **other_columns), state) == 32
    with pytest.raises(OtherDrawsError, match="belongs to other draws") as refusal:
        restore_state(plan_with(edits, **other_columns), state)
    assert refusal.value.differences == ["arm has other rows, tasks or edits"]


def test_a_state_follows_the_rows_and_not_the_files(tmp_path):
    root = make_dataset(tmp_path / "arm")
    state = save_state(plan_of([root]), 32)
    copy = shutil.copytree(root, tmp_path / "copy")
    write_video(video_file(copy, 2), map(numbered, range(100, 125)))
    assert restore_state(plan_of([copy]), state) == 32
    set_value(data_file(copy, 1), "observation.state", 3, 0.5)
    with pytest.raises(OtherDrawsError, match="other rows"):
        restore_state(plan_of([copy]), state)


def test_normalization_follows_the_rows_and_what_is_measured(tmp_path):
    root = make_dataset(tmp_path / "arm", camera=None)

    def spread(**keys):
        run = {"datasets": [root], "normalize": {"action": "mean_std"}, "num_workers": 0}
        batch = next(iter(rt.build_dataloader(run | {"per_device_batch_size": 76} | keys)))
        return batch["action"].reshape(-1, 7)[:, 0].std(correction=0).item()

    assert spread() == pytest.approx(1, abs=1e-3)
    edit_columns(data_file(root, 1), action=lambda rows: (np.array(rows) * 57.3).tolist())
    assert spread() == pytest.approx(1, abs=1e-3)
    for steps in ([0, 0.1], [0, 0.9]):
        relative = {"action[:6]": "observation.state[:6]"}
        assert spread(relative=relative, delta_timestamps={"action": steps}) == pytest.approx(
            1, abs=1e-3
        )


def test_a_config_in_each_form(roots, tmp_path):
    text = (
        f"seed: 5\r\n\r\ndatasets:\r\n  - path: {roots[0]}\r\nwindow_align: Time\r\nnormalize:\r\n"
    )
    (tmp_path / "run.yaml").write_text("\ufeff" + text, newline="")
    outer = OmegaConf.create(
        {"seed": 5, "data": {"seed": "${seed}", "datasets": [{"path": str(roots[0])}]}}
    )
    forms = [tmp_path / "run.yaml", outer.data, {"seed": np.int64(5), "datasets": roots[0]}]
    assert len({str(triples(rt.DrawPlan.from_config(form).draws(range(9)))) for form in forms}) == 1


def test_a_config_with_a_long_list_of_episodes(tmp_path):
    (tmp_path / "run.yaml").write_text(f"datasets: [{{path: a, episodes: {list(range(20_000))}}}]")
    assert len(load_config(tmp_path / "run.yaml").datasets[0].episodes) == 20_000


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("datasets: [{path: ROOT, wieght: 2}]", "Did you mean 'weight'"),
        ("datasets: [ROOT]\nbatch_size: 2", "Did you mean 'per_device_batch_size'"),
        ("datasets: [ROOT]\nseed: 1\nseed: 2", "seed is given twice"),
        ("datasets: [ROOT]\nbalance_trajectory_weights: false", "replacement: true"),
        ("datasets: [ROOT]\ndelta_timestamps: {action: [0.25]}", "0.2 and 0.3"),
        ("datasets: [ROOT]\nexclude_keys: [acton]", "Did you mean 'action'"),
        ("datasets: [ROOT]\nsample_format: starvl", "Did you mean 'starvla'"),
        ("datasets: [ROOT]\nper_device_batch_size: 0", "per_device_batch_size"),
        ("datasets: [ROOT]\nseed: ${nothing}", "nothing"),
        ("datasets: [ROOT, ROOT]", "Rename one"),
        ("datasets: [ROOT\n\tseed: 1", "not a valid YAML"),
        ("datasets: !!python/object/apply:os.getcwd []", "not a valid YAML"),
        ("- ROOT", "run.yaml"),
        ("3", "run.yaml"),
        ("", "datasets"),
    ],
)
def test_config_mistakes(roots, tmp_path, retime, text, words):
    (tmp_path / "run.yaml").write_text(text.replace("ROOT", str(roots[0])))
    done = retime("trace", tmp_path / "run.yaml", "--step", 0)
    assert done.status == 2 and words in done.err
