import io

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.demo.wrist_view import wrist_view
from retime_nb.files.images import resized
from retime_nb.files.video_pixels import PixelConverter
from retime_nb.quality.detector import Look
from retime_nb.robot.robot import unnamed_robot
from retime_nb.vision.picture_changes import changed_pixels
from retime_nb.vision.still_pictures import rows_to_look_at, still_frames
from retime_nb.vision.tracking import SIZE, View, best_whole_shift, camera_motion

FPS, LENGTH = 30, 100
FRAMES = np.arange(LENGTH)
RESTING = np.ones(LENGTH, bool)
SHORT_STOPS = (FRAMES % 20 >= 17) & (FRAMES < 80) | (FRAMES == 46)
SHAKES = np.random.default_rng(0).uniform(-1, 1, (LENGTH, 3)) * [2, 2, 0.003]


def small(frame):
    return resized(np.clip(frame, 0, 255).astype(np.uint8), SIZE)


def kept(frame_at, is_dead=RESTING, fps=FPS):
    """The dead frames that the pictures keep."""
    rows = rows_to_look_at(is_dead, fps).tolist()
    is_still = still_frames({row: small(frame_at(row)) for row in rows}, is_dead, fps)
    assert not (is_still & ~is_dead).any()
    return np.flatnonzero(is_dead & ~is_still).tolist()


def trembling(row, **scene):
    return wrist_view(*SHAKES[row], **scene)


def plain_table(row, left=100):
    frame = np.full((240, 320, 3), 170.0)
    frame[40:80, 220:260] = 40
    frame[150:170, left : left + 20] = 220, 40, 40
    return frame + np.random.default_rng(row).normal(0, 4, frame.shape)


@given(st.lists(st.booleans(), max_size=60), st.sampled_from([0.5, 3, 10, 30, 200]))
def test_one_picture_throughout_keeps_nothing_and_needs_no_other_rows(steps, fps):
    is_dead = np.array(steps, bool)
    rows = rows_to_look_at(is_dead, fps)
    assert (np.diff(rows) > 0).all() and set(rows) <= set(range(len(is_dead)))
    pictures = dict.fromkeys(rows.tolist(), np.full((*SIZE, 3), 90, np.uint8))
    assert np.array_equal(still_frames(pictures, is_dead, fps), is_dead)


@settings(max_examples=30)
@given(st.lists(st.booleans(), min_size=2, max_size=30), st.data())
def test_a_step_in_which_something_jumps_is_never_still(steps, data):
    is_dead = np.array([False, False, *steps])
    step = data.draw(st.integers(2, len(is_dead) - 2))
    before, after = small(plain_table(0)), small(plain_table(1, left=140))
    pictures = {row: before if row <= step else after for row in rows_to_look_at(is_dead, 10)}
    assert not still_frames(pictures, is_dead, 10)[step]


def test_a_long_rest_takes_three_looks_a_second():
    assert len(rows_to_look_at(np.ones(60 * FPS, bool), FPS)) < 3 * 60


@settings(max_examples=30)
@given(*[st.floats(-4, 4)] * 2, st.floats(-0.005, 0.005), st.sampled_from([2, 4, 7, 12, 16, 30]))
def test_a_small_motion_of_the_camera_changes_nothing(down, right, roll, check):
    down, right = down * min(check / 12, 1), right * min(check / 12, 1)
    one, other = wrist_view(check=check), wrist_view(down, right, roll, check=check)
    assert not changed_pixels(View(small(one)), View(small(other))).any()


def test_a_shift_of_several_pixels_is_measured():
    table = resized(np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8), (280, 360))
    one, other = View(small(table[20:260, 20:340])), View(small(table[11:251, 30:350]))
    guess = best_whole_shift(one, other, np.ones(SIZE, bool))
    assert camera_motion(one, other, guess) == pytest.approx([2.25, -2.5, 0, 0], abs=0.1)
    assert not changed_pixels(one, other).any()
    assert changed_pixels(one, View(small(table[20:260, 40:360]))).mean() > 0.5


@pytest.mark.parametrize("is_dead", [RESTING, SHORT_STOPS])
@pytest.mark.parametrize("check", [3, 8, 12, 25])
def test_trembling_over_cloth_is_still(check, is_dead):
    assert kept(lambda row: trembling(row, check=check), is_dead) == []


def through_codec(frames, codec, options):
    if codec not in av.codecs_available:
        pytest.skip(f"this PyAV has no {codec}")
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream(codec, rate=FPS, options=options)
        stream.height, stream.width, stream.pix_fmt = 240, 320, "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    file.seek(0)
    converter = PixelConverter()
    with av.open(file) as container:
        return [converter.to_array(frame, SIZE) for frame in container.decode(video=0)]


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {"g": "15", "crf": "30", "preset": "veryfast"}),
        ("libsvtav1", {"g": "2", "crf": "35", "preset": "12"}),
    ],
)
def test_in_a_video_only_the_rolling_of_a_ball_is_kept(codec, options):
    frames = [trembling(row, ball=40 + 2 * np.clip(row - 33, 0, 22)) for row in range(80)]
    pictures = through_codec(frames, codec, options)
    assert kept(pictures.__getitem__, RESTING[:80]) == list(range(33, 55))


def test_light_and_a_soft_shadow_are_still():
    def frame_at(row):
        shadow = 1 - 0.25 * np.exp(-(((np.arange(320) - 3 * row) / 60) ** 2))
        return trembling(row) * shadow[:, None] * (1 + 0.2 * np.sin(row / 9))

    assert kept(frame_at) == []


def test_a_move_is_seen_in_changing_light():
    def frame_at(row):
        return trembling(row, ball=40 + np.clip(row - 55, 0, 22)) * (1 - row / 300)

    assert kept(frame_at) == list(range(55, 77))


MOVES = {
    "ball": lambda row: trembling(row, ball=40 + row),
    "slow ball": lambda row: wrist_view(ball=40 + row / 6),
    "fingers": lambda row: trembling(row, closed=row / 2),
    "belt": lambda row: wrist_view(0, 1.3 * row),
    "slow belt": lambda row: wrist_view(0, row / 5),
    "belt under a trembling camera": lambda row: wrist_view(*SHAKES[row] / 4 + [0, row, 0]),
    "turning base": lambda row: wrist_view(0, 0, row / 300),
    "part on a plain table": lambda row: plain_table(row, 20 + row // 3),
}


@pytest.mark.parametrize("name", MOVES)
def test_what_moves_from_the_first_frame_on_is_kept(name):
    assert kept(MOVES[name]) == FRAMES.tolist()


@pytest.mark.parametrize("name", ["belt", "slow belt", "turning base"])
def test_steady_motion_is_kept_in_the_shortest_stops(name):
    assert kept(MOVES[name], SHORT_STOPS) == np.flatnonzero(SHORT_STOPS).tolist()


def test_a_move_that_ends_soon_is_no_bad_start():
    assert kept(lambda row: plain_table(row, 20 + 4 * min(row, 11))) == list(range(11))
    assert kept(lambda row: wrist_view(0, 3 * min(row, 22), check=40)) == list(range(22))


def garbled(row, rows=slice(None)):
    frame = trembling(row)
    blocks = np.random.default_rng(row).integers(0, 256, (15, 20, 3), np.uint8)
    frame[rows] = blocks.repeat(16, axis=0).repeat(16, axis=1)[rows]
    return frame


BAD_STARTS = {
    "black": lambda row: np.zeros((240, 320, 3)),
    "green": lambda row: np.full((240, 320, 3), [0, 135, 0]),
    "grey": lambda row: np.full((240, 320, 3), 128),
    "garbled": garbled,
    "half garbled": lambda row: garbled(row, slice(120, None)),
    "another place": lambda row: wrist_view(40, 50, 0.4),
    "the take before": lambda row: wrist_view(ball=90),
}


@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize("name", BAD_STARTS)
def test_corrupt_first_pictures_go_with_the_lead_in(name, count):
    def frame_at(row):
        return BAD_STARTS[name](row) if row < count else trembling(row)

    assert kept(frame_at, FRAMES < 40) == []


@pytest.mark.parametrize("gain", [0.1, 0.5, 3])
@pytest.mark.parametrize("seconds", [0.1, 0.4])
def test_exposure_that_settles_goes_with_the_lead_in(gain, seconds):
    def frame_at(row):
        return trembling(row) * (1 + (gain - 1) * np.exp(-row / FPS / seconds))

    assert kept(frame_at) == []


def test_a_move_after_a_black_picture_is_kept():
    assert kept(lambda row: MOVES["ball"](row) * min(row, 1)) == FRAMES[1:].tolist()


def test_a_picture_that_fails_later_is_a_change():
    assert 66 in kept(lambda row: BAD_STARTS["black"](row) if row == 66 else trembling(row))


def real_frames_kept(path, id, start, stop):
    dataset = rt.open_dataset(path)
    episode = dataset.episode(id)
    is_dead = np.zeros(len(episode), bool)
    is_dead[start:stop] = True
    rows = rows_to_look_at(is_dead, dataset.fps)
    pictures = Look(episode, unnamed_robot(1, 0)).pictures(dataset.cameras[0], rows)
    return np.flatnonzero(is_dead & ~still_frames(pictures, is_dead, dataset.fps)).tolist()


@pytest.mark.parametrize("name", ["cr5_v21", "cr5_small_v21"])
def test_a_real_grasp_is_seen_and_a_real_lead_in_is_still(real, name):
    assert {85, 86, 87} <= set(real_frames_kept(real / name, 0, 77, 91))
    # PyAV 12 scales the small video a little differently, and its first steps then seem to move.
    first_still = 14 if av.__version__.startswith("12.") and "small" in name else 1
    assert [
        frame for frame in real_frames_kept(real / name, 0, 1, 24) if frame >= first_still
    ] == []


def test_a_swaying_head_is_still_and_a_persons_arm_is_not(real):
    assert real_frames_kept(real / "g1_small_v21", 2, 0, 33) == []
    assert {0, 1, 2} <= set(real_frames_kept(real / "cr5_small_v21", 26, 0, 12))


def test_a_faint_shadow_on_a_real_plate_does_not_keep_a_long_lead_in(real):
    assert len(real_frames_kept(real / "cr5_small_v21", 7, 0, 95)) < 10
