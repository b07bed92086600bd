"""A run that the last release launched resumes, and only with its own edits."""

import json
import shutil
from pathlib import Path

import pytest

import retime_nb as rt
from retime_nb.sampling.config import load_config
from retime_nb.trainers.run_records import RECORD_NAME, other_draws, with_saved_split

RELEASED = Path(__file__).parents[1] / "released"
RUNS = RELEASED / "third/launched_runs"


def resumed(folder, edits=None, **changes):
    """The plan with which a launcher would resume, of the config that wrote the records."""
    entry = {"path": RELEASED / "stored/data/arm"}
    if edits:
        entry |= {"edits": edits, "action_type": "position"}
    run = {"datasets": [entry], "validation_fraction": 0.3, "seed": 5}
    config = load_config(run | {"delta_timestamps": {"action": [0, 0.1]}} | changes)
    return rt.DrawPlan(with_saved_split(config, folder))


def test_a_run_resumes_with_the_split_that_it_had(tmp_path):
    assert other_draws(RUNS / "plain", resumed(RUNS / "plain")) is None
    plan = resumed(RUNS / "edited", shutil.copy(RUNS / "edits.yaml", tmp_path))
    assert other_draws(RUNS / "edited", plan) is None
    assert plan.validation_episodes == {"arm": [1002, 3]}  # and not 2, of the same recording


@pytest.mark.parametrize(("old", "new"), [("wave", "point"), ("10, 2", "10, 3"), ("0, 4", "0, 5")])
def test_other_edits_are_noticed(tmp_path, old, new):
    edits = tmp_path / "edits.yaml"
    edits.write_text((RUNS / "edits.yaml").read_text().replace(old, new))
    difference = other_draws(RUNS / "edited", resumed(RUNS / "edited", edits))
    assert difference == ("It had other edits: edits.yaml, as of then.", True)


def test_edits_that_are_forgotten_or_new_are_noticed():
    assert other_draws(RUNS / "edited", resumed(RUNS / "edited")).involves_edits
    difference = other_draws(RUNS / "plain", resumed(RUNS / "plain", RUNS / "edits.yaml"))
    assert difference == ("It had other edits: none.", True)


def test_another_seed_is_noticed():
    difference = other_draws(RUNS / "plain", resumed(RUNS / "plain", seed=6))
    assert "seed is 5 there and 6 here" in difference.message and not difference.involves_edits


def test_a_newer_version_is_refused(tmp_path):
    (tmp_path / RECORD_NAME).write_text(json.dumps({"format_version": 3}))
    with pytest.raises(rt.DataError, match="format version 3"):
        other_draws(tmp_path, resumed(RUNS / "plain"))
