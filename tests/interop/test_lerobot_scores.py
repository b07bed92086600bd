"""Scores to and from LeRobot 0.7, and the FrameSkip recipe in its trainer."""

import json
import os
import shutil

import numpy as np
import pytest
from printed import follow

import retime_nb as rt

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture
def theirs(demo, tmp_path):
    pytest.importorskip("lerobot.datasets.scores", reason="LeRobot has scores from 0.7 on")
    from lerobot.datasets import LeRobotDataset

    return LeRobotDataset("me/cubes", root=shutil.copytree(demo, tmp_path / "cubes"))


def test_lerobot_reads_our_scores(theirs, tmp_path, retime):
    from lerobot.datasets.scores import list_scores, load_episode_scores, load_scores
    from lerobot.rewards.scoring import load_signal_descriptors

    (edits := tmp_path / "edits.yaml").write_text("episodes: {1: {cut: [[0, 5], [25, 50]]}}")
    cache = rt.score(rt.open_dataset(theirs.root, edits=edits), tmp_path / "cache", vision=False)
    command = ["export-scores", theirs.root, cache.path, "--repo-id", "me/cubes", "--write"]
    assert retime(*command).status == 0

    assert list_scores(theirs) == ["frameskip"]
    assert len(load_scores(theirs, "frameskip", download=False)) == len(theirs) - 30
    assert set(load_signal_descriptors(theirs, "frameskip")) == {
        "frameskip.score",
        "frameskip.kept",
    }
    signals = load_episode_scores(theirs, "frameskip", 1, download=False)
    records = [cache["cubes", id] for id in (1, 1001)]
    kept = np.flatnonzero(signals["frameskip.kept"] == 1)
    assert kept.tolist() == [frame for record in records for frame in record.keep_indices]
    assert np.allclose(signals["frameskip.score"][50:], records[1].scores)
    assert np.isnan(signals["frameskip.score"][25:50]).all()


def test_we_read_lerobots_scores(theirs):
    from lerobot.datasets.scores import add_scores

    def signals(episode):
        frames = np.arange(theirs.meta.episodes[episode]["length"])
        return frames, {"mine.progress": 100.0 * episode + frames, "mine.success": frames > 9}

    add_scores(theirs, "mine", signals, info={})
    run = {"datasets": [theirs.root], "loss_weight_path": theirs.root / "scores/mine.parquet"}
    with pytest.raises(rt.UsageError, match="loss_weight_column"):
        rt.build_dataloader(run)
    run |= {"loss_weight_column": "mine.progress", "temporal_proposal_column": "mine.success"}
    run["temporal_proposal_path"] = run["loss_weight_path"]
    batch = next(iter(rt.build_dataloader(run)))
    assert (batch["loss_weight"] == 100 * batch["episode_index"] + batch["frame_index"]).all()
    assert batch["frame_index"].min() > 9


def test_the_frameskip_recipe_as_printed(demo, tmp_path):
    small = "--policy.type=act --policy.device=cpu --num_workers=0"
    small += " --policy.pretrained_backbone_weights=null --policy.dim_feedforward=32"
    settings = {"BATCH": 2, "STEPS": 2, "WARMUP": 1, "SHARDS": "--shard-count 2"}
    follow("frameskip", tmp_path, train=True, DATA=demo, POLICY=small, **settings)
    baseline, pruned = (
        json.loads((tmp_path / "outputs" / run / "retime_run.json").read_text())["state"]
        for run in ("baseline", "frameskip")
    )
    assert baseline["fingerprint"]["anchors"] == pruned["fingerprint"]["anchors"]
    assert pruned["fingerprint"]["proposal"][0] == "next"
    assert len(list(tmp_path.glob("outputs/*/checkpoints/000002"))) == 2
