"""An outcome is read from whatever column or entry records it."""

import json

import h5py
import numpy as np
import pytest
from builders import actions_of, data_file, edit_columns, make_dataset, write_lines

import retime_nb as rt
from retime_nb.dataset.outcomes import outcome_of
from retime_nb.demo.other_formats import droid_episode, write_rlds

LENGTH = 20


def outcomes(path, **more):
    return [outcome_of(episode.recording, **more) for episode in rt.open_dataset(path)]


def lerobot(root, columns=(), entries=()):
    """Three episodes, with a dictionary of columns or of metadata for each of the first."""
    make_dataset(root, [LENGTH] * 3, camera=None)
    for id, added in enumerate(columns):
        changes = {key: lambda _, values=values: values for key, values in added.items()}
        edit_columns(data_file(root, id), **changes)
    table = root / "meta/episodes.jsonl"
    lines = [json.loads(line) for line in table.read_text().splitlines()]
    for line, added in zip(lines, entries, strict=False):
        line |= added
    write_lines(table, lines)
    return root


def ending(last, before):
    return [before] * (LENGTH - 1) + [last]


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("next.success", ending(True, False), ending(False, False)),
        ("isSuccess", ending([1.0], [0.0]), ending([0.0], [0.0])),
        ("Success_Flag", ending(1, -1), ending(-1, -1)),
        ("task_succeeded", ending("True", "False"), ending("false", "false")),
        ("episode.outcome", ending("SUCCESS", ""), ending("failure", "")),
        ("is_failure", ending(False, False), ending(True, False)),
        ("not_success", ending(0, 0), ending(1, 1)),
        ("classifier_success", ending(0.9, 0.01), ending(0.2, 0.01)),
    ],
)
def test_a_column_or_an_entry_under_any_usual_name(tmp_path, key, good, bad):
    by_row = lerobot(tmp_path / "rows", columns=[{key: good}, {key: bad}])
    by_episode = lerobot(tmp_path / "entries", entries=[{key: good[-1]}, {key: bad[-1]}])
    assert outcomes(by_row) == outcomes(by_episode) == [True, False, None]


def test_a_stage_s_success_and_a_setting_are_not_the_take_s(tmp_path):
    columns = {"grasp_success": ending(1, 1), "success": ending(0, 0)}
    settings = {"success_threshold": 0.9, "status": 1, "num_failures": 0}
    root = lerobot(tmp_path / "takes", [columns], [settings, settings, {"info": {"success": 1}}])
    assert outcomes(root) == [False, None, True]


def test_hdf5_attributes_and_arrays(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number, has_won in enumerate([True, False, True, False]):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = actions_of(number, LENGTH)
            demo["rewards"] = np.array(ending(float(has_won), 0.0))
            if number < 2:
                demo.attrs["successful"] = np.bool_(has_won)
            else:
                demo["is_success"] = np.array([has_won])
    assert outcomes(tmp_path / "demos.hdf5") == [True, False, True, False]
    assert outcomes(tmp_path / "demos.hdf5", success_key="rewards") == [True, False, True, False]


def test_a_stated_outcome_outranks_the_path_in_rlds(tmp_path):
    episodes = [droid_episode(number) for number in (0, 2)]  # in success/ and in failure/
    for episode, has_won in zip(episodes, [False, True], strict=True):
        episode["episode_metadata/is_success"] = np.array([has_won])
    assert outcomes(write_rlds(tmp_path, "takes", [episodes])) == [False, True]


def test_success_only_keeps_what_is_known_to_succeed(tmp_path, retime):
    root = lerobot(tmp_path / "takes", entries=[{"Erfolg": False}, {}, {"Erfolg": True}])
    command = ["convert", root, tmp_path / "copy", "--to", "zarr", "--success-only"]
    refusal = retime(*command)
    assert refusal.status == 2 and "--success-key" in refusal.err and "Erfolg" in refusal.err
    assert retime(*command, "--success-key", "Erfolg").status == 0
    copy = rt.open_dataset(tmp_path / "copy")
    assert [episode.metadata["source_episode"] for episode in copy] == [2]
