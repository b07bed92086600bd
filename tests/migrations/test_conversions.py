"""Folders of format version 1 are judged by their content, and never by their stamps."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import (
    data_file,
    edit_columns,
    numbered,
    snapshot,
    video_file,
    write_lines,
    write_video,
)
from released import additions, jobs

import retime_nb as rt
from retime_nb.migrations import conversions

RELEASED = Path(__file__).parents[1] / "released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())["conversions"]
ARM = Path("data/arm")
pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    for name in ("data", "converted"):
        shutil.copytree(RELEASED / "stored" / name, tmp_path / name)
    shutil.copytree(RELEASED / "second", tmp_path / "second")
    shutil.copytree(RELEASED / "third/conversions", tmp_path / "third")
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def convert_arm(target="converted/arm", **changes):
    return rt.convert(ARM, target, "lerobot-v3", **changes)


def convert_merged():
    edited = rt.open_dataset(**additions.EDITED, episodes=[0, 1])
    other = rt.open_dataset(**additions.ROBOT, name="other", episodes=[3])
    return rt.convert([edited, other], "second/merged", "lerobot-v3")


def change_one_action():
    def nudge(rows):
        rows[5][2] += 0.001
        return rows

    edit_columns(data_file(ARM, 3), action=nudge)


def change_one_frame():
    frames = rt.open_dataset(ARM).episode(3)[jobs.CAMERA]
    frames[7] = numbered(77)
    write_video(video_file(ARM, 3), frames)


def change_tasks():
    tasks = [{"task_index": number, "task": f"task {number}"} for number in range(2)]
    write_lines(ARM / "meta/tasks.jsonl", tasks)


def change_text():
    edit_columns(data_file(ARM, 3), note=lambda rows: ["again", *rows[1:]])


def remove_episode():
    path = ARM / "meta/episodes.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize("name", jobs.CONVERSIONS)
def test_a_finished_copy_is_recognized_whatever_the_file_times(name):
    before = snapshot(Path(name))
    for path in Path("data").rglob("*"):
        os.utime(path)
    assert jobs.convert(name, name).episodes == len(EXPECTED[name])
    assert snapshot(Path(name)) == before


@pytest.mark.parametrize(
    "change", [change_one_action, change_one_frame, change_tasks, change_text, remove_episode]
)
def test_a_finished_copy_is_refused_after_a_change_that_keeps_the_file_times(change):
    jobs.set_file_times("data")
    assert convert_arm().finished
    before = snapshot(Path("converted/arm"))
    change()
    jobs.set_file_times("data")
    with pytest.raises(rt.RetimeError, match="other files"):
        convert_arm()
    assert snapshot(Path("converted/arm")) == before


def test_a_finished_copy_is_compared_once(monkeypatch):
    first = convert_arm()
    monkeypatch.setattr(conversions, "same_episode", lambda *_: pytest.fail("compared again"))
    assert convert_arm() == first


def test_a_merge_is_recognized_until_its_edits_change():
    assert convert_merged().episodes == 3
    edits = rt.open_edits(additions.EDITED["edits"])
    edits[1].task = "wave"
    edits.save(additions.EDITED["edits"])
    with pytest.raises(rt.RetimeError, match="other edits"):
        convert_merged()


def test_a_split_copy_is_recognized_until_its_bad_episode_is_repaired():
    def convert():
        source = rt.open_dataset(ARM, episodes="0-3", cameras=[], action_type="position")
        options = {"resample": 5, "validation_fraction": 0.3, "skip_bad": True}
        return rt.convert(source, "third/split", "zarr", **options)

    sound = data_file(ARM, 2).read_bytes()
    data_file(ARM, 2).write_bytes(b"cut short")
    done = convert()
    assert list(done.skipped) == ["2"] and list(done.splits) == ["train", "val"]
    data_file(ARM, 2).write_bytes(sound)
    with pytest.raises(rt.RetimeError, match="other files"):
        convert()


@pytest.mark.parametrize("target", ["converted/arm", "converted/unfinished"])
def test_other_settings_are_refused(target):
    with pytest.raises(rt.RetimeError, match=r"settings: resize is \{\} there and [^;]*$"):
        convert_arm(target, resize="32x32")


def test_an_unfinished_copy_is_finished_from_the_present_sources():
    edit_columns(data_file(ARM, 0), action=lambda rows: rows[::-1])  # which has a part
    assert convert_arm("converted/unfinished").finished
    assert snapshot(Path("converted/unfinished")) == snapshot(convert_arm("new").path)


def test_a_copy_that_was_killed_in_its_final_step_is_finished():
    source = rt.open_dataset(ARM, episodes=[3])
    (episode,) = rt.open_dataset(rt.convert(source, "third/sealed", "lerobot-v2.1").path)
    for key in ("action", jobs.CAMERA):
        assert np.array_equal(episode[key], source.episode(3)[key])


def test_a_copy_that_was_killed_in_its_final_step_notices_a_change():
    change_one_action()
    with pytest.raises(rt.RetimeError, match="other files"):
        rt.convert(rt.open_dataset(ARM, episodes=[3]), "third/sealed", "lerobot-v2.1")


@pytest.mark.parametrize(
    "name", ["arm/meta/retime_conversion.json", "unfinished/retime_unfinished/settings.json"]
)
def test_a_newer_version_is_refused(name):
    path = Path("converted", name)
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 3'))
    with pytest.raises(rt.DataError, match=r"format version 3.*upgrade"):
        convert_arm(path.parents[1])
