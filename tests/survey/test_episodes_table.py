"""The table has a row for every take of every dataset, and says what the files and lists say."""

import csv
import io
import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import actions_of, data_file, edit_columns, edit_info, snapshot, with_tasks
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.dataset.options import DatasetOptions
from retime_nb.survey.searching import with_distinct_names
from retime_nb.survey.writing import as_csv


def columns(table, *names):
    return [tuple(row.values()) for row in table.select(names).to_pylist()]


@pytest.fixture
def pile(tmp_path):
    """June's last take is May's first again."""
    with_tasks(tmp_path / "pile/may/cubes", ["pour", "stack", ["open", "pour"]], [20, 30, 40])
    june = with_tasks(tmp_path / "pile/june/cubes", ["Pour.", "=weigh", "pour"], first_seed=10)
    edit_info(june, robot_type="so101")
    first = actions_of(0, 20).tolist()
    edit_columns(data_file(june, 2), action=lambda _: first)
    return tmp_path / "pile"


def test_a_folder_with_equal_names_and_a_copy(pile):
    (pile / "june/again").symlink_to(pile)
    table = rt.episodes(pile)
    assert columns(table, "dataset", "episode", "task", "seconds", "robot")[2:5] == [
        ("june/cubes", 2, "pour", 2, "so101"),
        ("may/cubes", 0, "pour", 2, None),
        ("may/cubes", 1, "stack", 3, None),
    ]
    assert table["tasks"][5].as_py() == ["open", "pour"]
    duplicates = columns(table, "duplicate_dataset", "duplicate_episode", "is_repeat")
    alone = (None, None, False)
    pair = [("may/cubes", 0, False), ("june/cubes", 2, True)]
    assert duplicates == [alone, alone, *pair, alone, alone]
    assert table.equals(rt.episodes([pile / "june/cubes"], rt.open_dataset(pile / "may/cubes")))


def test_review_states_and_edited_tasks(pile, tmp_path, retime):
    edits = tmp_path / "may.yaml"
    edits.write_text(
        "episodes:\n  0: {drop: fell, task: weigh, flags: [[0, 9, odd, 2]]}\n"
        "  1: {cut: [[0, 5]], reviewed: true, task: weigh}\n  2: {flags: [[0, 9, shaky, 2]]}\n"
    )
    table = rt.episodes(pile, edits=[None, edits])
    assert columns(table, "review", "drop_reason", "flags", "frames", "frames_kept")[2:] == [
        (None, None, None, 20, 20),
        ("dropped", "fell", ["odd"], 20, 0),
        ("reviewed", None, [], 30, 25),
        ("unreviewed", None, ["shaky"], 40, 40),
    ]
    with pytest.warns(rt.RetimeWarning, match="any of the tasks: june/cubes"):
        weighing = rt.episodes(pile, edits=[None, edits], tasks="weigh")
    assert columns(weighing, "episode", "task") == [(0, "weigh"), (1, "weigh")]

    refusal = retime("episodes", pile, "--edits", edits)
    assert refusal.status == 2 and "in this order: june/cubes, may/cubes" in refusal.err
    flags = ["--edits", "none", "--edits", edits, "--exclude-episodes", "june/cubes:1", "--json"]
    summary = json.loads(retime("episodes", pile, *flags).out)
    assert [summary[key] for key in ("episodes", "dropped", "reviewed", "flagged")] == [5, 1, 1, 1]
    assert {task["task"].lower().rstrip("."): task["datasets"] for task in summary["tasks"]} == {
        "pour": {"june/cubes": 2},
        "weigh": {"may/cubes": 2},
        "open": {"may/cubes": 1},
    }


def test_what_is_broken_is_named_and_hides_nothing(pile, tmp_path, retime):
    for name, file in (("rlds", "dataset_info.json"), ("lerobot", "meta/info.json")):
        (pile / name / file).parent.mkdir(parents=True)
        (pile / name / file).write_text("{")
    (pile / "cut.hdf5").write_bytes(b"short")
    data_file(pile / "may/cubes", 1).unlink()
    done = retime("episodes", pile, "-o", tmp_path / "table.parquet", "--json")
    assert done.status == 1 and "may/cubes: the episodes 1 have an error" in done.err
    assert sorted(json.loads(done.out)["left_out"]) == ["cut.hdf5", "lerobot", "rlds"]
    errors = pq.read_table(tmp_path / "table.parquet")["error"].to_pylist()
    assert [bool(error) for error in errors] == [False] * 4 + [True, False]
    assert "has the task 'puor'" in retime("episodes", pile, "--tasks", "puor").err
    with pytest.raises(rt.DataError, match="does not exist"):
        rt.episodes(tmp_path / "nothing")


def test_no_output_replaces_an_input(pile, tmp_path, retime):
    edits = tmp_path / "edits.csv"
    edits.write_text("episodes: {}")
    before = snapshot(tmp_path)
    for output in (edits, data_file(pile / "may/cubes", 0), tmp_path / "table.xlsx"):
        done = retime("episodes", pile, "--edits", "none", "--edits", edits, "-o", output)
        assert done.status == 2
    assert snapshot(tmp_path) == before
    for _ in range(2):  # a table beside the datasets is none of them
        assert retime("episodes", pile, "-o", pile / "TABLE.CSV").status == 0
    with (pile / "TABLE.CSV").open(newline="") as file:
        assert [row["task"] for row in csv.DictReader(file)][:2] == ["Pour.", "'=weigh"]


@given(st.text(st.sampled_from('=+-@ \t\r\n",;aü1'), max_size=5))
def test_text_stays_text_in_a_spreadsheet(text):
    content = as_csv(pa.table({"task": [text], "flags": [[text]]})).decode("utf-8-sig")
    _, cells = csv.reader(io.StringIO(content, newline=""))
    for cell in cells:
        assert cell in (text, "'" + text) and not cell.lstrip().startswith(tuple("=+-@"))


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=4), min_size=1, max_size=6))
def test_names_always_differ(paths):
    named = with_distinct_names([DatasetOptions(path="/" + "/".join(parts)) for parts in paths])
    assert len({options.name for options in named}) == len(paths)


def test_files_of_one_episode_are_one_dataset_also_beside_others(tmp_path):
    for number, folder in enumerate(["aloha", "aloha", "aloha/failed"]):
        (tmp_path / folder).mkdir(exist_ok=True)
        with h5py.File(tmp_path / folder / f"episode_{number}.hdf5", "w") as file:
            file["action"] = actions_of(number, 20)
            file.attrs["success"] = np.bool_(number < 2)
    table = rt.episodes(tmp_path)
    assert columns(table, "dataset", "outcome") == [("aloha", "success")] * 2 + [
        ("failed", "failure")
    ]


def test_real_datasets_of_every_format_and_a_trimmed_copy(real, tmp_path):
    edits = tmp_path / "edits.yaml"
    edits.write_text("episodes: {3: {cut: [[0, 30]]}}")
    source = rt.open_dataset(real / "cr5_tables_v21", episodes=[3], cameras=[], edits=edits)
    rt.convert(source, tmp_path / "lab/trimmed", "lerobot-v3")
    shutil.copytree(real / "robosuite_hdf5", tmp_path / "lab/robosuite")
    names = ["cr5_v30", "bridge_rlds", "pusht_small.zarr", "franka_tables_v21"]
    table = rt.episodes(*(real / name for name in names), tmp_path / "lab")
    assert len(table) == 6 + 25 + 4 + 4 + 3 + 1 and table["error"].null_count == len(table)
    assert table["frames"][:6].to_pylist() == list(map(len, rt.open_dataset(real / "cr5_v21")))
    repeats = table.filter(table["is_repeat"])
    assert columns(repeats, "dataset", "duplicate_episode", "duplicate_likeness") == [
        ("trimmed", 3, "same path and timing")
    ]
    assert columns(table, "robot", "cameras")[0] == ("cr5", ["observation.images.top"])
