"""A batch that a trainer keeps is not written to again."""

import gc
import os
from itertools import islice

import numpy as np
import psutil
import pytest
import torch

import retime_nb as rt
from retime_nb.loading import blocks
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


@pytest.mark.parametrize("most_kept", [3, 256])
def test_blocks_that_take_over_slots_arrive_and_go_with_their_loader(demo, monkeypatch, most_kept):
    config, key = {"datasets": [demo], "image_dtype": "uint8"}, "observation.images.top"
    config |= {"image_size": 8, "per_device_batch_size": 1}
    monkeypatch.setattr(blocks, "MOST_KEPT_BLOCKS", most_kept)
    expected = [
        batch[key] for batch in islice(rt.build_dataloader(config | {"num_workers": 0}), 90)
    ]

    def shared_files():
        gc.collect()
        return sum("/torch_" in mapped.path for mapped in psutil.Process().memory_maps())

    before = shared_files()
    loader = rt.build_dataloader(config | {"num_workers": 1})
    held = []  # every other batch, so that blocks are both used again and replaced
    for number, batch in enumerate(islice(loader, 90)):
        held.append(batch[key] if number % 2 else batch[key].clone())
    assert torch.equal(torch.stack(held), torch.stack(expected))
    del held, batch
    assert shared_files() - before == min(most_kept, blocks.MOST_SHARED_BLOCKS)
    del loader
    assert shared_files() == before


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
