"""The `retime` command, noting which draws reach the `forward` of starVLA's ACT."""

import json
import os
from pathlib import Path

import starvla_mixtures  # noqa: F401
import torch
from starVLA.model.framework.VM4A import ACT

from retime_nb.cli.app import main

forward, config = ACT.ACT.forward, ACT.ACTConfig
SMALL = {"dim_model": 32, "dim_feedforward": 32, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}


def watched(self, examples):
    with Path(f"seen{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
        print(json.dumps([example["draw"] for example in examples]), file=file)
    return forward(self, examples)


torch.set_num_threads(1)
ACT.ACT.forward, ACT.ACTConfig = watched, lambda **given: config(**given, **SMALL)
main()
