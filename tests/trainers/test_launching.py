"""The launchers' packs, hooks and settings, without the trainers themselves."""

import json
import re
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
from builders import make_dataset, shown
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import retime_nb as rt
from retime_nb.sampling.config import load_config
from retime_nb.trainers.launch_packs import update_pack
from retime_nb.trainers.lerobot_samplers import DrawSampler
from retime_nb.trainers.lerobot_samples import ReTimeSamples
from retime_nb.trainers.lerobot_settings import require_trainable_format


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("launching") / "arm")


@pytest.fixture(scope="module")
def plan(root):
    return rt.DrawPlan.from_config({"datasets": [root], "per_device_batch_size": 4})


def test_a_pack_follows_new_episodes_and_edits(root, tmp_path, monkeypatch):
    def config_of(**entry):
        return load_config({"datasets": [{"path": root, **entry}], "image_dtype": "uint8"})

    pack = tmp_path / "pack"
    edits = tmp_path / "edits.yaml"
    edits.write_text("episodes: {1: {cut: [0, 10]}}")
    runs = [config_of(episodes=[0, 1]), config_of(), config_of(), config_of(edits=edits)]
    assert [update_pack(config, pack) for config in runs] == [2, 1, 0, 1]

    features = json.loads((root / "meta/info.json").read_text())["features"]
    meta = SimpleNamespace(depth_keys=[], features=features)
    unset = dict.fromkeys(["repo_id", "revision", "episodes", "image_transforms"])
    theirs = SimpleNamespace(meta=meta, root=root, absolute_to_relative_idx=None, **unset)
    samples = ReTimeSamples(theirs, rt.DrawPlan(runs[-1]))
    samples.open(str(pack))
    monkeypatch.delattr("retime_nb.dataset.footage.Footage.decode")
    (batch,) = DataLoader(samples, batch_size=len(samples))
    (camera,) = rt.open_dataset(root).cameras
    recorded = 1000 * batch["episode_index"] + batch["frame_index"]
    assert shown(batch[camera].permute(0, 2, 3, 1).numpy()) == recorded.tolist()
    assert len(recorded) == 20 + 21 + 25 and "draw" not in batch


def test_a_pack_that_exists_keeps_its_quality(root, tmp_path):
    pack = rt.pack({"datasets": [{"path": root, "episodes": [0]}]}, tmp_path / "pack", quality=80)
    assert update_pack(load_config({"datasets": [root]}), pack.path) == 2
    assert rt.pack({"datasets": [root]}, pack.path, quality=80).frames == 76


@given(batches=st.integers(1, 5), step=st.integers(0, 30))
def test_a_resumed_sampler_goes_on_with_the_next_draw(plan, batches, step):
    sampler = DrawSampler(plan, batches)
    epoch, into_epoch = divmod(step, batches)
    state = {"epoch": epoch, "start_index": 4 * into_epoch}
    sampler.load_state_dict(state)
    assert sampler.state_dict() == state
    assert [*sampler, *sampler] == np.arange(4 * step, 4 * batches * (epoch + 2)).tolist()


def test_the_printed_conversion_gives_what_lerobot_reads(root, retime, tmp_path, monkeypatch):
    with pytest.raises(rt.UsageError, match=r"is LeRobot v2\.1") as refusal:
        require_trainable_format(root)
    monkeypatch.chdir(tmp_path)
    command = re.search("`retime (.*)`", str(refusal.value))[1]
    assert retime(*shlex.split(command)).status == 0
    assert str(refusal.value).endswith("--dataset.root=arm_v30.")
    assert rt.open_dataset("arm_v30").reader.format == "LeRobot v3.0"


@pytest.mark.parametrize("size", ["", "0", "224x", "22.4", "1x2x3", "99999"])
def test_a_bad_image_size_is_refused(retime, size):
    done = retime("lerobot-train", "--image-size", size)
    assert done.status == 2 and re.search("image.size", done.err)
