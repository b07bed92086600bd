"""Work folders of `retime stats` that earlier releases wrote."""

import json
import shutil
from pathlib import Path

import pytest
from builders import data_file, edit_columns

import retime_nb as rt
from retime_nb.shards.assignment import Shard
from retime_nb.stats.job import StatsJob, StatsParameters

RELEASED = Path(__file__).parents[1] / "released"
ARM = {"path": "data/arm"}
EDITED_ARM = ARM | {
    "action_type": "position",
    "gripper_dims": [6],
    "edits": "second/curated.yaml",
    "cameras": ["observation.images.top"],
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "stored/data/arm", tmp_path / "data/arm")
    shutil.copytree(RELEASED / "stored/statistics", tmp_path / "statistics")
    shutil.copytree(RELEASED / "second", tmp_path / "second")
    monkeypatch.chdir(tmp_path)


def outcomes(options, folder):
    job = StatsJob(StatsParameters.parse({"datasets": [options], "work_dir": folder}))
    return job.run_shard(Shard(0, 1))


@pytest.mark.parametrize(
    ("options", "folder"), [(ARM, "statistics"), (EDITED_ARM, "second/statistics")]
)
def test_a_result_of_version_1_holds_until_its_episode_changes(options, folder):
    count = len(rt.open_dataset(**options))
    for _ in range(2):  # the second time, the manifest is of version 2 and the results are not
        assert outcomes(options, folder) == {"completed_before": count}
    assert json.loads(Path(folder, "retime_stats.json").read_text())["format_version"] == 2
    # The edit list would refuse another action or state.
    edit_columns(
        data_file(Path("data/arm"), 1), timestamp=lambda times: [2 * time for time in times]
    )
    assert outcomes(options, folder) == {"completed_before": count - 1, "written": 1}


def test_a_result_of_version_1_is_not_used_for_other_columns():
    wider = ARM | {"action_keys": ["action", "timestamp"]}
    assert outcomes(wider, "statistics").keys() == {"written"}


def test_other_frames_and_a_newer_version_are_refused():
    with pytest.raises(rt.RetimeError, match="images is 'sampled' there and 'all' here"):
        rt.compute_stats("data/arm", images="all", work_dir="statistics")
    Path("statistics/retime_stats.json").write_text('{"format_version": 3, "images": "sampled"}')
    with pytest.raises(rt.DataError, match=r"format version 3.* upgrade"):
        outcomes(ARM, "statistics")
