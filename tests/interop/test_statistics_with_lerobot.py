"""Relative statistics against what LeRobot's own processors feed. For 0.6.1 and the newest."""

import json
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from builders import name_action, writable_copy

import retime_nb as rt

os.environ["HF_HUB_OFFLINE"] = "1"

from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies import factory
from lerobot.policies.pi0 import processor_pi0
from lerobot.processor import IdentityProcessorStep
from lerobot.scripts import lerobot_train as script

STEPS = 8
PI0 = ["--policy.type=pi0", f"--policy.chunk_size={STEPS}", f"--policy.n_action_steps={STEPS}"]
JOINTS = ["x", "y", "z", "roll", "pitch", "yaw", "gripper"]
NAMES = {"plain": JOINTS, "null": None, "motors": {"motors": JOINTS}, "inner list": [JOINTS]}
CUTS = "episodes: {0: {cut: [0, 30]}, 1: {drop: true}, 2: {cut: [0, 25]}}"


class ProcessorsMadeError(Exception):
    """Ends the trainer once it has its processors."""


class Weightless(torch.nn.Module):
    def __init__(self, config, **_):
        super().__init__()
        self.config = config

    @classmethod
    def from_pretrained(cls, **arguments):
        return cls(**arguments)


@pytest.fixture
def preprocessor_of(retime, tmp_path):
    """Runs the trainer as far as the processors, without the policy's model and tokenizer."""

    def run(root, *flags, launcher=True):
        made = SimpleNamespace()
        make_processors = script.make_pre_post_processors

        def make_and_stop(policy_cfg, **arguments):
            made.preprocessor, made.postprocessor = make_processors(policy_cfg, **arguments)
            raise ProcessorsMadeError

        with pytest.MonkeyPatch.context() as patch:
            for name, value in list(vars(script).items()):  # the launcher replaces some
                patch.setattr(script, name, value)
            patch.setattr(script, "make_pre_post_processors", make_and_stop)
            patch.setattr(factory, "get_policy_class", lambda _: Weightless)
            patch.setattr(
                processor_pi0, "TokenizerProcessorStep", lambda **_: IdentityProcessorStep()
            )
            usual = ["--policy.device=cpu", "--policy.push_to_hub=false", f"--dataset.root={root}"]
            usual += ["--dataset.repo_id=local/data", f"--output_dir={tmp_path / 'out'}"]
            command = ["lerobot-train", *flags, *usual, "--policy.use_relative_actions=true"]
            patch.setattr(sys, "argv", command)
            with pytest.raises(ProcessorsMadeError):
                pytest.fail(retime(*command).err if launcher else script.main())
        return made

    return run


@pytest.fixture
def root(demo, tmp_path):
    return writable_copy(demo, tmp_path / "arm")


@pytest.fixture
def edits(tmp_path):
    (tmp_path / "edits.yaml").write_text(CUTS)
    return tmp_path / "edits.yaml"


def assert_standardizes(preprocessor, dataset):
    """Over all whole chunks, each value that the policy is to predict has mean 0 and std 1."""
    actions, states = [], []
    for episode in dataset:
        starts = np.arange(len(episode) - STEPS + 1)
        actions.append(episode.actions[starts[:, None] + np.arange(STEPS)])
        states.append(episode["observation.state"][starts])
    batch = {"action": actions, "observation.state": states}
    batch = {key: torch.from_numpy(np.concatenate(parts)) for key, parts in batch.items()}
    targets = preprocessor(batch | {"task": ["lift"] * len(batch["action"])})["action"]
    targets = targets.flatten(0, 1).double().numpy()
    np.testing.assert_allclose(targets.mean(axis=0), 0, atol=2e-3)
    np.testing.assert_allclose(targets.std(axis=0), 1, atol=2e-3)


@pytest.mark.parametrize("names", NAMES)
def test_edited_statistics_fit_any_names(preprocessor_of, root, edits, names):
    name_action(root, NAMES[names])
    made = preprocessor_of(root, "--edits", edits, *PI0)
    assert_standardizes(made.preprocessor, rt.open_dataset(root, edits=edits))


def test_a_run_without_edits_gets_relative_statistics_too(preprocessor_of, root):
    """The stored ones are of absolute actions."""
    assert_standardizes(preprocessor_of(root, *PI0).preprocessor, rt.open_dataset(root))


def test_edited_statistics_replace_a_pretrained_policys(preprocessor_of, root, edits, tmp_path):
    """Its names, which keep the gripper absolute, count where the dataset has none."""
    made = preprocessor_of(root, *PI0, launcher=False)
    pretrained = tmp_path / "pretrained"
    for part in (made.preprocessor, made.postprocessor):
        part.save_pretrained(pretrained)
    settings = {"chunk_size": STEPS, "n_action_steps": STEPS, "action_feature_names": JOINTS}
    (pretrained / "config.json").write_text(json.dumps({"type": "pi0", **settings}))
    name_action(root, None)
    made = preprocessor_of(root, "--edits", edits, f"--policy.path={pretrained}")
    assert_standardizes(made.preprocessor, rt.open_dataset(root, edits=edits))


@pytest.mark.parametrize(
    ("names", "words"), [("plain", None), ("null", None), ("plain", "[y,grip]")]
)
def test_written_statistics_fit(preprocessor_of, retime, root, names, words):
    name_action(root, NAMES[names])
    ours = ["--relative-exclude-joints", words] if words else ["--gripper-dims", 6]
    theirs = [f"--policy.relative_exclude_joints={words}"] if words else []
    assert retime("stats", root, "--no-images", "--write", "--relative", STEPS, *ours).status == 0
    made = preprocessor_of(root, *PI0, *theirs, launcher=False)
    assert_standardizes(made.preprocessor, rt.open_dataset(root))


def test_groot_gets_what_it_would_measure_on_a_clean_copy(preprocessor_of, root, edits, tmp_path):
    def statistics(*arguments, launcher=True):
        flags = ["--policy.type=groot", "--policy.chunk_size=16", "--policy.n_action_steps=16"]
        flags += ["--policy.relative_exclude_joints=[gripper]"]
        made = preprocessor_of(*arguments, *flags, launcher=launcher)
        return next(
            step.raw_stats for step in made.preprocessor.steps if hasattr(step, "raw_stats")
        )

    copy = rt.convert(root, tmp_path / "copy", "lerobot-v3", edits=edits).path
    assert len(LeRobotDataset("local/data", root=copy)) < len(
        LeRobotDataset("local/data", root=root)
    )
    theirs = statistics(copy, launcher=False)
    assert np.shape(theirs["relative_action"]["single_arm"]["std"]) == (40, 6)
    for ours in (statistics(root, "--edits", edits), statistics(copy)):
        for kind, groups in theirs.items():
            for group, summary in groups.items():
                for name in ("min", "max", "mean", "std", "q01", "q99"):
                    np.testing.assert_allclose(ours[kind][group][name], summary[name], atol=1e-5)
