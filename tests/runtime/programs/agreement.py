"""Ranks that start a group, compare settings and sum a tensor."""

import os
import time

import torch
import torch.distributed as dist

from trainguard.live import must_agree, unanimous
from trainguard.runtime.ranks import exchange


def compare(groups=1):
    results = []
    for index in range(groups):
        os.environ["MASTER_PORT"] = os.environ.get(f"PORT_{index}", os.environ["MASTER_PORT"])
        dist.init_process_group("gloo")
        time.sleep(float(os.environ.get("LATE_BY", 0)))
        batch = os.environ.get(f"BATCH_{index}", os.environ.get("BATCH", 4))
        if os.environ.get("TRAINGUARD") != "off":
            must_agree("config", {"micro_batch": batch, "wandb.api_key": os.environ["RANK"]})
        total = torch.ones(1)
        dist.all_reduce(total)
        dist.destroy_process_group()
        results.append(total.item())
    return results


def accelerate_job():
    import accelerate

    steps = int(os.environ["STEPS"])
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=steps)
    accelerator.prepare(torch.nn.Linear(2, 2))
    accelerator.wait_for_everyone()
    accelerator.end_training()
    return "done"


def trainer_job(folder):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, rows):
            return {"loss": super().forward(rows).sum()}

    rate = 0.1 * (int(os.environ["RANK"]) + 1)
    arguments = TrainingArguments(
        folder, use_cpu=True, max_steps=1, learning_rate=rate, save_strategy="no", disable_tqdm=True
    )
    Trainer(Model(2, 2), arguments, train_dataset=[{"rows": torch.ones(2)}] * 16).train()
    dist.barrier()
    dist.destroy_process_group()
    return "done"


def compare_two_groups_in_one_store():
    for group in range(2):
        dist.init_process_group("gloo")
        must_agree("config", {"micro_batch": 8 if group and dist.get_rank() == 2 else 4})
        dist.barrier()
        # gloo itself would connect to the addresses of the first group.
        dist.distributed_c10d._get_default_store().delete_key(f"cpu//0/{dist.get_rank()}")
        dist.barrier()
        dist.destroy_process_group()
    return "done"


def start_and_end():
    # As with NCCL, rank 0 may then be gone before the others have registered. Without this, gloo
    # itself sometimes fails when a peer exits while the others are still connecting.
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    dist.init_process_group("gloo")
    dist.destroy_process_group()
    return "done"


def vote(votes):
    """Each rank says y or n, or with "-" never asks."""
    dist.init_process_group("gloo")
    own = votes[dist.get_rank()]
    exchange.LONG_WAIT_SECONDS = 0.5 if "-" in votes else 60
    outcome = None if own == "-" else unanimous("test", own == "y")
    dist.barrier()
    dist.destroy_process_group()
    return outcome
