"""Stored windows change no batch, follow the list and the data, and may be lost at any time."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from builders import CAMERA, data_file, edit_columns, make_dataset, set_value
from loader_runs import assert_same, batches

import retime_nb as rt
from retime_nb.dataset.episode import Episode
from retime_nb.loading import dataset as loading
from retime_nb.loading import windows

pytestmark = pytest.mark.filterwarnings("ignore:.*not tied to its takes")
LENGTHS = 40, 31, 25
ROBOT = {"action_type": "position", "gripper_dims": []}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A function that lists the stored windows in a user's cache, which is empty at first."""
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "user"))
    return lambda: list((tmp_path / "user/rows").glob("*.windows"))


def write_edits(path, speed):
    episodes = {0: {"speed": [[5, 30, speed]], "cut": [[0, 3]]}, 2: {"speed": [[0, 25, 0.7]]}}
    episodes[2]["task"] = "wave é"
    path.write_text(json.dumps({"episodes": episodes}))


@pytest.fixture
def run(tmp_path):
    root = make_dataset(tmp_path / "numbers", LENGTHS)
    for id, length in enumerate(LENGTHS):
        notes = [f"é{row}" for row in range(length)]
        edit_columns(data_file(root, id), note=lambda _, notes=notes: notes)
    write_edits(tmp_path / "edits.json", 1.5)
    return {
        "datasets": [{"path": root, "edits": tmp_path / "edits.json", **ROBOT}],
        "delta_timestamps": {"action": [0, 0.1, 1], CAMERA: [-0.2, 0]},
        "num_workers": 0,
    }


def worked_out_at_each_draw(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "store_if_retimed", lambda *_: None)
        return batches(run)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"window_align": "time", "normalize": {"action": "mean_std"}, "num_workers": 1},
        {"delta_timestamps": {"note": [0, 0.3], "timestamp": [-0.1, 0]}},
        {"sample_format": "starvla", "delta_timestamps": {"action": [0, 0.1]}, "image_size": 8},
    ],
)
def test_stored_windows_change_no_batch(run, files, monkeypatch, changes):
    expected = worked_out_at_each_draw(run | changes)
    monkeypatch.setattr(windows, "BLOCK_BYTES", 1000)
    assert_same(batches(run | changes), expected)
    monkeypatch.setattr(loading, "MEMORY_BYTES", 1000)
    assert_same(batches(run | changes), expected)
    assert len(files()) == 1


def test_a_draw_interpolates_nothing_until_the_file_is_lost(run, files, monkeypatch):
    dataset = rt.build_dataloader(run).dataset
    with monkeypatch.context() as patch:
        patch.setattr(Episode, "at_times", None)
        expected = [dataset.collate(dataset.__getitems__(range(40)))]
    (path,) = files()
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    assert_same([dataset.collate(dataset.__getitems__(range(40)))], expected)
    rt.build_dataloader(run)
    assert path.read_bytes() == whole
    path.unlink()
    assert_same([dataset.collate(dataset.__getitems__(range(40)))], expected)


def test_the_file_is_replaced_when_the_list_or_the_data_changes(run, tmp_path, files):
    batches(run)
    write_edits(tmp_path / "edits.json", 2.5)
    assert_same(batches(run), worked_out_at_each_draw(run))
    set_value(data_file(tmp_path / "numbers", 0), "action", 17, 50.0)
    assert_same(batches(run), worked_out_at_each_draw(run))
    assert len(files()) == 1


def test_an_episode_of_another_type_keeps_its_values(run, tmp_path):
    def thirds(values):
        return (np.array(values, np.float64) / 3).tolist()

    edit_columns(data_file(tmp_path / "numbers", 2), action=thirds)
    dataset = rt.open_dataset(tmp_path / "numbers")
    assert dataset.episode(0).actions.dtype != dataset.episode(2).actions.dtype
    run |= {"normalize": {"action": "mean_std"}}
    assert_same(batches(run), worked_out_at_each_draw(run))


def test_a_full_disk_only_slows_the_run(run, files, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.warns(rt.RetimeWarning, match="Set RETIME_CACHE_DIR"):
        assert_same(batches(run), worked_out_at_each_draw(run))
    assert not files()


def test_a_folder_that_cannot_be_entered_only_slows_the_run(run, tmp_path):
    (tmp_path / "user").mkdir(exist_ok=True)
    (tmp_path / "user/rows").touch()
    with pytest.warns(rt.RetimeWarning, match="Set RETIME_CACHE_DIR"):
        assert_same(batches(run), worked_out_at_each_draw(run))
