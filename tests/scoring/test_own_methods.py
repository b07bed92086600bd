"""A user's method: its settings, its fit, and never a stale score when its weights change."""

import collections
import dataclasses
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import pytest
import torch
from builders import data_file, make_dataset, record_lines, set_value
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.methods.code import code_fingerprint


@pytest.fixture
def root(tmp_path):
    return make_dataset(tmp_path / "arm", (20, 31, 25, 22), camera=None)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def written(folder):
    return json.loads((folder / "shard_00_of_01.status.json").read_text())["written"]


def quietly(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", rt.RetimeWarning)
        return rt.score(*arguments, **options)


# Each of these gives a scorer of frame × weight, and a function that sets the weight.


def in_an_object(tmp_path):
    class Scorer:
        def __call__(self, episode):
            return np.arange(len(episode)) * self.weight

    scorer = Scorer()
    return scorer, functools.partial(setattr, scorer, "weight")


def in_a_bound_method(tmp_path):
    scorer, change = in_an_object(tmp_path)
    return scorer.__call__, change


def in_a_partial(tmp_path):
    weights = np.zeros(5000)  # too long for its repr to show the middle

    def scorer(episode, weights):
        return np.arange(len(episode)) * weights[2500]

    return functools.partial(scorer, weights=weights), functools.partial(weights.__setitem__, 2500)


GLOBAL = {}


def helper(episode):
    return np.arange(len(episode)) * GLOBAL["weight"]


def in_a_global_of_a_helper(tmp_path):
    return lambda episode: helper(episode), functools.partial(GLOBAL.__setitem__, "weight")


def in_a_decorated_torch_model(tmp_path):
    model = torch.nn.Linear(1, 1, bias=False).bfloat16()

    @torch.no_grad()
    def scorer(episode):
        return model(torch.arange(len(episode))[:, None].bfloat16())[:, 0].float().numpy()

    return scorer, model.weight.data.fill_


def in_a_file(tmp_path):
    path = str(tmp_path / "weights.npy")

    def change(weight):
        np.save(path, np.full(2 + weight, weight))

    return lambda episode: np.arange(len(episode)) * np.load(path)[0], change


def in_a_file_of_the_same_size_and_time(tmp_path):
    path = tmp_path / "weights.npy"

    def change(weight):
        np.save(path, [weight])
        os.utime(path, (0, 0))

    return lambda episode: np.arange(len(episode)) * np.load(path)[0], change


def in_a_method(tmp_path):
    class Weighted(rt.Method):
        _weight: int

        def score(self, episode, fit):
            return np.arange(len(episode)) * self._weight

    method = Weighted()
    return method, functools.partial(setattr, method, "_weight")


HIDING_PLACES = [
    *(in_an_object, in_a_bound_method, in_a_partial, in_a_global_of_a_helper),
    *(in_a_decorated_torch_model, in_a_file, in_a_file_of_the_same_size_and_time, in_a_method),
]


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_changed_weights_never_get_the_old_scores(root, folder, tmp_path, place):
    scorer, set_weight = place(tmp_path)
    set_weight(1)
    quietly(root, folder, method=scorer)
    cache = quietly(root, folder, method=scorer)
    assert written(folder) == 0 and cache["arm", 0].scores.tolist() == list(range(20))

    set_weight(-1)
    with pytest.warns(rt.RetimeWarning, match="scored again"):
        cache = rt.score(rt.open_dataset(root, episodes=[0]), folder, method=scorer)
    assert cache["arm", 0].scores.tolist() == list(range(0, -20, -1))
    assert list(cache) == [("arm", 0)] and len(cache.missing) == 3  # old and new are not mixed
    assert len(quietly(root, folder, method=scorer)) == 4 and written(folder) == 3


@pytest.mark.parametrize("options", [{}, {"shard_index": 0}])
def test_what_cannot_be_read_is_not_reused(root, folder, options):
    signs = (sign for sign in [1] * 4 + [-1] * 4)

    def scorer(episode):
        return np.arange(len(episode)) * next(signs)

    with pytest.warns(rt.RetimeWarning, match="`fingerprint` of its own"):
        assert rt.score(root, folder, method=scorer, **options)["arm", 3].scores[1] == 1
    with pytest.warns(rt.RetimeWarning, match="scored again"):
        assert rt.score(root, folder, method=scorer, **options)["arm", 3].scores[1] == -1


def test_a_fingerprint_of_its_own_makes_it_resumable(root, folder):
    signs = (1 for _ in range(99))

    class Opaque(rt.Method):
        def fingerprint(self):
            return "version 1"

        def score(self, episode, fit):
            return np.arange(len(episode)) * next(signs)

    quietly(root, folder, method=Opaque)
    assert len(quietly(root, folder, method=Opaque)) == 4 and written(folder) == 0


@dataclasses.dataclass
class Box:
    content: object


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(st.text(max_size=2), inner, max_size=3),
        st.builds(Box, inner),
        st.builds(collections.deque, st.lists(inner, max_size=2)),
    ),
)


@given(values, values)
def test_values_have_one_fingerprint_exactly_if_they_are_the_same(one, other):
    copy = eval(repr(one), {"Box": Box, "deque": collections.deque})
    assert code_fingerprint(one) == code_fingerprint(copy) is not None
    assert (code_fingerprint(one) == code_fingerprint(other)) == (repr(one) == repr(other))


MODULE = """
    import pathlib, re
    import numpy as np
    import retime_nb as rt

    WORDS, PATTERN = {"a", "b", "c", "d"}, re.compile("a+")

    class Far(rt.Method):
        column: int = 0

        def fit(self, dataset):
            with pathlib.Path(__file__).with_name("fits.log").open("a") as log:
                log.write("fit\\n")
            assert WORDS and PATTERN
            return {"mean": np.concatenate([e.actions for e in dataset], dtype=float).mean(axis=0)}

        def score(self, episode, fit):
            return np.abs(episode.actions - fit["mean"])[:, self.column]

    class Ends(Far):
        def score(self, episode, fit):
            return rt.Scores(super().score(episode, fit), protected=[len(episode) - 1])

        def cut(self, scores, protected):
            return [*protected, *range(self.budget(len(scores)) - 1)]

    SIGN = 1

    def by_sign(episode):
        return SIGN * np.arange(len(episode))
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """A user's module in the working folder, and a function that counts its fits."""
    (tmp_path / "my_methods.py").write_text(textwrap.dedent(MODULE))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    yield lambda: (tmp_path / "fits.log").read_text().count("fit")
    sys.modules.pop("my_methods", None)


def true_scores(root, id, column=0, **options):
    dataset = rt.open_dataset(root, **options)
    mean = np.concatenate([episode.actions for episode in dataset], dtype=float).mean(axis=0)
    return np.abs(dataset.episode(id).actions - mean)[:, column]


def test_one_fit_serves_every_shard_and_every_later_run(root, folder, tmp_path, mine, retime):
    call = ["score", root, "-o", folder, "--method", "my_methods:Far", "--setting", "column=1"]
    for index in (1, 0):
        done = retime(*call, "--shard-count", 2, "--shard-index", index)
        assert done.status == 0 and "warning" not in done.err
    cache = quietly(rt.open_dataset(root, episodes=[2]), folder, method="my_methods:Far", column=1)
    assert mine() == 1 and written(folder) == 0 and len(cache) == 4
    assert np.array_equal(cache["arm", 2].scores, true_scores(root, 2, column=1))

    rt.score(root, tmp_path / "here", method="my_methods:Far", column=1)
    assert record_lines(tmp_path / "here") == record_lines(folder)
    other = retime(*call[:-1], "column=0")
    assert other.status == 1 and "column is 1 there and 0 here" in other.err and mine() == 2


def test_the_fit_follows_the_data(root, folder, tmp_path, mine):
    quietly(root, folder, method="my_methods:Far")
    copy = shutil.copytree(root, tmp_path / "copy/arm", copy_function=shutil.copy)
    assert len(quietly(copy, folder, method="my_methods:Far")) == 4 and written(folder) == 0

    set_value(data_file(copy, 3), "action", 4, 1000.0)
    with pytest.warns(rt.RetimeWarning, match="fit to arm has changed"):
        cache = rt.score(rt.open_dataset(copy, episodes=[0]), folder, method="my_methods:Far")
    assert list(cache) == [("arm", 0)]
    assert np.array_equal(cache["arm", 0].scores, true_scores(copy, 0))

    with pytest.warns(rt.RetimeWarning, match="fit to arm has changed"):
        without = rt.open_dataset(copy, exclude_episodes=[3])
        cache = rt.score(without, folder, method="my_methods:Far")
    assert np.array_equal(cache["arm", 0].scores, true_scores(copy, 0, exclude_episodes=[3]))


def test_a_fit_that_fails_claims_nothing(root, folder, mine):
    set_value(data_file(root, 1), "action", 4, float("nan"))
    with pytest.raises(rt.DataError, match="--exclude-episodes"):
        rt.score(root, folder, method="my_methods:Far")
    without = rt.open_dataset(root, exclude_episodes=[1])
    assert len(quietly(without, folder, method="my_methods:Far", column=1)) == 3


def test_a_runs_advice_fills_a_fitted_cache(root, folder, mine, retime):
    first = rt.open_dataset(root, episodes=[0, 1])
    rt.score(first, folder, method="my_methods:Far", column=1, ratio=0.4, vision=False)
    config = {"datasets": [root], "temporal_proposal_path": folder}
    with pytest.raises(rt.RetimeError, match="not scored") as refusal:
        rt.DrawPlan.from_config(config)
    assert retime(*shlex.split(re.search("retime (score.*)", str(refusal.value))[1])).status == 0
    draws, cache = rt.DrawPlan.from_config(config).draws(np.arange(40)), rt.open_cache(folder)
    pairs = zip(draws.episode.tolist(), draws.frame, strict=True)
    assert all(frame in cache["arm", id].keep_indices for id, frame in pairs)


def test_a_cache_never_imports_the_code_that_it_names(root, folder, tmp_path, mine, retime):
    rt.score(root, folder, method="my_methods:Ends", min_keep=1)
    rt.score(root, tmp_path / "direct", method="my_methods:Ends", min_keep=1, ratio=0.3)
    rt.score(root, tmp_path / "plain", method="my_methods:Far")
    del sys.modules["my_methods"]
    assert rt.open_cache(folder)["arm", 0].keep_indices.tolist() == [0, 1, 2, 19]
    assert retime("report", folder, "-o", tmp_path / "r.html", "--max-episodes", 1).status == 0
    assert "changed" not in (tmp_path / "r.html").read_text()
    assert (
        len(rt.prune(tmp_path / "plain", tmp_path / "half", ratio=0.5)["arm", 0].keep_indices) == 10
    )

    call = ["prune", folder, "-o", tmp_path / "pruned", "--ratio", 0.3]
    refusal = retime(*call)
    assert refusal.status == 2 and "--method my_methods:Ends" in refusal.err
    assert "my_methods" not in sys.modules and not (tmp_path / "pruned").exists()
    assert retime(*call, "--method", "my_methods:Far").status == 2
    assert retime(*call, "--method", "my_methods:Ends").status == 0
    assert record_lines(tmp_path / "pruned") == record_lines(tmp_path / "direct")


def test_shards_say_that_they_miss_a_change_made_in_this_process(root, folder, mine):
    import my_methods

    my_methods.SIGN = -1
    with pytest.warns(rt.RetimeWarning, match="shards import it anew"):
        cache = rt.score(root, folder, method=my_methods.by_sign, shard_count=1)
    assert cache["arm", 0].scores[1] == 1
    with pytest.warns(rt.RetimeWarning, match="scored again"):
        assert rt.score(root, folder, method=my_methods.by_sign)["arm", 0].scores[1] == -1


def test_a_fingerprint_is_the_same_in_every_process(mine):
    code = "import my_methods; print(my_methods.Ends().fingerprint())"
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    }
    assert len(printed) == 1 and b"None" not in printed.pop()


@pytest.mark.parametrize(
    ("kept", "protected"), [([0.5], ()), ([99], ()), ([[1]], ()), ([True], ()), ([1], [-1])]
)
def test_frames_that_are_none_fail_their_episode(root, folder, kept, protected):
    class Wrong(rt.Method):
        def score(self, episode, fit):
            return rt.Scores(np.ones(len(episode)), protected)

        def cut(self, scores, protected):
            return kept

    with pytest.warns(rt.RetimeWarning, match="whole numbers from 0 to 19"):
        assert not rt.score(root, folder, method=Wrong)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--setting", "colum=1"], "Did you mean 'column'"),
        (["--setting", "column"], "KEY=VALUE"),
        (["--setting", "column=[1"], "not valid YAML"),
        (["--setting", "column=first"], "valid integer"),
        (["--setting", "ratio=0.1", "--ratio", 0.5], "both"),
        (["--seed", 3], "is a setting of random"),
    ],
)
def test_wrong_settings_are_named(root, folder, mine, retime, flags, words):
    done = retime("score", root, "-o", folder, "--method", "my_methods:Far", *flags)
    assert done.status == 2 and words in done.err and not folder.exists()


@pytest.mark.filterwarnings("ignore:Field name")
def test_a_setting_cannot_take_the_place_of_a_hook(root, folder):
    class Clash(rt.Method):
        budget: int = 3

        def score(self, episode, fit):
            return np.ones(len(episode))

    with pytest.raises(rt.UsageError, match="cannot have a setting 'budget'"):
        rt.score(root, folder, method=Clash)
