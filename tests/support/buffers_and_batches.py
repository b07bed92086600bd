"""A small zarr buffer, and short ways from a dataset to its copy or its first batch."""

import warnings

import numpy as np
import zarr
from builders import (
    actions_of,
    numbered,
)

import retime_nb as rt

ZARR_3 = not zarr.__version__.startswith("2.")


def frames_of(episode, length=6):
    """Numbered frames, with a red patch at the top."""
    frames = np.stack([numbered(100 * episode + row) for row in range(length)])
    frames[:, :4] = 220, 20, 20
    return frames


def converted(source, target, to="zarr", **options):
    """The copy, and all that the conversion warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", rt.RetimeWarning)
        done = rt.convert(source, target, to, **options)
    return rt.open_dataset(done.path), "\n".join(str(w.message) for w in caught)


def batch_of(path, size=8, **config):
    """The first draws as one batch; with a worker, the batch that it sends."""
    run = {"datasets": [path], "per_device_batch_size": 4, "num_workers": 0} | config
    loader = rt.build_dataloader(run)
    if run["num_workers"]:
        return next(iter(loader))
    return loader.dataset.collate(loader.dataset.__getitems__(range(size)))


def buffer(root, format=2, **extra):
    group = zarr.open_group(str(root), mode="w", **({"zarr_format": format} if ZARR_3 else {}))
    arrays = {"data/action": actions_of(0, 12), "data/top": frames_of(0, 12)}
    for key, values in (arrays | {"meta/episode_ends": np.array([6, 12])} | extra).items():
        create = getattr(group, "create_array", None) or group.create_dataset  # zarr 3, or 2
        chunks = (3, *values.shape[1:])
        create(key, shape=values.shape, chunks=chunks, dtype=values.dtype)[:] = values
    return root
