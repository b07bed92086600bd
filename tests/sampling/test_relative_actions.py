"""Which values become relative and how, in the loader, in statistics and in a resumed run."""

import ast
import json
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from scipy.spatial.transform import Rotation

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3

STATE = "observation.state"
RELATIVE = {"action": STATE}
POSE = ("x", "y", "z", "roll", "pitch", "yaw", "gripper")
JOINTS = ("j0", "j1", "j2", "j3", "j4", "j5", "gripper")
STEPS, LENGTH, EPISODES = 10, 80, 4
pytestmark = pytest.mark.filterwarnings("error::retime_nb.RetimeWarning")


def swaying(seed=0):
    """The actions of some episodes, (episodes, frames, 7), with a gripper last."""
    rng = np.random.default_rng(seed)
    frames = np.arange(LENGTH)[:, None]
    shape = EPISODES, 1, 7
    actions = 0.8 * np.sin(frames * rng.uniform(0.04, 0.1, shape) + rng.uniform(0, 6, shape))
    actions[..., 6] = frames[:, 0] > LENGTH / 4
    return actions


def late(actions):
    """A state that follows by two frames."""
    return actions[:, np.maximum(np.arange(LENGTH) - 2, 0)]


def written(path, actions, states, names=None, state_names=None):
    recordings = [
        EpisodeArrays("sway", {"action": np.float32(action), STATE: np.float32(state)}, {})
        for action, state in zip(actions, states, strict=True)
    ]
    named = {"action": names, STATE: state_names or names}
    layout = Layout(30, names={key: names for key, names in named.items() if names})
    return write_lerobot_v3(path, recordings, layout)


def pointing_down(path, period=2 * np.pi, start=-0.5):
    """Roll sways by 0.08 rad around the end of its range."""
    actions = swaying()
    actions[..., 3:6] *= period / (2 * np.pi)
    actions[..., 3] = actions[..., 3] * 0.1 % period + start * period
    return written(path, actions, late(actions), POSE)


def with_lines(path, lines):
    """An entry of a config, with an edit list that says this of the robot."""
    edits = Path(f"{path}.yaml")
    edits.write_text(yaml.safe_dump({"robot": lines, "episodes": {}}))
    return {"path": path, "edits": edits}


def loader_of(dataset, **keys):
    run = {"datasets": [dataset], "num_workers": 0, "per_device_batch_size": EPISODES * LENGTH}
    run |= {"delta_timestamps": {"action": np.arange(STEPS) / 30}, "relative": RELATIVE}
    return rt.build_dataloader(run | keys)


def first_batch(dataset, **keys):
    return next(iter(loader_of(dataset, **keys)))


def relation_of(dataset, **keys):
    (transform,) = loader_of(dataset, **keys).transforms.values()
    return transform.relations["action"]


def advised(refusal):
    """The `relative` that a refusal gives."""
    return ast.literal_eval(re.search(r"relative: (\{.*?\})", str(refusal.value))[1])


# Angles and rotations


@pytest.mark.parametrize(("period", "start"), [(2 * np.pi, -0.5), (2 * np.pi, 0), (360, -0.5)])
def test_a_roll_that_wraps_stays_small_and_comes_back_as_recorded(tmp_path, period, start):
    root = pointing_down(tmp_path / "arm", period, start)
    recorded = first_batch(root, relative={})
    assert np.ptp(recorded["action"][..., 3].numpy()) > 0.99 * period
    assert first_batch(root)["action"][..., 3].abs().max() <= 0.16 * period / (2 * np.pi)

    batch = first_batch(root, normalize={"action": "quantile"}, output_dir=tmp_path / "run")
    assert batch["action"][..., 3].std() > 0.3
    undone = rt.open_transform(tmp_path / "run").inverse(batch)["action"]
    np.testing.assert_allclose(undone, recorded["action"], atol=1e-5 * period)


def test_a_joint_of_many_turns_keeps_its_count(tmp_path):
    actions = swaying()
    actions[..., 0] *= 12
    root = written(tmp_path / "arm", actions, late(actions), JOINTS)
    loader = loader_of(with_lines(root, {"action[0]": "position angle"}))
    batch = next(iter(loader))
    assert batch["action"][..., 0].max() > np.pi
    undone = loader.transforms["arm"].inverse(batch)["action"]
    np.testing.assert_allclose(undone, first_batch(root, relative={})["action"], atol=1e-5)


ROTATIONS = {
    "xyzw": (("qx", "qy", "qz", "qw"), lambda turns: turns.as_quat(canonical=True)),
    "wxyz": (("qw", "qx", "qy", "qz"), lambda turns: turns.as_quat(True)[:, [3, 0, 1, 2]]),
    "axis-angle": (("rotvec_x", "rotvec_y", "rotvec_z"), lambda turns: turns.as_rotvec()),
    "6d": (tuple("abcdef"), lambda turns: turns.as_matrix()[:, :2].reshape(-1, 6)),
}


def turning(path, form, is_named=True):
    """A hand that turns around pointing down. Gives a config's entry and the hand's rotations."""
    names, write = ROTATIONS[form]
    sway = swaying()
    turns = Rotation.from_rotvec(sway[..., 3:6].reshape(-1, 3) / 2) * Rotation.from_quat(
        [1, 0, 0, 0]
    )
    rotations = write(turns).reshape(EPISODES, LENGTH, -1)
    actions = np.concatenate([sway[..., :3], rotations, sway[..., 6:]], axis=-1)
    states = late(actions)
    if len(names) == 4:
        states[1::2, :, 3:7] *= -1
    names = ("x", "y", "z", *names, "gripper")
    root = written(path, actions, states, names if is_named else None)
    return {"path": root, "action_type": "position"}, turns


@pytest.mark.parametrize("form", list(ROTATIONS))
def test_rotations_are_composed_in_samples_statistics_and_the_stored_transform(tmp_path, form):
    root, turns = turning(tmp_path / "arm", form)
    batch = first_batch(root, output_dir=tmp_path / "run")
    starts = batch["episode_index"].numpy() * LENGTH
    frames = batch["frame_index"].numpy()
    steps = starts[:, None] + np.minimum(frames[:, None] + np.arange(STEPS), LENGTH - 1)
    anchors = np.repeat(starts + np.maximum(frames - 2, 0), STEPS)
    _, write = ROTATIONS[form]
    rows = batch["action"].flatten(0, 1).double().numpy()
    wanted = write(turns[steps.ravel()] * turns[anchors].inv())
    np.testing.assert_allclose(rows[:, 3:-1], wanted, atol=1e-5)

    stats = json.loads((tmp_path / "run/dataset_statistics.json").read_text())["new_embodiment"]
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(stats["action"][name], getattr(rows, name)(axis=0), atol=1e-6)
    recorded = first_batch(root, relative={})["action"]
    assert torch.equal(batch["action"][..., -1], recorded[..., -1])
    undone = rt.open_transform(tmp_path / "run").inverse(batch)["action"]
    np.testing.assert_allclose(undone, recorded, atol=1e-5)


def test_a_quaternion_without_names_is_paired_as_a_whole(tmp_path):
    root, _ = turning(tmp_path / "arm", "xyzw", is_named=False)
    entry = root | {"gripper_dims": [7]}
    assert relation_of(entry).pairs == {dim: dim for dim in range(7)}
    assert first_batch(entry)["action"][..., 3].min() > 0.9


@pytest.mark.parametrize("rotation", ["eef_quaternion", "eef_rotation"])
def test_a_real_hand_that_points_down_turns_little(real, rotation):
    entry = {"path": real / "franka_tables_v21", "action_type": "position", "cameras": []}
    for side in ("action", "state"):
        entry[f"{side}_keys"] = [f"{side}.eef_position", f"{side}.{rotation}"]
    run = {"delta_timestamps": {}, "per_device_batch_size": 256}
    recorded = first_batch(entry, **run, relative={})
    assert (recorded["action"] - recorded[STATE]).abs().max() > 1.8
    loader = loader_of(entry, **run)
    batch = next(iter(loader))
    assert batch["action"][:, -3:].abs().max() < 0.3
    (transform,) = loader.transforms.values()
    turns = [
        Rotation.from_euler("xyz", rows) if rows.shape[1] == 3 else Rotation.from_quat(rows)
        for rows in (transform.inverse(batch)["action"][:, 3:], recorded["action"][:, 3:])
    ]
    assert (turns[0] * turns[1].inv()).magnitude().max() < 1e-5


def test_values_that_are_not_the_stated_rotation_are_refused(tmp_path):
    root = written(tmp_path / "arm", swaying(), late(swaying()), JOINTS)
    with pytest.raises(rt.UsageError, match=r"would not give action\[0, 1, 2, 3\] back"):
        loader_of(
            with_lines(root, {"action[0:4]": "position quaternion"}),
            relative={"action[0:6]": f"{STATE}[0:6]"},
        )
    assert not relation_of(with_lines(root, {"action[0:4]": "position"})).turns


# Trainers' statistics


def test_a_trainers_statistics_are_plain_and_the_others_are_the_loaders(tmp_path, retime):
    root = pointing_down(tmp_path / "arm")
    served = first_batch(root, pad=False, traceable_sampling=False, per_device_batch_size=284)
    stats = rt.compute_stats(root, relative=STEPS)
    rows = served["action"].flatten(0, 1).double().numpy()
    np.testing.assert_allclose(stats["action"]["std"], rows.std(axis=0), atol=1e-6)
    printed = json.loads(retime("stats", root, "--relative", STEPS, "--json").out)
    assert printed["action"]["max"] == stats["action"]["max"].tolist()

    def plain(format):
        result = retime("stats", root, "--relative", STEPS, "--format", format)
        assert "In action[3] that jumps" in " ".join(result.err.split())
        return json.loads(result.out)

    assert plain("openpi")["norm_stats"]["actions"]["q99"][3] > 6
    assert plain("starvla")["new_embodiment"]["action"]["max"][3] > 6
    for_lerobot = plain("lerobot")["action"]
    assert for_lerobot["max"][3] > 6

    copy = shutil.copytree(root, tmp_path / "copy")
    assert retime("stats", copy, "--relative", STEPS, "--write").status == 0
    with pytest.warns(rt.RetimeWarning, match="LeRobot subtracts"):
        rt.write_stats(stats)
    for folder in (root, copy):
        assert json.loads((folder / "meta/stats.json").read_text())["action"] == for_lerobot

    groups = {"arm": {"start": 0, "end": 6}, "gripper": {"start": 6, "end": 7}}
    (root / "meta/modality.json").write_text(json.dumps({"state": groups, "action": groups}))
    assert plain("gr00t")["arm"]["max"][-1][3] > 6


# Which values, and their partners


def test_the_edit_lists_grippers_stay_absolute(tmp_path):
    root = written(tmp_path / "arm", swaying(), late(swaying()), JOINTS)
    entry = with_lines(root, {"action[2]": "gripper position"})
    assert relation_of(entry).action_dims == [0, 1, 3, 4, 5]


@pytest.mark.parametrize("kind", ["velocity", "delta", "switch", "other"])
def test_only_positions_are_relative(tmp_path, kind):
    root = written(tmp_path / "arm", swaying(), late(swaying()), JOINTS)
    assert relation_of(with_lines(root, {"action[0:2]": kind})).action_dims == [2, 3, 4, 5]


def test_guessed_grippers_are_refused_with_advice_that_settles_them(real, tmp_path):
    entry = {"path": real / "aloha_insertion_human.hdf5", "state_keys": "obs.qpos"}
    entry["episodes"] = ["0-7"]
    run = {"delta_timestamps": {}}
    with pytest.raises(rt.UsageError, match=r"(?s)only a guess.*--gripper-dims 6,13") as refusal:
        loader_of(entry, **run)
    lines = yaml.safe_load("\n".join(re.findall(r"^  (action.*)$", str(refusal.value), re.M)))
    for advice in (
        {"gripper_dims": [6, 13]},
        {"edits": with_lines(tmp_path / "a", lines)["edits"]},
    ):
        assert relation_of(entry | advice, **run).action_dims == [*range(6), *range(7, 13)]


def test_columns_without_a_description_need_named_parts(real):
    entry = {"path": real / "franka_tables_v21", "cameras": []}
    run = {"delta_timestamps": {}, "per_device_batch_size": 8}
    with pytest.raises(rt.UsageError, match="Name it in action_keys") as refusal:
        loader_of(entry, **run, relative={"action.joints": "state.joints"})
    for relative in (advised(refusal), {"action.joints[0:7]": "state.joints[0:7]"}):
        batch = first_batch(entry, **run, relative=relative)
        assert batch["action.joints"][:, 0].abs().max() < 0.1


def test_another_space_is_refused_until_the_user_pairs_it(tmp_path):
    root = written(tmp_path / "arm", swaying(), late(swaying(1)) * 2 + 1, POSE, JOINTS)
    for entry in (root, {"path": root, "action_type": "position"}):
        with pytest.raises(rt.UsageError, match="pair the values yourself") as refusal:
            loader_of(entry)
    assert advised(refusal) == {"action[0:6]": f"{STATE}[0:6]"}
    with pytest.warns(rt.RetimeWarning, match="do not follow"):
        assert relation_of(root, relative=advised(refusal)).action_dims == list(range(6))


@pytest.mark.parametrize("names", [JOINTS, None])
@pytest.mark.parametrize(("unit", "zero"), [(57.3, 0), (1 / 57.3, 0), (-1, 0), (1, 1)])
def test_a_partner_in_another_unit_or_from_another_zero_is_refused(tmp_path, names, unit, zero):
    states = late(swaying())
    states[..., 1] = states[..., 1] * unit + zero
    root = written(tmp_path / "arm", swaying(), states, names)
    with pytest.raises(rt.UsageError, match=r"action\[1\] cannot be made relative"):
        loader_of({"path": root, "gripper_dims": [6]})


@pytest.mark.parametrize("sag", [0.01, 1])
def test_without_names_the_partner_is_the_value_that_follows(tmp_path, sag):
    actions = swaying()
    actions[..., 2] = 0.4
    states = np.concatenate([swaying(1)[..., :3], late(actions)], axis=-1)
    states[..., 5] -= sag
    entry = {"path": written(tmp_path / "arm", actions, states), "gripper_dims": [6]}
    if sag < 0.1:
        assert relation_of(entry).pairs == {dim: dim + 3 for dim in range(6)}
    else:
        with pytest.raises(rt.UsageError, match=r"action\[2\] cannot be made relative"):
            loader_of(entry)


def test_large_units_do_not_vouch_for_small_ones(tmp_path):
    """Millimetres beside radians, where the state's last three values are something else."""
    actions = swaying() * [500, 500, 500, 1, 1, 1, 1]
    states = late(actions)
    states[..., 3:6] = swaying(1)[..., 3:6]
    root = written(tmp_path / "arm", actions, states)
    with pytest.raises(rt.UsageError, match=r"action\[3, 4, 5\] cannot be made relative"):
        loader_of({"path": root, "action_type": "position", "gripper_dims": [6]})


# Runs of version 1, which subtracted value by value


def as_version_1(folder, state):
    """Rewrite a plain run's files as a release wrote them, and return its state in that form."""
    config = yaml.safe_load((folder / "retime_config.yaml").read_text())
    del config["relative_rotations"]
    (folder / "retime_config.yaml").write_text(yaml.safe_dump(config))
    stored = json.loads((folder / "retime_transforms.json").read_text())
    relations = stored["datasets"]["arm"]["relations"]
    dims = relations["action"]["action_dims"]
    relations["action"] = {"state": STATE, "own": dims, "theirs": dims}
    (folder / "retime_transforms.json").write_text(json.dumps(stored | {"format_version": 1}))
    kept = "next_draw", "fingerprint", "proposal_episodes"
    return {"format_version": 1} | {key: state[key] for key in kept}


def test_a_released_run_goes_on_subtracting_or_is_refused(tmp_path):
    warnings.simplefilter("ignore", rt.RetimeWarning)  # of the jumps
    root = pointing_down(tmp_path / "arm")
    folder = tmp_path / "run"
    run = {"normalize": {"action": "quantile"}, "per_device_batch_size": 64}
    old = loader_of(root, **run, relative_rotations="subtracted", output_dir=folder)
    state = as_version_1(folder, old.state_dict())
    wanted = next(iter(old))["action"]
    still = {"action": np.zeros(7), STATE: np.full(7, 10.0)}
    assert rt.open_transform(folder).inverse(still)["action"][3] > 2 * np.pi

    before = (folder / "retime_transforms.json").read_bytes()
    with pytest.raises(rt.RetimeError, match="relative_rotations: subtracted"):
        loader_of(root, **run, relative_rotations="composed", output_dir=folder)
    assert (folder / "retime_transforms.json").read_bytes() == before
    with pytest.raises(rt.RetimeError, match="relative_rotations: subtracted") as refusal:
        loader_of(root, **run).load_state_dict(state)

    for resumed in (
        rt.build_dataloader(folder / "retime_config.yaml"),
        loader_of(root, **run, output_dir=folder),
        loader_of(root, **run, relative=advised(refusal), relative_rotations="subtracted"),
    ):
        resumed.load_state_dict(state)
        assert torch.equal(next(iter(resumed))["action"], wanted)


def test_a_released_run_whose_angles_never_wrap_resumes_anywhere(tmp_path):
    root = written(tmp_path / "arm", swaying(), late(swaying()), POSE)
    old = loader_of(root, relative_rotations="subtracted", output_dir=tmp_path / "run")
    state = as_version_1(tmp_path / "run", old.state_dict())
    resumed = loader_of(root)
    with pytest.warns(rt.RetimeWarning, match="does not say which values"):
        resumed.load_state_dict(state)
    assert resumed.transforms["arm"].relations["action"].angles
    assert torch.equal(next(iter(resumed))["action"], next(iter(old))["action"])


def test_a_run_is_not_resumed_with_other_grippers(tmp_path):
    root = written(tmp_path / "arm", swaying(), late(swaying()), JOINTS)
    state = json.loads(json.dumps(loader_of(root, output_dir=tmp_path / "run").state_dict()))
    corrected = {"path": root, "gripper_dims": [5, 6]}
    with pytest.raises(rt.RetimeError, match="name another `output_dir`"):
        loader_of(corrected, output_dir=tmp_path / "run")
    with pytest.raises(rt.RetimeError, match="other relative actions in arm") as refusal:
        loader_of(corrected).load_state_dict(state)
    resumed = loader_of(corrected | {"relative": advised(refusal)}, output_dir=tmp_path / "run")
    resumed.load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (('"format_version": 2', '"format_version": 3'), "upgrade"),
        (('"quaternion"', '"matrix"'), "damaged"),
        (('"format_version": 2', '"format_version": 1'), "damaged"),
    ],
)
def test_transforms_that_cannot_be_read_are_refused(tmp_path, change, words):
    root, _ = turning(tmp_path / "arm", "wxyz")
    loader_of(root, output_dir=tmp_path / "run")
    file = tmp_path / "run/retime_transforms.json"
    file.write_text(file.read_text().replace(*change))
    with pytest.raises(rt.DataError, match=words):
        rt.open_transform(file)
