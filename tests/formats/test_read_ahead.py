"""Episodes that are read ahead, in blocks, are the same as episodes that are read alone."""

import pickle
import warnings
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import write_lerobot_v3
from retime_nb.dataset.reader import Reader
from retime_nb.demo.dataset import demo_recording
from retime_nb.files.atomic import write_json
from retime_nb.formats import lerobot_rows, parquet, read_ahead
from retime_nb.formats.lerobot import LeRobotReader
from retime_nb.formats.parquet_files import decode_groups
from retime_nb.loading.rows import write_copy
from retime_nb.sampling.config import load_config
from retime_nb.sampling.run_datasets import RunDatasets
from retime_nb.sampling.searching import find_anchors
from retime_nb.stats.computing import relative_action
from retime_nb.stats.measuring import StatsPlan, measure_all


def packed(root, count=12, group=5, change=lambda rows: None):
    """Episodes of five rows in one file."""
    (root / "meta/episodes").mkdir(parents=True, exist_ok=True)
    features = {"action": {"dtype": "float32", "shape": [2]}}
    info = {"codebase_version": "v3.0", "fps": 10, "data_path": "{file_index}.parquet"}
    write_json(root / "meta/info.json", info | {"features": features})
    table = {"episode_index": range(count), "length": [5] * count, "data/file_index": [0] * count}
    pq.write_table(pa.table(table), root / "meta/episodes/0.parquet")
    index = range(5 * count)
    rows = {
        "episode_index": [row // 5 for row in index],
        "frame_index": [row % 5 for row in index],
        "timestamp": [row % 5 / 10 for row in index],
        "action": [[row, -1.0] for row in index],
        "count": list(index),
    }
    change(rows)
    pq.write_table(pa.table(rows), root / "0.parquet", group)
    return rt.open_dataset(root)


def columns_or_errors(episode):
    outcomes = []
    for key in ("action", "count", "timestamp", "absent"):
        try:
            outcomes.append(repr(episode[key]))
        except rt.DataError as error:
            outcomes.append(str(error))
    return outcomes


FAULTS = {
    "none": {},
    "a ragged row": {"action": {17: [1.0]}},
    "a gap": {"count": {17: None}},
    "two takes": {"frame_index": {18: 0, 19: 1}, "timestamp": {18: 0.0, 19: 0.1}},
    "a stray row": {"episode_index": {17: 9}},
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("group", [5, 7, 100])
@pytest.mark.parametrize("ids", [range(12), [1, 3, 3, 4, 11], [5, 4, 3]])
def test_episodes_in_turn_are_those_read_alone(tmp_path, fault, group, ids):
    def change(rows):
        for key, cells in FAULTS[fault].items():
            rows[key] = [cells.get(row, value) for row, value in enumerate(rows[key])]

    dataset = packed(tmp_path, group=group, change=change)
    in_turn = [columns_or_errors(episode) for episode in dataset.read_ahead(ids)]
    assert in_turn == [columns_or_errors(dataset.episode(id)) for id in ids]


def test_a_column_is_decoded_once_per_block(tmp_path, monkeypatch):
    dataset = packed(tmp_path, 200)
    decoded_keys = []

    def decode(path, groups, key):
        decoded_keys.append(key)
        return decode_groups(path, groups, key)

    monkeypatch.setattr(parquet, "decode_groups", decode)
    monkeypatch.setattr(read_ahead, "decode_groups", decode)
    first_values = [episode.actions[0, 0] for episode in dataset.read_ahead(range(200))]
    assert first_values == list(range(0, 1000, 5))
    assert decoded_keys.count("action") == 1


def test_changing_an_array_does_not_change_its_block(tmp_path):
    for episode in packed(tmp_path).read_ahead(range(12)):
        episode["count"][:] = -1
        assert episode["count"][0] == 5 * episode.id


def test_a_group_that_is_larger_than_the_cache_is_decoded_once(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "CACHE_BYTES", 100)
    monkeypatch.setattr(parquet, "_groups", parquet._Groups(100))
    packed(tmp_path, group=100)
    file = parquet.open_rows(tmp_path / "0.parquet")
    assert file.group_column(0, "count", 5) is file.group_column(0, "count", 5)


def test_wide_rows_make_short_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "MOST_VALUES", 2500)
    dataset = packed(tmp_path, change=lambda rows: rows.update(cloud=[[0.0] * 94] * 60))
    file = parquet.open_rows(tmp_path / "0.parquet")
    located = [read_ahead.Located(id, file, file.episodes[id][0]) for id in dataset.episode_ids]
    assert list(map(len, read_ahead.gather_neighbours(located))) == [5, 5, 2]


def test_a_file_that_changes_meanwhile_is_read_anew(tmp_path):
    episodes = packed(tmp_path).read_ahead(range(12))
    first = next(episodes)
    assert first["count"][0] == 0
    assert pickle.loads(pickle.dumps(first))["count"][0] == 0
    packed(tmp_path, change=lambda rows: rows.update(count=[7] * 60))
    assert [episode["count"][0] for episode in episodes] == [7] * 11


def test_a_block_decodes_nothing_by_the_layout_of_a_replaced_file(tmp_path):
    episodes = packed(tmp_path).read_ahead(range(12))
    first = next(episodes)
    packed(tmp_path, group=100, change=lambda rows: rows.update(count=[7] * 60))
    assert first["count"].tolist() == [7] * 5


def results_of_jobs(dataset, folder):
    """The anchors, scores, statistics and copied rows of a dataset."""
    entry = {"path": dataset.path, "episodes": dataset.episode_ids}
    run = {"datasets": [entry], "delta_timestamps": {"action": [0, 0.2]}, "pad": False}
    anchors, _ = find_anchors(RunDatasets.of(load_config(run)).contents[0])
    cache = rt.score(dataset, folder, vision=False, ratio=0.3, min_keep=1)
    measured = measure_all(replace(StatsPlan.of(dataset, "none"), finite_only=True, keep_bytes=0))
    copy = folder / "rows.arrow"
    write_copy(copy, dataset.reader, dataset.episode_ids, ["action", "said", "timestamp"])
    return [
        [repr(field) for field in vars(anchors).values()],
        cache.failures,
        (folder / "shard_00_of_01.jsonl").read_text().splitlines(),
        measured.tables.tolist(),
        [block.tolist() for block in measured.blocks()],
        repr(pa.ipc.open_file(copy.read_bytes()).read_all().to_pylist()),  # as text, for NaN
    ]


def random_rows(lengths, width, oddities, rng):
    ids = np.arange(len(lengths)).repeat(lengths)
    frames = np.concatenate([np.arange(length) for length in lengths])
    decimals = 0 if "ties" in oddities else 3
    actions = rng.normal(size=(len(ids), width)).round(decimals).astype("f4")
    if "NaN" in oddities:
        actions[rng.integers(len(ids)), 1] = np.nan
    tasks = ids % 3
    if "two tasks" in oddities:
        tasks[rng.integers(len(ids))] += 1
    rows = {
        "episode_index": ids,
        "frame_index": frames,
        "task_index": tasks,
        "said": ids.astype(str),
        "action": list(actions),
    }
    if "no clock" not in oddities:
        rows["timestamp"] = frames / 10
    return rows


@pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")
@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 12), min_size=2, max_size=30),
    most_rows=st.sampled_from([30, 1000]),
    group=st.sampled_from([4, 1000]),
    oddities=st.sets(st.sampled_from(["NaN", "two tasks", "no clock", "some episodes", "ties"])),
    width=st.sampled_from([2, 7, 9]),
    seed=st.integers(0, 99),
)
def test_jobs_make_the_same_of_a_block_as_of_its_episodes(
    tmp_path_factory, lengths, most_rows, group, oddities, width, seed
):
    root = tmp_path_factory.mktemp("block")
    rows = random_rows(lengths, width, oddities, np.random.default_rng(seed))
    packed(root)
    table = {"episode_index": range(len(lengths)), "length": lengths}
    table |= {"data/file_index": [0] * len(lengths), "tasks": [[f"{n} long"] for n in lengths]}
    pq.write_table(pa.table(table), root / "meta/episodes/0.parquet")
    pq.write_table(pa.table({"task": ["push", "pull"]}), root / "meta/tasks.parquet")
    pq.write_table(pa.table(rows), root / "0.parquet", group)
    ids = list(range(len(lengths)))
    if "some episodes" in oddities:
        ids = [id for id in ids if id % 3 != 1]
    dataset = rt.open_dataset(root, episodes=ids)

    with patch.object(read_ahead, "MOST_ROWS", most_rows):
        quick = results_of_jobs(dataset, tmp_path_factory.mktemp("quick"))
    with patch.object(LeRobotReader, "read_ahead", Reader.read_ahead):
        assert quick == results_of_jobs(dataset, tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize("whole", [True, False])
def test_no_chunk_runs_into_the_next_episode_of_a_block(tmp_path, whole):
    states = {"observation.state": [[n, 0.0] for n in range(60)]}
    dataset = packed(tmp_path, change=lambda rows: rows.update(states))
    dataset = dataset.with_options(action_type="position")
    chunks = replace(relative_action(StatsPlan.of(dataset, "none"), 3), whole=whole)
    assert measure_all(chunks).counts.tolist() == [9 if whole else 15] * 12


def test_rows_that_were_not_declared_take_no_more_room_than_twice_their_size(tmp_path):
    dataset = packed(tmp_path)
    dataset.reader.declared_lengths = dict.fromkeys(range(12))
    plan = StatsPlan.of(dataset, "none")
    measured = measure_all(plan)
    assert measured.rows.are_kept and measured._kept.shape[1] <= 2 * 60
    assert np.hstack(list(measured.blocks()))[plan.places["count"]].tolist() == [list(range(60))]


def test_a_finished_job_has_what_a_reader_of_its_folder_finds(tmp_path):
    def spoiled(rows):
        rows["action"][17] = [np.nan, 0]

    for change in (lambda rows: None, spoiled, lambda rows: None):
        dataset = packed(tmp_path / "data", change=change)
        with warnings.catch_warnings(record=True):
            cache = rt.score(dataset, tmp_path / "scores", vision=False)
        assert cache._done == rt.open_cache(cache.path)._done
        assert cache.failures == rt.open_cache(cache.path).failures
        with (cache.path / "shard_00_of_01.jsonl").open("a") as log:
            log.write('\n{"torn')
    assert cache[dataset.name, 3].revision == 2


def test_a_scan_frees_the_files_that_it_has_passed(tmp_path, monkeypatch):
    takes = [demo_recording(number, views=[]) for number in range(6)]
    layout = Layout(fps=10, data_file_mb=1e-6)
    dataset = rt.open_dataset(write_lerobot_v3(tmp_path / "takes", takes, layout))
    assert len(list(dataset.path.glob("data/*/*.parquet"))) == 6
    monkeypatch.setattr(lerobot_rows, "MOST_GROUPS_PASSED", 2)
    parquet.forget_files()
    for episode, take in zip(dataset.read_ahead(dataset.episode_ids), takes, strict=True):
        assert np.array_equal(episode.actions, take.columns["action"])
    assert parquet._open.cache_info().currsize < 6
