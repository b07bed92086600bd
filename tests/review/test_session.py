"""What the review screen's session does for the grid, for cameras, for speeds and for undoing."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from builders import make_dataset, video_file
from robots import PAUSE, take, written

import retime_nb as rt
from retime_nb.demo.examples import example_dataset
from retime_nb.demo.other_formats import example_droid
from retime_nb.edits import edit_list
from retime_nb.review import session as sessions
from retime_nb.review.screen import open_session


def change(session, ids, how, **values):
    rows = [row for row in session.rows()["rows"] if row["id"] in ids]
    return session.change(how, values, [(row["index"], row["version"]) for row in rows])["refusal"]


def reasons(session, id):
    return session.episode(session.ids.index(id))["reasons"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "edits.yaml"


def test_a_refused_undo_stays_the_next_one(path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    def tasks():
        return [edit.task for edit in rt.open_edits(path).values()]

    session, other = (open_session(example_dataset(), [], path) for _ in range(2))
    assert not change(session, [0], "task", text="older")
    assert not change(session, [1], "task", text="newer")
    for reverse, after in ((session.undo, ["older", None]), (session.redo, ["older", "newer"])):
        with monkeypatch.context() as patch:
            patch.setattr(edit_list, "write_output", full)
            assert "No space" in reverse()["refusal"]
        assert not reverse()["refusal"] and tasks() == after

    assert not change(other, [1], "task", text="theirs")
    for _ in range(2):
        assert "another page" in session.undo()["refusal"] and tasks() == ["older", "theirs"]
    assert not other.undo()["refusal"] and not session.undo()["refusal"]
    assert tasks() == ["older", None]


def test_dropping_many_keeps_a_reason_that_was_there(path):
    path.write_text("episodes: {0: {drop: it fell}, 1: {flags: [[0, 5, a hand]]}}")
    assert not change(open_session(example_dataset(), [], path), [0, 1, 2], "drop", dropped=True)
    drops = [edit.drop for edit in rt.open_edits(path).values()]
    assert drops == ["it fell", "a hand", "dropped by hand"]


def test_the_tutorial_leaves_a_restored_take_alone(path):
    path.write_text("episodes: {0: {flags: [[0, 5, odd]], drop: odd}, 1: {flags: [[0, 5, odd]]}}")
    assert not change(open_session(example_dataset(), [], path), [0], "drop", dropped=False)
    tutorial = json.loads((Path(__file__).parents[2] / "nbs/guides/tutorial.ipynb").read_text())
    cells = ["".join(cell["source"]) for cell in tutorial["cells"]]
    (dropping,) = [cell for cell in cells if "edit.drop =" in cell]
    exec(dropping, {"rt": rt, "path": path})
    assert [edit.drop for edit in rt.open_edits(path).values()] == [None, "odd"]


@pytest.mark.parametrize("kind", ["position", "velocity"])
def test_a_speed_is_compared_with_the_recorded_ones(tmp_path, path, kind):
    root = written(tmp_path / "arm", [take(number, kind) for number in range(4)])
    session = open_session(root, [], path)
    assert not change(session, [0], "speed", start=PAUSE[5], stop=PAUSE[-5], speed=10)
    assert not change(session, [0], "speed", start=60, stop=105, speed=0.5)
    assert reasons(session, 0) == []

    assert not change(session, [0], "speed", start=60, stop=105, speed=3)
    (reason,) = reasons(session, 0)
    steps = [np.abs(take(number, "delta").action[:, :5]) for number in range(4)]
    ratio = (3 * steps[0][60:105].max(axis=0) / np.max(steps, axis=(0, 1))).max()
    stated = float(re.search(r"moves ([\d.]+) times", reason["text"])[1])
    assert stated == pytest.approx(ratio, abs=0.15) and 60 <= reason["frame"] < 105


def test_an_entry_overrules_what_many_episodes_share(path):
    path.write_text("cameras: {all: {shift: {top: 4}, exchange: [top, front]}}")
    session = open_session(example_dataset(), [], path)
    assert not change(session, [0], "shift", camera="top", late=0)
    assert not change(session, [0, 1], "exchange", camera="front", other="top")
    edits = rt.open_edits(path)
    assert [str(edits.of(id).camera_edit) for id in (0, 1)] == ["", "top shown 4 frames earlier"]
    assert edits.of(2).camera_edit.exchange and not edits[0].reviewed

    before = path.read_bytes()
    last = len(example_dataset().episode(2)) - 1
    assert "every frame is cut" in change(session, [2], "start_at", frame=last - 1)
    assert "has a picture" in change(session, [2], "shift", camera="top", late=5000)
    assert "two cameras" in change(session, [2], "exchange", camera="top", other="top")
    assert path.read_bytes() == before


def test_a_broken_video_gives_its_tile_a_note_and_spares_the_others(tmp_path):
    root = make_dataset(tmp_path / "arm", (20, 20))
    video_file(root, 0).write_bytes(b"no video")
    session = open_session(root, [], None)
    (broken,), (sound,) = (session.tiles([index])["tiles"] for index in (0, 1))
    assert "cannot be read" in broken["note"] and not broken["stills"]
    assert [still["frame"] for still in sound["stills"]] == [0, 19] and json.dumps(sound)


def test_rlds_is_read_only_where_the_page_asks(monkeypatch):
    dataset = rt.open_dataset(example_droid())
    length = len(dataset.episode(1))
    records, read = dataset.reader._records, set()
    read_record = records.read
    monkeypatch.setattr(records, "read", lambda id: read.add(id) or read_record(id))
    monkeypatch.setattr(sessions, "MAX_READ_UNASKED", 1)
    session = open_session(dataset, [], None)
    assert session.rows()["rows"][1]["frames"] is None and not session.about()["readsAll"]
    assert session.tiles([1])["details"][0]["recordedFrames"] == length and read == {1}
