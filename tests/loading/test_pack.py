"""Frame packs and batched fetching: neither may change a batch."""

import gc
import io
import json
import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from builders import (
    CAMERA,
    data_file,
    make_dataset,
    numbered,
    set_value,
    shown,
    video_file,
    write_video,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from loader_runs import assert_same, batches, scored_run
from PIL import Image

import retime_nb as rt
from retime_nb.dataset import changes
from retime_nb.dataset.fingerprints import Reads
from retime_nb.dataset.footage import Footage
from retime_nb.loading.pack_files import Entry, StoredBatch, write_pack_file
from retime_nb.loading.packing import PackJob
from retime_nb.loading.raw_frames import encode_raw, view_raw
from retime_nb.sampling import proposals


@pytest.fixture
def run(tmp_path):
    return scored_run(tmp_path)


@pytest.fixture
def decoded(monkeypatch):
    """The episode and frame of all that is asked of a video."""
    asked, decode = [], Footage.decode

    def noting(footage, numbers, *size):
        asked.extend((footage.episode.id, number) for number in numbers)
        return decode(footage, numbers, *size)

    monkeypatch.setattr(Footage, "decode", noting)
    return asked


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"image_size": None, "image_dtype": "uint8", "num_workers": 2},
        {"sample_format": "starvla", "delta_timestamps": {}, "image_size": None},
        {"window_align": "time", "pad": False},
    ],
)
def test_a_lossless_pack_changes_no_batch(run, tmp_path, changes):
    packed = rt.pack(run | changes, tmp_path / "pack", lossless=True)
    assert 10 < packed.frames < 48
    assert_same(batches(run, **changes), batches(run, **changes, pack_path=packed.path))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 99))
def test_a_raw_frame_comes_back_here_and_in_pillow(height, width, seed):
    frame = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    raw = encode_raw(frame)
    assert np.array_equal(view_raw(memoryview(raw)), frame)
    assert np.array_equal(Image.open(io.BytesIO(raw)), frame)
    assert view_raw(memoryview(b"MM" + raw[2:])) is None


def image_formats(folder):
    files = [pa.ipc.open_file(path).read_all() for path in folder.glob("*.arrow")]
    images = [image for file in files for image in file["image"].to_pylist()]
    return {Image.open(io.BytesIO(image)).format for image in images}


def test_lossless_frames_are_raw_only_where_they_fit_the_disk(run, tmp_path, monkeypatch):
    path = tmp_path / "pack"
    with monkeypatch.context() as patch, pytest.warns(rt.RetimeWarning, match="stored as PNG"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        rt.pack(run, path, lossless=True)
    assert image_formats(path) == {"PNG"}
    assert_same(batches(run), batches(run, pack_path=path))

    rt.pack(run, path, lossless=True, all_frames=True)
    assert image_formats(path) == {"PNG", "TIFF"}
    assert_same(batches(run), batches(run, pack_path=path))


def test_pruned_updates_decode_nothing_and_full_ones_only_the_rest(run, tmp_path, decoded):
    path = rt.pack(run, tmp_path / "pack").path
    in_pack = set(decoded)
    assert len(in_pack) == len(decoded)
    decoded.clear()
    batches(run, 5, pack_path=path)
    assert not decoded
    batches(run, 6, pack_path=path)
    assert decoded and not in_pack & set(decoded) and len(set(decoded)) == len(decoded)

    assert rt.pack(run, path, all_frames=True).frames == 96
    decoded.clear()
    batches(run, 12, pack_path=path)
    list(
        rt.build_dataloader(
            run | {"pack_path": path, "validation_fraction": 0.4}, split="validation"
        )
    )
    assert not decoded


def test_plain_arrow_reads_a_pack_of_real_video(real, tmp_path):
    entry = {"path": real / "cr5_v30", "episodes": [1]}
    path = rt.pack({"datasets": [entry], "image_size": 224}, tmp_path / "pack").path
    file = pa.ipc.open_file(next(path.glob("*.arrow")))
    assert json.loads(file.schema.metadata[b"entries"])[0]["episode"] == 1
    image = Image.open(io.BytesIO(file.get_batch(0)["image"][100].as_py()))
    frame = rt.open_dataset(**entry).episode(1).frames("top", [100])[0]
    plain = Image.fromarray(frame).resize((224, 224), Image.Resampling.BILINEAR)
    assert image.format == "JPEG" and np.abs(np.asarray(image, int) - plain).mean() < 2.5


def test_a_stale_pack_is_refused_and_a_moved_dataset_is_not(run, tmp_path):
    run |= {"pack_path": tmp_path / "pack", "image_size": None, "image_dtype": "uint8"}
    rt.pack(run, run["pack_path"])
    with pytest.raises(rt.RetimeError, match=r"stale: image_size is None there and \[9, 9\] here"):
        batches(run, image_size=9)
    with pytest.raises(rt.RetimeError, match="no frame of this run"):
        batches(
            run, datasets=[{"path": run["datasets"][0], "name": "x"}], temporal_proposal_path=None
        )
    moved = shutil.copytree(run["datasets"][0], tmp_path / "a/numbers", copy_function=shutil.copy)
    assert_same(batches(run), batches(run, datasets=[moved]))

    write_video(video_file(moved, 1), [numbered(7000 + row) for row in range(31)])
    with pytest.raises(rt.RetimeError, match="stale: of numbers, the episodes 1 have changed"):
        batches(run, datasets=[moved])
    rt.pack(run | {"datasets": [moved]}, run["pack_path"])
    for batch in batches(run, datasets=[moved]):
        first = torch.tensor([0, 7000, 2000])[batch["episode_index"]]
        frames = batch[CAMERA][:, 1].permute(0, 2, 3, 1)
        assert shown(frames) == (first + batch["frame_index"]).tolist()


@pytest.fixture
def fingerprinted(monkeypatch):
    """The episodes that are read to see whether they have changed."""
    ids, original = [], changes.fingerprint

    def noting(episode, reads):
        if reads == Reads(cameras=reads.cameras):
            ids.append(episode.id)
        return original(episode, reads)

    monkeypatch.setattr(changes, "fingerprint", noting)
    return ids


def test_a_pack_of_two_cameras_serves_a_run_of_one(demo, tmp_path, decoded, fingerprinted):
    entry = {"path": demo, "episodes": [0]}
    run = {"datasets": [entry], "image_size": 16, "num_workers": 0}
    path = rt.pack(run, tmp_path / "pack", lossless=True).path
    run["datasets"] = [entry | {"cameras": ["top"], "state_keys": ["observation.state"]}]
    from_video = batches(run, 2)
    decoded.clear()
    fingerprinted.clear()
    assert_same(batches(run, 2, pack_path=path), from_video)
    assert rt.pack(run, path, lossless=True).missing == 0
    assert not decoded and not fingerprinted


def test_opening_reads_episodes_only_once_after_a_change(run, tmp_path, fingerprinted):
    def read_on_opening():
        fingerprinted.clear()
        rt.build_dataloader(run | {"pack_path": path})
        return sorted(fingerprinted)

    path, video = rt.pack(run, tmp_path / "pack").path, video_file(tmp_path / "numbers", 1)
    assert read_on_opening() == []
    video.touch()
    assert read_on_opening() == [0, 1, 2]
    assert read_on_opening() == []

    original = video.read_bytes()
    write_video(video, [numbered(7000 + row) for row in range(31)])
    rt.pack(run, path)
    assert read_on_opening() == []
    video.write_bytes(original)  # the episode's older batch holds again
    files = sorted(path.glob("*.arrow"))
    assert rt.pack(run, path).missing == 0 and sorted(path.glob("*.arrow")) == files


def test_shards_resume_and_an_unfinished_pack_is_refused(
    run, retime, tmp_path, monkeypatch, decoded
):
    (config := tmp_path / "run {1}.yaml").write_text(json.dumps(run))
    path, original = tmp_path / "pack é", PackJob.compute

    def interrupted(job, episode):
        if episode.id == 1:
            raise KeyboardInterrupt
        return original(job, episode)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PackJob, "compute", interrupted)
        rt.pack(config, path, lossless=True)
    with pytest.raises(rt.RetimeError, match="unfinished: of numbers, the episodes 1, 2"):
        batches(run, pack_path=path)
    assert retime("pack", config, "-o", path, "--lossless", "--shard-count", 2).status == 0
    assert len(list(path.glob("shard_*_of_02.ipynb"))) == 2
    assert sum(pa.ipc.open_file(file).num_record_batches for file in path.glob("*.arrow")) == 3
    decoded.clear()
    assert rt.pack(config, path, lossless=True).episodes == 3 and not decoded
    assert_same(batches(run), batches(run, pack_path=path))

    assert "quality is None there and 95 here" in retime("pack", config, "-o", path).err
    assert "left alone" in retime("pack", config, "-o", tmp_path / "scores").err
    (file := next(path.glob("*.arrow"))).write_bytes(file.read_bytes()[:-20])
    with pytest.raises(rt.DataError, match=f"{file.name}.*pack again"):
        batches(run, pack_path=path)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    root = make_dataset(tmp_path_factory.mktemp("long"), (40, 31), "v3.0", codec="h264-long-gop")
    config = {"datasets": [root], "delta_timestamps": {CAMERA: [-0.3, 0]}, "image_size": 40}
    return rt.build_dataloader(config).dataset


@settings(max_examples=25)
@given(st.lists(st.integers(0, 200), min_size=1, max_size=12))
def test_a_batch_equals_its_samples_one_by_one(samples, numbers):
    together = samples.collate(samples.__getitems__(numbers))
    assert_same([together], [torch.utils.data.default_collate([samples[n] for n in numbers])])
    assert together[CAMERA].is_contiguous()


def test_the_dataset_works_in_a_plain_dataloader(samples):
    batch = next(iter(torch.utils.data.DataLoader(samples, batch_size=3, num_workers=1)))
    assert_same([batch], [samples.collate(samples.__getitems__([0, 1, 2]))])


def test_a_stored_proposal_follows_the_score_cache(run, tmp_path, monkeypatch):
    def frames():
        return rt.DrawPlan.from_config(run).draws(np.arange(200)).frame.tolist()

    direct = frames()
    monkeypatch.setattr(proposals, "MANY_EPISODES", 0)
    assert frames() == direct
    with monkeypatch.context() as patch:
        patch.setattr(proposals.WeightSource, "read", None)
        assert frames() == direct
    set_value(data_file(tmp_path / "numbers", 0), "action", 17, 50.0)
    with pytest.raises(rt.RetimeError, match="have changed since"):
        frames()
    rt.score(tmp_path / "numbers", tmp_path / "scores", vision=False)
    kept = frames()
    monkeypatch.undo()
    assert kept == frames() != direct


def open_files(folder):
    return [
        file.path for file in psutil.Process().open_files() if file.path.startswith(f"{folder}/")
    ]


@pytest.fixture
def no_collection():
    """Only what is closed, or that nothing refers to, is then let go."""
    gc.disable()
    yield
    gc.enable()


def test_no_pack_file_stays_open(tmp_path, no_collection):
    for id in range(300):
        write_pack_file(tmp_path, f"{id:03d}", [(Entry("d", id, "c", 1), {id: b"image"})])
    held = [StoredBatch(path, 0).read() for path in sorted(tmp_path.glob("*.arrow"))]
    assert not open_files(tmp_path)
    assert [batch.to_pylist() for batch in held] == [
        [{"row": id, "image": b"image"}] for id in range(300)
    ]
