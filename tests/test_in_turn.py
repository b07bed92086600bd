"""The quick ways through many episodes give what the plain ways give."""

import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import retime_nb as rt
from retime_nb.data.files import write_json
from retime_nb.formats import parquet
from retime_nb.loading.blocks import SHARED, borrowed
from retime_nb.methods.cues import action_variation
from retime_nb.methods.cutting import quantile

NUMBERS = st.floats(-1e6, 1e6)


def packed(root, count=12, group=5, change=lambda rows: None):
    """Episodes of five rows in one file."""
    (root / "meta/episodes").mkdir(parents=True, exist_ok=True)
    features = {"action": {"dtype": "float32", "shape": [2]}}
    info = {"codebase_version": "v3.0", "fps": 10, "data_path": "{file_index}.parquet"}
    write_json(root / "meta/info.json", info | {"features": features})
    table = {"episode_index": range(count), "length": [5] * count, "data/file_index": [0] * count}
    pq.write_table(pa.table(table), root / "meta/episodes/0.parquet")
    index = range(5 * count)
    rows = {"episode_index": [n // 5 for n in index], "frame_index": [n % 5 for n in index]}
    rows |= {"timestamp": [n % 5 / 10 for n in index], "action": [[n, -1.0] for n in index]}
    change(rows := rows | {"count": list(index)})
    pq.write_table(pa.table(rows), root / "0.parquet", group)
    return rt.open_dataset(root)


def seen(episode):
    found = []
    for key in ("action", "count", "timestamp", "absent"):
        try:
            found.append(repr(episode[key]))
        except rt.DataError as error:
            found.append(str(error))
    return [*found, episode.dataset.reader.stamp(episode.id, [])]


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
            rows[key] = [cells.get(at, value) for at, value in enumerate(rows[key])]

    dataset = packed(tmp_path, group=group, change=change)
    assert list(map(seen, dataset.in_turn(ids))) == [seen(dataset.episode(id)) for id in ids]


def test_a_column_is_decoded_once_per_stretch(tmp_path, monkeypatch):
    dataset, calls, real = packed(tmp_path, 200), [], parquet._read_groups
    monkeypatch.setattr(parquet, "_read_groups", lambda *a: calls.append(a[2]) or real(*a))
    assert [own.actions[0, 0] for own in dataset.in_turn(range(200))] == list(range(0, 1000, 5))
    assert calls.count("action") == 2  # the first row tells whether the column is narrow


def test_a_file_that_changes_meanwhile_is_read_anew(tmp_path):
    episodes = packed(tmp_path).in_turn(range(12))
    first = next(episodes)
    assert first["count"][0] == 0
    assert pickle.loads(pickle.dumps(first))["count"][0] == 0
    packed(tmp_path, change=lambda rows: rows.update(count=[7] * 60))
    assert [own["count"][0] for own in episodes] == [7] * 11


@given(arrays(float, st.integers(1, 40), elements=NUMBERS), st.floats(0, 1))
def test_the_quantile_is_numpys(values, share):
    assert quantile(values, share) == np.quantile(values, share)
    assert quantile(values, 0.9) == np.percentile(values, 90)


@given(array_shapes(min_dims=2, max_dims=2, max_side=20), st.integers(0, 99))
def test_action_variation_is_its_definition_to_the_last_digit(shape, seed):
    actions = np.random.default_rng(seed).normal(size=(shape[0] + 1, shape[1]))
    spreads = [actions[t : t + 3].var(axis=0).mean() for t in range(1, len(actions))]
    wanted = np.linalg.norm(np.diff(actions, axis=0), axis=1) + 0.1 * np.array(spreads)
    assert action_variation(actions)[1:].tolist() == wanted.tolist()


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_what_a_trainer_keeps_of_a_batch_stays_as_it_was(demo, dtype):
    config, key = {"datasets": [demo], "image_dtype": dtype}, "observation.images.top"

    def kept(workers):  # a view of every third batch, while the others' blocks are used again
        loader = rt.build_dataloader(config | {"num_workers": workers, "per_device_batch_size": 2})
        batches = zip(range(45), loader, strict=False)
        return [b[key][1] if workers else b[key][1].clone() for n, b in batches if n % 3 == 0]

    assert torch.equal(torch.stack(kept(2)), torch.stack(kept(0)))


def test_a_forked_process_neither_gives_back_nor_takes_its_parents_block():
    free, lent = SHARED.take(8), SHARED.take(8)
    borrowed(free, (8,), np.uint8)
    values = borrowed(lent, (8,), np.uint8)
    if not (child := os.fork()):
        del values
        SHARED.take(8)
        os._exit(0)
    os.waitpid(child, 0)
    assert (free[0], lent[0]) == (0, 1)
