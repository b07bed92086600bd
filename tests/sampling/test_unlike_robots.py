"""Mixtures of unlike robots, relative actions, and the way back to the robot."""

import json
import shutil

import numpy as np
import pytest
import torch
from builders import actions_of, numbered, snapshot
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.stats.subtracting import Relation

STATE, TOP, FRONT = "observation.state", "observation.images.top", "observation.images.front"
JOINTS = ("base", "shoulder", "elbow", "wrist_1", "wrist_2", "wrist_3", "gripper")
RELATIVE = {"action": STATE}
pytestmark = pytest.mark.filterwarnings("error::retime_nb.RetimeWarning")


def arm(path, names=JOINTS, order=slice(None), fps=10, camera=None, state=STATE, change=None):
    """Joint j lies near 10 j, and the state follows the action by one frame."""
    recordings, width = [], len(names)
    for id, length in enumerate((30, 41)):
        action = actions_of(id, length, width) + np.float32([*range(0, 10 * width - 10, 10), 0])
        if change:
            change(id, action)
        late = action[np.maximum(np.arange(length) - 1, 0)]
        frames = {camera: np.stack([numbered(1 + i) for i in range(length)])} if camera else {}
        columns = {"action": action[:, order], state: late[:, order]}
        recordings.append(EpisodeArrays("wave", columns, frames))
    layout = Layout(fps, names=dict.fromkeys(["action", state], names[order]))
    return write_lerobot_v3(path, recordings, layout)


def loader_of(*datasets, **keys):
    return rt.build_dataloader({"datasets": list(datasets), "num_workers": 0, **keys})


def recorded(loader, draw, steps):
    """The episode of a draw, its frame, and the rows of its chunk."""
    drawn = loader.plan.draws(int(draw))
    episode = loader.plan.datasets.opened[drawn.dataset].episode(drawn.episode.item())
    return episode, drawn.frame.item(), np.minimum(drawn.frame + np.array(steps), len(episode) - 1)


def chunks_of(root, steps, whole, arm=slice(0, 6)):
    """Relative chunks, one at a time: (chunks, steps, width)."""
    chunks = []
    for episode in rt.open_dataset(root):
        actions, states = episode.actions.astype(float), episode[STATE]
        for frame in range(len(episode) - (steps - 1) * whole):
            chunk = actions[np.minimum(frame + np.arange(steps), len(episode) - 1)]
            chunk[:, arm] -= states[frame, arm]
            chunks.append(chunk)
    return np.array(chunks)


def assert_statistics_of(rows, found):
    wanted = {"mean": rows.mean(0), "std": rows.std(0), "q01": np.quantile(rows, 0.01, axis=0)}
    for name, values in (wanted | {"q99": np.quantile(rows, 0.99, axis=0)}).items():
        np.testing.assert_allclose(found[name], values, rtol=1e-9, atol=1e-12, err_msg=name)


def test_unlike_robots_share_a_batch_and_each_gets_its_own_actions_back(tmp_path):
    small = arm(tmp_path / "small", JOINTS[3:], fps=30, camera=FRONT, state="joints")
    entries = [
        {"path": arm(tmp_path / "large", camera=TOP), "embodiment": "large"},
        {"path": small, "embodiment": "small", "rename": {"joints": STATE}},
    ]
    entries[1] |= {
        "action_type": "position",
        "delta_timestamps": {"action": [0, 1 / 30, 2 / 30]},
        "normalize": {"action[3:]": "none"},
    }
    run = {"delta_timestamps": {"action": [0, 0.1, 0.2], STATE: [-0.1, 0], TOP: [-0.1, 0]}}
    run |= {"normalize": {"action": "quantile", STATE: "mean_std"}, "relative": RELATIVE}
    run |= {"pad_to": {"action": 32, STATE: 32}, "output_dir": tmp_path / "run"}
    batch = next(iter(loader := loader_of(*entries, **run)))

    assert batch["action"].shape == (16, 3, 32) and batch[STATE].shape == (16, 2, 32)
    assert set(batch["dataset_index"].tolist()) == {0, 1} and batch["action"].abs().max() < 3
    for at, index in enumerate(batch["dataset_index"].tolist()):
        name, width, state = [("large", 7, STATE), ("small", 4, "joints")][index]
        assert batch["action_mask"][at].tolist() == [True] * width + [False] * (32 - width)
        assert not batch["action"][at, :, width:].any() and not batch[STATE][at, :, width:].any()
        for camera, has in ((TOP, index == 0), (FRONT, index == 1)):
            assert batch[f"{camera}_mask"][at] == batch[camera][at].any() == has
        assert index == 0 or batch[f"{TOP}_is_pad"][at].all()

        episode, frame, rows = recorded(loader, batch["draw"][at], [0, 1, 2])
        seen = {state: episode[state][[max(frame - [1, 3][index], 0), frame]]}
        transform = rt.open_transform(tmp_path / "run", name)
        assert np.allclose(transform(seen)[STATE], batch[STATE][at], atol=1e-6)
        for undone in (
            transform.inverse({key: batch[key][at] for key in ("action", STATE)}),
            transform.inverse({"action": batch["action"][at]}, seen),
        ):
            np.testing.assert_allclose(undone["action"], episode.actions[rows], atol=1e-4)
    with pytest.raises(rt.UsageError, match="Name one of large, small"):
        rt.open_transform(tmp_path / "run")


def test_the_advice_on_cameras_of_other_names_works(tmp_path):
    a, b = arm(tmp_path / "a", camera=TOP), arm(tmp_path / "b", camera=FRONT)
    with pytest.raises(rt.UsageError, match="one name with a dataset's `rename`"):
        loader_of(a, b)
    for rename in ({"front": "top"}, {FRONT: TOP}):
        entries, windows = [a, {"path": b, "rename": rename}], {TOP: [-0.1, 0]}
        batch = next(iter(loader_of(*entries, delta_timestamps=windows)))
        assert batch[TOP].shape[:2] == (16, 2) and not any(FRONT in key for key in batch)
    run = {"datasets": entries, "delta_timestamps": windows}
    pack = rt.pack(run, tmp_path / "pack", lossless=True).path
    packed = next(iter(loader_of(*entries, delta_timestamps=windows, pack_path=pack)))
    assert torch.equal(packed[TOP], batch[TOP])


def test_reversed_joints_are_matched_by_name(tmp_path):
    a, b = arm(tmp_path / "a"), arm(tmp_path / "b", order=slice(None, None, -1))
    alone, both = rt.compute_stats(a)["action"], [rt.open_dataset(a), rt.open_dataset(b)]
    for more in ({}, {"work_dir": tmp_path / "work"}):
        with pytest.warns(rt.RetimeWarning, match="in another order"):
            (pooled,) = rt.mixture_stats(both, **more).values()
        assert all(np.allclose(pooled["action"][name], alone[name]) for name in ("mean", "max"))
    with pytest.warns(rt.RetimeWarning, match="in another order"):
        loader = loader_of(a, b, normalize={"action[:6]": "min_max"}, relative=RELATIVE)
    samples = [loader.dataset[draw] for draw in range(4)]
    sample = next(sample for sample in samples if sample["dataset_index"])
    episode, frame, _ = recorded(loader, sample["draw"], [0])
    assert np.array_equal(sample[STATE], episode[STATE][frame, ::-1])
    undone = loader.transforms["b"].inverse(sample)
    np.testing.assert_allclose(undone["action"], episode.actions[frame], atol=1e-5)

    loader_of(a, {"path": b, "embodiment": "other"})
    with pytest.warns(rt.RetimeWarning, match="pooled by position"):
        loader_of(a, arm(tmp_path / "c", names=tuple("xyzabcg")))


def test_a_share_that_shrinks_and_a_range_that_means_two_things_are_reported(tmp_path):
    fast = {"path": arm(tmp_path / "fast", fps=30), "embodiment": "fast"}
    slow = {"path": arm(tmp_path / "slow", ("waist", *JOINTS), fps=5), "embodiment": "slow"}
    run = {"delta_timestamps": {"action": [0, 1 / 30, 0.1]}, "pad_to": {"action": 8, STATE: 8}}
    with pytest.raises(rt.UsageError, match=r"slow: .* its own delta_timestamps\.$"):
        loader_of(fast, slow, **run)
    with pytest.warns(rt.RetimeWarning) as caught:
        loader_of(fast, slow, **run, window_align="time")
    assert any("slow gets 2.7% of the draws" in str(w.message) for w in caught)
    slow["delta_timestamps"] = {"action": [0, 0.2, 0.4]}
    with pytest.warns(rt.RetimeWarning, match=r"gripper \(of 7 values\) in fast, wrist_3 \(of 8"):
        loader_of(fast, slow, **run, normalize={"action": "min_max", "action[6:7]": "none"})
    fast["normalize"] = {"action[6:7]": "none"}
    loader = loader_of(fast, slow, **run, normalize={"action": "min_max"})
    assert next(iter(loader))["action"].abs().max() <= 1.0001


def test_a_tiny_quantile_range_is_reported_and_can_be_clipped(tmp_path, retime):
    def glitch(id, action):
        action[:, 3] = np.random.default_rng(id).uniform(1.5686, 1.5696, len(action))
        action[20, 3] *= id != 1

    roots = [
        arm(tmp_path / "a", change=glitch),
        arm(tmp_path / "b", change=lambda _, a: glitch(0, a)),
    ]
    root = rt.convert(roots, tmp_path / "both", "lerobot-v3").path
    assert "action[3] lies between 1.5686" in retime("stats", root, "--format", "openpi").err
    run = {"normalize": {"action[:6]": "quantile"}, "per_device_batch_size": 142}
    with pytest.warns(rt.RetimeWarning, match=r"action\[3\].* to -3,\d\d\d\. Set `clip: 5`"):
        (free,) = loader_of(root, **run)
    (clipped,) = loader_of(root, **run, clip=5)
    assert free["action"].min() < -3000 and torch.equal(
        clipped["action"], free["action"].clip(-5, 5)
    )


@pytest.mark.parametrize(
    ("entry", "keys", "words"),
    [
        ({"rename": {"acton": "a"}}, {}, "Did you mean 'action'"),
        ({"rename": {STATE: "action"}}, {}, "two things would be called 'action'"),
        ({"rename": {"index": "row"}}, {}, "keeps its index"),
        ({"delta_timestamps": {"acton": [0]}}, {}, "Did you mean 'action'"),
        ({"normalize": {"acton": "min_max"}}, {}, "Did you mean 'action'"),
        ({}, {"pad_to": {"action": 6}}, "expected up to 6 values"),
        ({}, {"pad_to": {"acton": 32}}, "Did you mean 'action'"),
        ({}, {"relative": {"action": "state"}}, "state_keys"),
        ({}, {"relative": {"action": "action"}}, "not relative itself"),
        ({"action_type": "velocity"}, {"relative": RELATIVE}, "only velocities"),
        ({}, {"per_device_batch_size": 10**12, "traceable_sampling": False}, "limit of 16,777,216"),
    ],
)
def test_mistakes_are_refused(demo, entry, keys, words):
    with pytest.raises(rt.UsageError, match=words):
        loader_of({"path": demo, **entry}, **keys)


def test_one_embodiment_is_not_both_relative_and_absolute(demo):
    entries = demo, {"path": demo, "name": "other", "relative": {}}
    with pytest.raises(rt.UsageError, match="differ in which values are relative"):
        loader_of(*entries, relative=RELATIVE, normalize={"action": "min_max"})


@pytest.mark.parametrize("pad", [True, False])
def test_a_runs_relative_statistics_are_of_the_chunks_that_it_serves(tmp_path, pad):
    run = {"delta_timestamps": {"action": np.arange(8) / 10}, "relative": RELATIVE, "pad": pad}
    loader = loader_of(root := arm(tmp_path / "arm"), **run, output_dir=tmp_path / "run")
    served = np.concatenate([loader.dataset[n]["action"] for n in range(len(loader.dataset))])
    rows = chunks_of(root, 8, whole=not pad).reshape(-1, 7)
    np.testing.assert_allclose(np.sort(served, axis=0), np.sort(rows, axis=0), atol=1e-6)
    written = json.loads((tmp_path / "run/dataset_statistics.json").read_text())
    assert_statistics_of(rows, written["new_embodiment"]["action"])


def test_starvlas_lists_are_relative_and_padded_too(tmp_path):
    entry = {"path": arm(tmp_path / "arm"), "state_keys": STATE}
    run = {"delta_timestamps": {"action": [0, 0.1]}, "relative": RELATIVE, "pad_to": {STATE: 9}}
    loader = loader_of(entry, **run, normalize={"action[:6]": "min_max"}, sample_format="starvla")
    sample = loader.dataset[0]
    assert sample["state"].shape == (1, 9) and sample["state_mask"].sum() == 7
    episode, frame, rows = recorded(loader, 0, [0, 1])
    undone = loader.transforms["arm"].inverse(sample, {"state": episode[STATE][frame]})
    np.testing.assert_allclose(undone["action"], episode.actions[rows], atol=1e-4)


def test_relative_chunks_follow_a_new_clock(tmp_path):
    root = arm(tmp_path / "arm")
    (edits := tmp_path / "edits.yaml").write_text("episodes: {0: {speed: [0, 30, 1.5]}}")
    dataset = rt.open_dataset(root, edits=edits, episodes=[0])
    run = {"delta_timestamps": {"action": [0, 0.1, 0.2]}, "per_device_batch_size": 30}
    (plain,) = loader_of(dataset, **run)
    (relative,) = loader_of(dataset, **run, relative=RELATIVE, normalize={"action[:6]": "mean_std"})
    rows = (plain["action"] - plain[STATE][:, None])[..., :6].reshape(-1, 6).numpy()
    wanted = (rows - rows.mean(0)) / rows.std(0)
    np.testing.assert_allclose(relative["action"][..., :6].reshape(-1, 6), wanted, atol=2e-3)


def test_each_tool_gets_the_relative_statistics_that_it_would_compute(real, retime, tmp_path):
    def stats(root, *flags):
        return json.loads(retime("stats", root, "--no-images", *flags).out)

    root = arm(tmp_path / "arm")
    flags = "--relative", 8, "--format"
    padded, whole = (chunks_of(root, 8, whole).reshape(-1, 7) for whole in (False, True))
    assert_statistics_of(padded, stats(root, *flags, "openpi")["norm_stats"]["actions"])
    assert_statistics_of(whole, stats(root, *flags, "lerobot")["action"])
    assert_statistics_of(whole, rt.compute_stats(root, relative=8)["action"])
    run = {"datasets": [str(root)], "relative": RELATIVE}
    run["delta_timestamps"] = {"action": [step / 10 for step in range(8)]}
    (config := tmp_path / "run.yaml").write_text(json.dumps(run))
    assert_statistics_of(whole, stats(f"--config={config}", "--json")["action"])
    assert "no .jsonl" in retime("stats", root, "--relative", 8, "-o", tmp_path / "e.jsonl").err
    assert "as long as one chunk" in retime("stats", root, "--relative", 42).err

    groups = stats(real / "gr1_v20", *flags, "gr00t")
    assert "left_arm" in groups and "left_hand" not in groups
    arms = chunks_of(real / "gr1_v20", 8, whole=True, arm=slice(22, 29))[..., 22:29]
    assert_statistics_of(arms, groups["right_arm"])


@pytest.mark.parametrize("steps", [1, 20, 70])
def test_stored_relative_statistics_are_neither_stale_nor_replaced(demo, retime, tmp_path, steps):
    root = shutil.copytree(demo, tmp_path / "copy")
    assert retime("stats", root, "--no-images", "--write", "--relative", steps).status == 0
    before, kinds = snapshot(root), {finding.kind for finding in rt.check(root).findings}
    assert "relative_statistics" in kinds and not any("stale" in kind for kind in kinds)
    assert "stay as they are" in retime("stats", root, "--no-images", "--write").err
    assert snapshot(root) == before

    stored = json.loads((path := root / "meta/stats.json").read_text())
    stored["action"] = {name: (2 * np.array(row)).tolist() for name, row in stored[STATE].items()}
    path.write_text(json.dumps(stored))
    assert "stale_statistics" in {finding.kind for finding in rt.check(root).findings}
    assert "stay as they are" not in retime("stats", root, "--no-images", "--write").err
    assert not any("statistics" in finding.kind for finding in rt.check(root).findings)


def test_an_episode_without_weights_points_to_drop(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = {
        "dataset_name": ["arm"] * 2,
        "trajectory_id": [0, 1],
        "weights": [[0.0] * 30, [1.0] * 41],
    }
    pq.write_table(pa.table(rows), weights := tmp_path / "weights.parquet")
    with pytest.warns(rt.RetimeWarning, match="all their frames are drawn.*`drop`"):
        loader_of(arm(tmp_path / "arm"), temporal_proposal_path=weights)


@given(
    st.permutations(range(5)),
    st.sets(st.integers(0, 4)),
    st.integers(5, 9),
    st.booleans(),
    st.integers(0, 99),
)
def test_a_transform_has_an_exact_inverse(order, relative, width, as_tensor, seed):
    rng = np.random.default_rng(seed)
    positions = sorted(relative)
    normalizers = {k: rt.Normalizer(rng.normal(size=5), rng.uniform(0.1, 9, 5)) for k in ("a", "s")}
    transform = rt.Transform(
        {"joints": "s"},
        {key: list(order) for key in "as"},
        {"a": Relation("s", positions, positions[::-1])},
        {"s": 1},
        normalizers,
        dict.fromkeys("as", (5, width)),
    )
    values = {"a": rng.normal(size=(3, 4, 5)), "joints": rng.normal(size=(3, 2, 5))}
    if as_tensor:
        values = {key: torch.tensor(array) for key, array in values.items()}
    sample = transform(values)
    assert sample["a"].shape == (3, 4, width)
    for key, undone in transform.inverse(sample).items():
        np.testing.assert_allclose(undone, values[key], atol=1e-9)
