"""Beside a checkout of openpi. `make interop OPENPI=…` runs this in its environment."""

import dataclasses
import json
import os
import sys
from itertools import islice

import lerobot.datasets.lerobot_dataset
import numpy as np
import pytest
from printed import follow
from robots import take

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.demo.other_formats import example_droid
from retime_nb.trainers.openpi_configs import CONFIGS

# openpi pins a commit of LeRobot that is on no registry, and had this module under `common`.
lerobot.common = sys.modules["lerobot.common"] = lerobot
sys.modules["lerobot.common.datasets"] = lerobot.datasets
sys.modules["lerobot.common.datasets.lerobot_dataset"] = lerobot.datasets.lerobot_dataset
os.environ["JAX_PLATFORMS"] = "cpu"

from openpi import transforms  # noqa: E402
from openpi.shared import normalize  # noqa: E402
from openpi.training import config, data_loader  # noqa: E402

HORIZON = 10


@pytest.fixture(scope="module")
def root(demo, tmp_path_factory):
    source = rt.open_dataset(demo, cameras=[])
    return rt.convert(source, tmp_path_factory.mktemp("home") / "lab/cubes", "lerobot-v2.1").path


@pytest.fixture
def dataset(root, monkeypatch):
    """openpi's own dataset, with the deltas of its arm configs."""
    monkeypatch.setattr(lerobot.datasets.lerobot_dataset, "HF_LEROBOT_HOME", root.parents[1])
    keys = {"actions": "action", "state": "observation.state", "index": "index"}
    data = config.DataConfig(
        repo_id="lab/cubes",
        action_sequence_keys=["action"],
        repack_transforms=transforms.Group([transforms.RepackTransform(keys)]),
        data_transforms=transforms.Group(
            [transforms.DeltaActions(transforms.make_bool_mask(6, -1))]
        ),
    )
    whole = data_loader.create_torch_dataset(data, HORIZON, None)
    return data_loader.transform_dataset(whole, data, skip_norm_stats=True)


@pytest.mark.parametrize(("framework", "processes"), [("jax", 1), ("pytorch", 1), ("pytorch", 4)])
def test_its_loader_serves_our_draws(root, dataset, tmp_path, framework, processes):
    cache = rt.score(root, tmp_path / "cache", method="events")
    run = {"datasets": [root], "temporal_proposal_path": cache.path, "warmup_steps": 2}
    ranks = []
    for rank in range(processes):
        sampler = rt.OpenPiSampler(run, 8, start_step=68, rank=rank, world_size=processes)
        loader = data_loader.TorchDataLoader(
            dataset, 8 // processes, sampler=sampler, framework=framework
        )
        ranks.append(list(islice(loader, 5)))  # an epoch ends among these

    run |= {"delta_timestamps": {"action": np.arange(HORIZON) / 10}, "per_device_batch_size": 8}
    run |= {"relative": {"action": "observation.state"}, "num_workers": 0}
    for parts, ours in zip(
        zip(*ranks, strict=True), rt.cycle(rt.build_dataloader(run, 68)), strict=False
    ):
        for theirs, key in (("index", "index"), ("actions", "action")):
            assert np.array_equal(np.concatenate([part[theirs] for part in parts]), ours[key])


def test_relative_statistics_equal_openpis(root, dataset, retime, tmp_path):
    flags = "--format", "openpi", "--relative", HORIZON, "-o", tmp_path / "norm_stats.json"
    assert retime("stats", root, *flags).status == 0
    (batch,) = data_loader.TorchDataLoader(
        dataset, len(dataset), num_batches=1, framework="pytorch"
    )
    for key, ours in normalize.load(tmp_path).items():
        (running := normalize.RunningStats()).update(np.asarray(batch[key], np.float64))
        theirs = running.get_statistics()
        np.testing.assert_allclose([ours.mean, ours.std], [theirs.mean, theirs.std], atol=1e-7)
        np.testing.assert_allclose([ours.q01, ours.q99], [theirs.q01, theirs.q99], atol=2e-3)
    assert json.loads((tmp_path / "norm_stats.json").read_text())["norm_stats"].keys() == {
        "state",
        "actions",
    }


def recorded_for(kind, seed):
    """The columns and cameras of a take, as a kind of data config names them."""
    left, right = (take(seed + side, width=6) for side in (0, 100))
    if kind is config.LeRobotAlohaDataConfig:
        left.state[:, 6] *= 12  # from closed to open
        state, action = np.hstack([left.state, right.state]), np.hstack([left.action, right.action])
        cameras = ["top", "cam_high", "cam_left_wrist", "cam_right_wrist"]
        return {"observation.state": state, "action": action}, [
            f"observation.images.{name}" for name in cameras
        ]
    wider = np.hstack([left.state, right.state[:, :1]])
    if kind is config.LeRobotLiberoDataConfig:
        return {"state": wider, "actions": left.action}, ["image", "wrist_image"]
    columns = {
        "joint_position": left.state,
        "gripper_position": right.state[:, 6:],
        "actions": wider,
    }
    return columns, ["exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A dataset for each kind of data config, under that kind's name."""
    home = tmp_path_factory.mktemp("home")
    for kind in {type(config.get_config(name).data) for name in CONFIGS}:
        recordings = []
        for seed in range(2):
            columns, cameras = recorded_for(kind, seed)
            columns = {key: values[::7].astype("f4") for key, values in columns.items()}
            frames = np.zeros((len(next(iter(columns.values()))), 64, 64, 3), np.uint8)
            recordings.append(EpisodeArrays("lift", columns, dict.fromkeys(cameras, frames)))
        packed = write_lerobot_v3(home / "packed" / kind.__name__, recordings, Layout(10))
        rt.convert(packed, home / "lab" / kind.__name__, "lerobot-v2.1")
    return home


def test_every_config_that_trains_on_lerobots_format_is_known():
    kinds = (
        config.LeRobotAlohaDataConfig,
        config.LeRobotLiberoDataConfig,
        config.LeRobotDROIDDataConfig,
    )
    assert {run.name for run in config._CONFIGS if isinstance(run.data, kinds)} == set(CONFIGS)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_configs_statistics_are_of_what_it_feeds(home, retime, tmp_path, monkeypatch, name):
    monkeypatch.setattr(lerobot.datasets.lerobot_dataset, "HF_LEROBOT_HOME", home)
    monkeypatch.setattr(config.DataConfigFactory, "_load_norm_stats", lambda *_: None)
    monkeypatch.setattr(config.ModelTransformFactory, "__call__", lambda *_: transforms.Group())
    monkeypatch.setattr(  # decoding would be nine tenths of the time
        lerobot.datasets.lerobot_dataset, "decode_video_frames", lambda *_: np.zeros((1, 3, 4, 4))
    )
    run = config.get_config(name)
    repo_id = f"lab/{type(run.data).__name__}"
    data = dataclasses.replace(run.data, repo_id=repo_id).create(tmp_path, run.model)
    whole = data_loader.create_torch_dataset(data, run.model.action_horizon, run.model)
    fed = data_loader.transform_dataset(whole, data, skip_norm_stats=True)
    samples = [fed[row] for row in range(len(fed))]

    *state_keys, action_key = recorded_for(type(run.data), 0)[0]
    flags = ["--state-keys", ",".join(state_keys), "--action-keys", action_key]
    flags += ["--format", "openpi", "--openpi-config", name, "-o", tmp_path / "norm_stats.json"]
    assert retime("stats", home / repo_id, *flags).status == 0
    for key, ours in normalize.load(tmp_path).items():
        rows = np.vstack([sample[key] for sample in samples]).astype(np.float64)
        wanted = [rows.mean(axis=0), rows.std(axis=0), *np.quantile(rows, [0.01, 0.99], axis=0)]
        np.testing.assert_allclose([ours.mean, ours.std, ours.q01, ours.q99], wanted, atol=1e-6)


def test_the_recipe_for_droid_as_printed(tmp_path, monkeypatch):
    """Its training needs π0.5's weights. So openpi reads that command, and makes a sample."""
    variables = {"DROID": example_droid(), "SLURM": "", "HF_LEROBOT_HOME": tmp_path / "home"}
    noting = 'uv() { printf "%s\\n" "${@:3}" > arguments; }\n'
    follow("droid", tmp_path, train=True, before=noting, OPENPI=tmp_path, **variables)
    monkeypatch.setattr(sys, "argv", ["train.py", *(tmp_path / "arguments").read_text().split()])
    monkeypatch.setattr(lerobot.datasets.lerobot_dataset, "HF_LEROBOT_HOME", tmp_path / "home")
    monkeypatch.setattr(config.DataConfigFactory, "_load_norm_stats", lambda *_: None)
    monkeypatch.setattr(config.ModelTransformFactory, "__call__", lambda *_: transforms.Group())
    run = config.cli()  # without the two above, it would fetch statistics and a tokenizer
    data = run.data.create(tmp_path, run.model)
    whole = data_loader.create_torch_dataset(data, run.model.action_horizon, run.model)
    sample = data_loader.transform_dataset(whole, data, skip_norm_stats=True)[0]
    assert sample["actions"].shape == (16, 8) and sample["state"].shape == (8,)
    assert sample["prompt"] == "put the red cube on the plate" and len(sample["image"]) == 3
