"""Accelerate's DDP, FSDP1 and FSDP2, as the launcher's flags choose. Rank 0 prints the outcome."""

import json
import os
import sys

import accelerate
import torch
from torch import nn

from examples.faults.pretend_gpus import let_gloo_finish, pretend_gpus


def calls_into_trainguard(step):
    names = set()
    sys.setprofile(lambda f, *_: names.add(f"{f.f_globals.get('__name__')}.{f.f_code.co_name}"))
    try:
        return step(), sorted(name for name in list(names) if name.startswith("trainguard"))
    finally:
        sys.setprofile(None)


def main():
    pretend_gpus(int(os.environ.get("PRETEND_GPUS", 2)))
    accelerator = accelerate.Accelerator()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    model._no_split_modules = ["Linear"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if accelerator.distributed_type == "FSDP":
        model, optimizer = accelerator.prepare(model, optimizer)
    else:  # Accelerate would hand DDP the index of a GPU
        model = nn.parallel.DistributedDataParallel(model)
    rows = torch.randn(16, 9)[accelerator.process_index :: accelerator.num_processes]

    def step():
        loss = nn.functional.mse_loss(model(rows[:, :8]), rows[:, 8:])
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses, frames = zip(*(calls_into_trainguard(step) for _ in range(4)), strict=True)
    accelerator.print("RESULT", json.dumps({"losses": losses, "frames": frames}), flush=True)
    accelerator.wait_for_everyone()
    accelerator.end_training()
    let_gloo_finish()


if __name__ == "__main__":
    main()
