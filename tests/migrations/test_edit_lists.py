"""An edit list of version 1 keeps what it knew of its robot."""

import json

import numpy as np
import pytest
from robots import Take, take, written

import retime_nb as rt
from retime_nb.edits.described import robot_of


def version_1(path, action, **more):
    values = [
        {"name": f"action.{index}", "column": "action", "index": index, "scale": 0.8} | facts
        for index, facts in enumerate(action)
    ]
    robot = {"fps": 30, "action_keys": ["action"], "action": values} | more
    episodes = {"0": {"speed": [[0, 100, 2]]}}
    path.write_text(json.dumps({"format_version": 1, "robot": robot, "episodes": episodes}))
    return path


@pytest.fixture
def blind(tmp_path):
    actions = [take(n, "delta").action for n in range(2)]
    return written(tmp_path / "d", [Take(rows, np.zeros((len(rows), 1)), None) for rows in actions])


GRIPPER = {"part": "gripper", "group": 5}


@pytest.mark.parametrize("name", ["edits.json", "edits.yaml"])
def test_a_kind_that_was_settled_stays_settled_also_after_saving(blind, tmp_path, name):
    path = version_1(tmp_path / name, [{"kind": "delta"}] * 5 + [GRIPPER])
    for _ in range(2):
        robot = robot_of(rt.open_dataset(blind, edits=path))
        assert [value.kind for value in robot.action] == ["delta"] * 5 + ["position"]
        assert robot.commanded_grippers == [[5]]
        rt.open_edits(path).save(path)
    assert "action[0:5]" in path.read_text()


def test_a_kind_that_was_doubted_is_a_guess(blind, tmp_path):
    path = version_1(tmp_path / "edits.json", [{"kind": "rate"}] * 5 + [GRIPPER], is_sure=False)
    with pytest.raises(rt.UsageError, match="only a guess"):
        rt.open_dataset(blind, edits=path)


def test_a_gripper_that_was_taken_for_a_quaternion_is_found_again(tmp_path):
    dataset = written(tmp_path / "d", [take(n, "delta") for n in range(3)])
    mistaken = {"kind": "delta", "rotation": "quaternion", "group": 2}
    action = [{"kind": "delta"}] * 2 + [mistaken] * 4
    path = version_1(tmp_path / "edits.json", action, state_keys=["observation.state"])
    robot = robot_of(rt.open_dataset(dataset, edits=path))
    assert not any(value.rotation for value in robot.action) and robot.action[5].gripper
