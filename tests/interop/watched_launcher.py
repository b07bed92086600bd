"""The `retime` command, saving each batch that LeRobot's loop trains or evaluates on."""

import os
from itertools import count

import torch
from accelerate.data_loader import DataLoaderShard

from retime_nb.cli.app import main

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
iterate = DataLoaderShard.__iter__
numbers = {}  # by loader; the first to be read is that for training


def watched(loader):
    counter = numbers.setdefault(loader, count())
    purpose = "trained" if loader is next(iter(numbers)) else "evaluated"
    for batch in iterate(loader):
        torch.save(batch, f"{purpose}_{next(counter):03}_{os.environ.get('RANK', 0)}.pt")
        yield batch


DataLoaderShard.__iter__ = watched
if __name__ == "__main__":  # a spawned worker imports this file
    main()
