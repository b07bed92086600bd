"""The paths that a GPU takes. They need no network and no real data, and `make gpu` runs them."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from builders import make_dataset

import retime_nb as rt
from retime_nb.benchmarks.gpu import features_from, random_weights
from retime_nb.files.images import resized
from retime_nb.methods.frameskip import (
    FrameSkip,
    _threads_and_feed,
    centre_square,
    score_with_vision,
)
from retime_nb.vision import features
from retime_nb.vision.encoder import (
    Encoder,
    centre_squares,
    feed_for,
    load_checkpoint,
)
from retime_nb.vision.patch_encoder import PatchEncoder
from retime_nb.vision.weights import cached_weights

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 224, 224, 3), np.uint8)


@pytest.fixture(scope="module")
def weights():
    return str(cached_weights() or random_weights())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(480, 640), (96, 128), (301, 224)])
def test_resizing_on_the_device_is_within_a_level_of_pillow(device, size):
    frames = np.random.default_rng(0).integers(0, 256, (2, *size, 3), np.uint8)
    ours = centre_squares(torch.from_numpy(frames).to(device)).cpu().numpy().astype(int)
    assert np.abs(ours - np.stack([centre_square(frame) for frame in frames])).max() <= 1


@pytest.mark.parametrize("device", DEVICES)
def test_whole_frames_from_threads_give_the_same_scores(demo, tmp_path, weights, device):
    other = make_dataset(tmp_path / "other", (9, 9), "v3.0")
    episodes = [rt.open_dataset(path).episode(1) for path in (demo, other)]

    def scores(device, precision, feed):
        # A batch of four has frames of two sizes.
        run = {"visual_checkpoint": weights, "device": device, "batch_size": 4}
        method = FrameSkip(visual_frames=3, precision=precision, **run)
        scored = score_with_vision(method, episodes, lambda episode: False, 2, feed)
        return np.concatenate([outcome.values for _, outcome in scored])

    wanted = scores("cpu", "float32", None)
    feed = feed_for(torch.device(device)) if device == "cuda" else list
    exact, rough = (scores(device, precision, feed) for precision in ("float32", "bfloat16"))
    np.testing.assert_allclose(exact, wanted, atol=0.02)
    assert 0 < np.abs(rough - exact).max() < 0.1


def test_threads_pin_on_the_chosen_gpu_and_a_fault_there_ends_the_job(
    demo, tmp_path, weights, monkeypatch
):
    current, seen = threading.local(), set()

    @contextmanager
    def device(chosen):
        current.device = chosen
        yield

    def pin_memory(tensor):
        seen.add(str(current.device))
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    with pytest.raises(rt.RetimeError, match=r"Cannot pin .* cuda:3 .*RETIME_CORES"):
        rt.score(demo, tmp_path / "cache", device="cuda:3", visual_checkpoint=weights)
    assert seen == {"cuda:3"}
    assert rt.open_cache(tmp_path / "cache").failures == []


@pytest.mark.parametrize("device", DEVICES)
def test_tf32_is_off_only_while_the_encoder_runs(weights, request, device):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    checkpoint, during = load_checkpoint(weights), []
    wanted = Encoder(checkpoint, "cpu", 2)(IMAGES)

    def note(*_):
        if torch.__version__ >= "2.9":
            during.extend(backend.fp32_precision == "tf32" for backend in (matmul, cudnn.conv))
        else:
            during.extend(backend.allow_tf32 for backend in (matmul, cudnn))

    request.addfinalizer(partial(setattr, matmul, "allow_tf32", matmul.allow_tf32))
    matmul.allow_tf32 = True  # as many training scripts do
    encoder = Encoder(checkpoint, device, 2)
    encoder._model.register_forward_hook(note)
    np.testing.assert_allclose(encoder(IMAGES), wanted, atol=5e-4)
    assert during == [False, False] and matmul.allow_tf32 and cudnn.allow_tf32


@pytest.mark.parametrize("device", DEVICES)
def test_floats_from_several_threads_are_the_levels_over_255(demo, device, monkeypatch):
    monkeypatch.setenv("RETIME_CORES", "2")
    config = {"datasets": [demo], "image_size": [240, 321], "per_device_batch_size": 11}
    floats, levels = (
        next(iter(rt.build_dataloader(config | changes)))["observation.images.top"]
        for changes in ({"num_workers": 2}, {"num_workers": 0, "image_dtype": "uint8"})
    )
    assert torch.equal(floats.to(device), (levels / 255).to(device))
    assert device == "cpu" or floats.is_pinned()


@pytest.mark.parametrize("device", DEVICES)
def test_patches_are_the_cpus_in_any_place_of_a_padded_batch(weights, device):
    checkpoint = load_checkpoint(weights)
    first, second = IMAGES[:, :126, :168]
    encoder = PatchEncoder(checkpoint, device)
    encoder.batch_size = max(encoder.batch_size, 3)
    together = encoder([first, second])
    np.testing.assert_allclose(together[1], encoder([second])[0], atol=1e-4)
    np.testing.assert_allclose(together[1], PatchEncoder(checkpoint, "cpu")([second])[0], atol=2e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_threads_store_features_from_the_device(demo, weights, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    episodes = list(rt.open_dataset(demo, episodes="0-2"))
    with features_from(weights), ThreadPoolExecutor(3) as threads:
        stored = list(threads.map(partial(rt.visual_features, camera="top", rows=[40]), episodes))
        assert features._encoder()._encoder.device.type == device
    on_cpu = PatchEncoder(load_checkpoint(weights), "cpu")
    for episode, ours in zip(episodes, stored, strict=True):
        (wanted,) = on_cpu(episode.frames("top", [40], partial(resized, size=(126, 168))))
        step = np.abs(wanted).max() / 127
        np.testing.assert_allclose(ours.patches.reshape(-1, 384), wanted[1:], atol=step)


@pytest.mark.parametrize("device", DEVICES)
def test_curating_on_the_device_judges_as_on_the_cpu(demo, weights, device, monkeypatch):
    def curated_on(device):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
        with features_from(weights):
            edits = rt.curate(rt.open_dataset(demo, cameras=["top"]))
            assert [shared._encoder.device.type for shared in features._encoders.values()] == [
                device
            ]
        return {id: (edit.drop, edit.cut) for id, edit in edits.items()}

    assert curated_on(device) == curated_on("cpu")


def test_a_large_node_decodes_no_more_episodes_at_once_than_a_small_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("RETIME_CORES", "256")
    threads, _ = _threads_and_feed("cuda:0")
    assert threads == 16


def test_a_full_gpu_is_explained(weights):
    def exhausted(pixels):
        raise torch.cuda.OutOfMemoryError

    encoder = PatchEncoder(load_checkpoint(weights), "cpu")
    encoder._tokens = exhausted
    with pytest.raises(rt.RetimeError, match="CUDA_VISIBLE_DEVICES"):
        encoder(IMAGES[:1])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two GPUs")
def test_no_context_is_opened_on_another_gpu(demo, tmp_path, weights):
    code = (
        "import sys, torch, retime_nb as rt;"
        "rt.score(*sys.argv[1:3], visual_checkpoint=sys.argv[3], device='cuda:1');"
        "assert [torch._C._cuda_hasPrimaryContext(n) for n in (0, 1)] == [False, True]"
    )
    subprocess.run([sys.executable, "-c", code, demo, tmp_path / "cache", weights], check=True)


@needs_cuda
def test_a_gpu_that_really_runs_out(weights):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(rt.RetimeError, match="--batch-size"):
            Encoder(load_checkpoint(weights), "cuda", 4096)(IMAGES)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_cuda
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_shards_score_on_the_gpus(demo, tmp_path, weights, precision):
    run = {"shard_count": 2, "precision": precision}
    on_gpu = rt.score(demo, tmp_path / "gpu", visual_checkpoint=weights, **run)
    on_cpu = rt.score(demo, tmp_path / "cpu", visual_checkpoint=weights, device="cpu")
    assert list(on_gpu) == list(on_cpu)
    for key, record in on_gpu.items():
        np.testing.assert_allclose(record.scores, on_cpu[key].scores, atol=0.1)
