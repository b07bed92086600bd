"""Beside the real LeRobot. `make interop` runs this with each release."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from builders import (
    CAMERA,
    PACKED_DATA,
    edit_columns,
    make_dataset,
    played,
    recorded_frames,
    shown,
    writable_copy,
)
from safetensors.torch import load_file

import retime_nb as rt

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture
def cr5_on_the_grid(real, tmp_path):
    root = writable_copy(real / "cr5_v30", tmp_path / "cr5")
    stamps = np.concatenate([np.arange(len(episode)) / 10 for episode in rt.open_dataset(root)])
    edit_columns(root / PACKED_DATA, timestamp=lambda _: stamps.astype(np.float32))
    return root


@pytest.mark.parametrize("source", ["demo", "cr5_on_the_grid"])
@pytest.mark.parametrize("history", [None, [0], [-0.2, -0.1, 0]])
def test_samples_equal_lerobots(request, source, history):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    root = request.getfixturevalue(source)
    cameras = rt.open_dataset(root).cameras
    deltas = {"action": [step / 10 for step in range(40)]}
    deltas |= dict.fromkeys([cameras[0], "observation.state"], history) if history else {}
    theirs = LeRobotDataset("local/data", root=root, delta_timestamps=deltas)
    ours = rt.build_dataloader({"datasets": [root], "delta_timestamps": deltas}).dataset
    assert len(ours) == len(theirs)
    draws = ours.plan.draws(np.arange(len(ours)))
    padded = 0
    for number in [*range(30), *np.flatnonzero(draws.frame == 0)]:
        sample = ours[number]
        wanted = theirs[sample["index"].item()]
        assert sample.keys() - wanted.keys() == {"draw", "dataset_index"}
        assert sample["task"] == wanted.pop("task")
        for key, value in wanted.items():
            torch.testing.assert_close(
                sample[key], value, rtol=0, atol=0, msg=lambda m, k=key: f"{k}: {m}"
            )
        padded += sample["action_is_pad"].any()
    assert padded


DIFFUSION = [
    "--policy.type=diffusion", "--policy.device=cpu", "--policy.push_to_hub=false",
    "--policy.down_dims=[16,32]", "--policy.horizon=8", "--policy.n_action_steps=4",
    "--policy.drop_n_last_frames=3", "--policy.pretrained_backbone_weights=null",
    "--dataset.repo_id=local/data", "--batch_size=2", "--num_workers=0", "--steps=2",
]  # fmt: skip


@pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")
def test_relative_statistics_equal_lerobots_and_its_own_are_kept(demo, tmp_path):
    from lerobot.datasets import compute_stats
    from lerobot.datasets.dataset_tools import recompute_stats
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.processor.relative_action_processor import to_relative_actions

    root = writable_copy(demo, tmp_path / "copy")
    recompute_stats(LeRobotDataset("local/data", root=root), relative_action=True, chunk_size=20)
    theirs = json.loads((root / "meta/stats.json").read_text())["action"]
    ours = rt.compute_stats(root, images="none", relative=20)["action"]
    for name in ("min", "max", "mean", "std", "count"):
        assert np.allclose(ours[name], theirs[name], rtol=0, atol=1e-5), name
    rows = [
        (e.actions, e["observation.state"], np.full(len(e), e.id)) for e in rt.open_dataset(root)
    ]
    actions, states, ids = map(np.concatenate, zip(*rows, strict=True))
    starts, mask = compute_stats._get_valid_chunk_starts(ids, 20), np.float32([1] * 6 + [0])
    chunks = compute_stats._compute_relative_chunk_batch(starts, actions, states, 20, mask)
    # It takes its own quantiles of these chunks from a histogram.
    assert np.allclose([ours["q01"], ours["q99"]], np.quantile(chunks, [0.01, 0.99], 0), atol=1e-6)
    assert "relative_statistics" in {finding.kind for finding in rt.check(root).findings}
    rt.write_stats(rt.compute_stats(root, images="none"))
    assert json.loads((root / "meta/stats.json").read_text())["action"] == theirs

    run = {"datasets": [root], "delta_timestamps": {"action": [0, 0.1, 0.2]}, "num_workers": 0}
    plain, relative = (
        next(iter(rt.build_dataloader(run | {"relative": relation})))
        for relation in ({}, {"action": "observation.state"})
    )
    wanted = to_relative_actions(plain["action"], plain["observation.state"], [True] * 6)
    assert torch.equal(relative["action"], wanted)


def test_lerobot_reads_the_statistics_that_we_write(cr5_on_the_grid):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    stats = rt.compute_stats(cr5_on_the_grid)
    assert len(rt.write_stats(stats)) == 2
    theirs = LeRobotDataset("local/data", root=cr5_on_the_grid)
    assert theirs[700]["episode_index"] == 3 and theirs.meta.stats.keys() == stats.keys()
    for key, summary in stats.items():
        assert all(np.array_equal(theirs.meta.stats[key][name], summary[name]) for name in summary)


@pytest.fixture(scope="module")
def merged(real, tmp_path_factory):
    """Real AV1 recordings, cut on and off their keyframes, and merged."""
    folder = tmp_path_factory.mktemp("merged")
    curated = rt.curate(real / "cr5_v21")
    curated.save(folder / "curated.yaml")
    cuts = {1: {"cut": [[0, 31], [60, 91], [120, 150]], "task": "wave"}, 4: {"cut": [[0, 45]]}}
    (folder / "typed.json").write_text(json.dumps({"episodes": cuts}))
    sources = [
        rt.open_dataset(real / "cr5_v21", edits=folder / "curated.yaml", episodes=[0, 2, 3]),
        rt.open_dataset(real / "cr5_v30", edits=folder / "typed.json", episodes=[1, 4]),
    ]
    with pytest.warns(rt.RetimeWarning, match="ignores splits"):
        done = rt.convert(sources, folder / "clean", "lerobot-v3", validation_fraction=0.2)
    assert done.cameras["spliced"] >= 3 and "encoded" not in done.cameras
    return done.path


def assert_shows_recorded_frames(root, recordings, backend):
    """Every row, in a shuffled order, against the frame that the copy's record names."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    theirs = LeRobotDataset("local/clean", root=root, video_backend=backend)
    ours = [e for split in ("train", "val") for e in rt.open_dataset(root, split=split)]
    first = exact = 0
    for episode in ours:
        about, frames = episode.metadata, recorded_frames(episode)
        recorded = rt.open_dataset(recordings / about["source_dataset"]).episode(
            about["source_episode"]
        )
        pictures, actions = recorded.frames(CAMERA, frames), recorded.actions[frames]
        for row in np.random.default_rng(0).permutation(len(frames)).tolist():
            item = theirs[first + row]
            assert (item["episode_index"], item["frame_index"]) == (episode.id, row)
            assert np.array_equal(item["action"], actions[row]) and item["task"] == episode.task
            error = np.abs(item[CAMERA].numpy().transpose(1, 2, 0) * 255 - pictures[row]).mean()
            is_patch = row == 0 or frames[row] != frames[row - 1] + 1
            assert error < (2 if is_patch else 0.01), (episode.id, row, error)
            exact += error < 0.01
        first += len(frames)
    assert len(theirs) == first > exact


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_lerobot_reads_a_trimmed_and_merged_copy(real, merged, backend):
    assert_shows_recorded_frames(merged, real, backend)


@pytest.mark.parametrize(
    "codec", ["av1", "av1-long-gop", "h264-b-frames", "h264-open-gop", "mpeg4"]
)
@pytest.mark.filterwarnings("ignore:The videos of")
def test_lerobot_sees_the_kept_frames_and_edits_all_but_mpeg4(tmp_path, codec):
    from lerobot.datasets.dataset_tools import delete_episodes
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    source, edits = make_dataset(tmp_path / "in", (100, 100), codec=codec), tmp_path / "e.yaml"
    edits.write_text("episodes: {0: {cut: [[0, 33], [49, 72]]}, 1: {cut: [[25, 36]]}}")
    root = rt.convert(source, tmp_path / "out", "lerobot-v3", edits=edits).path
    kept = np.r_[33:49, 72:100, 1000:1025, 1036:1100]
    for backend in ("torchcodec", "pyav"):
        theirs = LeRobotDataset("local/clean", root=root, video_backend=backend)
        for rows in (np.arange(len(kept)), np.random.default_rng(0).permutation(len(kept))):
            frames = [theirs[int(row)][CAMERA].numpy().transpose(1, 2, 0) * 255 for row in rows]
            assert shown(frames) == kept[rows].tolist()
    with pytest.raises(ValueError, match="mpeg4") if codec == "mpeg4" else nullcontext():
        delete_episodes(theirs, [0], tmp_path / "fewer")
        first = len(rt.open_dataset(root).episode(0))
        assert played(tmp_path / "fewer") == kept[first:].tolist()


def test_lerobot_trains_on_a_trimmed_and_merged_copy(merged, tmp_path):
    episodes = rt.open_dataset(merged, split="train").episode_ids
    flags = [*DIFFUSION, f"--dataset.root={merged}", f"--dataset.episodes={episodes}"]
    command = [sys.executable, "-m", "lerobot.scripts.lerobot_train", *flags, "--output_dir=out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    weights = load_file(tmp_path / "out/checkpoints/000002/pretrained_model/model.safetensors")
    assert all(tensor.isfinite().all() for tensor in weights.values())
