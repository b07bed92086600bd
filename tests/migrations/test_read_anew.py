"""Results of version 1, whose sources now have a rate, or columns that follow an edited task."""

import json
import shutil
import sys
from pathlib import Path

import h5py
import pytest
from builders import data_file, set_value, snapshot

import retime_nb as rt
from retime_nb.migrations.conversions import upgrade_settings

THIRD = Path(__file__).parents[1] / "released/third"

pytestmark = pytest.mark.filterwarnings("error::retime_nb.RetimeWarning")


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    folder = shutil.copytree(THIRD / "read_anew", tmp_path / "stored")
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text().replace("$FOLDER", str(folder)))
    (folder / "edits.yaml").touch()  # a typed list that is older than its data gets a warning
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(THIRD / "score_caches")
    yield json.loads(Path("saved.json").read_text())
    sys.modules.pop("released_methods", None)


def changed_episodes(retime, cache):
    return json.loads(retime("status", cache, "--json").out)["changed_episodes"]


@pytest.mark.parametrize("name", ["lift", "spoken"])
def test_a_run_goes_on_with_its_manifest_and_its_draws(name, saved):
    loader = rt.build_dataloader(saved[name]["config"])
    loader.load_state_dict(saved[name]["state"])
    assert next(iter(loader))["frame_index"].tolist() == saved[name]["frames"]


@pytest.mark.parametrize(
    ("name", "cache"), [("lift", "cache"), ("lift", "cache_with_rate"), ("spoken", "cache")]
)
def test_no_episode_is_scored_again(name, cache, saved, retime, monkeypatch):
    import released_methods

    folder = Path("results", name, cache)
    assert changed_episodes(retime, folder) == []
    monkeypatch.setattr(released_methods.Fitted, "score", lambda *_: pytest.fail("scored again"))
    dataset = rt.open_dataset(**saved[name]["config"]["datasets"][0])
    assert len(rt.score(dataset, folder, method="released_methods:Versioned")) == 2


def test_changed_data_is_still_noticed(saved):
    with h5py.File("lift.hdf5", "a") as file:
        file["data/demo_1/actions"][3, 0] += 1
    set_value(data_file(Path("spoken"), 0), "observation.state", 3, 0.123)
    Path("edits.yaml").touch()
    for name in saved:
        with pytest.raises(rt.RetimeError, match="changed"):
            rt.build_dataloader(saved[name]["config"] | {"temporal_proposal_path": None})


def test_a_copy_without_the_rate_is_still_the_one_that_was_asked_for():
    copy = Path("results/lift/copy")
    before = snapshot(copy)
    rt.convert("lift.hdf5", copy, "zarr")
    assert snapshot(copy) == before
    with pytest.raises(rt.RetimeError, match=r"other settings.*fps"):
        rt.convert(rt.open_dataset("lift.hdf5", fps=10), copy, "zarr")


def test_the_settings_of_a_merge_gain_each_stated_rate():
    stored = {"format_version": 1, "sources": ["a", "b"], "a:fps": None, "b:fps": 10}
    sources = [rt.open_dataset("lift.hdf5", name=name) for name in "ab"]
    upgraded = upgrade_settings(stored, sources)
    assert (upgraded["a:fps"], upgraded["b:fps"]) == (20, 10)


def test_a_copy_that_contradicts_its_task_opens_and_is_not_taken_for_up_to_date():
    copy = Path("results/spoken/copy")
    episode = rt.open_dataset(copy).episode(0)
    assert (episode.task, episode["language_instruction"][0]) == ("pour", "count")
    with pytest.raises(rt.RetimeError, match="Add --update"):
        rt.convert(rt.open_dataset("spoken", edits="edits.yaml"), copy, "zarr")
