"""Robots and mixtures of these tests, put into starVLA's registry as a user's would be."""

from starVLA.dataloader.gr00t_lerobot import registry
from starVLA.dataloader.gr00t_lerobot.datasets import ModalityConfig
from starVLA.dataloader.gr00t_lerobot.embodiment_tags import EmbodimentTag
from starVLA.dataloader.gr00t_lerobot.transform import state_action, video
from starVLA.dataloader.gr00t_lerobot.transform.base import ComposedModalityTransform


class Robot:
    embodiment_tag = EmbodimentTag.NEW_EMBODIMENT

    def __init__(self, modes, cameras, text, history=(0,), crop=False):
        self.modes, self.text, self.history, self.crop = modes, text, list(history), crop
        self.video_keys = [f"video.{camera}" for camera in cameras]
        self.action_keys = [f"action.{group}" for group in modes]
        self.state_keys = [f"state.{group}" for group in modes]

    def modality_config(self):
        parts = {
            "video": (self.video_keys, [0]),
            "state": (self.state_keys, self.history),
            "action": (self.action_keys, list(range(8))),
            "language": ([f"annotation.{self.text}"], [0]),
        }
        return {n: ModalityConfig(modality_keys=k, delta_indices=d) for n, (k, d) in parts.items()}

    def transform(self):
        steps = []
        if self.crop:
            kinds = (
                (video.VideoToTensor, {}),
                (video.VideoCrop, {"scale": 0.8}),
                (video.VideoToNumpy, {}),
            )
            steps += [kind(apply_to=self.video_keys, **more) for kind, more in kinds]
        for keys in (self.state_keys, self.action_keys):
            modes = {key: mode for key, mode in zip(keys, self.modes.values(), strict=True) if mode}
            steps.append(state_action.StateActionToTensor(apply_to=keys))
            steps.append(
                state_action.StateActionTransform(apply_to=keys, normalization_modes=modes)
            )
        return ComposedModalityTransform(transforms=steps)


def arm(gripper, **more):
    robot = Robot({"turn": "q99", "place": "mean_std", "gripper": gripper}, ["top"], "step", **more)
    for name in ("action", "state"):
        widths = {f"{name}.turn": 3, f"{name}.place": 3, f"{name}.gripper": 1}
        setattr(robot, f"{name}_key_dims", widths)
    return robot


GR1 = {"left_arm": "min_max", "right_hand": "q99", "waist": "q99", "right_arm": None}
registry.ROBOT_TYPE_CONFIG_MAP |= {
    "test_arm": arm("min_max"),
    "test_switch": arm("binary", history=(-2, 0)),
    "test_cropped": arm("min_max", crop=True),
    "test_gr1": Robot(GR1, ["ego_view"], "human.action.task_description"),
}
registry.DATASET_NAMED_MIXTURES |= {
    "test_arm": [("monday", 1.0, "test_arm")],
    "test_pair": [("monday", 1.0, "test_arm"), ("tuesday", 0.5, "test_arm")],
    "test_switch": [("monday", 1.0, "test_switch")],
    "test_cropped": [("monday", 1.0, "test_cropped")],
    "test_gr1": [("gr1", 1.0, "test_gr1")],
}
