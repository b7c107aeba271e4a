"""The rules `gpu-memory` and `host-memory`, each with a fault and a healthy job close to it."""

import json

from tests.cost.cases import LLAMA_8B, LLAMA_70B
from tests.support.checking import job
from tests.support.rule_cases import RuleCase, each_case

TRAIN = (
    "torchrun --nproc-per-node 8 train.py --output_dir out --bf16 --deepspeed ds.json"
    " --model_name_or_path model --per_device_train_batch_size 1 --gradient_checkpointing"
)


def zero_job(model, length=2048, host="1T", offload=False, **options):
    zero = {"stage": 3} | ({"offload_optimizer": {"device": "cpu"}} if offload else {})
    zero["stage3_gather_16bit_weights_on_model_save"] = True
    config = {"train_batch_size": "auto", "bf16": {"enabled": True}, "zero_optimization": zero}
    config |= {"train_micro_batch_size_per_gpu": "auto", "optimizer": {"type": "AdamW"}}
    files = {"model/config.json": json.dumps(model), "ds.json": json.dumps(config), "train.py": ""}
    head = f"#!/bin/bash\n#SBATCH --nodes=1\n#SBATCH --gpus-per-node=8\n#SBATCH --mem={host}\n"
    return job(f"{head}{TRAIN} --max_length {length}\n", files, **options)


CASES = [
    RuleCase(
        "gpu-memory",
        "warning",
        fault=zero_job(LLAMA_8B, 65536, gpu="h100"),
        near_miss=zero_job(LLAMA_8B, 16384, gpu="h100"),
        mentions="65536 memory",
    ),
    RuleCase(
        "host-memory",
        "warning",
        fault=zero_job(LLAMA_70B, host="512G", offload=True),
        near_miss=zero_job(LLAMA_70B, host="1500G", offload=True),
        mentions="512.0 host",
    ),
]


@each_case(CASES)
def test_rule(case):
    case.verify()
