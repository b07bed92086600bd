"""FrameSkip against the released arithmetic, and the properties of its pruner."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import retime_nb as rt
from retime_nb.methods.cues import Cues, protected_frames
from retime_nb.methods.keeping import draw_shares, fill_gaps, keep_best, longest_gap


def expected(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_reference_arrays():
    cases = expected(Path(__file__).parents[1] / "released/frameskip_arrays.jsonl")
    assert len(cases) == 12
    for case in cases:
        actions = np.array(case["actions"], np.float64)
        cues, protected = Cues.measure(actions, case["features"]), protected_frames(actions)
        scores = cues.scores((0.6, 0.2, 0.2), 2)
        ours = {
            "avi": cues.variation,
            "vac": cues.coherence,
            "tpi": cues.progress,
            "scores": scores,
        }
        for name, values in ours.items():
            np.testing.assert_allclose(values, case[name], rtol=0, atol=1e-8)
        assert protected.tolist() == case["protected_indices"]
        for ratio, kept in case["keep_indices"].items():
            assert keep_best(scores, protected, float(ratio)).tolist() == kept


@pytest.mark.parametrize("case", ["time", "index", "no_vision"])
@pytest.mark.parametrize("name", ["cr5_v21", "gr1_v20"])
def test_reference_datasets(reference, real, tmp_path, name, case):
    dataset = rt.open_dataset(real / name, align="time" if case == "time" else "auto")
    cache = rt.score([dataset], tmp_path, vision=case != "no_vision")
    entries = expected(reference / "expected/frameskip_real.jsonl")
    wanted = [e for e in entries if (e["dataset"], e["case"]) == (name, case)]
    assert len(wanted) == len(cache) == len(dataset)
    for entry in wanted:
        record, scores = cache[name, entry["episode"]], np.array(entry["scores"])
        np.testing.assert_allclose(record.scores, scores, rtol=0, atol=2e-3)
        assert record.protected_indices.tolist() == entry["protected_indices"]
        assert len(record.keep_indices) == len(entry["keep_indices"])
        differing = np.setxor1d(record.keep_indices, entry["keep_indices"])
        assert np.all(np.abs(scores[differing] - scores[entry["keep_indices"]].min()) <= 2e-3)


def test_the_conversion_scores_the_same(real, tmp_path):
    datasets = [rt.open_dataset(real / name, episodes=[3]) for name in ("cr5_v21", "cr5_v30")]
    old, new = rt.score(datasets, tmp_path).values()
    assert old.fingerprint == new.fingerprint and np.array_equal(old.scores, new.scores)


tied_scores = arrays(float, st.integers(1, 60), elements=st.sampled_from([0, 0.25, 0.5, 0.7, 1]))


@given(tied_scores, st.floats(0.01, 0.99), st.integers(1, 8), st.data())
def test_the_pruner_equals_its_description(scores, ratio, minimum, data):
    frames = range(len(scores))
    protected = data.draw(st.sets(st.sampled_from(frames)))
    target = max(minimum, int(ratio * len(scores)))
    candidates = protected | {t for t in frames if scores[t] >= np.quantile(scores, 1 - ratio)}
    best = sorted(frames, key=lambda t: (scores[t], t), reverse=True)
    kept = [t for t in best if t in candidates][:target]
    kept += [t for t in best if t not in candidates][: target - len(kept)]
    ours = keep_best(scores, np.array(sorted(protected), int), ratio, minimum)
    assert ours.tolist() == sorted(kept)


@given(st.sets(st.integers(0, 99), min_size=1), st.integers(1, 12))
def test_gaps_and_shares(frames, max_gap):
    kept = np.array(sorted(frames))
    added = {t for a, b in zip(kept, kept[1:], strict=False) for t in range(a, b, max_gap)}  # noqa: RUF007
    assert fill_gaps(kept, max_gap).tolist() == sorted(frames | added)
    moved = [min((k for k in frames if k >= t), default=max(frames)) for t in range(100)]
    assert np.allclose(draw_shares(kept, 100), [moved.count(k) / 100 for k in kept])
    runs = "".join("k" if t in frames else "." for t in range(100)).split("k")
    assert longest_gap(kept, 100) == max(map(len, runs))


@given(
    arrays(float, st.tuples(st.integers(1, 30), st.integers(1, 9)), elements=st.floats(-1e9, 1e9))
)
def test_scores_lie_between_zero_and_one(actions):
    features = np.random.default_rng(0).normal(size=(min(len(actions), 16), 4))
    scores = Cues.measure(actions, features).scores((0.6, 0.2, 0.2), 2)
    assert scores.shape == (len(actions),) and scores.min() >= 0 and scores.max() == 1
