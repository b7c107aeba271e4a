"""Builds settings objects in Python, as rank 0 of 4: objects.py SCENE...

Each scene runs in a fork of its own, so that none inherits what another has said.
"""

import dataclasses
import os
import sys
import warnings

import torch
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from accelerate import FullyShardedDataParallelPlugin as Plugin
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import Trainer, TrainingArguments

from tests.accelerate.programs.tiny_model import Net
from tests.support.fake_gpus import fake_gpus

WRAP = {"auto_wrap_policy": "transformer_based_wrap"}


def build(accelerator):
    print("BUILDING THE MODEL", file=sys.stderr)
    model = Net()
    accelerator().prepare(model, torch.optim.SGD(model.parameters()))


def accelerated(sizes=None, **fields):
    accelerator = Accelerator(
        fsdp_plugin=Plugin(**fields), parallelism_config=sizes and ParallelismConfig(**sizes)
    )
    build(lambda: accelerator)


def trained(**fields):
    arguments = TrainingArguments("out", report_to="none", **fields)
    build(lambda: Trainer(Net(), arguments).accelerator)


def policy_set_late():
    accelerator = Accelerator(fsdp_plugin=Plugin())
    accelerator.state.fsdp_plugin.auto_wrap_policy = lambda module, recurse, **_: True
    build(lambda: accelerator)


def large_and_unwrapped():
    model = torch.nn.Linear(10_000, 10_000, device="meta")
    Accelerator(fsdp_plugin=Plugin()).state.fsdp_plugin.set_auto_wrap_policy(model)


def exported(**variables):
    os.environ.update(variables)
    Accelerator()


def copied_arguments():
    """Libraries copy finished arguments, which then hold what the first pass filled in."""
    for options in ({}, {"fsdp": "shard_grad_op auto_wrap"}):
        dataclasses.replace(TrainingArguments("out", **options), seed=1)


SCENES = {
    "healthy-fsdp1": lambda: accelerated(
        sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, cpu_offload=CPUOffload(False), **WRAP
    ),
    "healthy-mesh": lambda: accelerated(
        {"dp_replicate_size": 2, "dp_shard_size": 2}, fsdp_version=2, **WRAP
    ),
    "healthy-no-wrap": lambda: accelerated(auto_wrap_policy="no_wrap"),
    "healthy-policy-set-late": policy_set_late,
    "healthy-trainer": lambda: trained(fsdp="full_shard auto_wrap"),
    "healthy-trainer-ddp": lambda: TrainingArguments("out"),
    "healthy-trainer-copied": copied_arguments,
    "strategy-in-reshard": lambda: accelerated(reshard_after_forward="SHARD_GRAD_OP", **WRAP),
    "classes": lambda: accelerated(transformer_cls_names_to_wrap="Block, Linear", **WRAP),
    "healthy-small-unwrapped": accelerated,
    "no-policy": large_and_unwrapped,
    "size": lambda: accelerated({"dp_shard_size": -1}, fsdp_version=2, **WRAP),
    "product": lambda: accelerated({"dp_shard_size": 2}, fsdp_version=2, **WRAP),
    "variables": lambda: exported(FSDP_SHARDING_STRATEGY="FULL_SHARD"),
    "size-variables": lambda: exported(PARALLELISM_CONFIG_TP_SIZE="2"),
    "trainer-intervals": lambda: trained(
        load_best_model_at_end=True, eval_strategy="steps", logging_steps=30
    ),
    "trainer-unread-key": lambda: trained(
        fsdp="full_shard auto_wrap", fsdp_config={"fsdp_offload_params": True}
    ),
    "trainer-checkpointing": lambda: trained(
        fsdp="full_shard auto_wrap",
        fsdp_config={"activation_checkpointing": True},
        gradient_checkpointing=True,
    ),
    "trainer-classes": lambda: trained(
        fsdp="full_shard auto_wrap", fsdp_config={"transformer_layer_cls_to_wrap": "Block, Linear"}
    ),
}


def play(scene):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    fake_gpus(4, accelerate_backend="fake")
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        SCENES[scene]()
    except Exception as refusal:
        print(f"RAISED {type(refusal).__name__}: {refusal}", file=sys.stderr)


warnings.simplefilter("ignore")
for name in sys.argv[1:]:
    print(f"SCENE {name}", file=sys.stderr, flush=True)
    if os.fork() == 0:
        play(name)
        sys.stderr.flush()
        os._exit(0)
    os.wait()
