"""Exchanged and moved cameras."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import retime_nb as rt
from retime_nb.demo.camera_faults import (
    bumped,
    cluttered_table,
    displaced,
    exchanged,
    faulty_dataset,
    looked_at,
)
from retime_nb.edits.camera_remedies import proposed_edit
from retime_nb.edits.camera_timelines import with_camera_edits
from retime_nb.files.images import resized
from retime_nb.quality.detector import Take, Takes
from retime_nb.quality.displacements import SIZE, Displacement, Fit, Scene, edges_of
from retime_nb.quality.exchanged_cameras import MAX_VOTERS, THUMBNAILS, ExchangedCameras
from retime_nb.quality.late_cameras import LateCameras
from retime_nb.quality.moved_cameras import MovedCameras, groups_of
from retime_nb.quality.picture_motion import as_text
from retime_nb.quality.stalling_cameras import StallingCameras

FRONT, TOP = "observation.images.front", "observation.images.top"


def found_in(dataset, *detectors):
    detectors = detectors or (ExchangedCameras(), MovedCameras())
    takes = looked_at(dataset, *detectors)
    return [finding for detector in detectors for finding in detector.compare(takes)]


def noted(name, notes):
    """Takes of which only one detector's notes are known."""
    takes = [Take(id, notes={name: note}) for id, note in enumerate(notes)]
    return Takes(SimpleNamespace(name="cubes", cameras=list(notes[0])), None, takes)


def exchanges_among(views, swaps, rng):
    """`views` has each take's thumbnails of three cameras, and `swaps` the pairs to exchange."""
    notes = []
    for id, thumbnails in enumerate(views):
        texts = dict(
            zip("abc", map(as_text, thumbnails + rng.normal(0, 4, thumbnails.shape)), strict=True)
        )
        if id in swaps:
            one, other = swaps[id]
            texts[one], texts[other] = texts[other], texts[one]
        notes.append(texts)
    return ExchangedCameras().exchanges(noted(ExchangedCameras.name, notes))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([7, 20, MAX_VOTERS]), st.integers(1, 3))
def test_a_minority_of_exchanges_is_found_in_every_scene(seed, per_scene, scenes):
    rng = np.random.default_rng(seed)
    views = rng.uniform(40, 210, (scenes, 3, *THUMBNAILS))
    views[:, 2] = (views[:, 0] + 2 * views[:, 1]) / 3  # a camera that looks like both others
    swaps = {}
    for scene in range(scenes):
        for id in rng.choice(per_scene, rng.integers(per_scene // 3 + 1), replace=False):
            swaps[scene * per_scene + int(id)] = tuple(rng.choice(["ab", "ac", "bc"]))
    found = exchanges_among(views.repeat(per_scene, axis=0), swaps, rng)
    assert {exchange.take.id: exchange.cameras for exchange in found} == swaps


def test_cameras_that_are_set_up_anew_or_that_trade_brightness_are_not_exchanged():
    rng = np.random.default_rng(0)
    assert not exchanges_among(rng.uniform(40, 210, (60, 3, *THUMBNAILS)), {}, rng)
    views = rng.uniform(60, 110, (1, 3, *THUMBNAILS)).repeat(10, axis=0)
    views[:7, 0] *= 2
    views[7:, 1] *= 2
    assert not exchanges_among(views, {}, rng)


def test_wrist_cameras_of_arms_that_take_turns_are_not_exchanged():
    rng = np.random.default_rng(0)
    views = rng.uniform(40, 210, (1, 3, *THUMBNAILS)).repeat(10, axis=0)
    views[7:, :2, 1] = views[7:, 1::-1, 1].copy()  # their median pictures, but not their starts
    assert not exchanges_among(views, {}, rng)


def test_an_even_split_says_so_and_the_remedy_mends_it():
    dataset = faulty_dataset(dict.fromkeys([2, 3], exchanged(FRONT, TOP)), episodes=4)
    (finding,) = found_in(dataset)
    assert finding.episodes == (2, 3) and "the earlier are taken as right" in finding.message
    entries = {}
    for id in finding.episodes:
        entries[str(id)] = {"exchange": list(proposed_edit(finding.remedy, id).exchange[0])}
    assert not found_in(with_camera_edits(dataset, {"episodes": entries}))


def grey(frame):
    return resized(frame, SIZE).mean(axis=2, dtype=np.float32)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.floats(0.04, 0.18), st.floats(-3, 3), st.floats(-12, 12))
def test_a_displacement_is_measured_in_any_light(seed, length, direction, turn):
    table, shift = cluttered_table(seed), length * np.exp(1j * direction)
    moved = displaced(table, shift.real, shift.imag, turn) // 2
    fit = Scene(edges_of(grey(table))).fit(edges_of(grey(moved)))
    assert fit.is_confirmed
    assert fit.displacement.distance(Displacement(shift, np.exp(1j * np.radians(turn)))) < 0.012


def moves_among(frames, steadiness=1):
    notes = [
        {"top": {"background": as_text(grey(frame)), "steadiness": steadiness, "drift": 0}}
        for frame in frames
    ]
    return list(MovedCameras().compare(noted(MovedCameras.name, notes)))


def test_each_scene_has_its_moves_and_another_scene_is_none():
    kitchen, desk = cluttered_table(1), cluttered_table(2)
    frames = [kitchen] * 6 + [kitchen[::-1, ::-1]] + [desk] * 5 + [displaced(desk, down=0.05)] * 3
    upside_down, shifted = sorted(
        moves_among([*frames, cluttered_table(3)]), key=lambda f: f.episodes
    )
    assert upside_down.episodes == (6,) and "180°" in upside_down.message
    assert (
        shifted.episodes == (12, 13, 14) and "shifted by 5% of its width against" in shifted.message
    )
    assert not moves_among(frames, steadiness=0.3)


def test_the_larger_group_is_right_and_without_a_majority_nobody_is_flagged():
    table = cluttered_table()
    left, right = displaced(table, right=-0.1), displaced(table, right=0.1)
    (finding,) = moves_among([table] * 3 + [left] * 5)
    assert finding.episodes == (0, 1, 2) and finding.harm
    findings = moves_among([table] * 6 + [left] * 5 + [right] * 5)
    assert [finding.harm for finding in findings] == [0, 0]


def test_a_plate_elsewhere_on_a_plain_table_is_no_move():
    def plate_at(x):
        image = Image.new("RGB", (128, 96), "tan")
        ImageDraw.Draw(image).ellipse([x, 30, x + 25, 55], "white")
        return np.asarray(image)

    assert not moves_among([plate_at(40)] * 6 + [plate_at(55)] * 2)


def test_a_wandering_head_is_one_group_until_it_leaps():
    places = np.cumsum(np.random.default_rng(0).normal(0.01, 0.01, 30))
    assert np.ptp(places) > 0.2

    def groups(shifts):
        return groups_of({id: Fit(Displacement(shift), 1, True) for id, shift in enumerate(shifts)})

    assert groups(places) == [list(range(30))]
    assert groups(places + 0.15j * (np.arange(30) >= 24))[1] == list(range(24, 30))


def test_a_camera_that_moves_in_every_take_is_not_bumped():
    faults = dict.fromkeys(range(3), bumped(TOP, 60, right=0.1))
    assert not found_in(faulty_dataset(faults, episodes=3, cluttered=True))


def test_a_bump_names_its_frames():
    (finding,) = found_in(faulty_dataset({1: bumped(TOP, 30, turn=7)}, episodes=3, cluttered=True))
    assert (finding.kind, finding.episodes, finding.frames) == ("bumped_camera", (1,), (28, 33))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["g1_small_v21", "cr5_v21", "bridge_rlds", "pusht_small.zarr"])
def test_sound_real_cameras_are_not_flagged(real, name):
    dataset = rt.open_dataset(real / name)
    if name == "g1_small_v21":  # the other five have no video
        dataset = rt.open_dataset(real / name, exclude_episodes=[0, 3, 6, 9, 47])
    detectors = LateCameras(), StallingCameras(), ExchangedCameras(), MovedCameras()
    kinds = [finding.kind for finding in found_in(dataset, *detectors)]
    assert kinds == (["slow_camera"] if name == "g1_small_v21" else [])


def test_check_names_a_line_that_mends_all_exchanged_takes(tmp_path):
    dataset = faulty_dataset(dict.fromkeys([3, 4], exchanged(FRONT, TOP)), episodes=5)
    result = rt.check(dataset.path, vision=False)
    (finding,) = [finding for finding in result.findings if finding.kind == "exchanged_cameras"]
    assert [suspect.episode for suspect in result.suspects] == [3, 4]
    (tmp_path / "edits.yaml").write_text(finding.remedy.split("`")[1])
    mended = rt.open_dataset(dataset.path, edits=tmp_path / "edits.yaml")
    assert not rt.check(mended, vision=False).suspects
