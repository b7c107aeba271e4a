"""Trains one step through Accelerator on pretended GPUs, and says when it builds its model."""

import os
import sys

import accelerate
import torch

from examples.faults.pretend_gpus import let_gloo_finish
from tests.accelerate.programs.tiny_model import Net
from tests.support.fake_gpus import fake_gpus

fake_gpus(int(os.environ["LOCAL_WORLD_SIZE"]), accelerate_backend="gloo")
accelerator = accelerate.Accelerator()
print("BUILDING THE MODEL", file=sys.stderr, flush=True)
model = Net()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
accelerator.backward(model(torch.ones(2, 4)).sum())
optimizer.step()
accelerator.print("TRAINED", flush=True)
accelerator.wait_for_everyone()
accelerator.state.destroy_process_group()
let_gloo_finish()
