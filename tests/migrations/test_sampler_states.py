"""A run of an earlier release resumes on its own split, which had pieces on both sides."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import retime_nb as rt

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture
def saved(tmp_path):
    """The run's config, state and next batch. Its files are in `tmp_path`."""
    shutil.copytree(RELEASED / "stored/data/arm", tmp_path / "arm")
    shutil.copytree(RELEASED / "third/runs", tmp_path, dirs_exist_ok=True)
    for path in (tmp_path / "saved.json", tmp_path / "run/retime_config.yaml"):
        path.write_text(path.read_text().replace("$FOLDER", str(tmp_path)))
    return json.loads((tmp_path / "saved.json").read_text())


def assert_resumes(config, saved, state=None):
    """Returns the state that the resumed run would save."""
    with pytest.warns(rt.RetimeWarning, match="both in training and in validation"):
        loader = rt.build_dataloader(config)
        validation = rt.build_dataloader(config, split="validation")
    loader.load_state_dict(state or saved["state"])
    new_state = loader.state_dict()
    assert validation.plan.validation_episodes == saved["validation_episodes"]
    batch = next(iter(loader))
    for key, expected in saved["batch"].items():
        np.testing.assert_allclose(batch[key], expected, atol=1e-4)
    return new_state


@pytest.mark.parametrize("start_from", ["its folder", "its first config"])
def test_it_resumes_again_and_again(saved, tmp_path, start_from):
    config = tmp_path / "run/retime_config.yaml" if start_from == "its folder" else saved["config"]
    state = assert_resumes(config, saved)
    assert state["format_version"] == 2
    assert_resumes(config, saved, state)


def test_its_manifest_tells_the_split_where_output_dir_is_another(saved, tmp_path):
    keys = {"output_dir": tmp_path / "later", "valid_anchor_manifest_path": tmp_path / "run"}
    assert_resumes(saved["config"] | keys, saved)


def test_without_its_folder_the_refusal_says_what_to_set(saved):
    config = saved["config"] | {"output_dir": None}
    with pytest.raises(rt.RetimeError, match="has `validation_unit: episode`"):
        rt.build_dataloader(config).load_state_dict(saved["state"])
    assert_resumes(config | {"validation_unit": "episode"}, saved)


@pytest.mark.parametrize(
    "keys", [{"output_dir": None}, {"seed": 1}, {"validation_unit": "recording"}]
)
def test_a_new_run_keeps_recordings_whole(saved, keys):
    plan = rt.DrawPlan.from_config(saved["config"] | keys)
    trained_on = {id % 1000 for id in plan.required_episodes(10**6)["arm"]}
    held_out = {id % 1000 for id in plan.validation_episodes["arm"]}
    assert held_out and trained_on.isdisjoint(held_out)


def test_its_seed_was_its_validation_seed(saved, tmp_path):
    path = tmp_path / "run/retime_config.yaml"
    path.write_text(path.read_text().replace("seed: 42", "seed: 7"))
    config = saved["config"] | {"seed": 7}
    with pytest.warns(rt.RetimeWarning, match="`validation_seed: 7`, and keeps that"):
        assert rt.DrawPlan.from_config(config).split["validation_seed"] == 7
    for new in ({"validation_unit": "recording"}, {"validation_seed": 42}):
        split = rt.DrawPlan.from_config(config | new).split
        assert split == {"validation_unit": "recording", "validation_seed": 42}


def test_a_newer_state_is_refused(saved):
    loader = rt.build_dataloader(saved["config"] | {"output_dir": None})
    with pytest.raises(rt.DataError, match="version is 3; upgrade"):
        loader.load_state_dict(saved["state"] | {"format_version": 3})
