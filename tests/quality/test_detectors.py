"""The detectors on numbers, the one ranking, and that `check` and `curate` agree."""

import json
import re

import h5py
import numpy as np
import pytest
from builders import CAMERA, make_dataset, video_file
from hypothesis import given
from hypothesis import strategies as st
from robots import LEAD_IN, PAUSE, Take, at_times, take, written

import retime_nb as rt
from retime_nb.dataset.footage import Footage
from retime_nb.quality.detector import flag
from retime_nb.quality.duplicates import nearest_earlier
from retime_nb.quality.ranking import rank

NAMES = ["pan", "lift", "elbow", "flex", "roll", "gripper"]


def judged(path, **options):
    """A dataset's check and its edit list, which have to agree."""
    dataset = rt.open_dataset(path, **options)
    result, edits = rt.check(dataset, vision=False), rt.curate(dataset, vision=False)
    flagged = [(edit.id, tuple(edit.flags)) for edit in edits.flagged]
    assert [(suspect.episode, suspect.reasons) for suspect in result.suspects] == flagged
    return result, edits


def kinds_by_take(edits):
    return {edit.id: [flag.kind for flag in edit.flags] for edit in edits.flagged}


def test_takes_are_ranked_by_harm(tmp_path):
    takes = [take(n) for n in range(12)]
    takes[1] = at_times(takes[1], np.arange(0, 440, 0.4))
    takes[2].state[130:, 2] += 0.4
    takes[3].action[260:280, 5] = 0
    takes[4] = at_times(takes[4], np.arange(40))
    takes[5].action[80, 1] = 4000
    takes[6].state[9, 0] = np.nan
    with pytest.warns(rt.RetimeWarning, match="NaN"):
        path = written(tmp_path / "d", takes, NAMES)
    _, edits = judged(path)
    worst = [(id, kinds[0]) for id, kinds in kinds_by_take(edits).items()]
    assert worst == [
        (6, "non_finite"),
        (5, "outlier"),
        (4, "no_motion"),
        (3, "more_grasps"),
        (2, "jump"),
        (1, "too_long"),
    ]
    assert edits[2].flags[0].value == "observation.state[2]"


@pytest.mark.parametrize("frames", [[30] * 8, [127] * 8, range(190, 350, 20)])
def test_a_shared_jump_is_one_finding_and_hides_no_other(tmp_path, frames):
    takes = [take(n) for n in range(8)]
    for recording, frame in zip(takes, frames, strict=True):
        recording.state[frame:, 3] += 0.35
    takes[7].state[130, 1] += 0.6
    takes[2].state[110:, 3] += 1.2
    takes[4].state[120:, 0] += 0.35
    result, edits = judged(written(tmp_path / "d", takes, NAMES))
    found = {edit.id: [flag.frames for flag in edit.flags] for edit in edits.flagged}
    assert found == {7: [(129, 132)], 2: [(109, 111)], 4: [(119, 121)]}
    (note,) = (note for note in edits.notes if "share a fault" in note)
    (shared,) = (finding for finding in result.findings if "share a fault" in finding.message)
    assert "flex jumps by 0.3" in note and shared.remedy in note and len(shared.episodes) == 8


def test_a_command_may_leap_if_the_robot_follows(tmp_path):
    takes = [take(n) for n in range(6)]
    for recording in takes[:2]:
        recording.action[120:, 0] += 0.4
    takes[0].state[120:, 0] += 0.4 * (1 - 0.8 ** np.arange(len(takes[0].state) - 120))
    _, edits = judged(written(tmp_path / "d", takes, NAMES))
    assert kinds_by_take(edits) == {1: ["jump"]}


def test_an_object_may_settle_with_a_jump(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number in range(8):
            recording = take(number, "delta")
            tilt = np.interp(range(len(recording.state)), [240, 310], [0, 0.09])
            if number < 3:
                tilt[320:] = 0
            file[f"data/demo_{number}/actions"] = recording.action
            file[f"data/demo_{number}/obs/joints"] = recording.state
            file[f"data/demo_{number}/obs/cube"] = tilt[:, None]
    assert not judged(tmp_path / "demos.hdf5", fps=30)[1].flagged


@pytest.mark.parametrize("count", [1, 2, 6])
def test_an_unreadable_camera_does_not_cost_every_take(tmp_path, count):
    root = make_dataset(tmp_path / "d", [20] * count)
    for id in range(count):
        video_file(root, id).write_bytes(b"no video")
    _, edits = judged(root)
    assert not edits.flagged and not any(edit.drop for edit in edits.values())
    assert f"{CAMERA} cannot be read" in edits.notes[0] and "--cameras ''" in edits.notes[0]
    assert str(tmp_path) not in edits.notes[0]


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from("ab"), st.floats(0, 9)), max_size=20))
def test_each_finding_is_shared_or_stays_with_its_take(faults):
    findings = [
        flag(id, "jump", "It jumps.", "", 4, subject="state", value=value, size=size)
        for id, value, size in faults
    ]
    ranking = rank(findings, range(6))
    assert {suspect.episode for suspect in ranking.suspects} == {
        finding.episodes[0] for finding in ranking.others
    }
    assert all(len(shared.episodes) > 3 for shared in ranking.shared)
    for finding in set(findings) - set(ranking.others):
        assert any(
            finding.episodes[0] in shared.episodes
            and shared.size / 4 <= finding.size <= shared.size
            for shared in ranking.shared
        )


# Calibration


def recalibrated(recording):
    for rows in (recording.action, recording.state):
        rows[:, 1] = -2 - rows[:, 1]
        rows[:, 2] += 3
    return recording


@pytest.mark.parametrize(
    ("changed", "groups"),
    [(range(6, 12), "6-11 .* than 0-5,"), (range(3, 7), "3-6 .* than 0-2, 7-11,")],
)
def test_a_change_of_calibration_names_both_groups(tmp_path, changed, groups):
    takes = [recalibrated(take(n)) if n in changed else take(n) for n in range(12)]
    result, edits = judged(written(tmp_path / "d", takes, NAMES))
    (finding,) = (finding for finding in result.findings if finding.kind == "calibration")
    assert finding.episodes == tuple(changed) and re.search(groups, finding.message)
    assert "lift" in finding.message and "elbow" in finding.message and "pan" not in finding.message
    assert not edits.flagged and edits.notes[0].startswith(finding.message)


def test_two_ways_to_start_are_no_calibration(tmp_path):
    takes = [recalibrated(take(n)) if n % 2 else take(n) for n in range(12)]
    result, _ = judged(written(tmp_path / "d", takes, NAMES))
    assert "calibration" not in {finding.kind for finding in result.findings}


# Duplicates

COPIES = {
    "the same": lambda one: one,
    "rounded": lambda one: Take(one.action.round(3), one.state.round(3), None),
    "half floats": lambda one: Take(one.action.astype("f2"), one.state.astype("f2"), None),
    "trimmed": lambda one: at_times(one, np.arange(70, 360)),
    "at 20 fps": lambda one: at_times(one, np.arange(0, 443, 1.5)),
    "at 50 fps": lambda one: at_times(one, np.arange(0, 443, 0.6)),
}


@pytest.mark.parametrize("kind", ["position", "delta"])
def test_copies_are_found_in_one_dataset_and_across_two(tmp_path, retime, kind):
    takes = [take(n, kind) for n in range(8)]
    copies = [make(takes[number]) for number, make in enumerate(COPIES.values())]
    _, edits = judged(written(tmp_path / "both", takes + copies, NAMES))
    duplicates = {
        edit.id: int(flag.split()[-1])
        for edit in edits.flagged
        for flag in edit.flags
        if flag.kind == "duplicate_take"
    }
    assert duplicates == {8 + number: number for number in range(len(copies))}

    paths = [written(tmp_path / "a", takes, NAMES)]
    paths.append(written(tmp_path / "b", [take(20, kind), *copies[1:4]], NAMES))
    first, second = json.loads(retime("check", *paths, "--json").out)
    reasons = {suspect["episode"]: suspect["reasons"][0] for suspect in second["suspects"]}
    assert not first["suspects"] and list(reasons) == [1, 2, 3]
    assert all(reason.endswith(f"episode {id} of a") for id, reason in reasons.items())


def test_a_curated_copy_is_a_duplicate(tmp_path):
    source = written(tmp_path / "a", [take(n) for n in range(5)], NAMES)
    rt.curate(source).save(tmp_path / "edits.yaml")
    edited = rt.open_dataset(source, edits=tmp_path / "edits.yaml")
    clean = rt.convert(edited, tmp_path / "clean", "lerobot-v3").path
    assert rt.check([source, clean])[1].exclude_episodes == [0, 1, 2, 3, 4]


def test_one_route_with_other_pauses_is_no_duplicate(tmp_path):
    route, takes = take(0, noise=0), []
    for lead_in, pause in [(5, 10), (30, 16), (12, 24), (50, 33), (20, 40), (8, 48)]:
        rows = np.r_[LEAD_IN[-lead_in] : PAUSE[pause], PAUSE[-1] : len(route.action)]
        takes.append(at_times(route, rows))
    assert not judged(written(tmp_path / "d", takes, NAMES))[1].flagged


def test_copies_are_found_among_many_takes():
    rng = np.random.default_rng(0)
    originals = rng.normal(0, 10, (10_000, 16))
    copies = originals[:200] + rng.normal(0, 0.1, (200, 16))
    copies[rng.random(copies.shape) < 0.2] += 30
    nearest, _ = nearest_earlier(np.vstack([originals, copies]))
    assert (nearest[10_000:] == np.arange(200)).mean() > 0.95


# Video


@pytest.fixture
def decoded(monkeypatch):
    """The episode and number of each frame that is decoded."""
    frames, decode = [], Footage.decode

    def noting(footage, numbers, *size):
        frames.extend((footage.episode.id, number) for number in numbers)
        return decode(footage, numbers, *size)

    monkeypatch.setattr(Footage, "decode", noting)
    return frames


def filmed(path, count):
    takes = [at_times(take(n), np.arange(0, 444, 4)) for n in range(count)]
    cameras = []
    for recording in takes:
        frames = np.full((len(recording.state), 64, 96, 3), 180, np.uint8)
        for frame, place in zip(frames, (20 * recording.state[:, 0]).astype(int) % 80, strict=True):
            frame[5:25, place : place + 12] = 30
        cameras.append(frames)
    return written(path, takes, NAMES, cameras, fps=8)


def test_no_frame_is_decoded_twice_in_a_second_run_or_for_another_pace(tmp_path, decoded):
    path = filmed(tmp_path / "d", 3)
    first = rt.curate(path, vision=False)
    assert len(decoded) - len(set(decoded)) == 3 * 2  # the list's marks of each take's two ends
    decoded.clear()
    assert dict(rt.curate(path, vision=False)) == dict(first)
    even = rt.curate(path, "even", vision=False)
    assert not decoded and even[0].pace
    assert dict(even) == dict(rt.curate(path, "even", vision=False, work_dir=tmp_path / "work"))
    assert dict(rt.curate(path, vision=False)) == dict(first)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    path = filmed(tmp_path / "d", 3)
    expected = rt.curate(path, vision=False)
    (tmp_path / "a file").touch()
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "a file/cache"))
    assert dict(rt.curate(path, vision=False)) == dict(expected)


@pytest.mark.parametrize(("flags", "cause"), [([], "HF_HOME"), (["--no-vision"], "--no-vision")])
def test_it_is_said_when_no_pictures_were_judged(tmp_path, retime, without_weights, flags, cause):
    path, output = filmed(tmp_path / "d", 5), tmp_path / "edits.yaml"
    for command in (["curate", path, "-o", output], ["check", path]):
        done = retime(*command, *flags)
        assert done.status == 0 and "No pictures were judged" in done.out and cause in done.out
    edits = rt.open_edits(output)
    assert "No pictures were judged" in edits.notes[-1] and edits[0].cut


# Real robots


@pytest.mark.parametrize(
    ("name", "flagged"),
    [
        ("cr5_tables_v21", [24]),
        ("aloha_insertion_human.hdf5", [19]),
        *[(name, []) for name in ("g1_tables_v21", "aloha_cube_human.hdf5")],
    ],
)
def test_real_takes_are_flagged_only_for_a_second_grasp(real, name, flagged):
    _, edits = judged(real / name, cameras=[])
    assert kinds_by_take(edits) == {id: ["more_grasps"] for id in flagged}
