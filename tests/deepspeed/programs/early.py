"""Builds each framework's config object as rank 0 of a fake group of four, but no model."""

import copy
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import deepspeed
import torch
from accelerate import DistributedType
from accelerate.utils import DeepSpeedPlugin
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import TrainingArguments

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="4")
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
# With no GPU, Accelerate finds no backend and counts one process.
backend = "gloo", DistributedType.NO
mock.patch("accelerate.PartialState._prepare_backend", return_value=backend).start()

ZERO = {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
AUTO = {**ZERO, **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")}
PLAIN = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}
MODEL = SimpleNamespace(config=SimpleNamespace(hidden_size=8))


class Halves:
    """The model-parallel groups of a program that splits its model in two."""

    def get_data_parallel_world_size(self):
        return 2


def trainer(config, **arguments):
    TrainingArguments("out", deepspeed=config, **arguments)


def trainer_with_assigned_batch():
    config = dict(AUTO)
    config["train_batch_size"] = 64
    arguments = TrainingArguments("out", deepspeed=config)
    arguments.hf_deepspeed_config.trainer_config_finalize(arguments, MODEL, 1)


def in_a_file(text):
    Path("ds.json").write_text(text)
    return "ds.json"


def initialize(config, **arguments):
    before = copy.deepcopy(config)
    try:
        deepspeed.initialize(model=torch.nn.Linear(2, 2), config=config, **arguments)
    finally:
        print("" if config == before else "raised: the config was changed", file=sys.stderr)


STEPS = {
    "healthy trainer": lambda: trainer(in_a_file(json.dumps(AUTO)), max_grad_norm=0.3),
    "healthy plugin": lambda: DeepSpeedPlugin(hf_ds_config={**ZERO, "fp16": {"enabled": "auto"}}),
    "healthy frozen model": lambda: initialize(
        {**PLAIN, "zero_optimization": {"stage": 0, "offload_param": {"device": "cpu"}}}
    ),
    "healthy split": lambda: deepspeed.zero.Init(
        config_dict_or_path={**PLAIN, "train_batch_size": 4}, mpu=Halves(), enabled=False
    ),
    "trainer-mismatch": lambda: trainer({**AUTO, "gradient_accumulation_steps": 2}),
    "trainer-mismatch by assignment": trainer_with_assigned_batch,
    "clipping-ignored": lambda: trainer({**ZERO, "train_batch_size": "auto"}, max_grad_norm=0.3),
    "config-syntax": lambda: trainer(in_a_file('{"zero_optimization": {},}')),
    "unknown-key": lambda: DeepSpeedPlugin(hf_ds_config={"zero_optimization": {"stge": 2}}),
    "batch-mismatch": lambda: deepspeed.zero.Init(config={**PLAIN, "train_batch_size": 6}),
    "trainer-flag-ignored": lambda: trainer(
        {**AUTO, "optimizer": {"type": "Adam"}}, weight_decay=1
    ),
    "config-twice": lambda: initialize(PLAIN, args=SimpleNamespace(deepspeed_config="ds.json")),
    "removed-key": lambda: initialize({**PLAIN, "elasticity": {"enabled": False}}),
}
for name, step in STEPS.items():
    print(f"step {name}", file=sys.stderr)
    try:
        step()
    except (AssertionError, ValueError, deepspeed.runtime.config.DeepSpeedConfigError) as error:
        print(f"raised {type(error).__name__}", file=sys.stderr)
