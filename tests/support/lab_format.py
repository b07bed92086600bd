"""A reader that uses every optional method that the manual lists, and only public names.

A lab's folder has a catalogue, which names each take's archive on another disk.
"""

import json
from pathlib import Path

import numpy as np

import retime_nb as rt


class LabReader(rt.Reader):
    format = "lab"
    expects = "catalogue/takes.json"
    fps = 10

    @classmethod
    def recognizes(cls, path):
        return (path / "takes.json").exists() or (path / "catalogue/takes.json").exists()

    @classmethod
    def locate(cls, path):
        root = path if (path / "takes.json").exists() else path / "catalogue"
        return root, "kitchen"

    @classmethod
    def for_split(cls, root, split):
        return cls(root, split)

    def __init__(self, root, split="train"):
        self.root = root
        takes = json.loads((root / "takes.json").read_text())
        self.takes = {take["id"]: take for take in takes if take["split"] == split}
        self.declared_lengths = dict.fromkeys(self.takes)
        self.features = {
            "action": rt.Feature("float32", (7,)),
            "top": rt.Feature("image", (64, 64, 3)),
        }

    def split(self, name):
        return [id for id, take in self.takes.items() if take["split"] == name]

    def table_path(self, episode):
        return Path(self.takes[episode]["file"])

    def stamp(self, episode, cameras):
        status = self.table_path(episode).stat()
        return [status.st_size, status.st_mtime_ns, list(cameras)]

    def _load(self, episode):
        try:
            with np.load(self.table_path(episode)) as arrays:
                return dict(arrays)
        except OSError as error:
            raise rt.DataError(f"{self.table_path(episode)} cannot be read.") from error

    def keys(self, episode):
        return list(self._load(episode))

    def length(self, episode):
        return len(self._load(episode)["action"])

    def column(self, episode, key):
        assert key != "top", "a reader with `images` is never asked for its camera as a column"
        return self._load(episode)[key]

    def images(self, episode, camera, rows):
        assert list(rows) == sorted(set(rows))
        frames = self._load(episode)[camera]
        return [frames[row] for row in rows]

    def tasks(self, episode):
        return [f"wipe {episode}"] * self.length(episode)

    def metadata(self, episode):
        return {"operator": "ana"}
