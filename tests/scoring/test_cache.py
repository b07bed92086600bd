"""What a cache keeps, redoes and refuses."""

import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pytest
from builders import (
    data_file,
    edit_columns,
    make_dataset,
    numbered,
    record_lines,
    rows_of,
    set_value,
    snapshot,
    video_file,
    write_lines,
    write_table,
    write_video,
)
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.vision.encoder import Encoder

FRAMESKIP_FIELDS = {
    "dataset_name": "old",
    "trajectory_id": "ep-é",
    "trajectory_length": 10,
    "retention_ratio": 0.2,
    "actual_ratio": 0.5,
    "keep_indices": [0, 3, 3, 5, 7, 9],
    "importance_scores": [0.9, 0.1, 0.2, 0.8, 0.3, 0.7, 0.4, 0.6, 0.0, 1],
    "protected_indices": [0, 9],
    "protected_retained_count": 2,
    "protected_total_count": 2,
    "protected_retention_rate": 1.0,
    "vac_frames": 16,
}


@pytest.fixture
def root(tmp_path):
    return make_dataset(tmp_path / "arm")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def pixels_for_features(monkeypatch):
    """These tests are about what is stored, so a cheap function of the image can stand in."""
    monkeypatch.setattr(Encoder, "__init__", lambda self, *_: setattr(self, "batch_size", 4))
    monkeypatch.setattr(
        Encoder, "__call__", lambda _, images: [x[::56, ::56].ravel() for x in images]
    )


def status(folder):
    return json.loads((folder / "shard_00_of_01.status.json").read_text())


def test_the_files_have_frameskips_layout(root, folder):
    before = snapshot(root)
    rt.score(root, folder, vision=False)
    entry = json.loads(record_lines(folder)[1])
    assert entry.keys() >= FRAMESKIP_FIELDS.keys() and entry["trajectory_id"] == 1
    assert entry["actual_ratio"] == 6 / 31 and len(entry["importance_scores"]) == 31
    retained = set(entry["protected_indices"]) & set(entry["keep_indices"])
    assert entry["protected_retention_rate"] == len(retained) / entry["protected_total_count"]
    counts = {"vac_frame_extraction_failures": 0, "vac_trajectories_without_frames": 0}
    assert status(folder) == {
        **{"schema_version": 1, "shard_index": 0, "shard_count": 1, "assigned": 3},
        **{"completed_before": 0, "written": 3, "failed": 0, "vac_runtime_stats": {"arm": counts}},
    }
    assert snapshot(root) == before


@given(st.data())
def test_a_log_cut_at_any_byte_resumes_to_the_same_bytes(root, folder, data):
    rt.score(root, folder, vision=False)
    log = folder / "shard_00_of_01.jsonl"
    whole = log.read_bytes()
    ends = [i + d for i, byte in enumerate(whole) if byte == 10 for d in (-1, 0, 1)]
    cut = data.draw(st.integers(0, len(whole)) | st.sampled_from(ends))
    log.write_bytes(whole[:cut])
    assert len(rt.open_cache(folder)) == whole[: cut + 1].count(b"\n")
    rt.score(root, folder, vision=False)
    assert log.read_bytes() == whole


def test_a_moved_and_grown_dataset_scores_only_what_is_new(tmp_path, root, folder):
    rt.score(root, folder, vision=False)
    shutil.rmtree(root)
    cache = rt.score(
        make_dataset(tmp_path / "b/arm", (20, 31, 25, 9), "v3.0"), folder, vision=False
    )
    assert (status(folder)["completed_before"], status(folder)["written"], len(cache)) == (3, 1, 4)


def test_changed_actions_are_scored_again_whatever_the_mtime(root, folder):
    dataset = rt.open_dataset(root)
    old = rt.score(dataset, folder, vision=False)["arm", 1]
    stat = data_file(root, 1).stat()
    set_value(data_file(root, 1), "action", 4, 9.0)
    os.utime(data_file(root, 1), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    set_value(data_file(root, 2), "observation.state", 4, 9.0)  # not used, so no change
    new = rt.score(dataset, folder, vision=False)["arm", 1]
    assert status(folder)["written"] == 1 and new.revision == 2
    assert 4 in new.keep_indices and not np.array_equal(new.scores, old.scores)


@pytest.mark.usefixtures("pixels_for_features")
def test_changed_video_or_timing_is_scored_again(root, folder):
    dataset = rt.open_dataset(root, align="time")
    rt.score(dataset, folder)
    write_video(video_file(root, 0), map(numbered, range(500, 520)))
    edit_columns(data_file(root, 2), timestamp=lambda times: np.array(times) / 2)
    assert [record.revision for record in rt.score(dataset, folder).values()] == [2, 1, 2]


@pytest.mark.usefixtures("pixels_for_features")
def test_failures_are_recorded_and_tried_again(tmp_path, folder):
    root = make_dataset(tmp_path / "arm", (20,) * 6)
    sound = snapshot(root)
    set_value(data_file(root, 0), "action", 7, float("nan"))
    write_table(data_file(root, 1), pa.table(rows_of(1, 0)))
    video_file(root, 2).write_bytes(b"not a video")
    video_file(root, 3).unlink()
    for _ in range(2):
        with pytest.warns(rt.RetimeWarning, match="Failed episodes: 4"):
            cache = rt.score(root, folder)
    causes = ["row 7, dimension 0 is NaN", "no rows", "cannot be read as a video", "is missing"]
    assert all(c in f.cause for c, f in zip(causes, cache.failures, strict=True))
    assert list(cache) == [("arm", 4), ("arm", 5)] and not cache.missing
    assert status(folder)["vac_runtime_stats"]["arm"]["vac_frame_extraction_failures"] == 2

    for path, content in sound.items():
        (root / path).write_bytes(content)
    assert not rt.score(root, folder).failures and status(folder)["written"] == 4
    rt.score(root, tmp_path / "fresh")
    assert record_lines(folder) == record_lines(tmp_path / "fresh")


def test_a_failure_hides_the_record_of_older_data(root, folder):
    rt.score(root, folder, vision=False)
    set_value(data_file(root, 1), "action", 0, float("inf"))
    with pytest.warns(rt.RetimeWarning):
        cache = rt.score(root, folder, vision=False)
    assert ("arm", 1) not in cache
    with pytest.raises(KeyError, match="is inf"):
        cache["arm", 1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:50],
        lambda line: b"\xff\x00" + line,
        lambda line: b"[1]",
        lambda line: line.replace(b'"trajectory_length":31', b'"trajectory_length":30'),
        lambda line: line.replace(b'"keep_indices":[', b'"keep_indices":[99,'),
        lambda line: line.replace(b'"importance_scores":[', b'"importance_scores":{},"x":['),
    ],
)
def test_damage_in_the_middle_names_file_and_line(root, folder, damage):
    rt.score(root, folder, vision=False)
    log = folder / "shard_00_of_01.jsonl"
    first, second, third = log.read_bytes().splitlines()
    log.write_bytes(damaged := b"\n".join([first, damage(second), third, b""]))
    for attempt in (lambda: rt.open_cache(folder), lambda: rt.score(root, folder, vision=False)):
        with pytest.raises(rt.DataError, match=r"shard_00_of_01\.jsonl, line 2"):
            attempt()
    assert log.read_bytes() == damaged


@pytest.mark.parametrize(
    "change",
    [{"ratio": 0.3}, {"weights": (1, 0, 0)}, {"gripper_boost": 0}, {"max_gap": 5}, {"min_keep": 9}],
    ids=str,
)
@pytest.mark.usefixtures("pixels_for_features")
def test_other_settings_are_refused_and_prune_makes_them(tmp_path, root, folder, change):
    rt.score(root, folder)
    rt.score(root, tmp_path / "direct", **change)
    before = snapshot(folder)
    with pytest.raises(rt.RetimeError, match=f"{next(iter(change))} is .* there and .* here"):
        rt.score(root, folder, **change)
    assert snapshot(folder) == before
    shutil.rmtree(root)
    for _ in range(2):
        rt.prune(folder, tmp_path / "pruned", **change)
        assert record_lines(tmp_path / "pruned") == record_lines(tmp_path / "direct")
    assert record_lines(tmp_path / "pruned") != record_lines(folder)


@pytest.mark.usefixtures("pixels_for_features")
def test_reading_a_dataset_another_way_is_refused(root, folder):
    rt.score(root, folder)
    for options in ({"align": "time"}, {"action_keys": "observation.state"}):
        with pytest.raises(rt.RetimeError, match=f"arm's {next(iter(options))}"):
            rt.score(rt.open_dataset(root, **options), folder)


def test_namesakes_are_refused_and_copies_are_not(tmp_path, root, folder):
    other = make_dataset(tmp_path / "other/arm", (11, 12), camera=None)
    with pytest.raises(rt.UsageError, match="--name"):
        rt.score([root, other], folder, vision=False)
    rt.score(root, folder, vision=False)
    with pytest.raises(rt.UsageError, match="--name"):
        rt.score(other, folder, vision=False)
    copy = shutil.copytree(root, tmp_path / "copy/arm")
    assert len(rt.score([copy, rt.open_dataset(other, name="b")], folder, vision=False)) == 5
    assert status(folder)["written"] == 2


def test_another_tools_cache_is_read_pruned_and_left_alone(tmp_path, root, folder):
    folder.mkdir()
    text = b"\xef\xbb\xbf\r\n" + json.dumps(FRAMESKIP_FIELDS).encode()  # and no final newline
    (folder / "shard_03_of_16.jsonl").write_bytes(text)
    before = snapshot(folder)
    assert rt.open_cache(folder)["old", "ep-é"].keep_indices.tolist() == [0, 3, 5, 7, 9]
    pruned = rt.prune(folder, tmp_path / "pruned", ratio=0.3, min_keep=1)
    assert pruned["old", "ep-é"].keep_indices.tolist() == [0, 3, 9]
    assert rt.write_report(folder, tmp_path / "report.html").datasets["old"].kept == 5
    with pytest.raises(rt.UsageError, match="weights"):
        rt.prune(folder, tmp_path / "weighted", weights=(1, 0, 0))
    with pytest.raises(rt.RetimeError, match="read-only"):
        rt.score(root, folder, vision=False)
    assert snapshot(folder) == before


def test_the_highest_revision_wins_in_any_file(folder):
    folder.mkdir()
    entry = FRAMESKIP_FIELDS | {"trajectory_id": 7}
    write_lines(folder / "shard_00_of_02.jsonl", [entry | {"revision": 3, "keep_indices": [3]}])
    write_lines(folder / "shard_01_of_04.jsonl", [entry | {"revision": 2, "trajectory_id": "7"}])
    cache = rt.open_cache(folder)
    assert len(cache) == 1 and cache["old", 7].keep_indices.tolist() == [3]


def test_a_newer_format_is_refused(root, folder):
    rt.score(root, folder, vision=False)
    (folder / "retime_cache.json").write_text('{"format_version": 3}')
    with pytest.raises(rt.DataError, match="upgrade"):
        rt.open_cache(folder)
