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
from retime_nb.conversion import earlier_parts, job
from retime_nb.conversion.inventory import INVENTORY
from retime_nb.conversion.job import ConvertJob
from retime_nb.conversion.parameters import ConvertParameters
from retime_nb.migrations import conversions
from retime_nb.shards.assignment import Shard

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


@pytest.mark.parametrize("name", jobs.CONVERSIONS)
def test_a_finished_copy_is_updated_to_a_fresh_one(name):
    source, settings = jobs.CONVERSIONS[name]
    Path(name, "notes.md").write_text("mine")
    fresh = jobs.convert(name, "fresh").path
    (fresh / "notes.md").write_text("mine")
    with pytest.warns(rt.RetimeWarning, match="has no inventory"):
        rt.convert(rt.open_dataset(**source), name, update=True, **settings)
    assert snapshot(Path(name)) == snapshot(fresh)


def test_a_copy_that_was_killed_in_its_final_step_is_updated():
    change_one_action()
    source = rt.open_dataset(ARM, episodes=[3])
    updated = rt.convert(source, "third/sealed", "lerobot-v2.1", update=True).path
    assert snapshot(updated) == snapshot(rt.convert(source, "fresh", "lerobot-v2.1").path)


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
    resumed, fresh = snapshot(Path("converted/unfinished")), snapshot(convert_arm("new").path)
    del resumed[Path(INVENTORY)], fresh[Path(INVENTORY)]  # old parts do not name their footage
    assert resumed == fresh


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
    with pytest.raises(rt.DataError, match=r"format version 3.*upgrade"):
        convert_arm(path.parents[1], update=True)


# Parts. The first of two shards has staged episodes 0 and 5; see write_parts.py in the fixtures.

PART_EDITS = Path("third/parts_edits.json")
PART_SETTINGS = {
    "video": {"to": "lerobot-v3", "codec": "h264", "crf": 25},
    "images": {"to": "lerobot-v2.1", "codec": "images"},
    "zarr": {"to": "zarr", "resize": "16x16"},
}
in_every_form = pytest.mark.parametrize("form", PART_SETTINGS)


@pytest.fixture
def staged_ids(monkeypatch):
    """The episodes that this process stages."""
    ids = []
    stage_episode = job.stage_episode

    def stage_and_note(stager, episode):
        ids.append(episode.id)
        return stage_episode(stager, episode)

    for module in (job, earlier_parts):
        monkeypatch.setattr(module, "stage_episode", stage_and_note)
    return ids


def parts_job(form, **changes):
    source = rt.open_dataset(ARM, episodes=[0, 1, 5], edits=PART_EDITS).options
    arguments = {"source": source, "target": f"third/parts_{form}"} | PART_SETTINGS[form]
    return ConvertJob(ConvertParameters.parse(arguments | changes))


def convert_parts(form, target=None):
    source = rt.open_dataset(ARM, episodes=[0, 1, 5], edits=PART_EDITS)
    return rt.convert(source, target or f"third/parts_{form}", **PART_SETTINGS[form])


def change_rows_of_first():
    edit_columns(data_file(ARM, 0), action=lambda rows: rows[::-1])


def change_text_of_first():
    edit_columns(data_file(ARM, 0), note=lambda rows: ["again"] * len(rows))


def change_video_of_first():
    frames = rt.open_dataset(ARM).episode(0)[jobs.CAMERA]
    frames[7] = numbered(77)
    write_video(video_file(ARM, 0), frames)


def edit_first(change):
    edits = json.loads(PART_EDITS.read_text())
    change(edits["episodes"]["0"])
    PART_EDITS.write_text(json.dumps(edits))


def move_cut_of_first():
    edit_first(lambda edit: edit.update(cut=[[0, 6], [10, edit["cut"][1][1]]]))


def change_task_of_first():
    edit_first(lambda edit: edit.update(task="wave"))


@in_every_form
def test_unchanged_parts_are_kept_whatever_the_file_times(form, staged_ids):
    for path in Path("data").rglob("*"):
        os.utime(path)
    assert convert_parts(form).episodes == 3
    assert staged_ids == [1]
    assert convert_parts(form).finished


@in_every_form
@pytest.mark.parametrize(
    "change",
    [
        change_rows_of_first,
        change_text_of_first,
        change_video_of_first,
        move_cut_of_first,
        change_task_of_first,
    ],
)
def test_only_the_part_of_a_changed_episode_is_staged_again(form, change, staged_ids):
    change()
    resumed = convert_parts(form)
    assert sorted(staged_ids) == [0, 1]
    fresh = convert_parts(form, "new")
    assert jobs.dataset_values(resumed.path)[0] == jobs.dataset_values(fresh.path)[0]


@pytest.mark.parametrize("change", [change_rows_of_first, change_video_of_first])
def test_a_copied_video_is_kept_unless_its_episode_changed(change, staged_ids):
    change()
    assert convert_arm("converted/unfinished").finished
    assert sorted(staged_ids) == [0, 1, 2, 3, 4]


@in_every_form
@pytest.mark.parametrize("name", ["rows.arrow", "camera_0", "part.json"])
def test_a_damaged_part_is_staged_again(form, name, staged_ids):
    path = Path(f"third/parts_{form}/retime_unfinished/parts/0", name)
    if path.is_dir():
        path = path / "2"
    path.write_bytes(path.read_bytes()[:40])
    assert convert_parts(form).finished
    assert sorted(staged_ids) == [0, 1]


@in_every_form
def test_the_last_shard_finishes_with_the_parts_of_the_other(form, staged_ids):
    conversion = parts_job(form)
    assert conversion.finish() is None
    conversion.run_shard(Shard(1, 2))
    assert conversion.finish()["episodes"] == 3 and staged_ids == [1]


@in_every_form
def test_the_last_shard_leaves_a_changed_part_to_its_shard(form, staged_ids):
    change_video_of_first()
    conversion = parts_job(form)
    conversion.run_shard(Shard(1, 2))
    assert conversion.finish() is None
    assert conversion.run_shard(Shard(0, 2)) == {"staged": 1, "completed_before": 1}
    assert conversion.finish()["episodes"] == 3 and staged_ids == [1, 0]


def test_a_shard_stops_early_for_the_parts_of_the_other(staged_ids):
    conversion = parts_job("zarr", num_episodes=1, skip_bad=True)
    conversion.run_shard(Shard(1, 2))
    assert conversion.finish()["episodes"] == 1 and staged_ids == []


def test_parts_are_not_missing_and_are_compared_once(monkeypatch):
    conversion = parts_job("video")
    assert conversion.missing(conversion.assigned(Shard(0, 1))) == [("arm", 1)]
    assert conversion.run_shard(Shard(0, 2)) == {"completed_before": 2}

    monkeypatch.setattr(conversions, "same_part", lambda *_: pytest.fail("compared again"))
    os.utime(data_file(ARM, 0))
    assert parts_job("video").run_shard(Shard(0, 2)) == {"completed_before": 2}
    change_rows_of_first()
    assert parts_job("video").run_shard(Shard(0, 2)) == {"staged": 1, "completed_before": 1}
    assert convert_parts("video").finished


def test_a_part_in_another_codec_than_the_copys_is_staged_again(staged_ids):
    path = Path("third/parts_video/retime_unfinished/parts/0/part.json")
    path.write_text(path.read_text().replace('"h264"', '"av1"'))
    assert convert_parts("video").finished
    assert sorted(staged_ids) == [0, 1]


@pytest.mark.parametrize("is_repaired", [False, True])
def test_the_last_shard_judges_a_bad_episode_of_the_other_again(is_repaired, staged_ids):
    if not is_repaired:
        data_file(ARM, 5).write_bytes(b"cut short")
    source = rt.open_dataset(ARM, episodes=[0, 1, 5], cameras=[]).options
    arguments = {"source": source, "target": "third/parts_bad", "to": "zarr", "skip_bad": True}
    conversion = ConvertJob(ConvertParameters.parse(arguments))
    assert conversion.missing(conversion.assigned(Shard(0, 2))) == [("arm", 5)]
    conversion.run_shard(Shard(1, 2))
    assert list(conversion.finish()["skipped"]) == ([] if is_repaired else ["5"])
    assert staged_ids == [1, 5]
