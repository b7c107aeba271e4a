"""Ranks that start a group, compare settings and sum a tensor."""

import os
import time

import torch
import torch.distributed as dist

from trainguard.live import agreed_nodes, must_agree, unanimous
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

    from examples.faults.pretend_gpus import pretend_gpus

    pretend_gpus(3)
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=int(os.environ["STEPS"]))
    accelerator.wait_for_everyone()
    accelerator.end_training()
    return "done"


def start_and_end():
    dist.init_process_group("gloo")
    dist.destroy_process_group()
    return "done"


def over_a_file(path):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)
    nodes = agreed_nodes("test")
    dist.barrier()
    dist.destroy_process_group()
    return nodes


def vote(votes):
    """Each rank says y or n, or with "-" never asks."""
    dist.init_process_group("gloo")
    own = votes[dist.get_rank()]
    exchange.VOTE_SECONDS = 0.5 if "-" in votes else 60
    outcome = None if own == "-" else unanimous("test", own == "y")
    dist.barrier()
    dist.destroy_process_group()
    return outcome


def over_a_store_in_python(path):
    """The keys of trainguard's that the store is asked for."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    inner, keys = dist.FileStore(path, size), []

    class Store(dist.Store):
        def set(self, key, value):
            inner.set(key, value)

        def get(self, key):
            return inner.get(key)

        def add(self, key, amount):
            keys.append(key)
            return inner.add(key, amount)

        def wait(self, keys, timeout=None):
            inner.wait(keys)

    store = Store()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    dist.barrier()
    dist.destroy_process_group()
    return [key for key in keys if "/tg" in key]
