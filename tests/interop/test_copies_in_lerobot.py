"""LeRobot's own trainer on copies of other formats."""

import os
import re
import shlex
import sys

import h5py
import numpy as np
import pytest
from builders import actions_of, numbered
from robots import aloha_files, robomimic_file
from safetensors.torch import load_file

from retime_nb.demo.other_formats import example_droid, write_rlds

os.environ["HF_HUB_OFFLINE"] = "1"

SMALL_POLICIES = {
    "act": "--policy.dim_model=32 --policy.dim_feedforward=32 --policy.chunk_size=4",
    "diffusion": "--policy.down_dims=[16,32] --policy.horizon=4 --policy.drop_n_last_frames=0",
}


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Takes one step of `lerobot-train`, and returns the names of the policy's inputs."""
    from lerobot.configs import PreTrainedConfig
    from lerobot.scripts import lerobot_train

    def run(root, policy="act"):
        flags = f"--policy.type={policy} {SMALL_POLICIES[policy]}"
        flags += " --policy.n_action_steps=2 --policy.pretrained_backbone_weights=null"
        flags += " --policy.device=cpu --policy.push_to_hub=false --dataset.repo_id=local/copy"
        flags += " --dataset.video_backend=pyav --batch_size=2 --num_workers=0 --steps=1"
        paths = [f"--dataset.root={root}", f"--output_dir={tmp_path / 'out'}"]
        monkeypatch.setattr(sys, "argv", ["lerobot-train", *flags.split(), *paths])
        lerobot_train.main()
        saved = tmp_path / "out/checkpoints/000001/pretrained_model"
        assert all(
            each.isfinite().all() for each in load_file(saved / "model.safetensors").values()
        )
        return set(PreTrainedConfig.from_pretrained(saved).input_features)

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "tables")
    return run


def with_text_among_observations(folder):
    steps = {
        "steps/action": actions_of(0, 6),
        "steps/observation/state": actions_of(1, 6),
        "steps/observation/image": np.stack([numbered(row) for row in range(6)]),
        "steps/observation/natural_language_instruction": np.array(["pour"] * 6),
    }
    return write_rlds(folder, "rt1", [[steps]])


SOURCES = {
    "robomimic": lambda folder, real: robomimic_file(folder / "lift.hdf5"),
    "aloha": lambda folder, real: aloha_files(folder / "aloha", count=1),
    "bridge": lambda folder, real: real / "bridge_rlds",
    "text": lambda folder, real: with_text_among_observations(folder),
    "pusht": lambda folder, real: real / "pusht_small.zarr",
}


@pytest.mark.parametrize(
    ("source", "policy"), [*((name, "act") for name in SOURCES), ("robomimic", "diffusion")]
)
def test_a_copy_trains_as_it_is(retime, real, tmp_path, train, source, policy):
    flags = ["--to", "lerobot-v3", "--fps", 20, "--num-episodes", 1]
    result = retime("convert", SOURCES[source](tmp_path, real), tmp_path / "copy", *flags)
    assert result.status == 0 and "will not train" not in result.err
    inputs = train(tmp_path / "copy", policy)
    assert "observation.state" in inputs and not any("next" in key for key in inputs)


@pytest.mark.parametrize("source", ["droid", "without cameras"])
def test_a_copy_trains_once_the_advice_is_followed(retime, real, tmp_path, train, source):
    path = example_droid() if source == "droid" else real / "aloha_cube_human.hdf5"
    command = ["convert", path, tmp_path / "copy", "--to", "lerobot-v3", "--fps", 15]
    command += ["--num-episodes", 1]
    advice = re.findall(r"with (--.*?)(?:A,B)?, from: ([^,\s]*\w)", retime(*command).err)
    assert advice
    for flag, first_column in advice:
        command += shlex.split(flag + first_column if "=" in flag else f"{flag} {first_column}")
    assert "will not train" not in retime(*command, "--update").err
    assert "observation.state" in train(tmp_path / "copy")


def test_a_depth_camera_is_named_since_act_cannot_take_it(retime, tmp_path, train):
    path = robomimic_file(tmp_path / "lift.hdf5")
    with h5py.File(path, "a") as file:
        for demo in file["data"].values():
            demo["obs/agentview_depth"] = np.full((6, 64, 64, 1), 0.5, np.float32)
    command = ["convert", path, tmp_path / "copy", "--to", "lerobot-v3"]
    (flag,) = re.findall(r"for colour. Add (--drop \S+)\.", retime(*command).err)
    with pytest.raises(RuntimeError, match="3 channels"):
        train(tmp_path / "copy")
    assert retime(*command, "--update", *flag.split()).status == 0
    assert "observation.images.agentview_image" in train(tmp_path / "copy")
