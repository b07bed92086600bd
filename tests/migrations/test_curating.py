"""Work folders of `retime curate` that an earlier release wrote."""

import json
import shutil
from pathlib import Path

import pytest

import retime_nb as rt

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture
def arm():
    return rt.open_dataset(RELEASED / "stored/data/arm", action_type="position", gripper_dims=[6])


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED / "second/curating", tmp_path / "curating")


def test_a_folder_of_version_1_is_accepted_and_its_takes_are_made_once_more(arm, folder):
    log = folder / "shard_00_of_01.jsonl"
    for _ in range(2):
        assert dict(rt.curate(arm, work_dir=folder)) == dict(rt.curate(arm))
        entries = [json.loads(line) for line in log.read_text().splitlines()]
        assert [entry["revision"] for entry in entries] == [1] * len(arm) + [2] * len(arm)
    assert json.loads((folder / "retime_curate.json").read_text()) == {"format_version": 2}


def test_a_newer_curating_folder_is_refused(arm, folder):
    (folder / "retime_curate.json").write_text('{"format_version": 3}')
    with pytest.raises(rt.DataError, match=r"format version 3.* upgrade"):
        rt.curate(arm, work_dir=folder)
