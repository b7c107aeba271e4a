"""Takes one step of ZeRO-1 on two CPU ranks, and saves it in the working directory."""

import multiprocessing
import os
import tempfile

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "torch_adam": True}},
    "zero_optimization": {"stage": 1},
}


def save(rank, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    engine, *_ = deepspeed.initialize(model=torch.nn.Linear(16, 16), config=CONFIG)
    engine.backward(engine(torch.randn(1, 16, dtype=torch.bfloat16)).square().mean())
    engine.step()
    engine.save_checkpoint("zero-checkpoint")


with tempfile.TemporaryDirectory() as folder:
    process = multiprocessing.get_context("fork").Process
    ranks = [process(target=save, args=(rank, f"{folder}/store")) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
raise SystemExit(any(each.exitcode for each in ranks))
