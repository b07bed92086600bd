"""The encoder against timm's plain model, and the weights in each form."""

import pickle
from functools import partial

import av
import numpy as np
import pytest
import timm
import torch
from builders import make_dataset, record_lines
from safetensors.torch import save_file

import retime_nb as rt
from retime_nb.methods.frameskip import centre_square
from retime_nb.vision.encoder import DEVIATION, MEAN, MODEL, Encoder, load_checkpoint


@pytest.fixture(scope="module")
def checkpoint():
    return load_checkpoint()


def test_features_equal_those_of_the_plain_model(checkpoint, demo):
    images = rt.open_dataset(demo).episode(0).frames("front", [0, 40], centre_square)
    plain = timm.create_model(MODEL, num_classes=0, dynamic_img_size=True).eval()
    plain.load_state_dict(checkpoint.state, strict=True)
    with torch.no_grad():
        wanted = plain(torch.tensor((images / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2).float())
    ours = Encoder(checkpoint, "cpu", None)(images)
    np.testing.assert_allclose(ours, wanted, atol=2e-4)


def test_features_do_not_depend_on_the_place_in_a_batch(checkpoint, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # each takes half of the batch
    image = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    features = Encoder(checkpoint, "cpu", None)([image] * 4)
    assert features.tolist() == [features[0].tolist()] * 4


def test_either_naming_is_the_same_checkpoint(checkpoint, tmp_path):
    save_file(checkpoint.state, tmp_path / "model.safetensors")
    for path in (tmp_path / "model.safetensors", tmp_path, checkpoint.path):
        assert load_checkpoint(str(path)).fingerprint == checkpoint.fingerprint
    save_file(checkpoint.state | {"norm.bias": torch.ones(384)}, tmp_path / "other.safetensors")
    assert (
        load_checkpoint(str(tmp_path / "other.safetensors")).fingerprint != checkpoint.fingerprint
    )


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older versions cannot load it safely")
def test_a_pytorch_file(checkpoint, tmp_path):
    torch.save(checkpoint.state | {"mask_token": torch.zeros(1, 384)}, tmp_path / "dino.pth")
    assert load_checkpoint(str(tmp_path / "dino.pth")).fingerprint == checkpoint.fingerprint


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["absent", "text.safetensors", "small.safetensors", "code.pt"])
def test_unusable_weights_are_refused_before_a_cache_exists(demo, tmp_path, retime, name):
    (tmp_path / "text.safetensors").write_text("not weights")
    save_file({"cls_token": torch.zeros(1, 1, 768)}, tmp_path / "small.safetensors")
    (tmp_path / "code.pt").write_bytes(pickle.dumps(Touch(tmp_path / "ran"), protocol=2))
    done = retime("score", demo, "-o", tmp_path / "cache", "--visual-checkpoint", tmp_path / name)
    assert done.status == 1 and "--visual-checkpoint" in done.err and "--no-vision" in done.err
    assert not (tmp_path / "cache").exists() and not (tmp_path / "ran").exists()


def test_weights_that_cannot_be_downloaded(demo, tmp_path, retime, without_weights):
    done = retime("score", demo, "-o", tmp_path / "cache")
    assert done.status == 1 and "--visual-checkpoint" in done.err and "--no-vision" in done.err


def test_one_open_per_video_and_batches_across_episodes(tmp_path, monkeypatch):
    root = make_dataset(tmp_path / "data", (9, 9, 9, 9), "v3.0")
    opens, batches, real_open, real_call = [], [], av.open, Encoder.__call__
    monkeypatch.setattr(av, "open", lambda path, **k: opens.append(path) or real_open(path, **k))
    monkeypatch.setattr(Encoder, "__call__", lambda e, x: batches.append(len(x)) or real_call(e, x))
    rt.score(root, tmp_path / "whole", visual_frames=3, batch_size=5)
    assert len(opens) == 1 and batches == [5, 5, 2]

    # Resumed, the frames fall into other batches, and not one digit may change.
    rt.score(rt.open_dataset(root, episodes=[1]), tmp_path / "parts", visual_frames=3, batch_size=5)
    rt.score(root, tmp_path / "parts", visual_frames=3, batch_size=5)
    assert batches[3:] == [3, 5, 4]
    assert record_lines(tmp_path / "parts") == record_lines(tmp_path / "whole")


def test_running_out_of_memory_names_the_batch_size(checkpoint):
    def exhausted(pixels):
        raise torch.cuda.OutOfMemoryError

    encoder = Encoder(checkpoint, "cpu", 2)
    encoder._model = exhausted
    with pytest.raises(rt.RetimeError, match=r"2 images at once.*--batch-size"):
        encoder(np.zeros((1, 224, 224, 3), np.uint8))
