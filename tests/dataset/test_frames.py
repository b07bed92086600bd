"""The right frame, proved on videos whose frames show their own number."""

from fractions import Fraction

import av
import h5py
import numpy as np
import pytest
from builders import (
    CAMERA,
    CODECS,
    EPISODE_TABLE,
    PACKED_VIDEO,
    data_file,
    edit_columns,
    edit_info,
    make_dataset,
    numbered,
    png,
    shown,
    video_file,
    write_video,
)
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.dataset.windows import nearest
from retime_nb.files import video
from retime_nb.files.frame_sources import VideoSpan
from retime_nb.files.video_index import index_from_header, index_from_packets
from retime_nb.files.video_tracks import Track

LENGTHS = (23, 1, 57, 30)


def all_shown(episode):
    return [n - 1000 * episode.id for n in shown(episode.frames(CAMERA, range(len(episode))))]


@pytest.fixture(scope="module", params=[(v, c) for v in ("v2.1", "v3.0") for c in CODECS], ids=str)
def coded(request, tmp_path_factory):
    version, codec = request.param
    root = tmp_path_factory.mktemp("coded") / "data"
    return rt.open_dataset(make_dataset(root, LENGTHS, version, codec=codec, fps=30))


def test_every_row_alone(coded):
    for episode in coded:
        for row in reversed(range(len(episode))):
            assert shown(episode.frames(CAMERA, [row])) == [1000 * episode.id + row]


@given(data=st.data())
def test_any_rows_in_any_order(coded, data):
    id = data.draw(st.sampled_from(coded.episode_ids))
    rows = data.draw(st.lists(st.integers(0, LENGTHS[id] - 1), min_size=1, max_size=8))
    assert shown(coded.episode(id).frames(CAMERA, rows)) == [1000 * id + row for row in rows]


def test_no_frame_is_decoded_twice(coded, monkeypatch):
    decoded = []
    original = video._frames_from

    def counting(track, keyframe, *more):
        for frame in original(track, keyframe, *more):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(video, "_frames_from", counting)
    coded.episode(2).frames(CAMERA, [56, *range(0, 57, 4), 0])
    assert len(decoded) == len(set(decoded)) >= 15


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_drifting_timestamps(tmp_path, version):
    root = make_dataset(tmp_path, (20, 20), version, timestamps=lambda n: np.arange(n) * 0.2)
    for id in (0, 1):
        assert all_shown(rt.open_dataset(root).episode(id)) == list(range(20))
        by_time = all_shown(rt.open_dataset(root, align="time").episode(id))
        assert by_time == [min(2 * row, 19) for row in range(20)]  # and never the next episode's


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("fps", "video_fps"), [(10, 30), (30, 15), (20, 10), (30, 25), (15, 29.97)]
)
def test_video_at_another_rate(tmp_path, version, fps, video_fps):
    root = make_dataset(tmp_path, (60, 90), version, fps=fps, video_fps=video_fps)
    for episode in rt.open_dataset(root):
        frames = range(round(len(episode) * video_fps / fps))
        exact = [Fraction(row, fps) * Fraction(str(video_fps)) for row in range(len(episode))]
        expected = [min(frames, key=lambda frame: abs(frame - moment)) for moment in exact]
        assert all_shown(episode) == expected


def test_index_alignment_refuses_rows_without_a_frame(tmp_path):
    root = make_dataset(tmp_path, (20,), fps=20, video_fps=10)
    episode = rt.open_dataset(root, align="index").episode(0)
    assert shown(episode.frames(CAMERA, [9])) == [9]
    with pytest.raises(rt.DataError, match="has 10 frames"):
        episode.frames(CAMERA, [10])


def test_a_rate_that_varies(tmp_path):
    root = make_dataset(tmp_path, (10,))
    write_video(video_file(root, 0), map(numbered, range(5)), pts=[0, 90, 420, 500, 880])
    assert all_shown(rt.open_dataset(root).episode(0)) == [0, 1, 1, 2, 2, 3, 3, 4, 4, 4]


def test_a_video_whose_first_stamp_is_not_zero(tmp_path):
    root = make_dataset(tmp_path, (20, 20), "v3.0")
    frames = [numbered(1000 * e + i) for e in (0, 1) for i in range(20)]
    write_video(root / PACKED_VIDEO, frames, use_editlist="0")
    with av.open(str(root / PACKED_VIDEO)) as container:
        assert container.streams.video[0].start_time > 0
    assert all_shown(rt.open_dataset(root, align="time").episode(1)) == list(range(20))


@pytest.mark.parametrize("suffix", ["mkv", "mov"])
def test_other_containers(tmp_path, suffix):
    root = make_dataset(tmp_path, (40,))
    write_video(root / f"0.{suffix}", map(numbered, range(40)))
    edit_info(root, video_path=f"{{episode_index}}.{suffix}")
    assert shown(rt.open_dataset(root).episode(0).frames(CAMERA, [39, 0, 23])) == [39, 0, 23]


@pytest.mark.parametrize("change", [lambda t: t + 0.7, np.float32, lambda t: None])
def test_wrong_span_ends_never_reach_the_next_episode(tmp_path, change):
    root = make_dataset(tmp_path, (197, 23, 9), "v3.0")
    edit_columns(
        root / EPISODE_TABLE, **{f"videos/{CAMERA}/to_timestamp": lambda ts: map(change, ts)}
    )
    for episode in rt.open_dataset(root):
        assert all_shown(episode) == list(range(len(episode)))


def test_timestamps_of_another_clock_are_refused(tmp_path):
    root = make_dataset(tmp_path, (20,), video_fps=30, timestamps=lambda n: 1e6 + np.arange(n))
    with pytest.raises(rt.DataError, match="seconds since the episode's start"):
        rt.open_dataset(root).episode(0).frames(CAMERA, [0])


@pytest.mark.parametrize("codec", ["h264-b-frames", "av1"])
@pytest.mark.parametrize("lost_packets", [1, 2, 15])
@pytest.mark.parametrize("inside_a_packet", [0, 3])
def test_a_cut_video_is_refused(tmp_path, codec, lost_packets, inside_a_packet):
    root = make_dataset(tmp_path, (41,))
    path = video_file(root, 0)
    write_video(path, map(numbered, range(41)), codec=codec, movflags="faststart")
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    path.write_bytes(path.read_bytes()[: starts[-lost_packets] + inside_a_packet])
    with pytest.raises(rt.DataError, match=path.name):
        rt.open_dataset(root).episode(0).frames(CAMERA, range(41))


@pytest.fixture(scope="module")
def av1_tracks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("av1")
    frames = [numbered(n) for n in range(24)]
    codec = next(name for name in CODECS if "av1" in name)
    kinds = {
        "plain.mp4": {},
        "uneven.mp4": {"pts": [100 * n + 40 * (n % 3) for n in range(24)]},
        "late.mp4": {"pts": [500 + 100 * n for n in range(24)]},
        "hidden.mp4": {"pts": [100 * n - 300 for n in range(24)]},
        "fragments.mp4": {"movflags": "frag_keyframe+empty_moov"},
        "other.mkv": {},
    }
    for name, options in kinds.items():
        write_video(folder / name, frames, codec=codec, **options)
    return {name: Track(folder / name) for name in kinds}


@given(st.integers(0, 50), st.integers(1, 50))
def test_a_header_gives_the_frames_that_the_packets_give(av1_tracks, start, length):
    for name, track in av1_tracks.items():
        span = VideoSpan(track.path, start / 20, (start + length) / 20)
        from_header = index_from_header(track, span)
        if from_header:
            np.testing.assert_equal(vars(from_header), vars(index_from_packets(track, span)), name)


def test_a_plain_av1_file_is_listed_from_its_header(av1_tracks):
    track = av1_tracks["plain.mp4"]
    if not hasattr(track.stream, "index_entries"):
        pytest.skip("this PyAV does not offer the header's table")
    assert len(index_from_header(track, VideoSpan(track.path)).pts) == 24


def test_a_playlist_in_place_of_a_video_is_not_followed(tmp_path):
    root = make_dataset(tmp_path, (20, 20))
    video_file(root, 0).write_text("ffconcat version 1.0\nfile episode_000001.mp4\n")
    with pytest.raises(rt.DataError, match="cannot be read as a video"):
        rt.open_dataset(root).episode(0).frames(CAMERA, [0])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_images_inside_parquet(tmp_path, version):
    dataset = rt.open_dataset(make_dataset(tmp_path, version=version, camera="image"))
    assert dataset.cameras == [CAMERA] and dataset.episode(1).video_span(CAMERA) is None
    frames = dataset.episode(1).frames(CAMERA, [30, 0, 12, 30])
    assert np.array_equal(frames, [numbered(1000 + row) for row in (30, 0, 12, 30)])


def test_images_named_by_path_stay_inside_the_dataset(tmp_path):
    root = make_dataset(tmp_path / "data", (2,), camera="image")
    for folder in (root, tmp_path):
        (folder / "a.png").write_bytes(png(numbered(77)))
    cells = [{"bytes": None, "path": "a.png"}, {"bytes": None, "path": "../a.png"}]
    edit_columns(data_file(root, 0), **{CAMERA: lambda _: cells})
    episode = rt.open_dataset(root).episode(0)
    assert shown(episode.frames(CAMERA, [0])) == [77]
    with pytest.raises(rt.DataError, match="inside the dataset"):
        episode.frames(CAMERA, [1])


@pytest.mark.parametrize("rows", [[-1], [20], [0.5]])
def test_rows_outside_the_episode(tmp_path, rows):
    episode = rt.open_dataset(make_dataset(tmp_path, version="v3.0")).episode(0)
    assert episode.frames(CAMERA, []).shape == (0, 64, 64, 3)
    with pytest.raises(rt.UsageError):
        episode.frames(CAMERA, rows)


@given(st.integers(1, 120), st.integers(1, 120), st.integers(0, 20_000))
def test_nearest_equals_exact_arithmetic(fps, video_fps, row):
    row = min(row, 60 * fps)  # within a minute, float32 still tells a near tie from a tie
    exact = Fraction(row * video_fps, fps)
    expected = int(exact) + (exact % 1 > Fraction(1, 2))
    times = np.arange(expected + 3) / video_fps
    assert nearest(times, np.float32([row / fps]).astype(np.float64))[0] == expected


def test_a_name_that_fits_two_cameras_is_refused_with_their_keys(tmp_path):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["action"] = np.zeros((3, 2))
        for shade, side in enumerate(("left", "right")):
            file[f"observations/{side}/wrist"] = np.full((3, 16, 16, 3), shade, np.uint8)
    dataset = rt.open_dataset(tmp_path, fps=10)
    with pytest.raises(rt.UsageError, match=r"fits several cameras: \S+left.wrist, \S+right.wrist"):
        dataset.camera_key("wrist")
    assert (dataset.episode(0).frames(dataset.cameras[1], [0]) == 1).all()
