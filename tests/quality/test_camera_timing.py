"""Late and stalling cameras, on videos of a block that follows a robot."""

import h5py
import numpy as np
import pytest

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.conversion.video import Encoding
from retime_nb.demo.camera_faults import delayed, frozen, looked_at, slowed
from retime_nb.edits.camera_remedies import proposed_edit
from retime_nb.edits.camera_timelines import with_camera_edits
from retime_nb.quality.detector import Look
from retime_nb.quality.late_cameras import LateCameras
from retime_nb.quality.picture_motion import MAX_GRID_STEPS, grid_rows
from retime_nb.quality.stalling_cameras import StallingCameras
from retime_nb.robot.finding import find_robot

FPS = 30
TOP = "observation.images.top"


def smooth_path(seed):
    """Two values between 0 and 1: a rest, six moves of which the third is frames 100 to 140."""
    rng = np.random.default_rng(seed)
    corners = np.array([[0, 0], [1, 0.3], [0.2, 1], [1, 0.9], [0.5, 0], [0, 0.8], [0.9, 0.1]])
    corners = 0.9 * corners + rng.uniform(0, 0.1, corners.shape)
    lengths = [45, 35, 40, *rng.integers(25, 55, 3)]
    parts = [corners[:1].repeat(20, axis=0)]
    for start, goal, length in zip(corners, corners[1:], lengths, strict=False):
        eased = (1 - np.cos(np.linspace(0, np.pi, length)))[:, None] / 2
        parts.append(start + eased * (goal - start))
    return np.concatenate([*parts, corners[-1:].repeat(25, axis=0)])


def keyboard_path(seed):
    """Full speed or none, in spells of a few frames."""
    rng = np.random.default_rng(seed)
    path = [np.full(2, 0.5)]
    while len(path) < 260:
        axis = rng.integers(2)
        step = np.eye(2)[axis] * (0.03 if path[-1][axis] < 0.5 else -0.03)
        for _ in range(rng.integers(6, 16)):
            path.append(path[-1] + step)
        path += [path[-1]] * int(rng.integers(2, 14))
    return np.array(path)


def block_at(path, zoom=1):
    """Frames of 48 × 64 pixels. With a greater zoom, the block leaves the view."""
    rows, columns = np.mgrid[:48, :64]
    x, y = 32 + 48 * zoom * (path[:, 0] - 0.5), 24 + 32 * zoom * (path[:, 1] - 0.5)
    distance = np.hypot(columns - x[:, None, None], rows - y[:, None, None])
    cover = np.clip(7 - distance, 0, 1)[..., None]
    return ((1 - cover) * 150 + cover * np.array([230, 20, 20])).astype(np.uint8)


def takes_with(faults, count=5, path_of=smooth_path, zoom=1):
    for number in range(count):
        path = path_of(number).astype(np.float32)
        cameras = {TOP: block_at(path, zoom)}
        if number in faults:
            faults[number](cameras)
        commands = path[np.minimum(np.arange(len(path)) + 2, len(path) - 1)]
        yield EpisodeArrays("push", {"action": commands, "observation.state": path}, cameras)


def recorded(folder, faults, gop=2, **options):
    encoding = Encoding("h264", crf=20, gop=gop)
    takes = takes_with(faults, **options)
    return rt.open_dataset(write_lerobot_v3(folder / "takes", takes, Layout(FPS), encoding))


def found_in(dataset):
    detectors = LateCameras(), StallingCameras()
    takes = looked_at(dataset, *detectors)
    return [finding for detector in detectors for finding in detector.compare(takes)]


def kinds(findings):
    return [(finding.kind, *finding.episodes) for finding in findings]


def mended(dataset, findings):
    """The dataset with the shifts that the findings' remedies name."""
    entries = {}
    for finding in findings:
        for id in finding.episodes:
            entries[str(id)] = {"shift": dict(proposed_edit(finding.remedy, id).shift)}
    return with_camera_edits(dataset, {"episodes": entries}), entries


def test_a_late_and_an_early_take_get_their_lags_and_the_remedies_mend_them(tmp_path):
    dataset = recorded(tmp_path, {1: delayed(TOP, 15), 3: delayed(TOP, -9)})
    late, early = findings = found_in(dataset)
    assert kinds(findings) == [("late_camera", 1), ("late_camera", 3)]
    assert "15 frames (0.5 s) behind" in late.message and "(0.3 s) ahead" in early.message
    shifted, entries = mended(dataset, findings)
    assert entries == {"1": {"shift": {"top": 15}}, "3": {"shift": {"top": -9}}}
    assert not found_in(shifted)


def test_a_shift_the_wrong_way_is_found_with_the_right_one(tmp_path):
    dataset = recorded(tmp_path, {1: delayed(TOP, 10)}, count=3)
    (finding,) = found_in(with_camera_edits(dataset, {"episodes": {"1": {"shift": {"top": -10}}}}))
    assert abs(finding.size - 20) <= 1
    assert abs(proposed_edit(finding.remedy, 1).shift["top"] - 10) <= 1


def test_a_shared_lag_is_one_finding_that_spares_a_sound_take_and_hides_no_other(tmp_path):
    faults = dict.fromkeys([0, 1, 3, 4], delayed(TOP, 8)) | {5: delayed(TOP, 24)}
    dataset = recorded(tmp_path, faults, count=6)
    shared, single = findings = found_in(dataset)
    assert kinds(findings) == [("shared_camera_lag", 0, 1, 3, 4), ("late_camera", 5)]
    assert (shared.size, shared.harm) == (8, 0) and abs(single.size - 24) <= 1
    assert not found_in(mended(dataset, findings)[0])


@pytest.mark.parametrize("gop", [1, 2, 60])
def test_stalls_are_found_with_their_frames(tmp_path, gop):
    faults = {0: frozen(TOP, 112, 122), 2: frozen(TOP, 120, None), 3: frozen(TOP, 0, None)}
    findings = found_in(dataset := recorded(tmp_path, faults, gop))
    stalls = [finding for finding in findings if finding.kind == "frozen_camera"]
    assert {id for finding in findings for id in finding.episodes} == {0, 2, 3}
    assert [finding.episodes[0] for finding in stalls] == [0, 2, 3]
    assert stalls[0].frames == (112, 122)
    assert abs(stalls[1].frames[0] - 120) <= 11
    assert len(range(*stalls[2].frames)) > 0.9 * len(dataset.episode(3))


def test_short_stalls_between_the_grids_rows_add_up(tmp_path):
    def stutter(cameras):
        for start in (35, 79, 112):
            frozen(TOP, start, start + 6)(cameras)

    findings = found_in(recorded(tmp_path, {1: stutter, 2: frozen(TOP, 112, 117)}, count=3))
    assert kinds(findings) == [("frozen_camera", 1)]
    assert "at least 3 times" in findings[0].message


def test_a_stall_is_found_in_stored_images(tmp_path):
    with h5py.File(tmp_path / "takes.hdf5", "w") as file:
        for number, take in enumerate(takes_with({1: frozen(TOP, 112, 121)}, count=3)):
            file[f"data/demo_{number}/actions"] = take.columns["action"]
            file[f"data/demo_{number}/obs/position"] = take.columns["observation.state"]
            file[f"data/demo_{number}/obs/top_image"] = take.cameras[TOP]
    (finding,) = found_in(rt.open_dataset(tmp_path / "takes.hdf5", fps=FPS))
    assert finding.frames == (112, 121)


def test_a_slow_camera_is_one_note_that_hides_no_stall(tmp_path):
    def slow_and_frozen(cameras):
        slowed(TOP, 3)(cameras)
        frozen(TOP, 108, 129)(cameras)

    faults = dict.fromkeys(range(4), slowed(TOP, 3)) | {4: slow_and_frozen}
    note, stall = findings = found_in(recorded(tmp_path, faults))
    assert kinds(findings) == [("slow_camera",), ("frozen_camera", 4)]
    assert "about 10 a second" in note.message and stall.frames == (108, 129)


def test_one_slow_take_is_flagged(tmp_path):
    findings = found_in(recorded(tmp_path, {2: slowed(TOP, 2)}, count=3))
    assert kinds(findings) == [("repeating_camera", 2)]


def test_a_robot_that_leaves_the_view_is_no_fault(tmp_path):
    dataset = recorded(tmp_path, {}, zoom=2.5)
    is_in_view = (dataset.episode(0)[TOP][..., 1] < 100).any(axis=(1, 2))
    assert 0.2 < is_in_view.mean() < 0.6
    assert not found_in(dataset)


def test_stop_and_go_is_no_stall_even_if_the_camera_is_late(tmp_path):
    faults = dict.fromkeys(range(4), delayed(TOP, 1)) | {4: delayed(TOP, 13)}
    (finding,) = found_in(recorded(tmp_path, faults, path_of=keyboard_path))
    assert kinds([finding]) == [("late_camera", 4)] and finding.size == 12


def test_a_sound_take_costs_few_frames_and_a_long_one_a_bounded_number(tmp_path):
    dataset = recorded(tmp_path, {}, count=1)
    look = Look(dataset.episode(0), find_robot(dataset))
    LateCameras().look(look)
    StallingCameras().look(look)
    assert len(look.decoded[TOP]) < len(look.episode) / 3
    look.episode = range(100_000)
    assert len(grid_rows(look)) <= 2 * MAX_GRID_STEPS and grid_rows(look)[-1] > 99_900


def test_moves_between_the_far_rows_of_a_long_take_are_no_stall(tmp_path):
    path = np.zeros((2000, 2), np.float32)
    for start in range(3, 1980, 25):  # out and back, between two looks
        path[start : start + 7] = np.sin(np.linspace(0, np.pi, 7))[:, None]
    with h5py.File(tmp_path / "long.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.roll(path, -1, axis=0)
        file["data/demo_0/obs/position"] = path
        file["data/demo_0/obs/top_image"] = block_at(path)
    assert not found_in(rt.open_dataset(tmp_path / "long.hdf5", fps=3))
