"""A user's program for the release: every public name, member, keyword, config key and command.

It runs in a copy of `stored/`. Do not adapt it to a change: if it fails, so do users' programs.
"""

import json
import os
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from matplotlib.figure import Figure
from omegaconf import OmegaConf
from released.scorer import reach

import retime_nb as rt

CAMERA = "observation.images.top"
LENGTHS = [20, 31, 25, 18, 22, 27]
SLURM = {"partition": "p", "account": "a", "time": "1:00:00", "gpus": 1, "cpus": 2, "memory": "8G"}
RUN = {"datasets": [{"path": "data/arm"}], "per_device_batch_size": 4, "num_workers": 0}


def without_slurm():
    return mock.patch.dict(os.environ, PATH=str(Path("no-programs").absolute()))


def read(path):
    return json.loads(Path(path).read_text())


def datasets():
    dataset = rt.open_dataset(
        path=Path("data/arm"),
        name="mine",
        align="index",
        action_keys=["action"],
        cameras="top",
        fps=10,
        split="train",
        episodes=[1, 2, 3],
        exclude_episodes=[3],
        state_keys="observation.state",
    )
    assert isinstance(dataset, rt.Dataset) and dataset.path == Path("data/arm").absolute()
    assert (dataset.name, dataset.fps, dataset.episode_ids, len(dataset)) == ("mine", 10, [1, 2], 2)
    assert (dataset.cameras, dataset.action_keys, dataset.findings) == ([CAMERA], ["action"], [])
    assert dataset.action_names == [f"action.{dim}" for dim in range(7)]
    assert (dataset.features["action"].dtype, dataset.features["action"].shape) == ("float32", (7,))
    assert [len(episode) for episode in dataset] == [31, 25]

    episode = dataset.episode(id=1)
    assert isinstance(episode, rt.Episode) and episode.dataset is dataset
    assert (episode.id, episode.task, episode["note"][0]) == (1, "push the café's door", "take 1")
    assert np.allclose(episode.timestamps, np.arange(31) / 10)
    assert episode.actions.shape == (31, 7) and (episode.actions == episode["action"]).all()
    frames = episode.frames(camera="top", rows=[5, 2], transform=lambda frame: frame[::2])
    assert frames.dtype == np.uint8 and np.array_equal(frames, episode[CAMERA][[5, 2], ::2])
    span = episode.video_span(camera="top")
    assert (span.path.name, span.start) == ("episode_000001.mp4", 0) and span.end > 3
    window = episode.window(
        frame=0, delta_timestamps={"action": [-0.1, 0.2]}, window_align="time", tolerance_s=0.01
    )
    assert (window["action"] == episode.actions[[0, 2]]).all()
    assert window["action_is_pad"].tolist() == [True, False]
    assert rt.open_dataset("data/droid/1.0.0").episode(1).metadata["file_path"] == "lab/success/1"


def errors():
    assert issubclass(rt.SynchronizationError, rt.DataError)
    assert issubclass(rt.DataError, rt.RetimeError) and issubclass(rt.UsageError, rt.RetimeError)
    assert issubclass(rt.UsageError, ValueError) and issubclass(rt.RetimeWarning, UserWarning)
    with pytest.raises(rt.SynchronizationError):
        rt.open_dataset("data/arm").episode(0).window(3, {"action": [0.05]}, "time", 0.01)
    with pytest.raises(rt.UsageError):
        rt.open_dataset("data/arm", cameras=["wrist"])
    with pytest.raises(rt.DataError):
        rt.open_cache("data")


def rotations():
    values = rt.euler_to_rotation_6d(angles=[[0, 0, 0], [0.1, -0.2, 0.3]])
    assert values[0].tolist() == [1, 0, 0, 0, 1, 0]
    assert np.allclose(rt.rotation_6d_to_euler(values=values)[1], [0.1, -0.2, 0.3])


def checking():
    assert rt.check(dataset="data/arm").ok
    Path("data/arm/data/chunk-000/episode_000002.parquet").write_bytes(b"broken")
    result = rt.check(rt.open_dataset("data/arm"))
    assert not result.ok and result.findings[0].severity == "error" and result.findings[0].message
    assert result.exclude_episodes == [suspect.episode for suspect in result.suspects]
    assert result.as_json().keys() >= {"name", "path", "findings", "suspects", "exclude_episodes"}
    assert result.as_json()["ok"] is False


def scoring():
    cache = rt.score(
        datasets=["data/arm", rt.open_dataset("data/packed")],
        output_dir=Path("cache"),
        method="frameskip",
        required_draws={"datasets": {"arm": [1, 2]}},
        visual_checkpoint=None,
        device="cpu",
        batch_size=2,
        ratio=0.4,
        min_keep=3,
        max_gap=4,
        vision=False,
        weights=(0.5, 0.1, 0.4),
        gripper_boost=3,
        visual_frames=4,
        precision="float32",
    )
    assert isinstance(cache, rt.ScoreCache) and cache.path == Path("cache").absolute()
    assert list(cache) == [("arm", 1), ("arm", 2)] and ("arm", 0) not in cache
    assert (cache.failures, cache.missing, cache.status()["done"]) == ([], [], 2)
    assert cache.status()["settings"]["gripper_boost"] == 3
    record = rt.open_cache(path="cache")["arm", 1]
    assert (record.dataset, record.episode, record.ratio, len(record)) == ("arm", 1, 0.4, 31)
    assert record.scores.shape == (31,) and {0, 30} <= set(record.protected_indices)
    assert np.diff(record.keep_indices).max() <= 4

    changes = {"weights": (1, 0, 0), "gripper_boost": 1, "min_keep": 20, "max_gap": None}
    pruned = rt.prune(cache=cache, output_dir="pruned", ratio=0.1, **changes)
    assert len(pruned["arm", 1].keep_indices) == 20
    assert isinstance(rt.summarize(cache=cache, keys=[("arm", 1)]).warnings, list)

    events = rt.score("data/arm", "events", method="events", gripper_dims=[6], action_type="auto")
    assert 16 in events["arm", 1].keep_indices  # the gripper closes
    assert len(rt.score("data/arm", "random", method="random", seed=1)) == 6
    custom = rt.score("data/arm", "own", method=reach)
    assert np.allclose(custom["arm", 0].scores, reach(rt.open_dataset("data/arm").episode(0)))


def pictures():
    dataset, cache = rt.open_dataset("data/arm"), rt.open_cache("caches/frameskip")
    record, plan = cache["arm", 1], rt.DrawPlan.from_config(RUN)
    axes = iter(Figure().subplots(4))
    for ax in (
        rt.plot_scores(record=record, ax=next(axes), episode=dataset.episode(1)),
        rt.plot_methods(records={"a": record, "b": cache["arm", 1]}, ax=next(axes)),
        rt.plot_actions(dataset=dataset, ax=next(axes), max_episodes=2),
        rt.plot_draws(plan=plan, steps=20, ax=next(axes), dataset="arm", episode=1),
    ):
        assert ax.has_data()
    assert rt.explore(dataset, cache, "caches/events").children
    assert rt.explore(dataset=dataset).children
    summary = rt.write_report(cache=cache, path="report.html", max_episodes=1)
    assert summary.warnings == rt.summarize(cache).warnings
    assert "data:image/" in Path("report.html").read_text()


def statistics():
    arm, packed = rt.open_dataset("data/arm"), rt.open_dataset("data/packed")
    actions = np.concatenate([episode.actions for episode in arm])
    stats = rt.compute_stats(dataset=arm, images="none", num_workers=1, work_dir=None)
    assert CAMERA not in stats and np.allclose(stats["action"]["mean"], actions.mean(0), atol=1e-6)
    assert np.allclose(stats.episodes[0]["action"]["max"], actions[:20].max(0))
    assert arm.path / "meta/stats.json" in rt.write_stats(stats=stats)
    assert np.allclose(read("data/arm/meta/stats.json")["action"]["min"], actions.min(0))

    normalizer = rt.Normalizer.from_stats(stats=stats["action"], mode="min_max")
    assert np.allclose(normalizer(actions).max(0), 1, atol=1e-5)
    assert np.allclose(normalizer.inverse(values=normalizer(actions)), actions, atol=1e-6)

    mixed = rt.mixture_stats(
        datasets=[arm, packed],
        weights=[1, 3],
        embodiments=["a", "a"],
        balance=False,
        images="none",
        num_workers=0,
    )
    other = np.concatenate([episode.actions for episode in packed])
    mean = (actions.mean(0) + 3 * other.mean(0)) / 4
    assert np.allclose(mixed["a"]["action"]["mean"], mean, atol=1e-6)


def converting():
    done = rt.convert(
        source="data/arm",
        target="small",
        to="lerobot-v2.1",
        rename={"note": "remark"},
        concat={"hand": ["action[0:3]", "action[6:7]"]},
        drop=["observation.state"],
        num_episodes=2,
        require_task=True,
        codec="h264",
        crf=20,
        gop=4,
        skip_bad=True,
        num_workers=1,
    )
    assert (done.path, done.finished) == (Path("small").absolute(), True)
    assert (done.episodes, done.frames, done.filtered, done.skipped) == (2, 51, 0, {})
    episode = rt.open_dataset("small").episode(1)
    assert (episode["hand"] == episode.actions[:, [0, 1, 2, 6]]).all()
    assert episode["remark"][0] == "take 1" and "observation.state" not in episode.dataset.features

    filters = {"filter_key": "lab", "except_key": "failure", "success_only": True}
    done = rt.convert("data/droid/1.0.0", "droid.zarr", "zarr", preset="droid", **filters)
    assert (done.episodes, done.filtered) == (1, 1)
    assert rt.open_dataset("droid.zarr").episode(0).actions.shape == (3, 10)


def training():
    entry = {"path": "data/arm", "name": "arm", "align": "auto", "action_keys": ["action"]}
    entry |= {"cameras": ["top"], "fps": 10, "split": "train", "episodes": "0-5"}
    entry |= {"exclude_episodes": [5], "state_keys": None, "weight": 2, "embodiment": "arm"}
    config = {
        "datasets": [entry],
        "seed": 5,
        "output_dir": "output",
        "validation_fraction": 0.4,
        "delta_timestamps": {"action": [0, 0.1], CAMERA: [-0.1, 0]},
        "window_align": "time",
        "tolerance_s": 0.02,
        "pad": False,
        "drop_n_last_frames": 1,
        "exclude_keys": ["note"],
        "image_size": [16, 24],
        "image_dtype": "uint8",
        "normalize": {"action": "mean_std"},
        "sample_format": "lerobot",
        "per_device_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "expected_world_size": 1,
        "max_steps": 100,
        "num_workers": 0,
        "prefetch_factor": 2,
        "balance_dataset_weights": False,
        "balance_trajectory_weights": False,
        "replacement": True,
        "traceable_sampling": False,
        "valid_anchor_manifest_path": "anchors.json",
        "valid_anchor_manifest_migration_path": None,
        "temporal_proposal_path": "caches/frameskip",
        "remap": "next",
        "warmup_steps": 2,
        "pruned_per_full": 3,
        "pack_path": None,
    }
    plan = rt.DrawPlan.from_config(config=OmegaConf.create(config), world_size=1)
    assert (plan.names, plan.global_batch) == (["arm"], 6)
    held, used = plan.validation_episodes["arm"], plan.required_episodes(steps=100)["arm"]
    assert held and sorted(held + used) == [0, 1, 2, 3, 4]
    assert sum(plan.left_out["arm"].values()) == 10  # the first and the last frame of each
    update, draws = plan.update(step=2), plan.draws(numbers=[12, 13, 14])
    assert update.number.tolist() == [[[12, 13, 14]], [[15, 16, 17]]]
    assert draws.pruned.all() and not draws.stayed.any() and not draws.dataset.any()
    assert (draws.base_frame == update.base_frame[0, 0]).all()

    packed = rt.pack(config=config, output_dir="pack", all_frames=True, lossless=True)
    assert (packed.path, packed.episodes, packed.missing) == (Path("pack").absolute(), 5, 0)
    assert packed.frames == sum(LENGTHS[:5]) - 5 and packed.bytes > 0
    assert rt.pack(config, "kept", quality=50).frames < packed.frames

    config["pack_path"] = "pack"
    loader = rt.build_dataloader(
        config=config, start_step=2, split="train", multiprocessing_context=None
    )
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert (loader.step, loader.plan.names) == (2, ["arm"])
    state = json.loads(json.dumps(loader.state_dict()))
    batch, *rest = islice(rt.cycle(loader=loader), 2 * len(loader))
    assert rest[-1]["draw"][-1] == 11 + 6 * len(loader) and loader.step == 2 + len(loader)
    assert batch["frame_index"].tolist() == draws.frame.tolist() and "note" not in batch
    assert batch[CAMERA].shape == (3, 2, 3, 16, 24) and batch[CAMERA].dtype == torch.uint8
    assert torch.equal(loader.dataset[12]["action"], batch["action"][0])
    actions = rt.open_dataset("data/arm").episode(int(draws.episode[0])).actions
    restored = loader.normalizers["arm"]["action"].inverse(batch["action"])
    assert np.allclose(restored[0, 0], actions[draws.frame[0]], atol=1e-6)
    loader.load_state_dict(state=state)
    assert next(iter(loader))["draw"].tolist() == [12, 13, 14]

    validation = rt.build_dataloader("output/retime_config.yaml", split="validation")
    assert {id for batch in validation for id in batch["episode_index"].tolist()} == set(held)
    assert validation.plan.names == list(validation.normalizers) == ["arm"]


def shards():
    half = {"shard_count": 2, "shard_index": 1}
    assert rt.convert("data/arm", "converted/unfinished", "lerobot-v3", **half).finished
    cache = rt.score("data/arm", "caches/half", vision=False, **half)
    assert (len(cache), len(cache.failures), cache.missing) == (5, 1, [])
    packed = rt.pack(RUN | {"image_size": 8}, "pack", **half)
    assert 0 < packed.missing == 6 - packed.episodes < 6


def slurm_without_a_cluster():
    arm, cluster = rt.open_dataset("data/arm"), {"shard_count": 2, "slurm": SLURM}
    for job in (
        lambda: rt.score(arm, "cache", **cluster),
        lambda: rt.pack(RUN, "pack", **cluster),
        lambda: rt.convert(arm, "new", "zarr", **cluster),
        lambda: rt.compute_stats(arm, work_dir="work", **cluster),
        lambda: rt.mixture_stats([arm], work_dir="work", **cluster),
    ):
        with without_slurm(), pytest.raises(rt.UsageError, match="sbatch"):
            job()


def looking(retime):
    assert retime("--version").out.split() == ["retime", rt.__version__]
    reading = "--name mine --align index --action-keys action --state-keys observation.state "
    reading += "--cameras top --fps 10 --split train --episodes 0,2-4 --exclude-episodes 3"
    facts = json.loads(retime(f"info data/arm --json {reading}").out)
    assert (facts["name"], facts["episodes"], facts["frames"]) == ("mine", 3, 67)
    assert (facts["fps"], facts["cameras"], facts["action_keys"]) == (10, [CAMERA], ["action"])
    assert json.loads(retime(f"check data/arm --json {reading}").out)["ok"]
    assert "arm" in retime("info data/arm").out
    retime("info data/arm --cameras wrist", status=2)
    retime("check data/nowhere", status=1)


def preparing_a_run(retime):
    Path("run.yaml").write_text(yaml.safe_dump(RUN | {"temporal_proposal_path": "cache"}))
    retime("plan run.yaml -o needed.json --steps 1 --world-size 1")
    assert read("needed.json")["datasets"] == read("required.json")["datasets"]
    cut = "--weights 0.5,0.1,0.4 --gripper-boost 3 --min-keep 3 --max-gap 4"
    retime(f"score --config run.yaml -o cache --no-vision --ratio 0.4 {cut} --device cpu")
    assert json.loads(retime("status cache --json").out)["done"] == 6
    retime(f"prune cache --output-dir half --ratio 0.5 {cut}")
    assert rt.open_cache("half")["arm", 0].ratio == 0.5
    retime("report half --output report.html --max-episodes 1")
    assert "data:image/" in Path("report.html").read_text()

    traced = json.loads(retime("trace run.yaml --step 3 --world-size 2 --json").out)
    frames = rt.DrawPlan.from_config("run.yaml", 2).update(3).frame
    assert [draw["frame"] for draw in traced["draws"]] == frames.ravel().tolist()
    retime("pack run.yaml -o pack --all-frames --quality 80")
    retime("pack run.yaml --output-dir exact --lossless")
    assert read("pack/retime_pack.json")["settings"]["quality"] == 80
    assert read("exact/retime_pack.json")["settings"]["quality"] is None


def measuring_and_converting(retime):
    stats = json.loads(retime("stats data/arm --json --all-frames --num-workers 1 --write").out)
    assert stats[CAMERA]["mean"] == read("data/arm/meta/stats.json")[CAMERA]["mean"]
    retime("stats data/arm data/packed --embodiment a --no-images --format starvla -o s.json")
    assert read("s.json")["a"]["num_trajectories"] == 8
    exported = json.loads(retime("stats --config plain.yaml --format openpi").out)
    assert np.allclose(exported["norm_stats"]["actions"]["q99"], stats["action"]["q99"])

    retime(
        "convert data/arm small --to lerobot-v3 --rename note=remark --concat hand=action[0:3] "
        "--drop observation.state --num-episodes 2 --require-task --codec h264 --crf 20 --gop 4 "
        "--skip-bad --num-workers 1"
    )
    assert [episode["hand"].shape for episode in rt.open_dataset("small")] == [(20, 3), (31, 3)]
    retime(
        "convert data/droid/1.0.0 droid.zarr --to zarr --preset droid --filter-key lab "
        "--except-key failure --success-only"
    )
    assert len(rt.open_dataset("droid.zarr")) == 1


def launching_without_a_cluster(retime):
    flags = " ".join(f"--{key} {value}" for key, value in SLURM.items())
    for job in (
        "score data/arm -o cache --method events --gripper-dims 6 --action-type position",
        "pack plain.yaml -o pack",
        "convert data/arm new --to zarr",
        "stats data/arm --work-dir work",
    ):
        with without_slurm():
            result = retime(f"{job} --shard-count 2 --launcher slurm {flags}", status=2)
        assert "sbatch" in result.err


def demo(retime):
    retime("demo -o demo --no-vision")
    assert len(rt.open_cache("demo/cache")) == len(rt.open_dataset("demo/pick_place")) == 6
    assert Path("demo/report.html").exists()


IN_PYTHON = [
    *[datasets, errors, rotations, checking, scoring, pictures, statistics, converting, training],
    *[shards, slurm_without_a_cluster],
]
IN_A_SHELL = [looking, preparing_a_run, measuring_and_converting, launching_without_a_cluster, demo]
