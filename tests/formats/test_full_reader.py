"""A user's reader with all the optional methods of the manual, with and without edits."""

import json

import numpy as np
import pytest
from builders import actions_of, numbered, shown
from lab_format import LabReader

import retime_nb as rt
from retime_nb.formats import locating

LENGTHS = {0: 20, 1: 31, 2: 25}
CUT_FRAMES = 4  # from the start of episode 1


class WithoutStamp(LabReader):
    stamp = rt.Reader.stamp


@pytest.fixture(autouse=True)
def _only_the_lab_reader_is_registered(monkeypatch):
    monkeypatch.setenv(locating.READERS_VARIABLE, "")
    monkeypatch.setattr(locating, "_registered", {})
    rt.register_reader(LabReader)


def archive_of(lab, id):
    return lab.parent / f"disk/take_{id}.npz"


def record(lab, id, scale=1):
    frames = np.stack([numbered(1000 * id + row) for row in range(LENGTHS[id])])
    np.savez(archive_of(lab, id), action=scale * actions_of(id, LENGTHS[id]), top=frames)


@pytest.fixture
def lab(tmp_path):
    lab = tmp_path / "lab"
    (lab / "catalogue").mkdir(parents=True)
    (tmp_path / "disk").mkdir()
    takes = []
    for id, split in enumerate(["train", "train", "val"]):
        record(lab, id)
        takes.append({"id": id, "split": split, "file": str(archive_of(lab, id))})
    (lab / "catalogue/takes.json").write_text(json.dumps(takes))
    return lab


@pytest.fixture(params=["as recorded", "edited"])
def options(request, lab, tmp_path):
    if request.param == "as recorded":
        return {"path": lab}
    edits = tmp_path / "edits.yaml"
    edits.write_text(f"episodes: {{1: {{cut: [[0, {CUT_FRAMES}]]}}}}")
    return {"path": lab, "edits": edits}


def first_frame(options, id):
    return CUT_FRAMES if id == 1 and "edits" in options else 0


def test_each_optional_method_is_used(lab, options):
    dataset = rt.open_dataset(**options)
    assert (dataset.name, dataset.path) == ("kitchen", lab / "catalogue")
    assert dataset.episode_ids == [0, 1]
    assert rt.open_dataset(lab, split="val").episode_ids == [2]
    episode = dataset.episode(1)
    start = first_frame(options, 1)
    assert np.array_equal(episode.actions, actions_of(1, 31)[start:])
    assert shown(episode.frames("top", [5, 0, 5])) == [1005 + start, 1000 + start, 1005 + start]
    assert (episode.task, episode.metadata["operator"]) == ("wipe 1", "ana")
    assert rt.check(dataset).ok
    archive_of(lab, 0).unlink()
    with pytest.raises(rt.DataError, match=r"take_0\.npz"):
        print(dataset.episode(0).actions)


def test_it_is_converted_and_scored(options, tmp_path):
    dataset = rt.open_dataset(**options)
    start = first_frame(options, 1)
    copy = rt.open_dataset(rt.convert(dataset, tmp_path / "copy", "zarr").path).episode(1)
    assert np.array_equal(copy.actions, actions_of(1, 31)[start:])
    assert shown(copy.frames("top", [0])) == [1000 + start] and copy.task == "wipe 1"
    cache = rt.score(dataset, tmp_path / "scores", vision=False)
    assert len(cache["kitchen", 1]) == 31 - start


@pytest.mark.parametrize("packed", [False, True])
def test_the_loader_reads_it(options, tmp_path, packed):
    config = {"datasets": [options], "per_device_batch_size": 16, "num_workers": 0}
    if packed:
        config["pack_path"] = rt.pack(config, tmp_path / "pack").path
    batch = next(iter(rt.build_dataloader(config)))
    places = zip(batch["episode_index"].tolist(), batch["frame_index"].tolist(), strict=True)
    expected = [1000 * id + frame for id, frame in places]  # `frame_index` is the recorded frame
    assert shown(batch["top"].permute(0, 2, 3, 1) * 255) == expected


@pytest.mark.parametrize("reader", [LabReader, WithoutStamp])
def test_a_change_outside_the_root_is_noticed(lab, options, tmp_path, reader):
    def largest_action():
        dataset = rt.open_dataset(**options)
        assert type(dataset.reader) is reader
        statistics = rt.compute_stats(dataset, images="none", work_dir=tmp_path / "statistics")
        return statistics["action"]["max"]

    rt.register_reader(reader)
    before = largest_action()
    for id in (0, 1):
        record(lab, id, scale=2)
    assert np.allclose(largest_action(), 2 * before)


def test_a_lost_take_can_be_left_out(lab, options, tmp_path):
    archive_of(lab, 0).unlink()  # the reader's `stamp` now raises for it
    dataset = rt.open_dataset(**options, exclude_episodes=[0])
    assert dataset.stamp() == dataset.stamp()
    statistics = rt.compute_stats(dataset, images="none", work_dir=tmp_path / "statistics")
    assert statistics["action"]["count"] == 31 - first_frame(options, 1)
    assert len(rt.score(dataset, tmp_path / "scores", vision=False)) == 1
