"""The copy of the rows changes no batch, is shared where it can be, and does not pile up."""

import gc
import json
import os
import shutil
import time

import numpy as np
import psutil
import pytest
from builders import data_file, edit_columns, make_dataset, set_value
from loader_runs import assert_same, batches, scored_run

import retime_nb as rt
from retime_nb.dataset.options import DatasetOptions
from retime_nb.dataset.reader import Reader
from retime_nb.demo.other_formats import example_droid
from retime_nb.loading import dataset as loading
from retime_nb.loading.rows import UNUSED_DAYS, CopiedRows


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    """A function that lists the copies in a user's cache, which is empty at first."""
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "user"))
    return lambda: set((tmp_path / "user/rows").glob("*.arrow"))


@pytest.fixture
def run(tmp_path):
    return scored_run(tmp_path)


@pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")
@pytest.mark.parametrize("kind", ["numbers", "gr1", "rlds"])
def test_copied_rows_change_no_batch(run, real, tmp_path, monkeypatch, kind):
    root = tmp_path / "numbers"
    run |= {"normalize": {"action": "quantile"}, "window_align": "time", "num_workers": 1}
    if kind == "numbers":
        for id in range(3):
            edit_columns(data_file(root, id), note=lambda _, id=id: [f"é{id}"] * (40, 31, 25)[id])
    else:
        gr1 = {
            "path": real / "gr1_v20",
            "action_keys": "action.left_arm,action.waist",
            "cameras": [],
        }
        entry = gr1 if kind == "gr1" else {"path": example_droid(), "fps": 10}
        run |= {
            "datasets": [entry],
            "delta_timestamps": {"action": [0, 0.1]},
            "temporal_proposal_path": None,
        }
    direct = batches(run)
    assert not (tmp_path / "user/rows").exists()
    monkeypatch.setattr(loading, "MEMORY_BYTES", 1000)
    assert_same(batches(run), direct)
    if kind == "numbers":
        set_value(data_file(root, 0), "observation.state", 0, 99.0)
        assert (
            max(b["observation.state"].max() for b in batches(run, 12, temporal_proposal_path=None))
            == 99
        )
    assert len(list((tmp_path / "user/rows").glob("*.arrow"))) == 1


def test_runs_keep_each_others_copies_until_the_data_changes(tmp_path, monkeypatch, copies):
    root = make_dataset(tmp_path / "arm", camera=None)
    edit_lists = [{0: {"cut": [[0, 5]]}}, {0: {"cut": [[5, 9]]}}, {1: {"drop": True}}]
    choices = [{}, {"action_keys": ["action", "timestamp"]}, {"episodes": [0, 1]}]
    for number, episodes in enumerate(edit_lists):
        path = tmp_path / f"edits {number}.json"
        path.write_text(json.dumps({"episodes": episodes}))
        choices.append({"edits": path})
    runs = [{"datasets": [{"path": root} | choice], "num_workers": 0} for choice in choices]
    direct = [batches(run) for run in runs]

    monkeypatch.setattr(loading, "MEMORY_BYTES", 1000)
    for run, expected in zip(runs, direct, strict=True):
        assert_same(batches(run), expected)
    written = {path: path.stat().st_ino for path in copies()}
    assert len(written) == 3  # of all recordings, of 0 and 1, and of 0 and 2
    for run in runs:
        rt.build_dataloader(run)
    assert {path: path.stat().st_ino for path in copies()} == written

    for value in range(3):
        set_value(data_file(root, 0), "action", 0, float(value))
        rt.build_dataloader(runs[value])
        (copy,) = copies()
        assert {path.name for path in copy.parent.iterdir()} <= {copy.name, f".{copy.name}.lock"}


def test_copies_that_no_run_uses_are_deleted(tmp_path, copies):
    dataset = rt.open_dataset(make_dataset(tmp_path / "arm", camera=None))
    used, unused = (CopiedRows(dataset, [id], ["action"]).path for id in (0, 1))
    long_ago = time.time() - (UNUSED_DAYS + 1) * 24 * 3600
    for path in (used, unused):
        os.utime(path, (long_ago, long_ago))
    CopiedRows(dataset, [0], ["action"])
    new = CopiedRows(dataset, [2], ["action"]).path
    assert copies() == {used, new}


class Generated(Reader):
    """Recordings whose columns are computed by a function of their id."""

    format = "generated"

    @classmethod
    def recognizes(cls, path):
        return False

    def __init__(self, root, count, length, columns):
        self.root, self.columns = root, columns
        self.declared_lengths = dict.fromkeys(range(count), length)
        self.features = {}

    def length(self, episode):
        return self.declared_lengths[episode]

    def keys(self, episode):
        return list(self.columns(episode))

    def column(self, episode, key):
        return self.columns(episode)[key]


def generated(folder, *arguments):
    folder.mkdir()
    return rt.Dataset(Generated(folder, *arguments), DatasetOptions.parse({"path": folder}))


def test_every_column_comes_back_as_the_reader_gave_it(tmp_path):
    def columns(id):
        by_type = {
            dtype: np.arange(id, id + 4).astype(dtype) for dtype in ["?", "u1", "f2", ">f4", "i8"]
        }
        by_key = by_type | {
            "matrix": np.full((4, 2, 3), id, "f4"),
            "text": np.array([f"é{id}"] * 4),
            "blob": np.array([b"\x80"] * 4, object),
            "other type": np.full(4, 0.1, "f8" if id % 2 else "f4"),
            "other shape": np.full((4, 1 + id % 2), id),
        }
        return by_key | {"odd" if id % 2 else "even": np.ones(4)}

    dataset = generated(tmp_path / "data", 70, 4, columns)
    copy = CopiedRows(dataset, dataset.episode_ids, [*columns(0), "odd"])
    for episode in dataset:
        recording = copy.recording(episode.id)
        assert recording.stored_keys == episode.stored_keys and recording.tasks() == episode.tasks
        assert {"?", "u1", "f2", "i8", "matrix", "text"} <= recording.columns.keys()
        for key in episode.stored_keys:
            values = recording.column(key)
            assert values.dtype == episode[key].dtype and np.array_equal(values, episode[key])


def test_looking_up_every_recording_takes_no_memory(tmp_path):
    dataset = generated(tmp_path / "data", 600, 500, lambda id: {"action": np.full((500, 25), 1.0)})
    copy = CopiedRows(dataset, dataset.episode_ids, ["action"])
    copy.recording(0)
    before = psutil.Process().memory_info().rss
    assert all(copy.recording(id).column("action").all() for id in dataset.episode_ids)
    assert psutil.Process().memory_info().rss - before < copy.path.stat().st_size / 6


def test_evicted_copies_are_closed_and_a_run_outlives_its_cache(tmp_path, request):
    gc.disable()  # only what is closed, or that nothing refers to, is then let go
    request.addfinalizer(gc.enable)
    dataset = rt.open_dataset(make_dataset(tmp_path / "arm", (9, 7), camera=None))
    copies = [CopiedRows(dataset, [0, 1], ["action", f"key {number}"]) for number in range(80)]
    assert [len(copy.recording(0)) for copy in copies] == [9] * 80
    paths = [file.path for file in psutil.Process().open_files()]
    assert sum(path.startswith(f"{tmp_path}/user/") for path in paths) == 64

    shutil.rmtree(tmp_path / "user")
    assert np.array_equal(copies[0].recording(1).column("action"), dataset.episode(1).actions)
