"""The `retime` command, saving each batch that LeRobot's loop trains or evaluates on.

LeRobot takes longer to import than these runs take, so they are forked from one server.
"""

import multiprocessing
import os
import socket
import sys
from itertools import count

import torch

from retime_nb.cli.app import main

PRELOADED = [
    "lerobot.scripts.lerobot_train",
    "lerobot.policies.diffusion.modeling_diffusion",
    "retime_nb.trainers.lerobot_launcher",
]


def watch_loaders():
    from accelerate.data_loader import DataLoaderShard

    iterate = DataLoaderShard.__iter__
    numbers = {}  # by loader; the first to be read is that for training

    def watched(loader):
        counter = numbers.setdefault(loader, count())
        purpose = "trained" if loader is next(iter(numbers)) else "evaluated"
        for batch in iterate(loader):
            torch.save(batch, f"{purpose}_{next(counter):03}_{os.environ.get('RANK', 0)}.pt")
            yield batch

    DataLoaderShard.__iter__ = watched


def give_losses_by_sample():
    """LeRobot's policies that do so themselves are too large for a test."""
    from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy

    forward = DiffusionPolicy.forward

    def by_sample(policy, batch, reduction="mean"):
        loss, outputs = forward(policy, batch)
        return loss.expand(len(batch["action"])) if reduction == "none" else loss, outputs

    DiffusionPolicy.forward = by_sample


def run_rank(folder, arguments, variables):
    from lerobot.scripts import lerobot_train

    os.chdir(folder)
    os.environ.update(variables)
    os.dup2(os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    torch.set_num_threads(1)
    watch_loaders()
    give_losses_by_sample()
    if arguments[0] == "lerobot-train":
        main(arguments)
    else:
        sys.argv = arguments
        lerobot_train.main()


def run(folder, arguments, processes=1):
    """Each rank's exit status. The first argument is `lerobot-train`, or `plain` for LeRobot's."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    ranks = []
    for rank in range(processes):
        variables = {}
        if processes > 1:
            variables = address | {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(processes)}
            variables |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        ranks.append(context.Process(target=run_rank, args=(folder, arguments, variables)))
        ranks[-1].start()
    try:
        for process in ranks:
            process.join()
    finally:
        for process in ranks:
            process.kill()
    return [process.exitcode for process in ranks]
