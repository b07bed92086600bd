"""Simulated recordings whose pauses, grasps and kinds of action are known."""

import json
from dataclasses import dataclass

import h5py
import numpy as np
from builders import actions_of, numbered

from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3

FPS = 30
# Frames of each phase, whether the arm travels in it, and whether the gripper ends it closed.
SCRIPT = [(60, 0, 0), (45, 1, 0), (50, 0, 0), (60, 1, 0), (24, 0, 1), (70, 1, 1), (20, 0, 0)]
SCRIPT += [(45, 1, 0), (70, 0, 0)]
STARTS = np.cumsum([0, *(frames for frames, _, _ in SCRIPT)])
LEAD_IN, PAUSE, GRASP, TAIL = (range(STARTS[at], STARTS[at + 1]) for at in (0, 2, 4, 8))


@dataclass
class Take:
    action: np.ndarray  # the arm's values, then the gripper
    state: np.ndarray
    travelling: np.ndarray

    @property
    def matrix(self):
        return np.hstack([self.action, self.state])


def take(seed, kind="position", noise=1e-4, lag=2, width=5, steady=False):
    """One pick and place. With `steady`, each move has one constant speed."""
    rng, route = np.random.default_rng(seed), np.random.default_rng(0)
    steps, closed = [], []
    for frames, travels, grips in SCRIPT:
        way = route.uniform(0.4, 1, width) * route.choice([-1, 1], width) + rng.normal(
            0, 0.1, width
        )
        shape = np.ones(frames) if steady else np.sin(np.linspace(0, np.pi, frames + 2)[1:-1])
        steps.append(travels * way * (shape / shape.sum())[:, None])
        before = closed[-1][-1] if closed else 0
        closed.append(np.interp(range(frames), [6, 14], [before, grips]))
    steps, closed = np.vstack(steps), np.concatenate(closed)[:, None]
    places = 1.5 + steps.cumsum(axis=0) - steps
    arm = {"position": places + steps, "delta": steps, "velocity": steps * FPS}[kind]
    late = np.maximum(np.arange(len(places)) - lag, 0)
    state = np.hstack([places + rng.normal(0, noise, places.shape), 0.08 * (1 - closed)])[late]
    return Take(np.hstack([arm, closed]), state, steps.any(axis=1))


def at_times(recorded, times):
    """A take at other rows, which may lie between its own."""
    rows = np.arange(len(recorded.action))
    action, state = (
        np.column_stack([np.interp(times, rows, column) for column in values.T])
        for values in (recorded.action, recorded.state)
    )
    return Take(action, state, None)


def written(path, takes, names=(), cameras=None, task="pick and place", fps=FPS):
    """A LeRobot dataset. `cameras` has the frames of each take."""
    recordings = [
        EpisodeArrays(
            task,
            {
                "action": recorded.action.astype("f4"),
                "observation.state": recorded.state.astype("f4"),
            },
            {"observation.images.top": cameras[at]} if cameras else {},
        )
        for at, recorded in enumerate(takes)
    ]
    named = {"action": names, "observation.state": names} if names else {}
    return write_lerobot_v3(path, recordings, Layout(fps, names=named))


def aloha_files(folder, count=3):
    """Two arms, as ALOHA's recorder stores them."""
    folder.mkdir()
    for number in range(count):
        arms = [take(number + side, width=6) for side in (0, 100)]
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["action"] = np.hstack([arm.action for arm in arms]).astype("f4")
            file["observations/qpos"] = state = np.hstack([arm.state for arm in arms]).astype("f4")
            file["observations/qvel"] = np.gradient(state, axis=0) * 50
            frames = np.full((len(state), 64, 64, 3), 180, np.uint8)
            for frame, place in zip(frames, (10 * state[:, 0]).astype(int) % 50, strict=True):
                frame[20:40, place : place + 12] = 30
            file["observations/images/cam_high"] = frames
    return folder


def robomimic_file(path, observations=("robot0_eef_pos",), length=6):
    """Three episodes as robomimic stores them. Frame i of episode e shows 100 e + i."""
    with h5py.File(path, "w") as file:
        env_args = {"env_name": "Lift", "env_kwargs": {"control_freq": 20}}
        file.create_group("data").attrs["env_args"] = json.dumps(env_args)
        for id in range(3):
            demo = file.create_group(f"data/demo_{id}")
            demo["actions"] = actions_of(id, length)
            demo["states"] = actions_of(id + 5, length, 30)
            seen = {name: actions_of(id + len(name), length + 1, 3) for name in observations}
            seen["agentview_image"] = [numbered(100 * id + row) for row in range(length + 1)]
            for name, rows in seen.items():
                demo[f"obs/{name}"] = rows[:-1]
                demo[f"next_obs/{name}"] = rows[1:]
    return path
