"""Columns that hold the task follow an edit of it."""

import json
import pickle
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from buffers_and_batches import batch_of, converted
from builders import PACKED_DATA, data_file, edit_columns, make_dataset, write_lines
from depth_datasets import PLAN, annotated
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.dataset.episode import Episode
from retime_nb.dataset.tasks import TaskEdits
from retime_nb.loading.rows import CopiedRows
from retime_nb.trainers.lerobot_samples import ReTimeSamples

ROWS = 10
TABLE = ["count", "valid", "wipe", "say the numbers"]
COLUMNS = {
    "language_instruction": ["count"] * ROWS,
    "language_instruction_2": ["say the numbers"] * ROWS,
    "language_instruction_3": [""] * ROWS,
    "goal": ["Count "] * ROWS,
    "instruction": ["count"] * 5 + ["go home"] * 5,
    "operator": ["Ada"] * ROWS,
    "note": [""] * ROWS,
    "annotation.human.action": [0] * ROWS,
    "annotation.language.language_instruction_2": [3] * ROWS,
    "annotation.human.validity": [1] * ROWS,
    "station": [0] * ROWS,
}
FOLLOWING = ["language_instruction", "language_instruction_2", "language_instruction_3", "goal"]
POINTERS = ["task_index", "annotation.human.action", "annotation.language.language_instruction_2"]
EDITS = {
    0: {"task": "pour"},
    1: {"task": "wipe", "cut": [[0, 2]]},
    3: {"task": "pour", "speed": [[0, 4, 2]]},
}
TASKS = ["pour", "wipe", "count", "pour"]


def with_edits(path, edits, **options):
    file = path.parent / "edits.json"
    file.write_text(json.dumps({"episodes": edits}))
    return rt.open_dataset(path, edits=file, action_type="position", **options)


def with_columns(root, columns):
    make_dataset(root, [ROWS] * 4, camera=None)
    tasks = [{"task_index": number, "task": task} for number, task in enumerate(TABLE)]
    write_lines(root / "meta/tasks.jsonl", tasks)
    for id in range(4):
        changes = {key: lambda _, values=values: values for key, values in columns.items()}
        edit_columns(data_file(root, id), **changes)
    return root


@pytest.fixture
def edited(tmp_path):
    return with_edits(with_columns(tmp_path / "spoken", COLUMNS), EDITS)


def assert_follows(dataset, table):
    assert [episode.task for episode in dataset] == TASKS
    for episode in dataset:
        if episode.id == 2:
            for key in FOLLOWING:
                assert episode[key].tolist() == COLUMNS[key]
            continue
        for key in FOLLOWING:
            assert set(episode[key]) == {episode.task}
        for key in set(POINTERS) & set(episode.stored_keys):
            assert {table[number] for number in episode[key].ravel()} == {episode.task}
        assert episode["instruction"][[0, -1]].tolist() == [episode.task, "go home"]
        for key in ("operator", "note", "annotation.human.validity", "station"):
            assert set(episode[key]) == set(COLUMNS[key])


def test_an_episodes_columns(edited):
    assert_follows(edited, [*TABLE, "pour"])
    assert_follows(pickle.loads(pickle.dumps(edited)), [*TABLE, "pour"])
    assert edited.episode(0).recorded["language_instruction"][0] == "count"
    window = edited.episode(3).window(1, {"goal": [0, 0.1], "task_index": [0, 0.1]})
    assert (window["goal"].tolist(), window["task_index"].tolist()) == (["pour"] * 2, [4, 4])


def test_numbers_do_not_depend_on_the_chosen_episodes(tmp_path):
    root = with_columns(tmp_path / "spoken", {})
    edits = {0: {"task": "pour"}, 1: {"task": "wave"}}
    assert with_edits(root, edits, episodes=[1]).episode(1)["task_index"][0] == 5


@pytest.mark.parametrize("to", ["lerobot-v3", "lerobot-v2.1", "zarr"])
def test_a_copy(edited, to, tmp_path):
    copy, _ = converted(edited, tmp_path / "copy", to)
    assert_follows(copy, copy.reader.task_table() or [*TABLE, "pour"])


def test_a_merge_gives_each_new_text_one_number(edited, tmp_path):
    other = with_edits(with_columns(tmp_path / "b/other", COLUMNS), {0: {"task": "wave"}})
    copy, _ = converted([other, edited], tmp_path / "copy", "lerobot-v3")
    table = copy.reader.task_table()
    pointed_at = [table[episode["annotation.human.action"].flat[0]] for episode in copy]
    assert pointed_at == ["wave", "count", "count", "count", *TASKS]


def test_a_column_that_is_renamed_to_an_annotation(edited, tmp_path):
    rename = {"station": "annotation.task"}
    copy, _ = converted(edited, tmp_path / "copy", "lerobot-v3", rename=rename)
    table = copy.reader.task_table()
    assert [table[episode["annotation.task"].flat[0]] for episode in copy] == TASKS


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch(edited, workers):
    entry = {"path": edited.path, "edits": edited.options.edits, "action_type": "position"}
    batch = batch_of(entry, size=24, per_device_batch_size=24, num_workers=workers)
    assert set(batch["task"]) == set(TASKS)
    assert batch["language_instruction"] == batch["task"]
    assert [[*TABLE, "pour"][number] for number in batch["task_index"]] == batch["task"]


def test_the_loaders_copy_of_the_rows(edited):
    copy = CopiedRows(edited, [0, 1, 2, 3], ["task_index", *COLUMNS])
    episode = Episode(edited, 1, copy.recording(1))
    assert set(episode["goal"]) == {"wipe"} and set(episode["task_index"]) == {2}
    assert set(episode.recorded["task_index"]) == {0}


def test_bytes_follow_and_pickles_stay(tmp_path):
    columns = {"goal": [b"count"] * ROWS, "prompt": [pickle.dumps("count")] * ROWS}
    episode = with_edits(with_columns(tmp_path / "spoken", columns), EDITS).episode(0)
    assert set(episode["goal"]) == {b"pour"} and episode["prompt"].tolist() == columns["prompt"]


def test_without_a_table_a_new_task_takes_no_recorded_number(tmp_path):
    with h5py.File(tmp_path / "two.hdf5", "w") as file:
        for id, (task, number) in enumerate([("stack", 0), ("wipe", 127)]):
            file[f"data/demo_{id}/actions"] = np.zeros((ROWS, 7))
            file[f"data/demo_{id}/task_index"] = np.full(ROWS, number, np.int8)
            file[f"data/demo_{id}"].attrs["task"] = task
    dataset = with_edits(tmp_path / "two.hdf5", {0: {"task": "pour"}, 1: {"task": "stack"}})
    assert [episode["task_index"][0] for episode in dataset] == [128, 0]


def test_rlds_text_follows_and_its_embedding_is_named(real, tmp_path):
    (tmp_path / "edits.json").write_text('{"episodes": {"0": {"task": "pour"}}}')
    episode = rt.open_dataset(real / "bridge_rlds", edits=tmp_path / "edits.json").episode(0)
    assert set(episode["language_instruction"]) == {"pour"}
    with pytest.warns(rt.RetimeWarning, match="'language_embedding' still encodes"):
        episode["language_embedding"]


def test_wordings_among_the_messages(tmp_path):
    root = annotated(tmp_path / "spoken", subtasks=("count", "lower"))
    messages = [*PLAN, PLAN[0] | {"style": "task_aug", "content": "say the numbers"}]
    edit_columns(root / PACKED_DATA, language_persistent=lambda _: [messages] * 16)
    dataset = with_edits(root, {0: {"task": "pour"}})
    for episode, wording in zip(dataset, ["pour", "say the numbers"], strict=True):
        contents = [message["content"] for message in episode["language_persistent"][0]]
        assert contents == ["reach", "grasp", "lift", wording]
        assert episode["subtask"][1] == "count"

    features = {"language_persistent": {"dtype": "language"}}
    theirs = SimpleNamespace(
        meta=SimpleNamespace(depth_keys=[], features=features),
        root=root,
        repo_id="me/spoken",
        revision=None,
        episodes=None,
        absolute_to_relative_idx=None,
        image_transforms=None,
        select_columns=lambda keys: [{"language_persistent": messages}] * 16,
    )
    entry = {"path": root, "edits": dataset.options.edits, "cameras": []}
    samples = ReTimeSamples(theirs, rt.DrawPlan.from_config({"datasets": [entry]}))
    samples.open()
    pairs = {
        (sample["task"], sample["language_persistent"][-1]["content"])
        for sample in samples.__getitems__(range(16))
    }
    assert pairs == {("pour", "pour"), ("count", "say the numbers")}


TEXTS = st.sampled_from(["stack", "wipe", "pour", "wave"])


@given(st.dictionaries(st.integers(0, 9), TEXTS, min_size=1), st.lists(TEXTS))
def test_each_text_has_one_number_and_recorded_ones_keep_theirs(table, texts):
    numbers = TaskEdits(SimpleNamespace(task_table=lambda: table), dict(enumerate(texts))).numbers
    assert set(numbers) == {*table.values(), *texts}
    assert len(set(numbers.values())) == len(numbers)
    for text, number in numbers.items():
        assert table.get(number, text) == text and (number in table) == (text in table.values())
