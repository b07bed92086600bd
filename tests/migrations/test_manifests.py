"""Manifests of version 1, as released/third/runs/write.py wrote them."""

import json
import os
import shutil
from pathlib import Path

import pytest
from builders import data_file, set_value

import retime_nb as rt
from retime_nb.dataset.recording import Recording

RELEASED = Path(__file__).parents[1] / "released"
NAMES = ["first_lerobot", "first_starvla", "later_lerobot", "later_starvla"]

pytestmark = pytest.mark.filterwarnings("error::retime_nb.RetimeWarning")


@pytest.fixture
def arm(tmp_path, monkeypatch):
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "cache"))
    return shutil.copytree(RELEASED / "stored/data/arm", tmp_path / "arm")


def config_with(name, arm):
    folder = arm.parent / "shared"
    folder.mkdir()
    return {
        "datasets": [{"path": arm, "align": "time"}],
        "sample_format": name.partition("_")[2],
        "valid_anchor_manifest_path": Path(
            shutil.copy(RELEASED / f"third/runs/{name}.json", folder)
        ),
    }


@pytest.mark.parametrize("name", NAMES)
def test_it_holds_for_a_copy_and_is_compared_only_once(arm, name, monkeypatch):
    config = config_with(name, arm)
    path = config["valid_anchor_manifest_path"]
    stored = path.read_bytes()
    (entry,) = rt.DrawPlan.from_config(config).manifest_entries
    (new,) = rt.DrawPlan.from_config(config | {"valid_anchor_manifest_path": None}).manifest_entries
    assert entry.anchors.stops.tolist() == json.loads(stored)["datasets"]["arm"]["anchors"]["stops"]
    assert (entry.fingerprints, entry.row_fingerprints) == (new.fingerprints, new.row_fingerprints)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == stored

    monkeypatch.setattr(Recording, "column", None)
    assert rt.DrawPlan.from_config(config).epoch_draws == len(entry.anchors)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("change", ["video", "rows"])
def test_it_is_refused_for_changed_data(arm, name, change):
    config = config_with(name, arm)
    rt.DrawPlan.from_config(config)
    if change == "rows":
        set_value(data_file(arm, 2), "action", 3, 0.123)
    else:
        videos = arm / "videos/chunk-000/observation.images.top"
        shutil.copyfile(videos / "episode_000001.mp4", videos / "episode_000002.mp4")
    with pytest.raises(rt.RetimeError, match=r"5 episodes unchanged, 1 changed \(2\)"):
        rt.DrawPlan.from_config(config)


def test_it_opens_where_nothing_can_be_written(arm, monkeypatch):
    config = config_with("later_lerobot", arm)
    before = set(arm.parent.rglob("*"))
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    assert rt.DrawPlan.from_config(config).epoch_draws
    assert set(arm.parent.rglob("*")) == before


def test_it_is_rewritten_when_a_migration_asks_for_that(arm):
    config = config_with("later_lerobot", arm)
    path = config["valid_anchor_manifest_path"]
    with pytest.warns(rt.RetimeWarning, match="6 episodes unchanged"):
        rt.DrawPlan.from_config(config | {"valid_anchor_manifest_migration_path": path})
    assert json.loads(path.read_text())["format_version"] == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format_version": 3}, "version 3.*upgrade"), ({"datasets": {"arm": {}}}, "damaged")],
)
def test_a_newer_or_damaged_one_is_refused(arm, change, words):
    config = config_with("later_lerobot", arm)
    path = config["valid_anchor_manifest_path"]
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(rt.DataError, match=words):
        rt.DrawPlan.from_config(config)
