"""Shows trainguard on six jobs. Start it with scripts/demo.sh.

The first three are judged before they are submitted. The last three are run twice with the same
command: without trainguard, and then with it.
"""

import re
import sys
import textwrap
from pathlib import Path

from tests.support.processes import environment, run

JOBS, FAULTS = Path(__file__).parent / "demo_jobs", Path(__file__).parent / "faults"
# Each has a title, a command, and the exit status that it must give.
BEFORE_SUBMITTING = [
    (
        "check: a TRL recipe that was written for an older release",
        "trainguard check --gpu H100 --gpus-per-node 8 -- trl sft --config recipe.yaml",
        1,
    ),
    (
        "rehearse: a program that hangs, found with no GPU",
        "trainguard rehearse --gpu H100 --gpus-per-node 8 --"
        " torchrun --nproc_per_node 8 log_loss.py",
        1,
    ),
    ("plan: a layout in which a 70B model fits", "trainguard plan finetune.sbatch", 0),
]
# Each has a title, a command, the releases to run it on, and its variables.
REPAIRS = [
    (
        "Trainer with FSDP HYBRID_SHARD: two ranks on a node with eight GPUs",
        "accelerate launch --config_file hybrid.yaml trainer_hybrid.py",
        "current",
        {},
    ),
    (
        "DeepSpeed 0.19.3: an elastic batch size, with WORLD_SIZE=4",
        "python deepspeed_elasticity.py",
        "deepspeed-old",
        {"WORLD_SIZE": 4},
    ),
    (
        'Megatron-Bridge 0.3.1: DeepEP on a GPU named "NVIDIA B300 SXM6 AC"',
        "python bridge_deepep.py",
        "megatron-old",
        {},
    ),
]


def announce(title, command):
    print(f"\n== {title}\n$ {command}", flush=True)


def show_command(title, command, status):
    announce(title, command)
    env = environment("trl", TRAINGUARD_DEBUG=None, CUDA_VISIBLE_DEVICES=None)
    done = run(*command.split(), env=env, cwd=JOBS, timeout=600)
    print(done.output, end="", flush=True)
    return done.returncode == status


def show_repair(title, command, stack, variables):
    announce(f"A repair in a running job. {title}", command)
    as_expected = True
    for mode, label in (("off", "without trainguard:"), ("repair", "with trainguard:")):
        env = environment(stack, TRAINGUARD=mode, TRAINGUARD_DEBUG=None, **variables)
        print(label, flush=True)
        done = run(*command.split(), env=env, cwd=FAULTS, timeout=600)
        errors = re.findall(r"\b\w+Error: .+", done.stderr)
        outcome = errors[:1] if done.returncode else done.stdout.splitlines()[-1:]
        for line in (*done.said, *outcome, f"exit status {done.returncode}"):
            print(textwrap.indent(textwrap.fill(line, 100), "    "), flush=True)
        as_expected &= (done.returncode == 0) == (mode == "repair")
    return as_expected


def main():
    results = [show_command(*each) for each in BEFORE_SUBMITTING]
    results += [show_repair(*each) for each in REPAIRS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
