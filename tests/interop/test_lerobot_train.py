"""`retime lerobot-train` beside the real LeRobot. `make interop` runs this with each release."""

import json
import os
import re
import shlex
import shutil
from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import watched_launcher
from builders import writable_copy
from printed import ARM_BAG_SETTINGS, follow
from robots import aloha_files
from safetensors.torch import load_file

import retime_nb as rt
from retime_nb.demo.bags import write_arm_bags

os.environ["HF_HUB_OFFLINE"] = "1"
TOP = "observation.images.top"
POLICY = [
    "--policy.type=diffusion", "--policy.device=cpu", "--policy.push_to_hub=false",
    "--policy.down_dims=[16,32]", "--policy.horizon=8", "--policy.n_action_steps=4",
    "--policy.use_separate_rgb_encoder_per_camera=false",
    "--policy.drop_n_last_frames=3", "--policy.pretrained_backbone_weights=null",
    "--dataset.repo_id=local/data", "--batch_size=2", "--num_workers=0", "--seed=11", "--steps=4",
    "--save_freq=2", "--output_dir=out", "--dataset.video_backend=pyav",
]  # fmt: skip
UNTRACKED = [] if version("lerobot") == "0.6.1" else ["--trackio.enable=false"]
POLICY += UNTRACKED
HELD_OUT = ["--dataset.eval_split=0.3", "--eval_steps=4", "--max_eval_samples=6"]


def train(folder, *arguments, config=None, processes=1, status=0):
    """Run the launcher in a new folder. The result has the batches that LeRobot's loop got."""
    folder.mkdir()
    if config:
        (folder / "run.yaml").write_text(json.dumps(config))
        arguments = ["run.yaml", *arguments]
    statuses = watched_launcher.run(folder, ["lerobot-train", *map(str, arguments)], processes)
    log = (folder / "log.txt").read_text()
    assert statuses == [status] * processes and "Traceback" not in log, log[-4000:]
    batches = [torch.load(path) for path in sorted(folder.glob("trained_*.pt"))]
    evaluated = [torch.load(path) for path in sorted(folder.glob("evaluated_*.pt"))]
    return SimpleNamespace(
        log=log,
        batches=batches,
        rows=[row for batch in batches for row in batch["index"].tolist()],
        evaluated=[row for batch in evaluated for row in batch["index"].tolist()],
        out=folder / "out",
    )


def checkpoint(run, step=2):
    return run.out / f"checkpoints/{step:06}/pretrained_model"


def resuming(run):
    return [
        f"--config_path={checkpoint(run)}/train_config.json",
        "--resume=true",
        "--output_dir=out",
    ]


def episodes_at(root, rows):
    ends = np.cumsum([len(episode) for episode in rt.open_dataset(root)])
    return set(np.searchsorted(ends, rows, side="right").tolist())


def assert_batches_equal(ours, theirs):
    assert len(ours) == len(theirs) > 0
    for our_batch, their_batch in zip(ours, theirs, strict=True):
        assert our_batch.keys() == their_batch.keys()
        for key, value in their_batch.items():
            if key == "task":
                assert list(our_batch[key]) == list(value)
            else:
                torch.testing.assert_close(our_batch[key], value, rtol=0, atol=0, msg=key)


def test_train_and_resume_from_a_pack(demo, tmp_path):
    """This is the one that CI runs. LeRobot's own loader gives the batches of the second run."""
    flags = [*POLICY, *HELD_OUT, f"--dataset.root={demo}", "--pack", tmp_path / "pack"]
    whole = train(tmp_path / "whole", *flags)
    resumed = train(tmp_path / "resumed", *resuming(whole))
    assert "Packing the frames of 6 episodes" in whole.log and "eval_loss" in resumed.log
    assert_batches_equal(whole.batches[2:], resumed.batches)

    plan = rt.DrawPlan.from_config(whole.out / "retime_config.yaml")
    (held_out,) = plan.validation_episodes.values()
    assert len(whole.evaluated) == 6 and whole.evaluated == resumed.evaluated
    assert episodes_at(demo, whole.evaluated) <= set(held_out)
    assert not episodes_at(demo, whole.rows) & set(held_out)


def test_two_ranks_train_on_our_draws_and_build_one_pack(demo, tmp_path):
    cache = rt.score(demo, tmp_path / "cache", vision=False)
    config = {"datasets": [str(demo)], "temporal_proposal_path": str(cache.path), "warmup_steps": 1}
    flags = [*POLICY, f"--dataset.root={demo}", "--dataset.episodes=[1,2,3]"]
    whole = train(tmp_path / "whole", *flags, config=config, processes=2)

    plan = rt.DrawPlan.from_config(whole.out / "retime_config.yaml")
    lengths = np.array([len(episode) for episode in rt.open_dataset(demo)])
    draws = plan.draws(np.arange(5000))
    assert whole.rows == ((lengths.cumsum() - lengths)[draws.episode] + draws.frame)[:16].tolist()
    assert (plan.stream.seed, plan.global_batch) == (11, 4) and draws.pruned[4:16].all()
    assert set(draws.episode) == {1, 2, 3}
    assert (lengths[draws.episode] - draws.frame).min() == 4
    weights = load_file(checkpoint(whole, 4) / "model.safetensors")
    assert all(tensor.isfinite().all() for tensor in weights.values())

    packed = [*resuming(whole), "--pack", tmp_path / "pack", "--num_workers=1"]
    resumed = train(tmp_path / "resumed", *packed, config=config, processes=2)
    assert resumed.log.count("Packing the frames") == 1
    assert_batches_equal(resumed.batches, whole.batches[4:])

    flags = [*resuming(whole), "--batch_size=1"]
    smaller = train(tmp_path / "smaller", *flags, config=config, processes=2, status=2)
    assert "global batch is 4" in smaller.log


def test_edits_hold_with_a_pack_that_they_have_made_stale(demo, tmp_path):
    edits = tmp_path / "edits.yaml"
    edits.write_text(
        "episodes: {1: {drop: true}, 2: {cut: [0, 30], speed: [30, 80, 1.7]}, 5: {cut: [0, 70]}}"
        "\ncameras: {3: {exchange: [top, front], shift: {top: 2}}}"
    )
    flags = [*POLICY, f"--dataset.root={demo}", "--dataset.episodes=[1,2,3]", "--edits", edits]
    whole = train(tmp_path / "whole", *flags)
    assert "through the edits in" in whole.log and episodes_at(demo, whole.rows) == {2, 3}

    saved = checkpoint(whole)
    loader = rt.build_dataloader(saved / "retime_config.yaml")
    for batch, wanted in zip(whole.batches, loader, strict=False):
        assert torch.equal(batch["action"], wanted["action"])
        assert torch.equal(batch[TOP], wanted[TOP])
    assert (saved / "retime_edits.yaml").read_text() == edits.read_text()
    assert json.loads((saved / "retime_run.json").read_text())["state"]["next_draw"] == 4
    stats = load_file(next(saved.glob("policy_preprocessor*normalizer*.safetensors")))
    edited = rt.compute_stats(rt.open_dataset(demo, edits=edits, episodes=[2, 3]), images="none")
    assert np.allclose(stats["action.mean"], edited["action"]["mean"])

    pack = rt.pack({"datasets": [demo]}, tmp_path / "pack", lossless=True).path
    resumed = train(tmp_path / "resumed", *resuming(whole), "--edits", edits, "--pack", pack)
    assert "Packing the frames of 2 episodes" in resumed.log
    assert_batches_equal(resumed.batches, whole.batches[2:])
    assert "It had other edits" in train(tmp_path / "forgotten", *resuming(whole), status=2).log


def test_augmentations_reach_training_from_a_pack_as_from_video(demo, tmp_path):
    flags = [*POLICY, *HELD_OUT, f"--dataset.root={demo}", "--dataset.image_transforms.enable=true"]
    theirs = train(tmp_path / "theirs", *flags)
    ours = train(tmp_path / "ours", *flags, "--pack", tmp_path / "pack")
    plain = train(tmp_path / "plain", *flags[:-1])
    assert_batches_equal(ours.batches, theirs.batches)
    assert not torch.equal(ours.batches[0][TOP], plain.batches[0][TOP])
    for name in ("theirs", "ours"):
        evaluated = [torch.load(tmp_path / run / "evaluated_000_0.pt") for run in (name, "plain")]
        assert_batches_equal(evaluated[:1], evaluated[1:])


def test_a_policy_of_smaller_images_resizes_them_on_the_robot(demo, tmp_path):
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies import make_pre_post_processors

    flags = [*POLICY, f"--dataset.root={demo}", "--image-size", "40x48"]
    whole = train(tmp_path / "whole", *flags, "--pack", tmp_path / "pack")
    resumed = train(tmp_path / "resumed", *resuming(whole))
    assert_batches_equal(resumed.batches, whole.batches[2:])

    saved = checkpoint(resumed, 4)
    assert "retime" not in (saved / "policy_preprocessor.json").read_text()
    policy = PreTrainedConfig.from_pretrained(saved)
    assert tuple(policy.input_features[TOP].shape) == (3, 40, 48)
    preprocessor, _ = make_pre_post_processors(policy, saved)
    batch = whole.batches[0]
    episode = rt.open_dataset(demo).episode(int(batch["episode_index"][0]))
    (recorded,) = episode.frames(TOP, [int(batch["frame_index"][0])])
    on_the_robot = preprocessor({TOP: torch.tensor(recorded).permute(2, 0, 1) / 255})[TOP]
    in_training = preprocessor({TOP: batch[TOP][0, -1] / 255})[TOP]
    assert on_the_robot.shape == (1, 3, 40, 48)
    assert (on_the_robot - in_training).abs().mean() < 2 / 255 / 0.22  # two levels, normalized

    other = train(tmp_path / "other", *resuming(whole), "--image-size", "64", status=2)
    assert "trained on images of 40 × 48" in other.log


def test_every_seed_is_evaluated_on_the_same_frames(demo, tmp_path):
    flags = [*POLICY, *HELD_OUT, f"--dataset.root={demo}"]
    one, other = (train(tmp_path / seed, *flags, f"--seed={seed}") for seed in "12")
    assert one.rows != other.rows and one.evaluated == other.evaluated != []


def test_a_run_on_lerobots_own_split_resumes_on_it(demo, tmp_path):
    flags = [
        *POLICY,
        *HELD_OUT,
        f"--dataset.root={demo}",
        "--max_eval_samples=20",
        "--eval_steps=8",
    ]
    assert watched_launcher.run(tmp_path, ["plain", *flags, "--steps=2"]) == [0]
    earlier = SimpleNamespace(out=tmp_path / "out")
    resumed = train(tmp_path / "resumed", *resuming(earlier), "--steps=8", "--save_freq=4")
    assert episodes_at(demo, resumed.evaluated) == {4, 5}
    assert not episodes_at(demo, resumed.rows) & {4, 5}

    shutil.copytree(checkpoint(resumed, 4).parent, checkpoint(resumed).parent)
    again = train(tmp_path / "again", *resuming(resumed))
    assert (again.rows, again.evaluated) == (resumed.rows[4:], resumed.evaluated)


def test_the_advice_on_older_recordings_works(real, tmp_path, retime, monkeypatch):
    root = writable_copy(real / "cr5_v21", tmp_path / "cr5")
    rt.curate(root, vision=False).save(tmp_path / "edits.yaml")
    flags = [*POLICY, "--edits", tmp_path / "edits.yaml", "--steps=1", "--image-size=64"]
    log = train(tmp_path / "refused", *flags, f"--dataset.root={root}", status=2).log
    command, copy = re.search(r"`retime (.*)`.* --dataset.root=(.*)\.$", log, re.M).groups()
    monkeypatch.chdir(tmp_path)
    assert retime(*shlex.split(command)).status == 0
    run = train(tmp_path / "run", *flags, f"--dataset.root={tmp_path / copy}")
    edited = rt.open_dataset(root, edits=tmp_path / "edits.yaml")
    assert f"{sum(len(episode) - 3 for episode in edited):,} frames in" in run.log


def test_a_pack_of_real_recordings_gives_lerobots_batches(real, tmp_path):
    source = rt.open_dataset(real / "cr5_v30", episodes=[0])
    root = rt.convert(source, tmp_path / "cr5", "lerobot-v3").path
    flags = [*POLICY, f"--dataset.root={root}", "--steps=2", "--policy.resize_shape=[48,64]"]
    ours = train(tmp_path / "ours", *flags, "--pack", tmp_path / "pack")
    assert_batches_equal(ours.batches, train(tmp_path / "theirs", *flags).batches)


def test_loss_weights_reach_the_loss(demo, tmp_path):
    def losses(name, weight):
        lines = ["episode_index,frame_index,weight"]
        for episode in rt.open_dataset(demo):
            lines += [f"{episode.id},{frame},{weight}" for frame in range(len(episode))]
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
        config = {"loss_weight_path": str(tmp_path / f"{name}.csv")}
        log = train(tmp_path / name, *flags, config=config).log
        return [float(loss) for loss in re.findall(r" loss:([\d.]+)", log)]

    flags = [*POLICY, f"--dataset.root={demo}", "--steps=2", "--log_freq=1"]
    assert losses("none", 0) == [0, 0] and min(losses("all", 1)) > 0
    config = {"loss_weight_path": str(tmp_path / "all.csv")}
    other = [*(flag for flag in flags if "--policy" not in flag), "--policy.push_to_hub=false"]
    refused = train(tmp_path / "vqbet", *other, "--policy.type=vqbet", config=config, status=2)
    assert "no loss per sample" in refused.log


def test_a_changed_hook_is_refused(retime, monkeypatch):
    from lerobot.scripts import lerobot_train as script

    class Sampler(script.EpisodeAwareSampler):
        def skip_batches(self, count):
            pass

    monkeypatch.setattr(script, "EpisodeAwareSampler", Sampler)
    monkeypatch.delattr(script, "save_checkpoint")
    done = retime("lerobot-train", *POLICY)
    assert done.status == 1 and "pip install" in done.err
    assert "has gained skip_batches" in done.err and "`save_checkpoint` is gone" in done.err


def test_a_remote_job_is_refused(demo, tmp_path):
    flags = [*POLICY, f"--dataset.root={demo}", "--job.target=a10g-small"]
    assert "without ReTime" in train(tmp_path / "run", *flags, status=2).log


def test_updates_follow_gradient_accumulation(demo, tmp_path):
    pytest.importorskip("lerobot.configs.accelerator", reason="LeRobot 0.6.1 does not accumulate")
    cache = rt.score(demo, tmp_path / "cache", vision=False)
    config = {"temporal_proposal_path": str(cache.path), "warmup_steps": 1}
    flags = [*POLICY, f"--dataset.root={demo}", "--accelerator.gradient_accumulation.steps=2"]
    run = train(tmp_path / "run", *flags, config=config)
    plan = rt.DrawPlan.from_config(run.out / "retime_config.yaml")
    draws, firsts = plan.draws(np.arange(8)), np.cumsum([0, *map(len, rt.open_dataset(demo))])
    assert run.rows == (firsts[draws.episode] + draws.frame).tolist()
    assert plan.max_steps == 2 and draws.pruned.tolist() == [False] * 4 + [True] * 4


def test_conflicts_are_refused(demo, tmp_path):
    config = {"datasets": [{"path": str(demo), "episodes": [0]}], "seed": 5}
    config |= {"per_device_batch_size": 9, "validation_fraction": 0.5}
    flags = [*POLICY, *HELD_OUT, f"--dataset.root={demo}"]
    run = train(tmp_path / "run", *flags, config=config, status=2)
    for words in ("seed is 5", "batch_size is 9", "episodes differ", "validation_fraction is 0.5"):
        assert words in run.log


@pytest.mark.parametrize("recipe", ["so101", "aloha", "bags"])
def test_a_recipe_as_printed(demo, tmp_path, recipe):
    small = "--policy.type=act --policy.device=cpu --batch_size=2 --num_workers=0"
    small += " --policy.pretrained_backbone_weights=null --policy.dim_feedforward=32"
    small = " ".join([small, *UNTRACKED])
    data = {"DATA": demo}
    if recipe == "aloha":
        data = {"DATA": aloha_files(tmp_path / "files")}
    if recipe == "bags":
        data = {"DATA": write_arm_bags(tmp_path / "bags", count=2), **ARM_BAG_SETTINGS}
    follow(recipe, tmp_path, train=True, POLICY=small, STEPS=2, **data)
    saved = sorted(path.name for path in tmp_path.glob("outputs/*/checkpoints/0*"))
    assert saved == (["000002", "000004"] if recipe == "so101" else ["000002"])
