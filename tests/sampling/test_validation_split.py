"""A take's side depends on its content and on `validation_seed`, and on nothing else."""

import json

import numpy as np
import pytest
from builders import with_tasks
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.dataset.validation import held_out_takes
from retime_nb.demo.dataset import demo_recording

TAKES = range(16)


def take(number):
    return demo_recording(number, views=[])


def written(root, recordings):
    return write_lerobot_v3(root, list(recordings), Layout(fps=10))


def plan_of(*entries, **keys):
    return rt.DrawPlan.from_config({"datasets": list(entries), "validation_fraction": 0.4, **keys})


def held_out(entry, **keys):
    (ids,) = plan_of(entry, **keys).validation_episodes.values()
    return set(ids)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return written(tmp_path_factory.mktemp("split") / "cubes", map(take, TAKES))


@pytest.fixture(scope="module")
def chosen(source):
    ids = held_out(source)
    assert 2 <= len(ids) <= 12
    return ids


def test_only_the_validation_seed_chooses(source, chosen):
    others = [{"seed": 1}, {"seed": 2}, {"validation_seed": 42}, {"drop_n_last_frames": 3}]
    assert all(held_out(source, **keys) == chosen for keys in others)
    assert held_out({"path": source, "action_keys": "observation.state"}) == chosen
    assert held_out(source, validation_seed=0) != chosen
    assert held_out(source, validation_fraction=0.7) > chosen


def test_a_take_keeps_its_side_when_others_come_and_go(chosen, tmp_path):
    numbers = [20, *TAKES[:2:-1], 21, 22]
    ids = held_out(written(tmp_path / "later", map(take, numbers)))
    assert {numbers[id] for id in ids} - {20, 21, 22} == chosen - {0, 1, 2}


def changed(number, change):
    return EpisodeArrays("stack", {key: change(rows) for key, rows in take(number).columns.items()})


def test_duplicates_go_with_their_originals(source, chosen, tmp_path):
    trimmed = [changed(number, lambda rows: rows[8:-3].round(4)) for number in TAKES]
    other_states = [take(number) for number in TAKES]
    for recording in other_states:
        recording.columns["observation.state"] = recording.columns["observation.state"] + 1e-4
    grown = written(tmp_path / "grown", [*map(take, TAKES), *trimmed, *other_states])
    assert held_out(grown) == {id + 16 * repeat for id in chosen for repeat in range(3)}

    alone = written(tmp_path / "trimmed", trimmed)
    assert held_out(alone) != chosen
    assert set(plan_of(source, alone).validation_episodes["trimmed"]) == chosen


@pytest.mark.parametrize("to", ["lerobot-v3", "zarr"])
def test_edits_and_clean_copies_keep_the_sides(source, chosen, tmp_path, to):
    edits = tmp_path / "edits.json"
    cuts = {id: {"cut": [[25, 50]]} for id in TAKES} | {0: {"drop": "blurred"}}
    edits.write_text(json.dumps({"episodes": cuts}))
    expected = sorted(2 * list(chosen - {0}))
    assert sorted(id % 1000 for id in held_out({"path": source, "edits": edits})) == expected

    copy = rt.convert(source, tmp_path / "copy", to, edits=edits).path
    again = rt.convert(copy, tmp_path / "again", "lerobot-v2.1", resample=5).path
    for path in (copy, again):
        dataset = rt.open_dataset(path)
        origins = [dataset.episode(id).metadata["source_episode"] for id in held_out(path)]
        assert sorted(origins) == expected


def test_a_copy_holds_out_what_a_run_would(source, chosen, tmp_path):
    trimmed = written(tmp_path / "trimmed", [changed(id, lambda rows: rows[8:]) for id in TAKES])
    for sources in ([source], [source, trimmed]):
        rt.convert(sources, tmp_path / "copy", "zarr", validation_fraction=0.4, update=True)
        validation = rt.open_dataset(tmp_path / "copy", split="val")
        origins = [episode.metadata["source_episode"] for episode in validation]
        assert origins == len(sources) * sorted(chosen)


def test_the_sides_survive_lerobots_own_conversion(real):
    for seed in range(3):
        sides = [held_out(real / name, validation_seed=seed) for name in ("cr5_v21", "cr5_v30")]
        assert sides[0] == sides[1]


def test_changed_files_are_searched_again(tmp_path):
    root = written(tmp_path / "cubes", map(take, range(8)))
    before = held_out(root)
    root.rename(tmp_path / "old")
    assert held_out(written(root, map(take, range(7, -1, -1)))) == {7 - id for id in before}


def test_what_cannot_be_split_fairly_is_said(tmp_path):
    with pytest.warns(rt.RetimeWarning, match="duplicates of one take"):
        assert not held_out(root := written(tmp_path / "same", [take(0)] * 3))
    assert held_out(root, validation_unit="episode")
    rare = with_tasks(tmp_path / "rare", ["wave"] * 7 + ["point"])
    with pytest.warns(rt.RetimeWarning, match="all episodes of 'point' are held out"):
        for seed in range(8):
            held_out(rare, validation_seed=seed)


NAMES = st.lists(st.integers(0, 2**64 - 1).map("{:016x}".format), min_size=2, unique=True)


@given(NAMES, NAMES, st.floats(0.01, 0.99), st.integers(0, 2**64 - 1))
def test_growth_moves_only_the_take_that_a_side_cannot_do_without(first, more, fraction, seed):
    before = held_out_takes([first], fraction, seed)
    after = held_out_takes([more + first], fraction, seed).intersection(first)
    assert 0 < len(before) < len(first)
    if after - before:
        assert len(after - before) == len(first) - len(before) == 1
    if before - after:
        assert len(before) == 1


def test_the_share_is_met_on_average():
    names = [f"{number:016x}" for number in range(50)]
    counts = np.array([len(held_out_takes([names], 0.1, seed)) for seed in range(1000)])
    assert abs(counts.mean() - 5) < 0.2 and abs(((counts >= 2) & (counts <= 8)).mean() - 0.9) < 0.03
