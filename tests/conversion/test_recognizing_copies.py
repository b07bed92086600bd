"""A conversion follows the one rule: content decides, and no source is read more than needed."""

import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
from builders import (
    data_file,
    edit_columns,
    edit_info,
    make_dataset,
    snapshot,
    writable_copy,
)

import retime_nb as rt
from retime_nb.conversion.job import ConvertJob
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.parameters import ConvertParameters
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.demo.other_formats import example_droid, write_rlds
from retime_nb.formats.tfrecord import RecordFile
from retime_nb.shards.assignment import Shard

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


def touch(root):
    for path in root.rglob("*"):
        os.utime(path)


def stage_all(source, target, **arguments):
    """Stage every episode without taking the final step, and count the outcomes."""
    asked = {"source": source, "target": target, "to": "lerobot-v3"} | arguments
    return ConvertJob(ConvertParameters.parse(asked)).run_shard(Shard(0, 1))


@pytest.fixture
def reads(monkeypatch):
    """How often each RLDS record has been read."""
    counts = Counter()
    read = RecordFile.read

    def counted_read(file, number):
        counts[file.path, number] += 1
        return read(file, number)

    monkeypatch.setattr(RecordFile, "read", counted_read)
    return counts


@pytest.mark.parametrize("to", ["lerobot-v3", "zarr"])
def test_a_source_may_be_copied_or_touched(tmp_path, to):
    source = make_dataset(tmp_path / "in", (4, 3))
    done = rt.convert(source, tmp_path / "out", to)
    before = snapshot(done.path)
    touch(source)
    assert rt.convert(source, done.path, to) == done
    assert rt.convert(shutil.copytree(source, tmp_path / "disk/in"), done.path, to) == done
    assert snapshot(done.path) == before


def test_only_changed_episodes_are_staged_again(tmp_path):
    source = make_dataset(tmp_path / "in", (4, 3, 5))
    assert stage_all(source, tmp_path / "out") == {"staged": 3}
    touch(source)
    edit_columns(data_file(source, 1), action=lambda rows: rows[::-1])
    assert stage_all(source, tmp_path / "out") == {"staged": 1, "completed_before": 2}
    resumed, new = (rt.convert(source, tmp_path / name, "lerobot-v3") for name in ("out", "new"))
    assert snapshot(resumed.path) == snapshot(new.path)


@pytest.mark.parametrize(
    "columns",
    [
        [np.array([content, b"\x00"], object) for content in (b"\xff", b"\xfe")],
        [np.full((2, 20_000), value, np.float32) for value in (1, 2)],
    ],
    ids=["bytes", "point cloud"],
)
def test_a_change_in_a_column_that_is_not_plain_is_noticed(tmp_path, columns):
    before, after = (
        write_lerobot_v3(
            tmp_path / f"{number}/in",
            [EpisodeArrays("wave", {"action": np.eye(2), "extra": column})],
            Layout(10),
        )
        for number, column in enumerate(columns)
    )
    rt.convert(before, tmp_path / "out", "zarr")
    with pytest.raises(rt.RetimeError, match="other files"):
        rt.convert(after, tmp_path / "out", "zarr")


def test_renamed_joints_are_noticed(tmp_path):
    source = make_dataset(tmp_path / "in", (4,), camera=None)
    rt.convert(source, tmp_path / "out", "lerobot-v3")
    features = json.loads((source / "meta/info.json").read_text())["features"]
    features["action"]["names"] = list("abcdefg")
    edit_info(source, features=features)
    with pytest.raises(rt.RetimeError, match="other files"):
        rt.convert(source, tmp_path / "out", "lerobot-v3")


def test_a_new_episode_matters_unless_the_count_was_reached(tmp_path):
    shorter = make_dataset(tmp_path / "monday/in", (4, 3), camera=None)
    longer = make_dataset(tmp_path / "tuesday/in", (4, 3, 5), camera=None)
    options = {"num_episodes": 2, "require_task": True}
    done = rt.convert(shorter, tmp_path / "two", "zarr", **options)
    assert rt.convert(longer, done.path, "zarr", **options) == done
    rt.convert(shorter, tmp_path / "all", "zarr")
    with pytest.raises(rt.RetimeError, match="other files"):
        rt.convert(longer, tmp_path / "all", "zarr")


def test_a_copy_that_skipped_an_episode_is_recognized_without_skip_bad(tmp_path):
    source = make_dataset(tmp_path / "in", (4, 3, 5, 4), camera=None)
    data_file(source, 1).write_bytes(b"cut short")
    done = rt.convert(source, tmp_path / "out", "zarr", num_episodes=2, skip_bad=True)
    assert rt.convert(source, done.path, "zarr", num_episodes=2) == done


def test_parts_are_staged_again_when_the_first_source_gets_another_codec(tmp_path):
    first = make_dataset(tmp_path / "first", (4,), codec="av1")
    second = make_dataset(tmp_path / "second", (4,), codec="av1")
    stage_all([first, second], tmp_path / "out")
    shutil.rmtree(first)
    make_dataset(first, (4,), codec="mpeg4")
    assert stage_all([first, second], tmp_path / "out") == {"staged": 2}


def test_each_record_is_read_once_after_a_touch_and_then_not_again(tmp_path, reads):
    source = writable_copy(example_droid(), tmp_path / "in")
    stage_all(source, tmp_path / "out", to="zarr", preset="droid")
    for _ in ("unfinished", "finished"):
        touch(source)
        reads.clear()
        for _ in range(2):
            assert rt.convert(source, tmp_path / "out", "zarr", preset="droid").finished
            assert list(reads.values()) == [1] * 8


@pytest.mark.parametrize("options", [{}, {"require_task": True}])
def test_a_count_spares_the_rest_of_the_source(tmp_path, reads, options):
    episode = {"steps/action": np.eye(2), "steps/language_instruction": np.array(["wave"] * 2)}
    source = write_rlds(tmp_path, "many", [[episode] * 40])
    for _ in ("new", "finished"):
        rt.convert(source, tmp_path / "out", "zarr", num_episodes=3, num_workers=0, **options)
        assert {number for _, number in reads} == {0, 1, 2}
        touch(source)
