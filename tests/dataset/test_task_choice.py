"""`tasks` chooses episodes by their text, wherever a dataset is opened."""

import json
import re
import shlex

import pytest
from builders import data_file, edit_columns, with_tasks
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.dataset import episode_tasks
from retime_nb.dataset.task_texts import match_tasks, plain_task
from retime_nb.formats.rlds import RldsReader
from retime_nb.sampling.config import load_config, write_config

POUR = "Lift it, then pour."
TASKS = [
    "pick the cube",
    POUR,
    "pick the cube twice",
    ["open", "pick the cube"],
    "",
    "Pick the  cube",
]


@pytest.fixture
def kitchen(tmp_path):
    return with_tasks(tmp_path / "kitchen", TASKS)


@pytest.mark.parametrize(
    ("tasks", "ids"),
    [
        ("pick the cube", [0, 3, 5]),
        (" PICK the\tcube. ", [0, 3, 5]),
        ("lift it, then pour", [1]),
        ([POUR, "open"], [1, 3]),
        ("pick*", [0, 2, 3, 5]),
        ("*", [0, 1, 2, 3, 5]),
    ],
)
def test_whole_texts_and_stars(kitchen, tasks, ids):
    assert rt.open_dataset(kitchen, tasks=tasks).episode_ids == ids


@given(st.text("ab*[?. ", max_size=6), st.text("ab*[?. ", min_size=1, max_size=8))
def test_only_a_star_is_special(text, task):
    pattern = ".*".join(map(re.escape, plain_task(text).split("*")))
    fits = bool(task.strip() and re.fullmatch(pattern, plain_task(task)))
    assert match_tasks([text], [task])[text] == [task] * fits
    assert match_tasks([task], [task])[task] == [task] * bool(task.strip())


def test_a_text_that_names_nothing_is_refused_with_advice_that_works(kitchen, retime):
    with pytest.raises(rt.UsageError, match="nearest: 'pick the cube twice'"):
        rt.open_dataset(kitchen, tasks=["open", "pick the cub twice"])
    refusal = retime("info", kitchen, "--tasks", "twice")
    assert refusal.status == 2
    (advised,) = shlex.split(refusal.err.rpartition("write ")[2].rstrip(".\n"))
    assert json.loads(retime("info", kitchen, "--tasks", advised, "--json").out)["episodes"] == 1
    for empty in ("", [], [" "]):
        with pytest.raises(rt.UsageError, match="text of a task"):
            rt.open_dataset(kitchen, tasks=empty)


def test_a_task_of_excluded_episodes_is_no_mistake(kitchen):
    dataset = rt.open_dataset(kitchen, tasks=[POUR, "open"], exclude_episodes=[1])
    assert dataset.episode_ids == [3]
    with pytest.warns(rt.RetimeWarning, match="dropped or excluded"):
        assert not rt.open_dataset(kitchen, tasks=POUR, episodes=[0]).episode_ids


def test_edited_tasks_and_cuts_count(kitchen, tmp_path, retime):
    edits = tmp_path / "edits.yaml"
    edits.write_text(
        "episodes:\n  0: {task: stack}\n  2: {task: stack, drop: fell}\n  3: {cut: [[10, 20]]}\n"
    )
    assert rt.open_dataset(kitchen, edits=edits, tasks="pick the cube").episode_ids == [5]
    stacking = rt.open_dataset(kitchen, edits=edits, tasks="stack")
    assert stacking.episode_ids == [0]
    assert stacking.without_edits().episode_ids == [0, 2]
    assert len(stacking.recorded) == len(TASKS)
    with pytest.raises(rt.UsageError, match="has the task"):
        rt.open_dataset(kitchen, edits=edits, tasks="pick the cube twice")
    curated = retime("curate", kitchen, "-o", edits, "--tasks", "stack")
    assert curated.status == 0 and "2 judged" in curated.out + curated.err
    page = tmp_path / "report.html"
    assert retime("report", kitchen, "--edits", edits, "--tasks", "stack", "-o", page).status == 0


def test_the_choice_follows_the_files_and_leaves_the_stamp(kitchen):
    chosen = rt.open_dataset(kitchen, tasks=POUR)
    assert chosen.stamp() == rt.open_dataset(kitchen).stamp()
    edit_columns(data_file(kitchen, 0), task_index=lambda numbers: [1] * len(numbers))
    data_file(kitchen, 2).write_bytes(b"cut short")
    with pytest.warns(rt.RetimeWarning, match="episodes 2 cannot be read"):
        assert rt.open_dataset(kitchen, tasks=POUR).episode_ids == [0, 1]


def test_several_datasets_of_which_one_lacks_the_task(kitchen, tmp_path, retime):
    lab = with_tasks(tmp_path / "lab", ["weigh", "open"], first_seed=10)
    shop = with_tasks(tmp_path / "shop", ["drill"], first_seed=20)
    flags = ["--tasks", POUR, "--tasks", "weigh"]
    done = retime("convert", kitchen, shop, lab, tmp_path / "copy", "--to", "lerobot-v3", *flags)
    assert done.status == 0 and "--tasks: shop" in done.err
    assert [episode.task for episode in rt.open_dataset(tmp_path / "copy")] == [POUR, "weigh"]
    assert retime("stats", kitchen, shop, lab, *flags).status == 0
    refusal = retime("stats", kitchen, lab, "--tasks", "wiegh", "--tasks", "open")
    assert refusal.status == 2 and "kitchen, lab has the task 'wiegh'" in refusal.err


def test_a_run_and_its_scores(kitchen, tmp_path):
    entry = {"path": kitchen, "tasks": POUR}
    write_config(tmp_path / "run.yaml", load_config({"datasets": [entry]}))
    assert set(rt.DrawPlan.from_config(tmp_path / "run.yaml").draws(range(50)).episode) == {1}
    for task in (POUR, "open"):
        cache = rt.score(rt.open_dataset(kitchen, tasks=task), tmp_path / "scores", vision=False)
    assert sorted(id for _, id in cache) == [1, 3]


def test_rlds_is_read_once_for_a_choice_and_in_part_for_info(real, retime, monkeypatch):
    path = real / "bridge_rlds"
    tasks = [episode.task for episode in rt.open_dataset(path)]
    task = next(filter(None, tasks))
    expected = [id for id, text in enumerate(tasks) if plain_task(text) == plain_task(task)]
    assert rt.open_dataset(path, tasks=task).episode_ids == expected

    read, original = [], RldsReader.tasks
    monkeypatch.setattr(RldsReader, "tasks", lambda *args: read.append(args[1]) or original(*args))
    assert rt.open_dataset(path, tasks=task).episode_ids == expected
    assert (
        rt.open_dataset(path, tasks=task, exclude_episodes=expected[:1]).episode_ids == expected[1:]
    )
    assert not read
    monkeypatch.setattr(episode_tasks, "MOST_READ_IF_SLOW", 5)
    assert "Tasks of 5 of the episodes" in retime("info", path).out
    assert read == [0, 5, 10, 15, 20]


@pytest.mark.parametrize("most_read", [500, 2])
def test_info_counts_the_tasks(kitchen, retime, monkeypatch, most_read):
    monkeypatch.setattr(episode_tasks, "MOST_READ", most_read)
    counts = json.loads(retime("info", kitchen, "--json").out)["tasks"]
    assert counts == {"pick the cube": 3, POUR: 1, "pick the cube twice": 1, "open": 1, "": 1}


def test_info_shows_only_the_commonest_of_many_tasks(tmp_path, retime):
    root = with_tasks(tmp_path / "many", [f"task {number}" for number in [*range(30), 29]])
    lines = retime("info", root).out.partition("Tasks")[2].splitlines()
    assert lines[3].split() == ["2", "task", "29"] and "and 10 more" in lines[-1]
