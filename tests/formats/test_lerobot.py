"""Real LeRobot datasets, and home-made ones that are wrong in the usual ways."""

import pickle
import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from builders import (
    CAMERA,
    PACKED_DATA,
    actions_of,
    data_file,
    edit_columns,
    edit_info,
    make_dataset,
    shown,
    write_table,
)
from hypothesis import given
from hypothesis import strategies as st
from lerobot_faults import INFO_KEYS, JSON, SURVIVABLE

import retime_nb as rt


@pytest.mark.parametrize(
    ("name", "fps", "episodes", "frames", "cameras", "task"),
    [
        ("cr5_v21", 10, 6, 1332, 1, "put the banana on the plate"),
        ("cr5_v30", 10, 6, 1332, 1, "put the banana on the plate"),
        ("gr1_v20", 20, 5, 2096, 1, "pick the squash from the counter and place it in the plate"),
        ("franka_tables_v21", 30, 4, 1667, 0, "Move the shoe to the top of the cooking pot."),
        ("rebot_v30", 30, 1, 871, 0, "pick and place"),
        ("so101_broken_v30", 15, 3, 612, 0, "put the potato into the bowl"),
    ],
)
def test_real_datasets_open(real, name, fps, episodes, frames, cameras, task):
    dataset = rt.open_dataset(real / name)
    assert (dataset.name, dataset.fps, len(dataset.cameras)) == (name, fps, cameras)
    assert dataset.episode_ids == list(range(episodes))
    assert sum(map(len, dataset)) == frames and dataset.episode(0).task == task


@pytest.mark.parametrize("name", ["cr5_v21", "gr1_v20"])
def test_real_frames_equal_a_plain_decode(real, name):
    dataset = rt.open_dataset(real / name)
    episode = dataset.episode(4)
    camera = dataset.cameras[0]
    rows = [0, 1, 2, 101, len(episode) - 2, len(episode) - 1]
    with av.open(str(episode.video_span(camera).path)) as container:
        frames = enumerate(container.decode(video=0))
        plain = [frame.to_ndarray(format="rgb24") for row, frame in frames if row in rows]
    assert np.array_equal(episode.frames(camera, rows), plain)


def test_the_conversion_has_the_same_rows_and_frames(real):
    v2_dataset = rt.open_dataset(real / "cr5_v21")
    v3_dataset = rt.open_dataset(real / "cr5_v30")
    for in_v2, in_v3 in zip(v2_dataset, v3_dataset, strict=True):
        rows = [0, 77, len(in_v2) - 1]
        assert np.array_equal(in_v2.actions, in_v3.actions)
        assert np.array_equal(in_v2.timestamps, in_v3.timestamps)
        assert np.array_equal(in_v2.frames("top", rows), in_v3.frames("top", rows))


def test_named_slices_and_joined_actions(real):
    whole = rt.open_dataset(real / "gr1_v20").episode(1).actions
    parts = rt.open_dataset(real / "gr1_v20", action_keys=["action.right_hand", "action.neck"])
    assert np.array_equal(parts.episode(1).actions, whole[:, [*range(29, 35), 19, 20, 21]])


def test_franka_needs_action_keys_and_keeps_its_pickles_as_bytes(real):
    episode = rt.open_dataset(real / "franka_tables_v21").episode(0)
    assert isinstance(episode["annotation.bbox3d"].ravel()[0], bytes)
    with pytest.raises(rt.UsageError, match="--action-keys") as error:
        _ = episode.actions
    assert str(error.value).count("action.") == 16


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_opening_reads_metadata_only(tmp_path, version, monkeypatch):
    root = make_dataset(tmp_path, version=version)
    opened = []
    parquet_file = pq.ParquetFile

    def open_and_note(path, **options):
        opened.append(path)
        return parquet_file(path, **options)

    monkeypatch.setattr(av, "open", None)
    monkeypatch.setattr(pq, "ParquetFile", open_and_note)
    dataset = rt.open_dataset(root)
    assert dataset.episode_ids == [0, 1, 2] and dataset.cameras == [CAMERA]
    assert all(path.is_relative_to(root / "meta") for path in opened)


@pytest.mark.parametrize(("version", "fault"), [(v, f) for v in SURVIVABLE for f in SURVIVABLE[v]])
def test_files_outrank_metadata(tmp_path, version, fault):
    root = make_dataset(tmp_path / "d [é] {0}", version=version)
    SURVIVABLE[version][fault](root)
    dataset = pickle.loads(pickle.dumps(rt.open_dataset(root)))
    assert dataset.episode_ids == [0, 1, 2] and dataset.cameras == [CAMERA]
    for episode, length in zip(dataset, (20, 31, 25), strict=True):
        assert np.array_equal(episode.actions, actions_of(episode.id, length))
        assert np.allclose(episode.timestamps, np.arange(length) / 10)
        assert shown(episode.frames(CAMERA, [length - 1])) == [1000 * episode.id + length - 1]
        assert episode.task == "count"


FATAL = {
    "info.json.*line 1": lambda r: (r / "meta/info.json").write_text("{'fps': 10}"),
    "UTF-8": lambda r: (r / "meta/info.json").write_text("{}", encoding="utf-16"),
    "nested too deeply": lambda r: (r / "meta/info.json").write_text("[" * 200_000),
    "episodes.jsonl.*line 1": lambda r: (r / "meta/episodes.jsonl").write_text('{"episode_in'),
    "expected v2.0": lambda r: edit_info(r, codebase_version="v1.6"),
    "inside the dataset": lambda r: edit_info(r, data_path="../{episode_index}.parquet"),
    "names '/etc": lambda r: edit_info(r, data_path="/etc/{episode_index}.parquet"),
    "path template": lambda r: edit_info(r, data_path="{episode_index:0999999999d}"),
    "000000.parquet is missing": lambda r: data_file(r, 0).unlink(),
    "git lfs pull": lambda r: data_file(r, 0).write_text("version https://git-lfs.github.com/"),
    "from 1 to 7 values": lambda r: edit_columns(data_file(r, 0), action=lambda a: [[1.0], *a[1:]]),
    "rows are empty": lambda r: edit_columns(data_file(r, 0), action=lambda a: [None, *a[1:]]),
    "expected numbers": lambda r: edit_columns(data_file(r, 0), action=lambda a: map(str, a)),
}


@pytest.mark.parametrize("message", FATAL)
def test_what_a_job_needs_is_refused_with_its_cause(tmp_path, message):
    root = make_dataset(tmp_path, camera=None)
    FATAL[message](root)
    with pytest.raises(rt.DataError, match=message):
        _ = rt.open_dataset(root).episode(0).actions


@given(st.dictionaries(st.sampled_from([*INFO_KEYS, "data_path", "video_path"]), JSON, max_size=2))
def test_any_metadata_gives_the_right_rows_or_a_clear_error(tmp_path_factory, changes):
    root = make_dataset(tmp_path_factory.mktemp("fuzz"), (6,), camera=None)
    edit_info(root, **changes)
    try:
        dataset = rt.open_dataset(root)
        assert dataset.name in repr(dataset)
        assert np.array_equal(dataset.episode(0).actions, actions_of(0, 6))
    except rt.RetimeError as error:
        assert str(root) in str(error)


def test_an_interrupted_recording_keeps_its_whole_files(tmp_path):
    root = make_dataset(tmp_path / "data", version="v3.0", camera=None)
    shutil.rmtree(root / "meta/episodes")
    (root / "data/chunk-000/file-001.parquet").write_text("PAR1 and no footer")
    with pytest.warns(rt.RetimeWarning, match="file-001.parquet"):
        assert len(rt.score(root, tmp_path / "cache", vision=False)) == 3


@pytest.mark.parametrize("group", [3, 10, 1000])
def test_one_episodes_odd_rows_stay_its_own(tmp_path, group):
    root = make_dataset(tmp_path, (10,) * 9, "v3.0", camera=None)
    changes = {
        "action": lambda a: [*a[:65], [1.0], *a[66:]],
        "task_index": lambda t: [*t[:-1], None],
    }
    edit_columns(root / PACKED_DATA, **changes)
    write_table(root / PACKED_DATA, pq.read_table(root / PACKED_DATA), row_group_size=group)
    for episode in rt.open_dataset(root, exclude_episodes=[6, 8]):
        assert np.array_equal(episode.actions, actions_of(episode.id, 10))
        assert episode["task_index"].dtype == np.int64
    with pytest.raises(rt.DataError, match="from 1 to 7 values"):
        _ = rt.open_dataset(root).episode(6).actions


def test_a_damaged_row_group_fails_only_its_episode(tmp_path):
    root = make_dataset(tmp_path, (17,) * 9, "v3.0", camera=None)
    chunk = pq.ParquetFile(root / PACKED_DATA).metadata.row_group(5).column(0)
    with (root / PACKED_DATA).open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * 30)
    with pytest.warns(rt.RetimeWarning):
        cache = rt.score(root, tmp_path.with_name("damage-cache"), vision=False)
    assert [failure.episode for failure in cache.failures] == [5]


def test_choosing_episodes(tmp_path):
    root = make_dataset(tmp_path, (5,) * 8, camera=None)
    chosen = rt.open_dataset(root, episodes=["1-4", np.int64(7)], exclude_episodes="3")
    assert chosen.episode_ids == [1, 2, 4, 7] and chosen.episode("7").id == 7
    edit_info(root, splits={"train": "0:6", "val": "6:8"})
    assert rt.open_dataset(root, split="val").episode_ids == [6, 7]
    for options in ({"episodes": [8]}, {"exclude_episodes": ["0-99999999999"]}, {"split": "test"}):
        with pytest.raises(rt.UsageError):
            rt.open_dataset(root, **options)


def test_changing_a_returned_array_changes_nothing_else(tmp_path):
    episode = rt.open_dataset(make_dataset(tmp_path, camera=None)).episode(0)
    episode["action"][:] = 0
    assert np.array_equal(episode["action"], actions_of(0, 20))


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_stamp_opens_no_data_file_and_still_follows_them(tmp_path, version, monkeypatch):
    root = make_dataset(tmp_path, version=version)
    dataset = rt.open_dataset(root)
    with monkeypatch.context() as patched:
        patched.setattr(pq, "ParquetFile", None)
        before = dataset.stamp()
    edit_columns(dataset.reader.table_path(0), action=lambda rows: rows[::-1])
    assert rt.open_dataset(root).stamp() != before
