"""Train a linear policy on the CPU: small_policy.py torch|accelerate CONFIG OUT [CHECKPOINT]."""

import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

import retime_nb as rt

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
launcher, config, out, *checkpoint = sys.argv[1:]
out = Path(out)
torch.manual_seed(0)
policy = model = torch.nn.Linear(7, 21)
optimizer = torch.optim.SGD(policy.parameters(), lr=0.1, momentum=0.9)
loader = rt.build_dataloader(config)  # before the process group, as many trainers do

if launcher == "accelerate":
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if checkpoint:
        accelerator.load_state(f"{checkpoint[0]}/state")
else:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    parts = {"policy": policy, "optimizer": optimizer, "loader": loader}
    for name, state in torch.load(f"{checkpoint[0]}/state").items() if checkpoint else ():
        parts[name].load_state_dict(state)

rank, seen, batches = int(os.environ["RANK"]), [], rt.cycle(loader)
for step in range(loader.step, 14):
    optimizer.zero_grad()
    for _ in range(2):
        batch = next(batches)
        seen.append(torch.stack([batch["draw"], batch["index"]], 1).tolist())
        error = model(batch["observation.state"]) - batch["action"].flatten(1)
        error.square().mean().backward()
    optimizer.step()
    if step == 4 and launcher == "accelerate":
        accelerator.save_state(str(out / "state"))
    elif step == 4 and rank == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, out / "state")

torch.save({"seen": seen, "weights": policy.weight.detach()}, out / f"rank{rank}.pt")
if torch.distributed.is_initialized():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
