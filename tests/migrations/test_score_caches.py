"""Caches of format version 1 whose method has changed, or cannot be shown to be the same."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import data_file, set_value, snapshot
from released import jobs

import retime_nb as rt

RELEASED = Path(__file__).parents[1] / "released"
USERS_CACHES = RELEASED / "third/score_caches"

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "stored/data/arm", tmp_path / "data/arm")
    shutil.copytree(RELEASED / "stored/caches", tmp_path / "caches")
    shutil.copytree(USERS_CACHES, tmp_path / "caches", dirs_exist_ok=True)
    for path in tmp_path.rglob("retime_cache.json"):
        path.write_text(path.read_text().replace(jobs.WRITTEN_IN, str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "caches")
    yield
    sys.modules.pop("released_methods", None)


def first_two():
    return rt.open_dataset("data/arm", episodes=[0, 1])


def loader_on(cache):
    entry = {"path": "data/arm", "episodes": [0, 1], "cameras": []}
    return rt.build_dataloader(
        {"datasets": [entry], "temporal_proposal_path": cache, "num_workers": 0}
    )


def files_of(folder):
    return {path: content for path, content in snapshot(folder).items() if path.suffix != ".lock"}


@pytest.mark.parametrize("name", ["idle", "events"])
def test_a_cache_of_a_corrected_method_stays_and_the_advice_works(name, retime):
    folder = Path("caches", name)
    before = files_of(folder)
    state = loader_on(folder).state_dict()

    status = retime("status", folder, "--json")
    assert f"method {name} has changed" in status.err and "new folder" in status.err
    assert "changed or gone" not in status.err
    assert json.loads(status.out)["method_changed"]
    assert json.loads(status.out)["changed_episodes"] == []
    with pytest.raises(rt.RetimeError, match=r"has changed since.*new folder"):
        jobs.score(name, folder)
    assert files_of(folder) == before
    loader_on(folder).load_state_dict(state)

    assert len(jobs.score(name, "new")) == 6 and retime("status", "new").err == ""
    with pytest.raises(rt.UsageError, match="new folder"):
        rt.prune("new", folder)
    again = rt.score("data/arm", folder, rescore=True, **jobs.SCORINGS[name][1])
    assert jobs.cache_values(again) == jobs.cache_values(rt.open_cache("new"))
    assert retime("status", folder).err == ""


def test_changed_data_under_a_corrected_method_is_named_too(retime):
    set_value(data_file(Path("data/arm"), 1), "action", 0, 5.0)
    assert re.search("episodes 1 have changed.*new folder", retime("status", "caches/idle").err)
    with pytest.raises(rt.RetimeError) as refusal:
        loader_on("caches/idle")
    assert retime(*shlex.split(re.search("retime (score.*)", str(refusal.value))[1])).status == 0
    assert len(loader_on("caches/idle_new"))


@pytest.mark.parametrize("name", ["weighted", "Fitted"])
def test_a_cache_of_code_that_cannot_be_compared_trains_and_is_not_replaced(name, retime):
    folder = Path("caches", name)
    before = files_of(folder)
    old = rt.open_cache(folder)
    assert len(old) == 2 and len(loader_on(folder)) and retime("status", folder).err == ""
    assert len(rt.prune(folder, "half", ratio=0.5)) == 2
    for target, ratio in ((folder, 0.2), ("half", 0.5)):
        with pytest.raises(rt.RetimeError, match="new folder"):
            rt.score("data/arm", target, method=f"released_methods:{name}", ratio=ratio)
    assert files_of(folder) == before

    new = rt.score(first_two(), folder, method=f"released_methods:{name}", rescore=True)
    assert [record.revision for record in new.values()] == [2, 2]
    assert np.array_equal(new["arm", 0].scores, old["arm", 0].scores)


def test_a_method_with_its_own_fingerprint_resumes():
    for _ in range(2):
        cache = rt.score(first_two(), "caches/Versioned", method="released_methods:Versioned")
        assert [record.revision for record in cache.values()] == [1, 1]
    assert json.loads((cache.path / "retime_cache.json").read_text())["format_version"] == 2


def test_a_plain_function_with_another_default_does_not_resume(monkeypatch):
    from released.scorer import reach

    monkeypatch.setattr(reach, "__defaults__", (3,))
    with pytest.raises(rt.RetimeError, match="new folder"):
        rt.score("data/arm", "caches/own", method=reach)
