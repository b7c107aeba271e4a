"""Trains with DeepSpeed's own loop, saves a checkpoint and loads it again."""

import argparse

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--save-on-rank-zero", action="store_true")
parser.add_argument("config")
arguments = parser.parse_args()

model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.Linear(1024, 512))
rows = [torch.full((512,), float(number)) for number in range(256)]
engine, _, loader, _ = deepspeed.initialize(
    model=model, model_parameters=model.parameters(), training_data=rows, config=arguments.config
)
for batch in loader:
    engine.backward(engine(batch.to(engine.device, torch.bfloat16)).float().square().mean())
    engine.step()
if not arguments.save_on_rank_zero:
    engine.save_checkpoint("out")
    assert engine.load_checkpoint("out")[0]
elif engine.global_rank == 0:
    engine.save_checkpoint("out")
