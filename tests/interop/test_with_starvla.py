"""Beside a checkout of starVLA. `make interop STARVLA=…` runs this in its environment."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import starVLA
import starvla_mixtures  # noqa: F401
from builders import data_file, edit_columns, writable_copy, write_lines
from omegaconf import OmegaConf
from printed import follow
from starVLA.dataloader.lerobot_datasets import get_vla_dataset

import retime_nb as rt
from retime_nb.trainers.launching import Launch
from retime_nb.trainers.starvla_launcher import StarVlaRun

CHECKOUT = Path(starVLA.__file__).parents[1]
ACT = CHECKOUT / "examples/realRobots/Realman/train_files/train_realman_act.yaml"
GROUPS = {"place": (0, 3), "turn": (3, 6), "gripper": (6, 7)}


@pytest.fixture
def data(tmp_path, demo):
    """Two days of one arm. Its gripper is 0 or 0.08, and its text changes in the middle."""
    for name, episodes in (("monday", [0, 1, 2]), ("tuesday", [3, 4])):
        source = rt.open_dataset(demo, episodes=episodes, cameras=["top"])
        root = rt.convert(source, tmp_path / name, "lerobot-v2.1", codec="h264").path
        for episode in rt.open_dataset(root):
            actions, half = episode.actions, np.arange(len(episode)) // 40 % 2
            actions[:, 6] = 0.08 * (actions[:, 6] > 0.5)
            actions[17, 3] += 2 * (episode.id == 1)  # past the clamp
            path = data_file(root, episode.id)
            edit_columns(path, action=lambda _, a=actions: a.tolist(), step=lambda _, h=half: 7 + h)
        tasks = [json.loads(line) for line in (root / "meta/tasks.jsonl").read_text().splitlines()]
        steps = [{"task_index": 7, "task": "reach"}, {"task_index": 8, "task": "carry"}]
        write_lines(root / "meta/tasks.jsonl", tasks + steps)
        groups = {name: {"start": start, "end": end} for name, (start, end) in GROUPS.items()}
        modality = {
            "state": groups,
            "action": groups | {"turn": groups["turn"] | {"absolute": False}},
        }
        modality["video"] = {"top": {"original_key": "observation.images.top"}}
        modality["annotation"] = {"step": {"original_key": "step"}}
        (root / "meta/modality.json").write_text(json.dumps(modality))
    return tmp_path


def config_of(data, mix, **more):
    settings = {"data_root_dir": str(data), "data_mix": mix, "per_device_batch_size": 4}
    settings |= {"num_workers": 0, "video_backend": "decord"} | more
    return OmegaConf.create({"datasets": {"vla_data": settings}, "trainer": {"max_train_steps": 9}})


def assert_samples_equal(run, cfg, count):
    theirs = get_vla_dataset(cfg.datasets.vla_data)
    draws = run.plan.draws(np.arange(3000))
    lengths = [{e.id: len(e) for e in dataset} for dataset in run.plan.datasets.opened]
    left = (
        np.array([lengths[d][e] for d, e in zip(draws.dataset, draws.episode, strict=True)])
        - draws.frame
    )
    edges = [np.flatnonzero(mask)[:4] for mask in (draws.frame == 0, left < 4, draws.frame == 15)]
    for number in [*range(count), *np.concatenate(edges).tolist()]:
        sample, single = run.loader.dataset[number], theirs.datasets[draws.dataset[number]]
        raw = single.get_step_data(int(draws.episode[number]), int(draws.frame[number]))
        wanted = single._pack_sample(single.transforms(raw))
        assert sample.keys() - wanted.keys() == {"draw", "dataset_index"}
        for key, value in wanted.items():
            if key in ("action", "state"):  # its statistics are summed in single precision
                assert sample[key].dtype == value.dtype
                np.testing.assert_allclose(sample[key], value, rtol=2e-3, atol=1e-4, err_msg=key)
            elif key == "image":
                assert np.abs(np.array(sample[key], int) - np.array(value)).max() <= 3
            else:
                assert sample[key] == value
    return theirs


@pytest.mark.parametrize(
    ("mix", "settings"),
    [
        ("test_arm", {}),
        ("test_pair", {"include_state": True, "balance_dataset_weights": False}),
        ("test_switch", {"include_state": True, "action_mode": "rel"}),
        ("test_arm", {"action_mode": "delta", "action_mode_apply_keys": ["place"]}),
    ],
)
def test_samples_and_statistics_equal_starvlas(data, mix, settings):
    run = StarVlaRun(Launch("starVLA"), cfg := config_of(data, mix, **settings))
    assert_samples_equal(run, cfg, 30).save_dataset_statistics(path := data / "theirs.json")
    ((tag, wanted),) = json.loads(path.read_text()).items()
    assert run.statistics[tag].keys() == wanted.keys()
    for key, theirs in wanted.items():
        ours = run.statistics[tag][key]
        if isinstance(theirs, dict):
            for name, values in theirs.items():
                np.testing.assert_allclose(ours[name], values, rtol=1e-4, atol=1e-6)
        else:
            assert ours == theirs


def test_samples_of_a_real_humanoid_equal_starvlas(real, tmp_path):
    writable_copy(real / "gr1_v20", tmp_path / "gr1")
    cfg = config_of(tmp_path, "test_gr1", include_state=True)
    launch = Launch("starVLA", {"datasets": [{"path": tmp_path / "gr1", "align": "time"}]})
    assert_samples_equal(StarVlaRun(launch, cfg), cfg, 6)


def test_a_threshold_that_flattens_a_gripper_is_reported(data):
    with pytest.warns(rt.RetimeWarning, match="runs from 0 to 0.08"):
        StarVlaRun(Launch("starVLA"), config_of(data, "test_switch"))


def test_augmentations_belong_to_the_draw_and_edits_hold(data):
    (edits := data / "e.yaml").write_text(
        "episodes: {0: {drop: true}, 1: {task: wave, cut: [0, 50]}}"
    )
    launch = Launch("starVLA", {"datasets": [{"path": data / "monday", "edits": edits}]})
    run = StarVlaRun(launch, config_of(data, "test_cropped"))
    samples, draws = run.loader.dataset, run.plan.draws(np.arange(200))
    assert {(e, samples[n]["lang"]) for n, e in enumerate(draws.episode[:40])} == {
        (1, "wave"), (2, "reach"), (2, "carry")
    }  # fmt: skip
    first = {}
    twins = next(
        (first[key], n)
        for n, key in enumerate(zip(draws.episode, draws.frame, strict=True))
        if first.setdefault(key, n) != n
    )
    once, again, twin = (samples[n]["image"][0].tobytes() for n in (twins[0], *twins))
    assert once == again != twin


@pytest.mark.parametrize("mix", ["test_pair", "test_cropped"])
def test_a_pack_changes_no_sample_and_spares_the_video(data, mix, monkeypatch):
    (edits := data / "e.yaml").write_text("episodes: {1: {cut: [0, 20], speed: [30, 80, 1.5]}}")
    config = {"datasets": [{"path": data / "monday", "edits": edits}]}
    cfg = config_of(data, mix, include_state=True)
    wanted = StarVlaRun(Launch("starVLA", config), cfg).loader.dataset.__getitems__(range(20))
    packed = StarVlaRun(Launch("starVLA", config, pack=data / "pack"), cfg).loader.dataset
    monkeypatch.delattr("retime_nb.dataset.footage.Footage.decode")
    for sample, from_video in zip(packed.__getitems__(range(20)), wanted, strict=True):
        assert sample.keys() == from_video.keys()
        assert all(np.array_equal(sample[key], value) for key, value in from_video.items())


def test_every_seed_is_evaluated_on_the_same_samples(data):
    batches = []
    for seed in (1, 2):
        cfg = config_of(data, "test_cropped")
        cfg.seed = seed
        run = StarVlaRun(Launch("starVLA", {"validation_fraction": 0.3}), cfg)
        batches.append([sample["image"][0].tobytes() for sample in run.evaluation_batch(step=5)])
    assert batches[0] == batches[1]
    with pytest.raises(rt.UsageError, match="no loss per sample"):
        StarVlaRun(Launch("starVLA", {"loss_weight_path": "scores"}), cfg)


def small_run(data, processes):
    """The variables, the launcher and the settings for a tiny ACT under DeepSpeed, on the CPU."""
    deepspeed = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}
    deepspeed |= {"zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7}}
    (path := data / "deepspeed.json").write_text(
        json.dumps(deepspeed | {"gradient_accumulation_steps": "auto"})
    )
    env = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(path)}
    env |= {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": str(2 // processes)}
    env |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "WANDB_MODE": "disabled"}
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher += [str(Path(__file__).with_name("watched_starvla.py"))]
    settings = {"data_root_dir": data, "data_mix": "test_arm", "action_mode": "abs"}
    settings |= {"per_device_batch_size": 2, "num_workers": 1}
    model = {"chunk_size": 8, "action_dim": 7, "state_dim": 7, "image_keys": "[top]"}
    model |= {"image_size": "[64,64]", "pretrained_backbone_weights": "null"}
    changes = ["run_root_dir=runs", "trainer.eval_interval=1", "trainer.save_interval=2"]
    changes += [f"datasets.vla_data.{key}={value}" for key, value in settings.items()]
    return env, launcher, changes + [f"framework.{key}={value}" for key, value in model.items()]


def train(data, *arguments, processes=1):
    """Run the launcher, and return it with the draws that the model got."""
    for path in data.glob("seen*.jsonl"):
        path.unlink()
    env, launcher, changes = small_run(data, processes)
    command = [*launcher, "starvla-train", *arguments, "--config_yaml", ACT]
    command += [f"--{change}" for change in changes]
    done = subprocess.run(command, cwd=data, env=os.environ | env, capture_output=True, text=True)
    ranks = [path.read_text().splitlines() for path in sorted(data.glob("seen*.jsonl"))]
    return done, [
        n for lines in zip(*ranks, strict=True) for line in lines for n in json.loads(line)
    ]


def test_train_stop_resume_and_serve(data, retime):
    from deployment.model_server.policy_norm_processor import PolicyNormProcessor

    (data / "e.yaml").write_text("episodes: {0: {drop: true}}")
    flags = ["--edits", "e.yaml", "--trainer.max_train_steps"]
    resume = ["--trainer.is_resume", "true"]
    done, trained_on = train(data, *flags, "2")
    assert done.returncode == 0, done.stderr
    assert trained_on == list(range(8)) and "through the edits" in done.stdout

    done, trained_on = train(data, *flags, "3", *resume, "--pack", "pack", processes=2)
    assert done.returncode == 0, done.stderr
    assert trained_on == list(range(8, 12)) and done.stderr.count("Packing the frames") == 1
    done, trained_on = train(data, *flags[2:], "4", *resume)
    assert not trained_on and "It had other edits" in done.stderr

    folder = data / "runs/realman_act"
    server = PolicyNormProcessor(folder / "checkpoints/steps_2_pytorch_model.pt")
    launch = Launch("starVLA", {"datasets": [{"path": data / "monday", "edits": data / "e.yaml"}]})
    run = StarVlaRun(launch, config_of(data, "test_arm"))
    traced = json.loads(retime("trace", folder / "retime_config.yaml", "--step", 1, "--json").out)
    grippers = set()
    for draw in traced["draws"]:
        episode, frame = rt.open_dataset(data / "monday").episode(draw["episode"]), draw["frame"]
        served = server.unapply_actions(run.loader.dataset[draw["draw"]]["action"])[0]
        np.testing.assert_allclose(served, episode.actions[frame, [3, 4, 5, 0, 1, 2, 6]], atol=5e-4)
        grippers.add(round(float(served[6]), 4))
    assert grippers == {0, 0.08}


def test_the_recipe_as_printed(data, monkeypatch):
    checkout = shutil.copytree(CHECKOUT, data / "checkout", ignore=shutil.ignore_patterns(".git"))
    env, launcher, changes = small_run(data, 1)
    config = OmegaConf.merge(OmegaConf.load(ACT), OmegaConf.from_dotlist(changes))
    OmegaConf.save(config, checkout / "small.yaml")
    for key, value in env.items():
        monkeypatch.setenv(key, value)
    monkeypatch.setenv("PYTHONPATH", str(checkout), prepend=os.pathsep)
    launch = f'small() {{ {shlex.join(launcher)} "${{@:2}}"; }}\n'
    variables = {
        "OWN": "monday",
        "OTHER": "tuesday",
        "OWN_ROBOT": "test_arm",
        "OTHER_ROBOT": "test_arm",
    }
    variables |= {"ROOT": data, "CONFIG": "small.yaml", "LAUNCH": "small", "STEPS": 2}
    said = follow("cotraining", checkout, train=True, before=launch, **variables)
    trained_on = [
        n for line in (checkout / "seen0.jsonl").read_text().splitlines() for n in json.loads(line)
    ]
    assert trained_on == list(range(16)) and "through the edits" in said and "tuesday" in said
