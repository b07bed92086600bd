"""The comparison of takes, on made-up tokens, so that no picture has to be encoded."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retime_nb.quality.likeness import distances_nearby
from retime_nb.quality.moments import END, MAX_GROUP, MOMENTS, START, Moments, groups_of
from retime_nb.quality.odd_takes import findings_in_group, one_for_each_cause
from retime_nb.quality.stages import RIDGE, courses_followed, stage_scores
from retime_nb.vision.features import VisualFeatures

WIDTH = 64
ROWS = [0, 20, 40, 60, 80]


def thing(seed):
    return np.random.default_rng([1, seed]).normal(size=WIDTH)


def takes(count, scene=0, goal_row=6, seed=0):
    """Patches (takes, moments, 9, 12, width) in which a thing of 2 × 2 crosses a table."""
    rng = np.random.default_rng(seed)
    table = 2 * thing(100 + scene) + np.random.default_rng(scene).normal(size=(9, 12, WIDTH)) / 2
    patches = np.tile(table, (count, MOMENTS, 1, 1, 1))
    for moment in range(MOMENTS):
        row = goal_row if moment == END else 6
        patches[:, moment, row : row + 2, 2 * moment : 2 * moment + 2] = 2 * thing(scene)
    return patches + rng.normal(0, 0.3, patches.shape)


def moments_of(patches):
    patches = patches.astype(np.float32)
    return Moments.of([VisualFeatures(take.mean(axis=(1, 2)), take, ()) for take in patches])


def judge(patches, camera="top"):
    rows = [(id, ROWS) for id in range(len(patches))]
    return list(one_for_each_cause(findings_in_group(moments_of(patches), camera, rows)))


def kinds(patches):
    return sorted((finding.episodes[0], finding.kind) for finding in judge(patches))


def fall_over(take):
    """At the end the thing lies at the top right."""
    take[END, :2, 10:], take[END, 6:8, 8:10] = take[END, 6:8, 8:10].copy(), take[START, 6:8, 8:10]


@settings(max_examples=15)
@given(count=st.integers(5, 25), seed=st.integers(0, 1000))
def test_good_takes_get_no_flag(count, seed):
    assert kinds(takes(count, seed=seed)) == []


@pytest.mark.parametrize("count", [5, 10, 20])
@pytest.mark.parametrize(
    ("order", "kind"),
    [
        ([4, 3, 2, 1, 0], "backwards"),
        ([0, 0, 1, 1, 2], "unfinished"),
        ([0, 1, 2, 3, 0], "unfinished"),
        ([2, 2, 3, 3, 4], "starts_late"),
    ],
)
def test_a_take_on_another_course_gets_one_flag(count, order, kind):
    patches = takes(count)
    patches[3] = patches[3, order]
    (finding,) = judge(patches)
    assert finding.episodes == (3,)
    assert finding.kind in (kind, {"unfinished": "unusual_outcome"}.get(kind, "unusual_start"))
    assert finding.box.frame == (0 if kind == "starts_late" else 80)


def test_an_unusual_outcome_has_its_frame_and_box():
    patches = takes(12)
    patches[4, END, :2, 10:] = patches[4, END, 6:8, 8:10]
    (finding,) = judge(patches)
    assert (finding.episodes, finding.kind, finding.subject) == ((4,), "unusual_outcome", "top")
    assert finding.box == pytest.approx((80, 10 / 12, 0, 1, 2 / 9), abs=0.001)


def test_a_thing_that_lay_elsewhere_all_along_is_no_outcome():
    patches = takes(12)
    patches[4, :, :2, 10:] = 2 * thing(0)
    assert kinds(patches) == [(4, "unusual_start")]


def test_something_foreign_gets_one_flag_that_spans_the_frames_it_may_be_in():
    patches = takes(12)
    patches[7, 1:3, :3, :2] = 2 * thing(55)
    (finding,) = judge(patches)
    assert (finding.episodes, finding.kind, finding.frames) == ((7,), "foreign", (1, 60))
    assert finding.box.frame in (20, 40)
    assert finding.box[1:] == pytest.approx((0, 0, 2 / 12, 3 / 9), abs=0.001)


def test_a_tenth_that_fail_alike_do_not_hide_each_other():
    patches = takes(40)
    for take in patches[:4]:
        fall_over(take)
    patches[4:8, START, :2, :2] = 2 * thing(55)
    patches[8:12] = patches[8:12, ::-1]
    found = kinds(patches)
    assert [id for id, _ in found] == list(range(12))
    assert [kind for _, kind in found[4:]] == ["foreign"] * 4 + ["backwards"] * 4


def test_a_second_outcome_that_is_common_is_usual():
    assert kinds(np.concatenate([takes(15), takes(5, goal_row=0, seed=1)])) == []


@pytest.mark.parametrize("count", [2, 4, 12])
def test_a_second_scene_is_not_flagged(count):
    assert kinds(np.concatenate([takes(12), takes(count, scene=1)])) == []


def test_each_scene_is_judged_and_a_stray_take_is_flagged():
    patches = np.concatenate([takes(30), takes(5, scene=1), takes(1, scene=2)])
    patches[32] = patches[32, ::-1]
    assert kinds(patches) == [(32, "backwards"), (35, "other_scene")]


def test_stages_that_cannot_be_told_apart_flag_nobody():
    patches = takes(20)
    rng = np.random.default_rng(0)
    for take in patches:
        take[:] = take[rng.permutation(MOMENTS)]
    assert not any(courses_followed(moments_of(patches), [100] * 20))


def test_two_cameras_give_one_flag_and_a_failure_outranks_the_rest():
    patches = takes(20)
    patches[0] = patches[0, ::-1]
    patches[1, 2, :2, :2] = 2 * thing(55)
    patches[2] = patches[2, [2, 2, 3, 3, 4]]
    findings = list(one_for_each_cause([*judge(patches, "top"), *judge(patches, "wrist")]))
    assert [finding.episodes[0] for finding in findings] == [0, 1, 2]
    assert findings[0].harm > findings[1].harm > findings[2].harm


def test_distances_nearby_equal_a_plain_search():
    moments = moments_of(np.random.default_rng(0).normal(size=(7, MOMENTS, 4, 3, WIDTH)))
    distances = distances_nearby(moments)
    for take, moment, row, column in np.ndindex(distances.shape):
        others = np.delete(moments.patches, take, axis=0)[:, moment]
        around = others[:, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
        best = (around @ moments.patches[take, moment, row, column]).max(axis=(1, 2))
        assert distances[take, moment, row, column] == pytest.approx(1 - sorted(best)[-2], abs=1e-5)


def test_a_take_is_scored_as_by_a_regression_without_it():
    vectors = np.random.default_rng(0).normal(size=(6, MOMENTS, 8))
    flat = vectors.reshape(-1, 8)
    is_example = np.array([True, True, False, True, True, True])
    scores = stage_scores(flat @ flat.T, is_example)
    for take in range(6):
        others = vectors[is_example & (np.arange(6) != take)].reshape(-1, 8)
        targets = np.tile(np.eye(MOMENTS) - 1 / MOMENTS, (len(others) // MOMENTS, 1))
        weights = np.linalg.solve(others.T @ others + RIDGE * np.eye(8), others.T @ targets)
        np.testing.assert_allclose(scores[take], vectors[take] @ weights, atol=1e-9)


@given(count=st.integers(1, 100_000))
def test_groups_are_bounded_and_hold_each_take_once(count):
    groups = list(groups_of(range(count)))
    assert np.array_equal(np.sort(np.concatenate(groups)), np.arange(count))
    assert all(min(count, MAX_GROUP // 2) <= len(group) <= MAX_GROUP for group in groups)
