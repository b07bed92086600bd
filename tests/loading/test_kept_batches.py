"""A batch that a trainer keeps is not written to again."""

import os

import numpy as np
import pytest
import torch

import retime_nb as rt
from retime_nb.loading.blocks import SHARED, borrowed


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_what_a_trainer_keeps_of_a_batch_stays_as_it_was(demo, dtype):
    config, key = {"datasets": [demo], "image_dtype": dtype}, "observation.images.top"

    def kept(workers):  # a view of every third batch, while the others' blocks are used again
        loader = rt.build_dataloader(config | {"num_workers": workers, "per_device_batch_size": 2})
        batches = zip(range(45), loader, strict=False)
        views = (batch[key][1] for number, batch in batches if number % 3 == 0)
        return [view if workers else view.clone() for view in views]

    assert torch.equal(torch.stack(kept(2)), torch.stack(kept(0)))


def test_a_forked_process_neither_gives_back_nor_takes_its_parents_block():
    free, lent = SHARED.take(8), SHARED.take(8)
    borrowed(free, (8,), np.uint8)
    values = borrowed(lent, (8,), np.uint8)
    if not (child := os.fork()):
        del values
        SHARED.take(8)
        os._exit(0)
    os.waitpid(child, 0)
    assert (free[0], lent[0]) == (0, 1)
