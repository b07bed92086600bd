"""A format that ReTime does not know: a folder with a NumPy archive per episode."""

import numpy as np

from retime_nb.dataset.features import Feature
from retime_nb.dataset.reader import Reader


class NpzReader(Reader):
    format, expects, fps = "NPZ", "episode_*.npz", 10

    @classmethod
    def recognizes(cls, path):
        return any(path.glob("episode_*.npz"))

    def __init__(self, root):
        self.root = root
        self.files = {int(path.stem[8:]): path for path in root.glob("episode_*.npz")}
        self.declared_lengths = dict.fromkeys(sorted(self.files))
        self.features = {"action": Feature("float32", (7,)), "top": Feature("image", (64, 64, 3))}

    def column(self, episode, key):
        with np.load(self.files[episode]) as arrays:
            return arrays[key]
