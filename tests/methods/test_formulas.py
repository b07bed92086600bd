"""The cues and the choice of frames equal their plain definitions."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from retime_nb.methods.cues import action_variation
from retime_nb.methods.keeping import keep_best, quantile

NUMBERS = st.floats(-1e6, 1e6)


@given(
    arrays(float, st.integers(1, 30), elements=st.integers(0, 5)),
    st.sets(st.integers(0, 29)),
    st.floats(0.01, 0.99),
    st.integers(1, 6),
)
def test_keeping_the_best_is_its_definition(scores, protected, ratio, minimum):
    protected = {frame for frame in protected if frame < len(scores)}
    least = np.quantile(scores, 1 - ratio)
    ranked = sorted(
        (score >= least or frame in protected, score, frame) for frame, score in enumerate(scores)
    )
    wanted = sorted(frame for *_, frame in ranked[-max(minimum, int(ratio * len(scores))) :])
    assert keep_best(scores, np.array(list(protected), int), ratio, minimum).tolist() == wanted


@given(arrays(float, st.integers(1, 40), elements=NUMBERS), st.floats(0, 1))
def test_the_quantile_is_numpys(values, share):
    assert quantile(values, share) == np.quantile(values, share)
    assert quantile(values, 0.9) == np.percentile(values, 90)


@given(array_shapes(min_dims=2, max_dims=2, max_side=20), st.integers(0, 99))
def test_action_variation_is_its_definition_to_the_last_digit(shape, seed):
    actions = np.random.default_rng(seed).normal(size=(shape[0] + 1, shape[1]))
    spreads = [actions[t : t + 3].var(axis=0).mean() for t in range(1, len(actions))]
    wanted = np.linalg.norm(np.diff(actions, axis=0), axis=1) + 0.1 * np.array(spreads)
    assert action_variation(actions)[1:].tolist() == wanted.tolist()
