"""Save what LeRobot reads from datasets. Arguments: pairs of a dataset and an .npz file."""

import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

for root, output in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    dataset = LeRobotDataset("local/converted", root=root)
    starts = np.flatnonzero([int(row) == 0 for row in dataset.hf_dataset["frame_index"]])
    rows = np.unique([*starts, *(starts - 1) % len(dataset), *range(0, len(dataset), 37)])
    items = [dataset[int(row)] for row in rows]
    values = {key: np.stack([np.asarray(item[key]) for item in items]) for key in items[0]}
    means = {f"mean/{key}": np.asarray(stats["mean"]) for key, stats in dataset.meta.stats.items()}
    np.savez(output, **values, **means)
