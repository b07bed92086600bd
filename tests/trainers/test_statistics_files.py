"""A trainer's file of statistics describes what that trainer feeds, or is refused."""

import json

import numpy as np
import pytest
from builders import name_action, snapshot, writable_copy
from robots import Take, take, written

import retime_nb as rt

JOINTS = ["x", "y", "z", "roll", "pitch", "yaw", "gripper"]
RELATIVE = "--no-images", "--relative", 4, "--gripper-dims", 6


@pytest.fixture
def root(demo, tmp_path):
    return writable_copy(demo, tmp_path / "arm")


def mean_of_chunks(root, relative_dims, steps=4):
    chunks = []
    for episode in rt.open_dataset(root):
        for frame in range(len(episode) - steps + 1):
            chunk = episode.actions[frame : frame + steps].astype(float)
            chunk[:, relative_dims] -= episode["observation.state"][frame, relative_dims]
            chunks.append(chunk)
    return np.mean(chunks, axis=(0, 1))


def stored_mean(path):
    return json.loads(path.read_text())["action"]["mean"]


@pytest.mark.parametrize("names", [None, {"motors": list("abcdefg")}, list("abcdefg")])
def test_lerobot_makes_a_gripper_without_its_name_relative(root, retime, tmp_path, names):
    name_action(root, names)
    wanted = mean_of_chunks(root, list(range(7)))
    done = retime("stats", root, *RELATIVE, "-o", tmp_path / "stats.json")
    assert "action[6]" in done.err
    np.testing.assert_allclose(stored_mean(tmp_path / "stats.json"), wanted, atol=1e-9)
    with pytest.warns(rt.RetimeWarning, match="follow LeRobot"):
        rt.write_stats(
            rt.compute_stats(rt.open_dataset(root, gripper_dims=[6]), images="none", relative=4)
        )
    np.testing.assert_allclose(stored_mean(root / "meta/stats.json"), wanted, atol=1e-9)
    assert "relative_statistics" in {finding.kind for finding in rt.check(root).findings}


@pytest.mark.parametrize(
    ("words", "dims"),
    [("Y,grip", [0, 2, 3, 4]), ("['roll']", [0, 1, 2, 4, 5, 6]), ("[]", range(7))],
)
def test_a_policys_own_excluded_joints(root, retime, words, dims):
    name_action(root, JOINTS)
    done = retime("stats", root, *RELATIVE, "--write", "--relative-exclude-joints", words)
    assert done.status == 0 and "follow LeRobot" not in done.err
    wanted = mean_of_chunks(root, list(dims))
    np.testing.assert_allclose(stored_mean(root / "meta/stats.json"), wanted, atol=1e-9)


@pytest.mark.parametrize(
    "names", [{"motors": JOINTS}, [JOINTS], dict(zip(JOINTS, range(7), strict=True))]
)
def test_nested_names_that_lerobots_versions_read_differently_are_refused(root, retime, names):
    name_action(root, names)
    before = snapshot(root)
    assert "one plain list" in retime("stats", root, *RELATIVE, "--write").err
    assert snapshot(root) == before


@pytest.mark.parametrize("format", ["lerobot", "openpi"])
def test_a_state_in_another_order_is_refused_until_it_is_converted(tmp_path, retime, format):
    takes = [take(seed) for seed in range(3)]
    moved = [Take(each.action, np.roll(each.state, 1, axis=1), None) for each in takes]
    root = written(tmp_path / "arm", moved)
    flags = "--relative", 4, "--format", format, "--action-type", "position", "--gripper-dims", 5
    assert "by position" in retime("stats", root, *flags).err
    order = "observation.state=observation.state[1:6],observation.state[0:1]"
    assert (
        retime("convert", root, tmp_path / "copy", "--to", "lerobot-v3", "--concat", order).status
        == 0
    )
    assert retime("stats", tmp_path / "copy", *flags).status == 0


def test_flags_for_another_trainer_are_refused(demo, retime):
    for flags in (
        ["--format", "openpi", "--relative", 4, "--relative-exclude-joints", "hand"],
        ["--format", "lerobot", "--relative-exclude-joints", "hand"],
        ["--openpi-config", "custom"],
        ["--format", "openpi", "--openpi-config", "pi0_aloha"],
        ["--format", "openpi", "--openpi-config", "pi05_full_droid_finetune"],
        ["--format", "openpi", "--openpi-config", "aloha"],
    ):
        assert retime("stats", demo, "--no-images", *flags).status == 2


def test_openpi_needs_its_config_for_aloha(real, retime):
    def norm_stats(*flags):
        return json.loads(retime(*command, "--openpi-config", *flags).out)["norm_stats"]

    command = ["stats", real / "aloha_cube_human.hdf5", "--format", "openpi", "--episodes", "0-2"]
    command += ["--state-keys", "obs.qpos"]
    refusal = retime(*command)
    assert refusal.status == 2 and "pi0_aloha_sim" in refusal.err
    stored, adapted = norm_stats("custom"), norm_stats("pi0_aloha")
    assert adapted["state"]["q99"][1] == pytest.approx(-stored["state"]["q01"][1])
    assert adapted["state"]["mean"][0] == pytest.approx(stored["state"]["mean"][0])
    shorter = norm_stats("pi0_aloha", "--relative", 5)
    assert shorter["actions"]["std"][1] < adapted["actions"]["std"][1] / 2


def test_gr00t_finds_its_fingerprints(real, retime, tmp_path):
    """The hashes are those that GR00T's own functions gave for this dataset."""
    root = writable_copy(real / "gr1_v20", tmp_path / "gr1")
    assert retime("stats", root, "--format", "gr00t", "-o", tmp_path / "stats.json").status == 0
    content = json.loads((tmp_path / "stats.json").read_text())
    fingerprints = content.pop("__fingerprints__")
    declared = json.loads((root / "meta/info.json").read_text())["features"]
    floats = {key for key, feature in declared.items() if "float" in feature["dtype"]}
    assert content.keys() >= fingerprints.keys() == floats
    assert (
        fingerprints["action"]
        == "sha256:5f2b4bc779563f086a9b8db6f7609d54784c2b2400475fb38fdf0e587ed0b451"
    )
    groups = json.loads(retime("stats", root, "--format", "gr00t", "--relative", 16).out)
    assert (
        groups["__fingerprints__"]["left_arm"]
        == "sha256:c38a71917bd5a32ed69197c8e66f8de8baccc74e4dd4b2eaf8d9c3a4c73702cc"
    )

    (tmp_path / "stats.json").replace(root / "meta/stats.json")
    assert not any("statistics" in finding.kind for finding in rt.check(root).findings)
    other = writable_copy(root, tmp_path / "other")
    assert "one for each" in retime("stats", root, other, "--format", "gr00t", "--pool-anyway").err
