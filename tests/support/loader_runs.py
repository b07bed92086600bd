"""A small run, and a way to compare its batches."""

import itertools

import numpy as np
from builders import CAMERA, make_dataset

import retime_nb as rt


def scored_run(folder):
    """The config of a run on three short episodes, which are written and scored in `folder`."""
    root = make_dataset(folder / "numbers", (40, 31, 25))
    return {
        "datasets": [str(root)],
        "delta_timestamps": {CAMERA: [-0.3, 0], "action": [0, 0.1]},
        "temporal_proposal_path": str(rt.score(root, folder / "scores", vision=False).path),
        "image_size": [32, 48],
        "per_device_batch_size": 8,
        "num_workers": 0,
    }


def batches(config, count=7, **changes):
    return list(itertools.islice(rt.cycle(rt.build_dataloader(config | changes)), count))


def assert_same(first, second):
    for one, other in zip(first, second, strict=True):
        for a, b in zip(one, other, strict=True) if isinstance(one, list) else [(one, other)]:
            assert list(a) == list(b)
            for key in a:
                assert type(a[key]) is type(b[key]) and np.array_equal(a[key], b[key]), key
                assert getattr(a[key], "dtype", None) == getattr(b[key], "dtype", None)
