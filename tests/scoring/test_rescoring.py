"""Edited code, code that cannot be seen, and scoring again on request."""

import importlib
import subprocess
import sys
import warnings

import numpy as np
import pytest
from builders import make_dataset

import retime_nb as rt

SCORER = """
import numpy as np

def score(episode):
    import lab_helpers
    return lab_helpers.signed(np.arange(len(episode)))
"""
HELPER = "SIGN = 1\n\ndef signed(values):\n    return +SIGN * values\n"
EDITS = {"constant": ("SIGN = 1", "SIGN = -1"), "code": ("+SIGN", "-SIGN")}


@pytest.fixture
def root(tmp_path):
    return make_dataset(tmp_path / "arm", (20,) * 6, camera=None)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """A folder on the import path, with a scorer that needs `lab_helpers`."""
    (tmp_path / "lab_scorer.py").write_text(SCORER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    forget_modules()


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("lab_")]:
        del sys.modules[name]
    importlib.invalidate_caches()


def edit(path, kind):
    path.write_text(path.read_text().replace(*EDITS[kind]))


def signs(cache):
    return {record.scores[1] for record in cache.values()}


def revisions(cache):
    return {record.revision for record in cache.values()}


@pytest.mark.parametrize("kind", EDITS)
def test_a_helper_is_watched_in_a_folder_named_packages(root, folder, modules, monkeypatch, kind):
    helper = modules / "my-packages/lab_helpers.py"
    helper.parent.mkdir()
    helper.write_text(HELPER)
    monkeypatch.syspath_prepend(helper.parent)
    rt.score(root, folder, method="lab_scorer:score")
    forget_modules()
    assert revisions(rt.score(root, folder, method="lab_scorer:score")) == {1}
    edit(helper, kind)
    forget_modules()
    with pytest.warns(rt.RetimeWarning, match="other code or weights"):
        assert signs(rt.score(root, folder, method="lab_scorer:score")) == {-1}


def test_every_file_of_an_installed_helper_is_watched(root, folder, modules):
    package = modules / "installed/lab_helpers"
    package.mkdir(parents=True)
    package.with_name("lab_helpers-1.0.dist-info").mkdir()
    (package / "__init__.py").write_text("from .outer import signed\n")
    (package / "outer.py").write_text(
        "from . import inner\n\ndef signed(values):\n    return inner.signed(values)\n"
    )
    (package / "inner.py").write_text(HELPER)
    program = (
        "import sys, retime_nb as rt; sys.path.append('installed');"
        "rt.score(*sys.argv[1:], method='lab_scorer:score')"
    )

    def score_in_new_program():
        subprocess.run([sys.executable, "-B", "-c", program, root, folder], check=True)
        return rt.open_cache(folder)

    score_in_new_program()
    assert revisions(score_in_new_program()) == {1}
    edit(package / "inner.py", "code")
    assert signs(score_in_new_program()) == {-1}


@pytest.mark.parametrize("is_installed", [False, True])
@pytest.mark.parametrize("kind", EDITS)
def test_scores_of_code_that_was_not_reloaded_never_pass_as_new(
    root, folder, modules, monkeypatch, kind, is_installed
):
    warnings.simplefilter("ignore", rt.RetimeWarning)
    helper = modules / "helpers/lab_helpers.py"
    helper.parent.mkdir()
    helper.write_text(HELPER)
    if is_installed:
        helper.with_name("lab_helpers-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(helper.parent)
    importlib.import_module("lab_helpers")
    edit(helper, kind)
    assert signs(rt.score(root, folder, method="lab_scorer:score")) == {1}
    forget_modules()
    assert signs(rt.score(root, folder, method="lab_scorer:score")) == {-1}


def test_weights_that_are_written_during_a_run_do_not_take_over_its_scores(root, folder, tmp_path):
    path = tmp_path / "weights.npy"
    np.save(path, [1])

    def scorer(episode):
        sign = np.load(path)[0]
        np.save(path, [-1])  # as a training run beside this one may
        return sign * np.arange(len(episode))

    assert signs(rt.score(root, folder, method=scorer)) == {1, -1}
    with pytest.warns(rt.RetimeWarning, match="scored again"):
        assert signs(rt.score(root, folder, method=scorer)) == {-1}


@pytest.fixture
def unseen_sign(modules, monkeypatch):
    """A scorer whose sign comes from the environment, and a function that sets it."""
    helper = "import os\n\ndef signed(values):\n    return int(os.environ['LAB_SIGN']) * values\n"
    (modules / "lab_helpers.py").write_text(helper)
    monkeypatch.setenv("LAB_SIGN", "1")
    return lambda sign: monkeypatch.setenv("LAB_SIGN", str(sign))


def test_rescoring_hides_every_old_record_and_resumes(root, folder, unseen_sign, retime):
    rt.score(root, folder, method="lab_scorer:score")
    unseen_sign(-1)
    assert signs(rt.score(root, folder, method="lab_scorer:score")) == {1}

    part = rt.open_dataset(root, episodes=[0, 1])
    cache = rt.score(part, folder, method="lab_scorer:score", rescore=True)
    assert signs(cache) == {-1} and len(cache.missing) == 4
    assert "2, 3, 4, 5 count as missing" in retime("status", folder).err
    cache = rt.score(root, folder, method="lab_scorer:score")
    assert len(cache) == 6 and signs(cache) == {-1} and revisions(cache) == {2}


@pytest.mark.parametrize("calls", [[()], [("--shard-index", 1), ("--shard-index", 0)]])
def test_rescoring_in_shards(root, folder, unseen_sign, retime, calls):
    rt.score(root, folder, method="lab_scorer:score")
    unseen_sign(-1)
    command = ["score", root, "-o", folder, "--method", "lab_scorer:score", "--rescore"]
    for flags in calls:
        assert retime(*command, "--shard-count", 2, *flags).status == 0
    cache = rt.open_cache(folder)
    assert len(cache) == 6 and signs(cache) == {-1} and revisions(cache) == {2}


def test_any_error_of_a_reader_fails_only_its_episode(root, folder, monkeypatch):
    dataset = rt.open_dataset(root)
    column = type(dataset.reader).column

    def broken_column(reader, episode, key):
        if episode == 2:
            raise ZeroDivisionError
        return column(reader, episode, key)

    monkeypatch.setattr(type(dataset.reader), "column", broken_column)
    with pytest.warns(rt.RetimeWarning, match="ZeroDivisionError"):
        assert len(rt.score(dataset, folder, vision=False)) == 5
