"""Launches to plan, and the commands that a user would run on them."""

import contextlib
import io
import json
import subprocess

from trainguard.cli.main import main


def llama(layers, hidden, ffn, heads):
    shape = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": 8, "vocab_size": 128256}
    return json.dumps({"model_type": "llama", "dtype": "bfloat16", **shape})


LLAMA_8B, LLAMA_70B = llama(32, 4096, 14336, 32), llama(80, 8192, 28672, 64)
MEGATRON_8B = "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32"
MEGATRON_70B = "--num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64"
TRAINER_FLAGS = (
    "--model_name_or_path model --do_train --bf16 --max_seq_length 2048 --output_dir out"
    " --per_device_train_batch_size 8 --gradient_accumulation_steps 2 --learning_rate 1e-5"
)


def slurm(nodes):
    return f"#!/bin/bash\n#SBATCH --nodes={nodes}\n#SBATCH --gpus-per-node=8\n"


def torchrun(nodes):
    return (
        f"{slurm(nodes)}srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 \\\n"
        "  --rdzv_backend c10d --rdzv_endpoint $(hostname):29500"
    )


def megatron(nodes, flags, model=MEGATRON_8B, batch=256):
    batch = f"--global-batch-size {batch}" if batch else ""
    return (
        f"{torchrun(nodes)} pretrain_gpt.py \\\n  {model} \\\n"
        "  --group-query-attention --num-query-groups 8 --swiglu --disable-bias-linear --bf16 \\\n"
        "  --seq-length 4096 --max-position-embeddings 4096 --position-embedding-type rope \\\n"
        "  --tokenizer-type NullTokenizer --vocab-size 128255 --mock-data --lr 1e-4 \\\n"
        f"  --train-iters 1000 --eval-iters 10 --eval-interval 500 \\\n"
        f"  --micro-batch-size 1 {batch} {flags}\n"
    )


def run(*words):
    """Return the exit status and the output of a command on H100s."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output):
        status = main([*words, "--gpu", "H100"])
    return status, output.getvalue()


def answer(*words):
    return json.loads(run(*words, "--format", "json")[1])


def apply(diff, tool=("patch", "-p0")):
    subprocess.run(tool, input=diff.encode(), check=True, capture_output=True, timeout=60)
