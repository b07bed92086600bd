"""Files are closed when they are no longer used, without help from the garbage collector."""

import ctypes
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import h5py
import numpy as np
import pytest
import zarr
from builders import CAMERA, data_file, make_dataset, numbered, shown, video_file, write_lines

import retime_nb as rt
from retime_nb.demo.other_formats import write_rlds

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux's /proc")

FILES = 80
FRAMES = np.stack([numbered(row) for row in range(4)])
ACTIONS = np.arange(8, dtype=np.float32).reshape(4, 2)


@pytest.fixture(autouse=True)
def _no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def open_in(folder):
    """How many handles this process has on files in a folder."""
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return sum(link.startswith(f"{folder.resolve()}/") for link in links)


def lerobot(folder):
    root = make_dataset(folder / "lerobot", [4])
    for id in range(1, FILES):
        shutil.copy(data_file(root, 0), data_file(root, id))
        shutil.copy(video_file(root, 0), video_file(root, id))
    write_lines(root / "meta/episodes.jsonl", [{"episode_index": id} for id in range(FILES)])
    return [root]


def hdf5(folder):
    first = folder / "first.hdf5"
    with h5py.File(first, "w") as file:
        file["data/demo_0/actions"] = ACTIONS
        file["data/demo_0/obs/top"] = FRAMES
    return [shutil.copy(first, folder / f"{number}.hdf5") for number in range(FILES)]


def rlds(folder):
    return [write_rlds(folder, "many", [[{"steps/action": ACTIONS, "steps/top": FRAMES}]] * FILES)]


def replay_buffer(folder):
    options = {"zarr_format": 2} if zarr.__version__ >= "3" else {}
    root = folder / "buffer.zarr"
    group = zarr.open_group(str(root), mode="w", **options)
    arrays = {"data/action": [*ACTIONS] * FILES, "data/top": [*FRAMES] * FILES}
    for key, rows in (arrays | {"meta/episode_ends": range(4, 4 * FILES + 1, 4)}).items():
        values = np.array(rows)
        chunks = (4, *values.shape[1:])  # a file per episode
        create = getattr(group, "create_array", None) or group.create_dataset  # zarr 3, or 2
        create(key, shape=values.shape, chunks=chunks, dtype=values.dtype)[:] = values
    return [root]


def episodes_in(paths):
    """Each episode of the datasets at `paths`, as its dataset and its id."""
    return [(dataset, id) for dataset in map(rt.open_dataset, paths) for id in dataset.episode_ids]


def read(dataset_and_id):
    dataset, id = dataset_and_id
    episode = dataset.episode(id)
    return len(episode.actions), shown(episode.frames("top", [3, 1]))


# LeRobot keeps 32 videos and 32 tables open. RLDS and zarr open a file for each read.
FORMATS = [(lerobot, 64), (hdf5, 16), (rlds, 0), (replay_buffer, 0)]


@pytest.mark.parametrize(("write", "most"), FORMATS)
def test_only_the_recent_files_stay_open(tmp_path, write, most):
    episodes = episodes_in(write(tmp_path))
    assert len(episodes) == FILES
    for episode in episodes + episodes[:10]:  # the first ones have been closed by then
        assert read(episode) == (4, [3, 1])
    assert open_in(tmp_path) == most


@pytest.mark.parametrize(("write", "most"), FORMATS[:2])
def test_threads_evict_each_others_files(tmp_path, write, most):
    episodes = episodes_in(write(tmp_path))
    order = np.random.default_rng(0).integers(FILES, size=400)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(read, [episodes[pick] for pick in order])) == [(4, [3, 1])] * 400
    assert open_in(tmp_path) == most


def test_a_video_is_not_closed_under_its_reader(tmp_path):
    (dataset, first), *others = episodes_in(lerobot(tmp_path))
    frames = dataset.episode(first).footage(CAMERA).decode([0, 1, 2, 3])
    assert shown([next(frames)]) == [0]
    with ThreadPoolExecutor(1) as thread:
        list(thread.map(read, others))
    assert open_in(dataset.path / "videos") == 33
    assert shown(list(frames)) == [1, 2, 3]
    assert open_in(dataset.path / "videos") == 32


def test_an_episode_takes_its_own_decoder_with_it(tmp_path):
    dataset = rt.open_dataset(*lerobot(tmp_path))
    for episode in dataset:
        episode.footage(CAMERA).with_private_decoder()
        assert shown(episode.frames(CAMERA, [2])) == [2]
        assert open_in(dataset.path / "videos") == 1
    del episode
    assert open_in(dataset.path / "videos") == 0


def only_sound(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", 8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])


def wrong_packets(path):
    content = bytearray(path.read_bytes())
    start = content.index(b"mdat") + 4
    end = content.index(b"moov") - 4
    content[start:end] = b"\xff" * (end - start)
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [only_sound, wrong_packets])
def test_videos_that_fail_are_closed_too(tmp_path, damage):
    (root,) = lerobot(tmp_path)
    damage(video_file(root, 0))
    for id in range(1, FILES):
        shutil.copy(video_file(root, 0), video_file(root, id))
    findings = rt.check(root).findings
    assert [len(f.episodes) for f in findings if f.kind == "unreadable"] == [FILES]
    assert open_in(root / "videos") == 0


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def test_a_seek_leaves_no_memory_behind(tmp_path):
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        pytest.skip("only glibc says how much is allocated")
    libc.mallinfo2.restype = MallocInfo
    dataset = rt.open_dataset(make_dataset(tmp_path / "arm", (30,)))
    episode = dataset.episode(0)

    def in_use_after(seeks):
        for _ in range(seeks):
            episode.frames(dataset.cameras[0], [0])
        gc.collect()
        return libc.mallinfo2().in_use

    before = in_use_after(200)
    assert in_use_after(1000) - before < 50_000  # a packet for each seek would be 150 kB
