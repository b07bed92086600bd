"""Takes that look wrong, from their videos to their flags."""

from dataclasses import replace

import numpy as np
import pytest

import retime_nb as rt
from retime_nb.benchmarks.spoiling import spoiled_copy
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.conversion.video import Encoding
from retime_nb.demo.dataset import FPS, raw_recording
from retime_nb.demo.mishaps import write_mishaps
from retime_nb.quality.detector import Look
from retime_nb.quality.looking import look_at_all
from retime_nb.quality.moments import moment_rows
from retime_nb.quality.odd_takes import KINDS, OddTakes
from retime_nb.robot.finding import find_robot

FRONT = "observation.images.front"


def written(path, recordings):
    return rt.open_dataset(
        write_lerobot_v3(path, recordings, Layout(FPS), Encoding("h264", crf=23))
    )


def takes_of(dataset):
    return look_at_all(dataset, find_robot(dataset), vision=True)


def kinds(takes):
    return {finding.episodes[0]: finding.kind for finding in OddTakes().compare(takes)}


@pytest.fixture(scope="module")
def mishaps(tmp_path_factory):
    path = tmp_path_factory.mktemp("mishaps") / "cubes"
    return rt.open_dataset(write_mishaps(path, 10, stopped=[1], backwards=[2], foreign=[3]))


def test_curate_flags_each_mishap_with_its_frame_and_box(mishaps, tmp_path):
    rt.curate(mishaps).save(tmp_path / "edits.yaml")
    edits = rt.open_edits(tmp_path / "edits.yaml")
    assert [edit.id for edit in edits.flagged] == [2, 1, 3]
    backwards, stopped, foreign = (edit.flags[0] for edit in edits.flagged)
    assert (backwards.kind, stopped.kind, foreign.kind) == ("backwards", "unfinished", "foreign")
    assert stopped.frame == len(mishaps.episode(1)) - 1
    left, top, right, bottom = foreign.box
    assert foreign.frame == 0 and 0.5 < left < 0.8 < right and top < 0.3 < bottom < 0.6


def test_without_vision_no_picture_is_judged(mishaps):
    flags = [flag for edit in rt.curate(mishaps, vision=False).flagged for flag in edit.flags]
    assert not [flag for flag in flags if flag.kind in KINDS]


def test_features_that_have_left_the_store_are_found_again(mishaps):
    takes = takes_of(mishaps)
    before = list(OddTakes().compare(takes))
    takes.all[3].notes[OddTakes.name][FRONT]["addresses"][0] = "0123456789abcdef/0123456789abcdef"
    assert list(OddTakes().compare(takes)) == before and len(before) == 3


def test_takes_are_compared_only_within_their_task(mishaps):
    takes = takes_of(mishaps)
    renamed = [replace(take, task="take it off") if take.id == 2 else take for take in takes.all]
    assert kinds(replace(takes, all=renamed)) == {1: "unfinished", 3: "foreign"}


def test_faults_of_cameras_are_not_taken_for_failures(tmp_path):
    recordings = [raw_recording(number) for number in range(8)]
    recordings[0].cameras[FRONT][:] = 0
    recordings[1].cameras[FRONT][45:] = recordings[1].cameras[FRONT][45]
    recordings[2].cameras[FRONT][:2] = (0, 135, 0)  # as a decoder shows a missing key frame
    for recording in recordings:
        recording.cameras["observation.images.unused"] = np.zeros_like(recording.cameras[FRONT])
    takes = takes_of(written(tmp_path / "cubes", recordings))
    assert takes.all[2].notes[OddTakes.name][FRONT]["rows"][0] == 2
    assert kinds(takes) == {}


def test_a_pause_does_not_move_the_moments(tmp_path):
    plain = raw_recording(0)
    rows = np.sort(np.concatenate([np.arange(len(plain.cameras[FRONT])), np.full(40, 5)]))
    columns = {key: values[rows] for key, values in plain.columns.items()}
    paused = EpisodeArrays(plain.task, columns, {FRONT: plain.cameras[FRONT][rows]})
    dataset = written(tmp_path / "cubes", [plain, paused])
    robot = find_robot(dataset)
    first, second = (moment_rows(Look(episode, robot), FRONT) for episode in dataset)
    assert np.abs(rows[second] - first).max() <= 4


def ranked_ids(path):
    return [edit.id for edit in rt.curate(path).flagged if not edit.drop]


def test_the_real_g1_takes_that_run_backwards(real):
    ranked = ranked_ids(real / "g1_small_v21")
    assert {2, 8, 15, 19} <= set(ranked[:8])
    assert len(set(ranked) - {2, 8, 15, 19, 1, 10, 18}) <= 3


def test_the_real_cr5_takes_with_a_person_or_stopped_half_way(real, tmp_path):
    faulty = {24, 26, 34}
    ranked = set(ranked_ids(real / "cr5_small_v21"))
    assert faulty <= ranked and len(ranked - faulty) <= 3

    stopped = {3: 0.3, 12: 0.5, 31: 0.7}
    spoiled = spoiled_copy(real / "cr5_small_v21", tmp_path / "spoiled", stopped, backwards=[18])
    assert set(ranked_ids(spoiled)) - ranked == {3, 12, 18, 31}
