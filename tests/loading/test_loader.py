"""Batches: their content, their order, and resuming them, in one process and in two."""

import gc
import json
import subprocess
import sys
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from builders import CAMERA, actions_of, data_file, edit_columns, make_dataset, shown

import retime_nb as rt
from retime_nb.files.registry import TRAINERS
from retime_nb.sampling.trainer import Trainer
from retime_nb.trainers.statistics import exported

LENGTHS = (20, 31, 25)
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    root = make_dataset(folder / "arm", LENGTHS, "v3.0")
    return {
        "datasets": [str(root)],
        "delta_timestamps": {"action": [0, 0.1, 0.2], CAMERA: [-0.2, 0]},
        "temporal_proposal_path": str(rt.score(root, folder / "cache", vision=False).path),
        "warmup_steps": 2,
        "per_device_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "image_dtype": "uint8",
        "num_workers": 0,
    }


def take(loader, count):
    return list(islice(rt.cycle(loader), count))


def numbers(batches):
    return [number for batch in batches for number in batch["draw"].tolist()]


@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, "fork"), (1, "spawn")])
def test_batches_hold_their_draws_over_epochs(run, workers, context):
    # Workers must inherit neither this open file nor the threads of PyAV's shared converter.
    rt.open_dataset(run["datasets"][0]).episode(0).frames(CAMERA, [3])
    av.VideoFrame(64, 64, "yuv420p").to_ndarray(format="rgb24")
    loader = rt.build_dataloader(run | {"num_workers": workers}, multiprocessing_context=context)
    assert isinstance(loader, torch.utils.data.DataLoader) and len(loader) == 76 // 8 * 2
    assert loader.persistent_workers == bool(workers)
    batches = [*loader, *loader]
    assert numbers(batches) == list(range(2 * 72))
    draws = rt.DrawPlan.from_config(run).draws(numbers(batches))
    for n, (id, frame) in enumerate(zip(draws.episode, draws.frame, strict=True)):
        sample = {key: values[n % 4] for key, values in batches[n // 4].items()}
        ahead = frame + np.arange(3)
        assert np.array_equal(
            sample["action"], actions_of(id, LENGTHS[id])[ahead.clip(0, LENGTHS[id] - 1)]
        )
        assert np.array_equal(sample["action_is_pad"], ahead >= LENGTHS[id])
        assert shown(sample[CAMERA].permute(0, 2, 3, 1)) == [
            1000 * id + max(frame - 2, 0),
            1000 * id + frame,
        ]
        assert (sample["index"], sample["task"]) == (sum(LENGTHS[:id]) + frame, "count")


def test_a_worker_inherits_no_decoder_to_collect(run):
    loader = rt.build_dataloader(run | {"num_workers": 1}, multiprocessing_context="fork")
    loader.worker_init_fn, loader.timeout = lambda _: gc.collect(), 30
    gc.disable()
    try:
        cycle = [av.open(str(next(Path(run["datasets"][0]).rglob("*.mp4"))))]
        cycle[0].streams.video[0].codec_context.thread_count = 2
        cycle[0].streams.video[0].codec_context.thread_type = "FRAME"
        assert list(cycle[0].decode(video=0))
        cycle.append(cycle)
        del cycle
        assert numbers(take(loader, 1)) == [0, 1, 2, 3]
    finally:
        gc.enable()


@pytest.mark.parametrize("stop", [1, 6, 18, 23])
def test_resuming_is_exact_whatever_was_prefetched(run, stop):
    loader = rt.build_dataloader(run | {"num_workers": 2})
    stream = rt.cycle(loader)
    assert numbers(islice(stream, stop)) == list(range(4 * stop))
    state, wanted = loader.state_dict(), list(range(4 * stop, 4 * stop + 80))
    assert numbers(islice(stream, 20)) == wanted
    loader.load_state_dict(state)  # into the running iterator
    assert numbers(islice(stream, 20)) == wanted

    other = rt.build_dataloader(
        run | {"per_device_batch_size": 8, "gradient_accumulation_steps": 1}
    )
    if stop % 2:
        with pytest.raises(rt.RetimeError, match="middle of an update"):
            other.load_state_dict(state)
    else:
        other.load_state_dict(state)
        assert other.step == stop // 2 and numbers(take(other, 10)) == wanted
        assert numbers(take(rt.build_dataloader(run, start_step=stop // 2), 20)) == wanted


def test_iterating_leaves_the_trainers_random_numbers_alone(run):
    loader, before = rt.build_dataloader(run), torch.get_rng_state()
    take(loader, 1)
    assert torch.equal(before, torch.get_rng_state())


def test_prefetching_past_max_steps_needs_no_scores(tmp_path):
    root = make_dataset(tmp_path / "arm", (5,) * 30, camera=None)
    run = {"datasets": [root], "per_device_batch_size": 2, "max_steps": 2}
    required = {"datasets": rt.DrawPlan.from_config(run).required_episodes(2)}
    cache = rt.score(root, tmp_path / "cache", vision=False, required_draws=required)
    assert numbers(take(rt.build_dataloader(run | {"temporal_proposal_path": cache.path}), 2)) == [
        0,
        1,
        2,
        3,
    ]


def test_validation_is_whole_unpruned_episodes_in_order(run, monkeypatch):
    run = run | {"validation_fraction": 0.3}
    training = rt.build_dataloader(run)
    (held,) = training.plan.validation_episodes["arm"]
    assert held not in training.plan.draws(np.arange(5000)).episode
    validation = rt.build_dataloader(run, split="validation")
    for _ in range(2):
        pairs = [
            p for b in validation for p in zip(b["episode_index"], b["frame_index"], strict=True)
        ]
        assert pairs == [(held, frame) for frame in range(LENGTHS[held])]

    frames = []
    monkeypatch.setenv("WORLD_SIZE", "9")  # more ranks than batches
    for rank in range(9):
        monkeypatch.setenv("RANK", str(rank))
        frames += [
            f for b in rt.build_dataloader(run, split="validation") for f in b["frame_index"]
        ]
    assert frames == list(range(LENGTHS[held]))


def test_epochs_and_refusals(run):
    assert len(rt.build_dataloader(run | {"traceable_sampling": False})) == 19
    for change, words in [
        ({"expected_world_size": 2}, "world size is 1"),
        ({"per_device_batch_size": 39}, "too few for one update"),
    ]:
        with pytest.raises(rt.UsageError, match=words):
            rt.build_dataloader(run | change)
    with pytest.raises(rt.UsageError, match="validation_fraction"):
        rt.build_dataloader(run, split="validation")


def test_a_runs_files_rebuild_its_batches(run, tmp_path, retime):
    batches = take(rt.build_dataloader(run | {"output_dir": tmp_path / "run ${x}"}), 8)
    config = tmp_path / "run ${x}/retime_config.yaml"
    traced = json.loads(retime("trace", config, "--step", 3, "--json").out)["draws"]
    assert [d["frame"] for d in traced] == [f for b in batches[6:] for f in b["frame_index"]]
    assert torch.equal(
        take(rt.build_dataloader(config, start_step=3), 1)[0][CAMERA], batches[6][CAMERA]
    )


def test_columns_that_only_some_datasets_have(tmp_path):
    roots = [make_dataset(tmp_path / name, (9,), camera=None) for name in "ab"]
    edit_columns(data_file(roots[0], 0), reward=lambda _: np.ones(9))
    for root in roots:
        edit_columns(data_file(root, 0), note=lambda _: ["fine"] * 9, blob=lambda _: [b"\x80"] * 9)
    with pytest.warns(rt.RetimeWarning, match="left out: reward"):
        (batch,) = rt.build_dataloader({"datasets": roots, "num_workers": 0})
    assert not {"reward", "blob"} & batch.keys() and batch["note"] == ["fine"] * 16


def test_a_loader_opens_each_dataset_once(tmp_path, monkeypatch):
    root = make_dataset(tmp_path / "arm")
    cache = rt.score(
        rt.open_dataset(root, action_keys="observation.state"), tmp_path / "scores", vision=False
    )
    reader_type = type(rt.open_dataset(root).reader)
    opened, open_reader = [], reader_type.__init__

    def noting(reader, *arguments, **options):
        opened.append(reader)
        open_reader(reader, *arguments, **options)

    monkeypatch.setattr(reader_type, "__init__", noting)
    run = {"datasets": [root], "temporal_proposal_path": cache.path, "output_dir": tmp_path / "run"}
    rt.build_dataloader(run | {"normalize": {"action": "min_max"}})
    assert len(opened) == 1


class Blind(Trainer):
    def columns(self, dataset, stored, windowed):
        return {"action": stored["action"]}

    def arrange(self, excerpt):
        return {"prompt": excerpt.tasks, "actions": excerpt.values["action"]}

    def statistics(self, embodiments):
        return {name: stats["action"]["max"].tolist() for name, stats in embodiments.items()}


def test_a_trainer_is_one_class_and_one_line(run, monkeypatch):
    monkeypatch.setitem(TRAINERS._addresses, "blind", f"{__name__}:Blind")
    run = run | {"delta_timestamps": {"action": [0, 0.1]}}
    (ours,), (usual,) = (
        take(rt.build_dataloader(run | {"sample_format": f}), 1) for f in ("Blind", "lerobot")
    )
    assert list(ours[0]) == ["prompt", "actions", "draw", "dataset_index"]
    assert np.array_equal([sample["actions"] for sample in ours], usual["action"])
    stats = rt.compute_stats(run["datasets"][0], images="none")
    assert exported({"arm": stats}, "blind") == {"arm": stats["action"]["max"].tolist()}


def test_a_column_named_state_does_not_lend_the_state_its_statistics(tmp_path):
    root = make_dataset(tmp_path / "arm", (16,), camera=None)
    edit_columns(data_file(root, 0), state=lambda _: (100 + actions_of(5, 16)).tolist())
    modes = dict.fromkeys(["observation.state", "state"], "min_max")
    (batch,) = rt.build_dataloader({"datasets": [root], "normalize": modes, "num_workers": 0})
    for key in modes:
        assert np.allclose([batch[key].amin(0), batch[key].amax(0)], [[-1], [1]], atol=1e-3)


def test_real_datasets_in_starvlas_format(real):
    gr1 = {"path": real / "gr1_v20", "embodiment": "gr1", "state_keys": ["state.neck"]}
    gr1["action_keys"] = ["action.right_hand", "action.left_arm"]
    run = {
        "datasets": [real / "cr5_v21", gr1],
        "delta_timestamps": {"action": [0, 0.1]},
        "num_workers": 0,
    }
    with pytest.raises(
        rt.UsageError, match=r"unequal shapes.*action is \(7,\) in cr5_v21, \(13,\)"
    ):
        rt.build_dataloader(run)
    loader = rt.build_dataloader(run | {"sample_format": "starvla"})
    (batch,) = take(loader, 1)
    assert {s["robot_tag"]: s["action"].shape for s in batch} == {
        "new_embodiment": (2, 7),
        "gr1": (2, 13),
    }
    sample = next(s for s in batch if s["robot_tag"] == "gr1")
    draw = loader.plan.draws(sample["draw"])
    episode = rt.open_dataset(real / "gr1_v20").episode(draw.episode.item())
    wanted = episode.actions[[draw.frame, draw.frame + 2]][:, [*range(29, 35), *range(7)]]
    assert (
        np.array_equal(sample["action"], wanted.astype(np.float16))
        and sample["lang"] == episode.task
    )
    assert sample["state"].shape == (1, 3) and [image.size for image in sample["image"]] == [
        (224, 224)
    ]


def test_cameras_come_in_the_configs_order(demo):
    def images(cameras):
        run = {"datasets": [{"path": demo, "cameras": cameras}], "sample_format": "starvla"}
        return [image.tobytes() for image in rt.build_dataloader(run).dataset[0]["image"]]

    assert images(["top", "front"]) == images(None)[::-1] != images(None)


@pytest.mark.parametrize(
    "name", ["cr5_v21", "cr5_v30", "gr1_v20", "franka_tables_v21", "rebot_v30", "so101_broken_v30"]
)
def test_every_real_dataset_gives_batches(real, name):
    loader = rt.build_dataloader(
        {"datasets": [real / name], "image_size": [48, 64], "num_workers": 0}
    )
    (batch,) = take(loader, 1)
    assert loader.plan.left_out == {name: {}} and batch["timestamp"].dtype == torch.float32
    for camera in rt.open_dataset(real / name).cameras:
        assert batch[camera].shape == (16, 3, 48, 64) and 0 < batch[camera].max() <= 1


@pytest.mark.parametrize("launcher", ["torch", "accelerate"])
def test_two_processes(run, tmp_path, launcher):
    def train(name, processes, *arguments):
        config = run | {"per_device_batch_size": 4 // processes, "num_workers": 1}
        (tmp_path / "run.yaml").write_text(
            json.dumps(config | {"output_dir": str(tmp_path / name)})
        )
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += [
            Path(__file__).parents[1] / "support/small_policy.py",
            launcher,
            tmp_path / "run.yaml",
        ]
        done = subprocess.run(
            [*command, tmp_path / name, *arguments], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        ranks = [torch.load(tmp_path / name / f"rank{r}.pt") for r in range(processes)]
        trained_on = [
            row
            for batches in zip(*(r["seen"] for r in ranks), strict=True)
            for b in batches
            for row in b
        ]
        return trained_on, ranks[0]["weights"]

    alone = take(rt.build_dataloader(run), 2 * 14)
    expected = [list(row) for b in alone for row in zip(b["draw"], b["index"], strict=True)]
    trained_on, weights = train("whole", 2)  # 14 updates, and a checkpoint after 5; an epoch has 9
    assert trained_on == expected
    assert "expected_world_size: 2" in (tmp_path / "whole/retime_config.yaml").read_text()

    trained_on, resumed = train("resumed", 2, tmp_path / "whole")
    assert trained_on == expected[5 * 8 :] and torch.equal(resumed, weights)
    trained_on, resumed = train("alone", 1, tmp_path / "whole")
    assert trained_on == expected[5 * 8 :] and torch.allclose(resumed, weights, atol=1e-5)
