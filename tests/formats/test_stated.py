"""The frame rate and the kinds of action that files state."""

import json

import h5py
import numpy as np
import pytest
from builders import make_dataset
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.formats.controllers import input_limit, robosuite_kinds, stated_rate

POSE = {"type": "OSC_POSE", "control_delta": True}
TARGET = {"type": "OSC_POSE", "input_type": "absolute"}


def letters(dataset, key="actions"):
    """The first letter of each value's stated kind, or a dash."""
    kinds = dataset.reader.stated_kinds()
    width = dataset.features[key].shape[0]
    return "".join(kinds.get((key, index), "-")[0] for index in range(width))


def hdf5(path, env_args, width=7, **arrays):
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs["env_args"] = json.dumps(env_args)
        for key, values in ({"actions": np.full((6, width), 0.5)} | arrays).items():
            file[f"data/demo_0/{key}"] = values
    return path


def robomimic(path, controller=POSE, robots=("Panda",), rate=20, width=7, **arrays):
    env_kwargs = {"control_freq": rate, "robots": robots, "controller_configs": controller}
    return hdf5(path, {"env_name": "Lift", "env_kwargs": env_kwargs}, width, **arrays)


def composite(type="BASIC", **parts):
    return {"type": type, "body_parts": parts}


def test_the_rate_needs_no_flag_and_a_flag_overrules_it(tmp_path, retime):
    path = robomimic(tmp_path / "lift.hdf5")
    assert json.loads(retime("info", path, "--json").out)["fps"] == 20
    assert rt.open_dataset(path).episode(0).timestamps[1] == 0.05
    assert rt.open_dataset(rt.convert(path, tmp_path / "copy", "lerobot-v3").path).fps == 20
    assert rt.open_dataset(path, fps=10).fps == 10


@pytest.mark.parametrize(
    ("env_args", "rate"),
    [
        ({"sim_args": {"dt": 0.01, "decimation": 5}}, 20),
        ({"sim_args": {"dt": 1 / 120, "decimation": 4}}, 30),
        ({"sim_args": {"dt": 0.01}}, None),
        ({"sim_args": {"dt": 5e-324, "decimation": 1}}, None),
        ({"env_kwargs": {"control_freq": -20}}, None),
        ({"env_kwargs": None}, None),
        ([20], None),
    ],
)
def test_isaac_labs_rate_and_settings_without_one(env_args, rate, tmp_path):
    dataset = rt.open_dataset(hdf5(tmp_path / "a.hdf5", env_args))
    assert dataset.fps == rate and not dataset.reader.stated_kinds()


@pytest.mark.parametrize(
    ("controller", "robots", "expected"),
    [
        (POSE, "Panda", "ddddddg"),
        (POSE, None, "ddddddg"),
        (POSE, "Panda", "dddddd"),
        (POSE | {"control_delta": False}, ["Panda"], "ppppppg"),
        (POSE, ["Panda", "Panda"], "ddddddgddddddg"),
        (POSE, ["Baxter"], "ddddddgddddddg"),
        ([POSE, {"type": "JOINT_VELOCITY"}], ["Panda", "UR5e"], "ddddddgvvvvvvg"),
        ({"type": "JOINT_POSITION"}, ["Sawyer"], "dddddddg"),
        ({"type": "OSC_POSITION"}, ["Panda"], "dddg"),
        (composite(right=POSE, left=TARGET, torso={}), ["Panda"], "ddddddg"),
        (composite(right=TARGET | {"control_delta": True}), ["Panda"] * 2, "ppppppgppppppg"),
        (composite(left=TARGET, right=POSE), ["Baxter"], "ppppppddddddgg"),
        (composite(right=POSE | {"control_delta": False}), ["Panda"], "-------"),
        (composite("WHOLE_BODY_IK", right=POSE), ["Panda"], "-------"),
        (composite(right=POSE, base={}), ["PandaOmron"], "------------"),
        (POSE, ["Panda"], "--------"),
        ({"type": "OSC_POSITION", "impedance_mode": "variable_kp"}, ["Panda"], "----"),
        ({"type": "JOINT_TORQUE"}, ["Panda"], "--------"),
        ({"type": "JOINT_VELOCITY"}, ["MyArm"], "--------"),
    ],
)
def test_robosuites_controllers(controller, robots, expected, tmp_path):
    path = robomimic(tmp_path / "a.hdf5", controller, robots, width=len(expected))
    assert letters(rt.open_dataset(path)) == expected


def test_poses_are_not_taken_for_changes(tmp_path):
    poses = np.tile([0.1, 0, 0.9, 2.2, 2.2, 0, -1], (6, 1))
    beside = rt.open_dataset(robomimic(tmp_path / "both.hdf5", actions_abs=poses))
    assert (letters(beside), letters(beside, "actions_abs")) == ("ddddddg", "ppppppg")
    in_place = rt.open_dataset(robomimic(tmp_path / "abs.hdf5", actions=poses))
    assert letters(in_place) == "-------" and in_place.fps == 20

    key_presses = np.zeros((6, 7))
    key_presses[1:, 0] = 3.75
    assert (
        letters(rt.open_dataset(robomimic(tmp_path / "keys.hdf5", actions=key_presses)))[0] == "d"
    )


@pytest.mark.parametrize(("other_rate", "named"), [(10, "10 in b.hdf5"), (None, "none in b.hdf5")])
def test_files_that_disagree_get_no_rate(other_rate, named, tmp_path):
    robomimic(tmp_path / "a.hdf5")
    robomimic(tmp_path / "b.hdf5", rate=other_rate)
    dataset = rt.open_dataset(tmp_path)
    assert dataset.fps is None and named in dataset.findings[0].message
    with pytest.raises(rt.UsageError, match=f"20 in a.hdf5, {named}.*--fps"):
        dataset.require_fps()
    assert rt.open_dataset(tmp_path, fps=20).require_fps() == 20


def test_files_that_disagree_get_no_kind(tmp_path):
    robomimic(tmp_path / "a.hdf5")
    robomimic(tmp_path / "b.hdf5", composite(right=TARGET))
    dataset = rt.open_dataset(tmp_path)
    assert dataset.fps == 20 and letters(dataset) == "------g"
    assert "delta in a.hdf5, position in b.hdf5" in dataset.findings[0].message


def maniskill(folder, modes, width, env_kwargs=(), robot="cabinet"):
    with h5py.File(folder / "trajectory.h5", "w") as file:
        for id in range(len(modes)):
            file[f"traj_{id}/actions"] = np.zeros((6, width))
            file[f"traj_{id}/env_states/articulations/{robot}"] = np.zeros((7, 31))
    episodes = [{"episode_id": id, "control_mode": mode} for id, mode in enumerate(modes)]
    env_info = {"env_id": "PickCube-v1", "env_kwargs": dict(env_kwargs)}
    (folder / "trajectory.json").write_text(
        json.dumps({"env_info": env_info, "episodes": episodes})
    )
    return folder / "trajectory.h5"


@pytest.mark.parametrize(
    ("modes", "robot", "expected"),
    [
        (["pd_ee_delta_pose"], "cabinet", "ddddddg"),
        (["pd_ee_target_delta_pos"], "panda_stick", "ddd"),
        (["pd_joint_pos"] * 2, "panda", "pppppppg"),
        (["pd_joint_delta_pos"], "ant", "ddddddd-"),
        (["pd_joint_pos"], "fetch", "-------------"),
        (["pd_joint_pos_vel"], "panda", "---------------"),
        (["pd_joint_pos", "pd_joint_vel"], "panda", "--------"),
    ],
)
def test_maniskills_control_modes(modes, robot, expected, tmp_path):
    dataset = rt.open_dataset(maniskill(tmp_path, modes, len(expected), robot=robot))
    assert letters(dataset) == expected and dataset.fps is None


def test_maniskills_rate_and_a_damaged_json_file(tmp_path):
    path = maniskill(tmp_path, ["pd_ee_pose"], 7, {"sim_config": {"control_freq": 25}})
    assert rt.open_dataset(path).fps == 25
    path.with_suffix(".json").write_text("{")
    assert rt.open_dataset(path).fps is None


def test_gr00t_states_only_what_is_written(tmp_path):
    root = make_dataset(tmp_path / "robot", camera=None)
    action = {
        "eef": {"start": 0, "end": 2, "absolute": False},
        "waist": {"start": 1, "end": 3, "absolute": True},
        "neck": {"start": 3, "end": 4},
        "base_velocity": {"start": 4, "end": 5, "absolute": True},
        "too_wide": {"start": 5, "end": 8, "absolute": True},
        "gripper": {"start": 6, "end": 7, "absolute": False},
    }
    (root / "meta/modality.json").write_text(json.dumps({"action": action}))
    assert letters(rt.open_dataset(root), "action") == "d-p---g"


WORDS = st.sampled_from(
    [
        "robots",
        "controller_configs",
        "body_parts",
        "right",
        "type",
        "input_type",
        "input_max",
        "control_freq",
        "sim_args",
        "dt",
        "decimation",
        "OSC_POSE",
        "JOINT_VELOCITY",
        "Baxter",
        "absolute",
    ]
)
SETTINGS = st.recursive(
    st.none() | st.booleans() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
)


@given(SETTINGS, st.integers(0, 16))
def test_any_settings_state_all_values_or_none(settings, width):
    assert len(robosuite_kinds(settings, width)) in (0, width)
    assert stated_rate(settings) is None or 0 < stated_rate(settings) < np.inf
    assert input_limit(settings) is None or input_limit(settings) >= 0


def test_real_files(real):
    for name, expected in [("lift", "ddddddg"), ("wipe", "dddddd")]:
        dataset = rt.open_dataset(real / f"robosuite_hdf5/{name}.hdf5")
        assert letters(dataset) == expected and dataset.fps is None
    assert rt.open_dataset(real / "aloha_cube_human.hdf5").fps == 50
    assert not rt.open_dataset(real / "gr1_v20").reader.stated_kinds()
