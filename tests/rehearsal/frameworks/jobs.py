"""The launches that these tests rehearse, at a small size and at full size."""

import json
import os
import re
import resource
import shutil
from pathlib import Path

import trainguard
from tests.support.checking import write_files
from tests.support.stacks import python_path

PROGRAMS = Path(__file__).with_name("programs")
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
MEGATRON_SMALL = (
    "--num-layers 2 --hidden-size 256 --num-attention-heads 8 --num-query-groups 4"
    " --seq-length 64 --max-position-embeddings 64 --vocab-size 1023"
)
MEGATRON_8B = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32"
    " --num-query-groups 8 --seq-length 4096 --max-position-embeddings 4096 --vocab-size 128255"
)
_MEGATRON_COMMON = (
    "--micro-batch-size 1 --global-batch-size 256 --train-iters 100000 --lr 1e-4 --bf16"
    " --tokenizer-type NullTokenizer --mock-data --eval-iters 100 --eval-interval 1000"
    " --save checkpoints --save-interval 1000 --use-distributed-optimizer --swiglu"
    " --position-embedding-type rope --disable-bias-linear --group-query-attention"
    " --untie-embeddings-and-output-weights"
)


def torchrun(ranks):
    if ranks <= 8:
        return f"torchrun --nproc_per_node {ranks}"
    return (
        f"#SBATCH --nodes={ranks // 8}\n#SBATCH --gpus-per-node=8\n"
        "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 --rdzv_backend c10d"
        " --rdzv_endpoint $(hostname):29500"
    )


def zero_config(stage, offload=False, **settings):
    zero = {"stage": stage}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if offload and stage == 3:
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 5e-5}},
        "zero_optimization": zero,
    }
    return json.dumps(config | settings)


def rehearse(folder, script, files=None, env=None, python=None, **options):
    """Rehearse a launch script in a folder that also has the programs."""
    if python:
        activate = f"source {Path(python).with_name('activate')}\n"
        script = re.sub("(?m)^(?!#)", activate, script, count=1)
    shutil.copytree(PROGRAMS, folder, dirs_exist_ok=True)
    write_files(folder, {"job.sh": f"#!/bin/bash\n{script}\n", **(files or {})})
    before, started = os.getcwd(), resource.getrusage(resource.RUSAGE_CHILDREN)
    os.chdir(folder)
    try:
        env = {**os.environ, **(env or {})}
        # Where the kernel allows no confinement, the folder is a temporary one anyway.
        options = {"gpu": "H100", "timeout": 550, "unconfined": True, **options}
        report = trainguard.rehearse("job.sh", env=env, **options)
    finally:
        os.chdir(before)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = used.ru_utime + used.ru_stime - started.ru_utime - started.ru_stime
    if python and (job := report.rehearsals[0].job):
        assert Path(job.interpreter).parent == Path(python).parent
    live = report.rehearsals[0].result.live_ranks
    print(
        f"\n{report.outcome}: GPU {report.tensor_bytes / 2**30:.1f} GiB,"
        f" host {report.host_bytes / 2**30:.1f} GiB, ranks {live}, {seconds:.0f} CPU seconds"
    )
    return report


def rehearse_megatron(folder, ranks, flags, env=None, **options):
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", **(env or {})}
    env["PYTHONPATH"] = python_path("megatron-lm-old")
    script = f"{torchrun(ranks)} pretrain.py {_MEGATRON_COMMON} {flags}"
    return rehearse(folder, script, env=env, **options)


def describe(report):
    lines = [f"{each.rule}: {each.message}" for each in report.findings]
    for each in report.rehearsals:
        lines += [str(each.result.incomplete), each.result.output]
    return "\n".join(lines)


def require_pass(report, *phases):
    assert report.outcome == "passed", describe(report)
    assert not [each for each in report.findings if "rehearse" in each.rule], describe(report)
    assert report.steps >= 2 and {"training", *phases} <= set(report.phases)


def only_error(report):
    errors = [each for each in report.findings if each.severity == "error"]
    (error,) = [each for each in errors if "rehearse" in each.rule] or [describe(report)]
    assert not isinstance(error, str), error
    return error
