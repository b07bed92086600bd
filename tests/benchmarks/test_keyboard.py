"""Reading the keyboard operators' stores, and the reference that cuts every still step."""

import numpy as np
import pytest
import zarr

import retime_nb as rt
from retime_nb.benchmarks import keyboard

ROWS, CHUNK = 12, 4


def write_store(folder, episodes, seed=0, without=None):
    """A store of `episodes` times `ROWS` rows, in which every value changes in every step."""
    random = np.random.default_rng(seed)
    widths = {key: len(names) for key, names in keyboard.STATE_NAMES.items()}
    path = folder / keyboard.STORE
    zarr.open_group(str(path), mode="w")["meta/episode_ends"] = ROWS * np.arange(1, episodes + 1)
    for key, width in (widths | {"action_gripper": 1}).items():
        if key != without:
            values = random.uniform(1, 2, (episodes * ROWS, width))
            zarr.array(values, chunks=(CHUNK, width), store=str(path), path=f"data/{key}")
    return path


def test_only_plain_demonstrations_count_and_each_once(tmp_path):
    checkout = tmp_path / "processed"  # only the folders inside a checkout are judged
    write_store(checkout / "raw", 2)
    write_store(checkout / "backup", 2)
    write_store(checkout / "dagger" / "monday", 1, seed=1)
    write_store(checkout / "processed", 1, seed=2)
    write_store(checkout / "another task", 1, seed=3, without="state_cube")
    assert len(keyboard.demonstrations([checkout])) == 2


@pytest.mark.parametrize("key", keyboard.STATE_NAMES)
def test_an_episode_with_a_missing_chunk_is_left_out(tmp_path, key):
    array = write_store(tmp_path, 2) / "data" / key
    (chunk,) = [path for path in (array / "1.0", array / "c/1/0") if path.exists()]
    chunk.unlink()
    (episode,) = keyboard.demonstrations([tmp_path])
    assert episode.columns["observation.state"].min() >= 1


def test_the_order_of_checkouts_does_not_change_the_demonstrations(tmp_path):
    checkouts = [tmp_path / "first", tmp_path / "second"]
    for seed, checkout in enumerate(checkouts):
        write_store(checkout, 3, seed)
    forward, backward = (
        [episode.columns["action"] for episode in keyboard.demonstrations(order)]
        for order in (checkouts, checkouts[::-1])
    )
    assert len(forward) == 6
    np.testing.assert_array_equal(forward, backward)


def test_a_checkout_without_demonstrations_or_a_scene_is_refused(tmp_path):
    write_store(tmp_path / "first", 1)
    with pytest.raises(rt.RetimeError, match="mistyped has no whole demonstration"):
        keyboard.demonstrations([tmp_path / "first", tmp_path / "mistyped"])
    with pytest.raises(rt.RetimeError, match=keyboard.SCENE):
        keyboard.find_scene([tmp_path / "first"])


def test_the_reference_keeps_each_kind_of_move_and_never_splits(tmp_path):
    write_store(tmp_path, 1)
    (episode,) = keyboard.demonstrations([tmp_path])
    states, actions = episode.columns["observation.state"], episode.columns["action"]
    states[:, keyboard.HAND] = states[:, keyboard.CUBE] = states[:, keyboard.JAW] = actions[:] = 0
    states[2:, keyboard.HAND] += 0.001
    states[5:, keyboard.JAW] += 0.01
    states[7:, keyboard.CUBE] += 0.001
    actions[8:, -1] = 0.1
    dataset = rt.open_dataset(keyboard.write_drawn(tmp_path / "drawn", [episode], seed=0))
    keyboard.still_steps_cut(dataset).save(tmp_path / "edits.json")
    # The other joints jump across every cut, which would split the episode at a person's cuts.
    (edited,) = rt.open_dataset(dataset.path, edits=tmp_path / "edits.json")
    np.testing.assert_array_equal(edited["observation.state"], states[[1, 4, 6, 8, 10]])
