"""Stored features against timm's plain model, and what happens without the weights."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from builders import make_dataset
from depth_datasets import DEPTH, stored_as
from safetensors.torch import save_file

import retime_nb as rt
from retime_nb.files.depth import as_picture
from retime_nb.files.images import resized
from retime_nb.vision import features, patch_encoder
from retime_nb.vision.encoder import DEVIATION, MEAN, MODEL, load_checkpoint
from retime_nb.vision.weights import NoWeightsError, find_weights


def cosine_distances(one, other):
    lengths = np.linalg.norm(one, axis=-1) * np.linalg.norm(other, axis=-1)
    return 1 - (one * other).sum(axis=-1) / lengths


def test_features_are_those_of_the_plain_model(demo):
    episode = rt.open_dataset(demo).episode(0)
    pictures = episode.frames("front", [40, 0], lambda frame: resized(frame, (126, 168)))
    plain = timm.create_model(MODEL, num_classes=0, dynamic_img_size=True).eval()
    plain.load_state_dict(load_checkpoint().state)
    pixels = torch.tensor((pictures / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2).float()
    with torch.no_grad():
        wanted = plain.forward_features(pixels).numpy()
    ours = rt.visual_features(episode, "front", [40, 0])
    assert cosine_distances(ours.class_token, wanted[:, 0]).max() < 5e-4
    assert cosine_distances(ours.patches, wanted[:, 1:].reshape(2, 9, 12, 384)).max() < 5e-4


def test_a_first_run_a_second_and_one_in_other_company_agree_exactly(demo, tmp_path, monkeypatch):
    episode = rt.open_dataset(demo).episode(1)
    runs = []
    for folder, rows in [("a", [30]), ("a", [30]), ("b", [30, 0, 10])]:
        monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / folder))
        runs.append(rt.visual_features(episode, "top", rows).patches[0].tolist())
    assert runs[0] == runs[1] == runs[2]


def test_the_callers_torch_is_left_as_it_was(request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(3)
    random_state = torch.get_rng_state()
    patch_encoder.start_encoding()([np.zeros((28, 28, 3), np.uint8)])
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("way", ["codes in mm", "unmarked video", "png", "hdf5", "zarr", "rlds"])
def test_depth_of_any_format_is_encoded_as_its_grey_picture(tmp_path, way):
    root, _, _ = stored_as(way, tmp_path / "data")
    episode = rt.open_dataset(root).episode(1)
    ours = rt.visual_features(episode, DEPTH, [-1])
    size = tuple(14 * count for count in ours.patches.shape[1:3])
    picture = resized(as_picture(episode.frames(DEPTH, [len(episode) - 1])[0]), size)
    (wanted,) = features._encoder()([picture])
    assert cosine_distances(ours.patches.reshape(-1, 384), wanted[1:]).max() < 5e-4


def test_reading_needs_no_torch_no_weights_and_no_network(demo, tmp_path, monkeypatch):
    wanted = rt.visual_features(rt.open_dataset(demo).episode(2), "top", [-1]).patches.sum()
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    code = (
        "import sys, retime_nb as rt;"
        "episode = rt.open_dataset(sys.argv[1]).episode(2);"
        "print(rt.visual_features(episode, 'top', -1).patches.sum());"
        "assert not {'torch', 'timm'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, demo], text=True)
    assert np.float32(printed) == wanted


def test_without_weights_the_hub_is_asked_once_and_nothing_is_retried(
    demo, without_weights, monkeypatch
):
    questions = []
    ask = huggingface_hub.get_hf_file_metadata

    def counted(url, timeout):
        questions.append(timeout)
        return ask(url, timeout=timeout)

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", counted)
    with pytest.raises(NoWeightsError, match=r"OfflineModeIsEnabled.*HF_HOME"):
        find_weights()
    with pytest.raises(NoWeightsError, match="HF_HOME"):
        rt.visual_features(rt.open_dataset(demo).episode(0), "top", [0])
    assert questions == [5]


@pytest.mark.parametrize("fault", ["cut short", "other values"])
def test_wrong_weights_never_reach_the_store(demo, tmp_path, monkeypatch, fault):
    path = tmp_path / "model.safetensors"
    if fault == "cut short":
        path.write_bytes(b"half")
    else:
        save_file(load_checkpoint().state | {"norm.bias": torch.ones(384)}, path)
    monkeypatch.setattr(patch_encoder, "find_weights", lambda: path)
    monkeypatch.setattr(features, "_encoders", {})
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "user-cache"))
    with pytest.raises(NoWeightsError, match="Delete facebook/dinov2-small"):
        rt.visual_features(rt.open_dataset(demo).episode(0), "top", [0])
    assert not (tmp_path / "user-cache/features").exists()


def test_the_shards_of_curate_encode_and_the_caller_only_reads(demo, tmp_path, monkeypatch):
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "user-cache"))
    monkeypatch.setattr(features, "_encoder", None)
    dataset = rt.open_dataset(demo, cameras=["top"])
    edits = rt.curate(dataset, shard_count=2)
    assert not any("No pictures" in note for note in edits.notes)
    for episode in dataset:
        assert len(rt.visual_features(episode, "top", [-1])) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_encodes_too(tmp_path, monkeypatch):
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "user-cache"))
    root = make_dataset(tmp_path / "data", (9,))

    def encode(row):
        return rt.visual_features(rt.open_dataset(root).episode(0), "top", [row])

    encode(0)
    child = multiprocessing.get_context("fork").Process(target=encode, args=[1], daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    monkeypatch.setattr(features, "_encoder", None)
    assert len(encode(1)) == 1
