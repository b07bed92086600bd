"""Each row gets its own frame's features, which are encoded once and are never stale."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
from builders import (
    CAMERA,
    CODECS,
    actions_of,
    make_dataset,
    numbered,
    shown,
    video_file,
    write_video,
)
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.files.images import resized
from retime_nb.vision import features, store
from retime_nb.vision.batching import SharedBatches
from retime_nb.vision.features import patch_grid, stored_features

WRIST = "observation.images.wrist"
RECORD_BYTES = store._RECORD.itemsize


@pytest.fixture
def encoded(tmp_path, monkeypatch):
    """The numbers on the frames that are encoded, by a stand-in whose tokens spell them."""
    numbers = []

    def encode(pictures):
        tokens = []
        for picture in pictures:
            (number,) = shown([resized(picture, (64, 64))])
            numbers.append(number)
            bits = np.resize(number >> np.arange(16) & 1, 384).astype(np.float32)
            tokens.append(np.tile(bits, (1 + picture.size // (3 * 14 * 14), 1)))
        return tokens

    monkeypatch.setattr(features, "_encoder", lambda: encode)
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "user-cache"))
    return numbers


def seen(episode, rows):
    """The numbers that the features of some rows spell."""
    class_token = rt.visual_features(episode, "top", rows).class_token
    return (class_token[:, :16].round().astype(int) @ (1 << np.arange(16))).tolist()


def store_files(tmp_path):
    return [path for path in (tmp_path / "user-cache/features").rglob("*") if path.is_file()]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("way", ["image", *CODECS])
def test_any_rows_get_their_own_frames_once(tmp_path, encoded, version, way):
    stored_as = {"camera": "image"} if way == "image" else {"codec": way}
    root = make_dataset(tmp_path / "data", (20, 31), version, **stored_as)
    episode = rt.open_dataset(root).episode(1)
    assert seen(episode, [-1, 7, 0, 7, -31]) == [1030, 1007, 1000, 1007, 1000]
    assert seen(episode, range(31)) == list(range(1000, 1031))
    assert seen(rt.open_dataset(root).episode(1), range(30, -1, -1)) == list(range(1030, 999, -1))
    assert sorted(encoded) == list(range(1000, 1031))
    assert len(store_files(tmp_path)) == 1


@pytest.mark.parametrize("camera", ["video", "image"])
def test_features_outlive_moving_renumbering_and_edits(tmp_path, encoded, camera):
    root = make_dataset(tmp_path / "data", camera=camera)
    seen(rt.open_dataset(root).episode(2), [0, 10, 24])
    moved = shutil.move(root, tmp_path / "moved")
    if camera == "video":  # images would be converted to video, and so to other pixels
        copy = rt.convert(rt.open_dataset(moved, episodes=[2]), tmp_path / "v3", "lerobot-v3")
        assert seen(rt.open_dataset(copy.path).episode(0), [0, 10, -1]) == [2000, 2010, 2024]
    (tmp_path / "edits.yaml").write_text("episodes: {2: {cut: [[0, 10]]}}")
    edited = rt.open_dataset(moved, edits=tmp_path / "edits.yaml").episode(2)
    assert seen(edited, [0, -1]) == [2010, 2024]
    assert encoded == [2000, 2010, 2024]


@pytest.mark.parametrize("camera", ["video", "image"])
def test_a_shifted_camera_has_the_features_of_what_it_now_shows(tmp_path, encoded, camera):
    root = make_dataset(tmp_path / "data", (20,), camera=camera)
    seen(rt.open_dataset(root).episode(0), [3, 19])
    (tmp_path / "edits.yaml").write_text(f"episodes: {{0: {{shift: {{{CAMERA}: 3}}}}}}")
    shifted = rt.open_dataset(root, edits=tmp_path / "edits.yaml").episode(0)
    assert seen(shifted, [0, -1]) == encoded == [3, 19]


def test_an_exchanged_camera_has_the_others_picture_at_its_own_size(tmp_path, encoded):
    square = np.stack([numbered(5)] * 4)
    wide = np.stack([resized(numbered(9), (96, 128))] * 4)
    take = EpisodeArrays("count", {"action": actions_of(0, 4)}, {CAMERA: square, WRIST: wide})
    root = write_lerobot_v3(tmp_path / "data", [take, take], Layout(10))
    recorded = rt.open_dataset(root).episode(0)
    assert rt.visual_features(recorded, WRIST, [0]).patches.shape == (1, 9, 12, 384)
    (tmp_path / "edits.yaml").write_text(f"episodes: {{0: {{exchange: [{CAMERA}, {WRIST}]}}}}")
    exchanged = rt.open_dataset(root, edits=tmp_path / "edits.yaml").episode(0)
    assert seen(exchanged, [0]) == [9]
    assert rt.visual_features(exchanged, CAMERA, [0]).patches.shape == (1, 10, 10, 384)


def test_rows_that_are_matched_by_time(tmp_path, encoded):
    episode = rt.open_dataset(make_dataset(tmp_path / "data", video_fps=20)).episode(1)
    assert seen(episode, [0, 5, -1]) == [1000, 1010, 1060]


def test_a_replaced_video_gives_new_features(tmp_path, encoded):
    root = make_dataset(tmp_path / "data", (20,), codec="av1")
    assert seen(rt.open_dataset(root).episode(0), [0, 19]) == [0, 19]
    write_video(tmp_path / "new.mp4", map(numbered, [*range(19), 777]), codec="av1")
    (tmp_path / "new.mp4").replace(video_file(root, 0))
    assert seen(rt.open_dataset(root).episode(0), [0, 19]) == [0, 777]


def test_videos_whose_packets_have_the_same_sizes_are_told_apart(tmp_path, encoded):
    root = make_dataset(tmp_path / "data", (3, 3))
    for episode in range(2):
        with av.open(str(video_file(root, episode)), "w", format="avi") as container:
            stream = container.add_stream("rawvideo", 10)
            stream.height, stream.width, stream.pix_fmt = 64, 64, "yuv420p"
            for number in (500 + episode, 7, 8):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered(number), "rgb24")))
    first, second = rt.open_dataset(root)
    assert np.array_equal(first.footage("top").checksums(), second.footage("top").checksums())
    assert seen(first, [0]) + seen(second, [0]) == [500, 501]


def test_a_file_that_is_cut_or_damaged_anywhere_is_mended(tmp_path, encoded):
    episode = rt.open_dataset(make_dataset(tmp_path / "data", (20,))).episode(0)
    seen(episode, [1, 2, 3])
    (path,) = store_files(tmp_path)
    whole = path.read_bytes()

    @given(st.integers(0, len(whole) - 1), st.booleans())
    def check(place, is_cut):
        rest = b"" if is_cut else bytes([whole[place] ^ 1]) + whole[place + 1 :]
        path.write_bytes(whole[:place] + rest)
        encoded.clear()
        assert seen(episode, [1, 2, 3]) == seen(episode, [1, 2, 3]) == [1, 2, 3]
        first_lost = place // RECORD_BYTES
        assert encoded == [1, 2, 3][first_lost : None if is_cut else first_lost + 1]

    check()


def test_threads_that_share_a_take_lose_nothing(tmp_path, encoded):
    dataset = rt.open_dataset(make_dataset(tmp_path / "data", (31,), "v3.0"))
    with ThreadPoolExecutor(8) as threads:
        numbers = list(threads.map(lambda row: seen(dataset.episode(0), [row])[0], range(31)))
    assert numbers == seen(dataset.episode(0), range(31)) == sorted(encoded) == list(range(31))


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, encoded, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    episode = rt.open_dataset(make_dataset(tmp_path / "data", (20,))).episode(0)
    seen(episode, [4])
    monkeypatch.setattr(Path, "touch", refuse)
    with pytest.warns(rt.RetimeWarning, match=f"{os.strerror(code)}.*RETIME_CACHE_DIR"):
        assert seen(episode, [4, 5]) == [4, 5]
    assert encoded == [4, 5]


def test_addresses_need_no_dataset_and_know_an_emptied_cache(tmp_path, encoded):
    root = make_dataset(tmp_path / "data")
    first = rt.visual_features(rt.open_dataset(root).episode(1), "top", [9, 3, 9])
    shutil.rmtree(root)
    assert np.array_equal(stored_features(first.addresses), first.patches)
    shutil.rmtree(tmp_path / "user-cache")
    assert stored_features(first.addresses) is None


def test_shapes_and_wrong_rows(tmp_path, encoded):
    episode = rt.open_dataset(make_dataset(tmp_path / "data", (20,))).episode(0)
    assert np.shape(rt.visual_features(episode, "top", -1)) == (1, 10, 10, 384)
    assert rt.visual_features(episode, "top", []).patches.shape == (0, 10, 10, 384)
    assert seen(episode, np.array([19], np.uint8)) == [19]
    for rows in ([20], [-21], [0.5], [[0]], [True]):
        with pytest.raises(rt.UsageError, match="rows 0 to 19"):
            rt.visual_features(episode, "top", rows)


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_every_size_of_frame_fits_a_record(height, width):
    rows, columns = patch_grid(height, width)
    assert 1 <= rows * columns <= store.MAX_PATCHES
    if 1 / 3 < height / width < 3:
        assert rows * columns >= 90 and rows / columns == pytest.approx(height / width, rel=0.15)


def test_shared_batches_fill_across_callers_and_pass_on_errors():
    class Encoder:
        batch_size = 4

        def __call__(self, images):
            sizes.append(len(images))
            if images[0][0] < 0:
                raise rt.RetimeError("no memory")
            return images

    sizes = []
    with ThreadPoolExecutor(1) as worker, ThreadPoolExecutor(3) as callers:
        shared = SharedBatches(Encoder(), worker)

        def hold_until_all_wait():
            while len(shared._waiting) < 6:
                os.sched_yield()

        worker.submit(hold_until_all_wait)
        results = list(callers.map(shared, np.arange(6).reshape(3, 2, 1)))
        assert np.ravel(results).tolist() == list(range(6)) and sizes == [4, 2]
        with pytest.raises(rt.RetimeError, match="no memory"):
            shared(np.array([[-1]]))
