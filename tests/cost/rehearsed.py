"""Random FSDP1, ZeRO and Megatron jobs, for comparing the estimate with a rehearsal."""

import json
import os
import random
from typing import NamedTuple

from tests.cost.cases import config, run_json
from tests.rehearsal.frameworks import jobs
from tests.support.stacks import python_path

_TRAINER = "finetune.py --output_dir out --bf16 --report_to none --save_strategy no"


class Job(NamedTuple):
    script: str
    files: dict
    # The options that tell `estimate memory` what the program takes as positional arguments.
    options: tuple = ()


def _trainer_job(pick, flags, files):
    heads = pick([8, 16, 32])
    shape = heads * 128, heads * pick([352, 448]), pick([4, 6, 8]), heads, heads // pick([1, 4])
    model = config("llama", *shape, pick([8000, 32000, 128256]))
    model["tie_word_embeddings"] = pick([False, False, True])
    length = pick([512, 2048, 4096, 8192])
    flags += f" --per_device_train_batch_size {pick([1, 2, 4])}"
    flags += f" --gradient_accumulation_steps {pick([1, 1, 2])}"
    flags += pick(["", " --gradient_checkpointing"]) + pick(["", "", " --optim adamw_torch"])
    script = f"{jobs.torchrun(pick([2, 4, 8, 8, 32]))} {_TRAINER} {flags} --seed 1 model {length}"
    files = {"model/config.json": json.dumps(model), **files}
    return Job(script, files, ("--model", "model", "--seq-len", length))


def fsdp1_job(seed):
    pick = random.Random(f"fsdp1 {seed}").choice
    settings = {"version": 1, "backward_prefetch": pick(["no_prefetch", "backward_pre"])}
    flags = f"--fsdp '{pick(['full_shard', 'full_shard', 'shard_grad_op'])} auto_wrap'"
    return _trainer_job(
        pick, f"{flags} --fsdp_config fsdp.json", {"fsdp.json": json.dumps(settings)}
    )


def zero_job(seed):
    pick = random.Random(f"zero {seed}").choice
    zero = {"stage": [2, 3, 1, 2, 3][seed % 5], "overlap_comm": pick([False, True])}
    zero |= pick([{}, {"reduce_bucket_size": "auto"}, {"reduce_bucket_size": 2 * 10**8}])
    zero |= pick([{}, {}, {}, {"offload_optimizer": {"device": "cpu"}}])
    batch = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    settings = dict.fromkeys(batch, "auto") | {"bf16": {"enabled": True}, "zero_optimization": zero}
    return _trainer_job(pick, "--deepspeed ds.json", {"ds.json": json.dumps(settings)})


def megatron_job(seed):
    pick = random.Random(f"megatron {seed}").choice
    heads, tensor, stages, length = (
        pick([16, 32]),
        pick([1, 2, 4]),
        pick([1, 1, 2]),
        pick([2, 4, 8]),
    )
    micro, replicas = pick([1, 2]), pick([2, 4])
    flags = (
        f"--num-layers {pick([4, 8])} --hidden-size {heads * 128} --num-attention-heads {heads}"
        f" --ffn-hidden-size {heads * 448} --group-query-attention --num-query-groups 8 --swiglu"
        f" --seq-length {length * 1024} --max-position-embeddings 8192 --normalization RMSNorm"
        f" --vocab-size {pick([7999, 31999, 128255])} --micro-batch-size {micro}"
        f" --global-batch-size {micro * replicas * 4} --tensor-model-parallel-size {tensor}"
        f" --pipeline-model-parallel-size {stages} --train-iters 3 --lr 1e-4 --bf16 --mock-data"
        " --tokenizer-type NullTokenizer --eval-iters 1 --eval-interval 1000 --disable-bias-linear"
        " --position-embedding-type rope --untie-embeddings-and-output-weights"
        " --no-create-attention-mask-in-dataloader --attention-dropout 0"
    )
    flags += pick(["", " --hidden-dropout 0"]) + pick(["", " --use-distributed-optimizer"])
    flags += pick(["", " --sequence-parallel", " --sequence-parallel"])
    flags += pick(["", "", " --recompute-granularity full --recompute-method uniform"])
    flags += " --recompute-num-layers 1" * ("recompute" in flags)
    launcher = jobs.torchrun(tensor * stages * replicas)
    return Job(f"{launcher} pretrain.py {flags}", {})


JOBS = {"fsdp1": fsdp1_job, "zero": zero_job, "megatron": megatron_job}


def rehearsed_bytes(job, folder):
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    if "pretrain.py" in job.script:
        env["PYTHONPATH"] = python_path("megatron-lm-old")
    report = jobs.rehearse(folder, job.script, job.files, env, steps=2, gpu="B300")
    assert report.steps >= 2, jobs.describe(report)
    return report.tensor_bytes


def estimated(job, folder):
    """Return the record of `estimate memory`, for a folder in which the job was rehearsed."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        return run_json("estimate", "memory", "job.sh", *job.options)
    finally:
        os.chdir(before)
