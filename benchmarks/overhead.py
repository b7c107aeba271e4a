"""What trainguard adds to a process: python -m benchmarks.overhead

An import varies by more than the 2% that is to be measured, so the time that it spends inside the
import hook is taken directly. That counts against trainguard any module that it loads first and
that the framework would have loaded anyway.
"""

import json
import statistics
import sys

from tests.support.processes import ROOT, environment, free_port, python, run

START = """
import site, sys, time
sys.path += {paths!r}
started = time.process_time()
import trainguard._boot; trainguard._boot.install()
print(time.process_time() - started)
"""
IMPORT = """
import time
from trainguard import _boot
spent, depth = 0.0, 0
def timed(function):
    def wrapper(*args):
        global spent, depth
        started, depth = time.process_time(), depth + 1
        try:
            return function(*args)
        finally:
            depth -= 1
            spent += 0 if depth else time.process_time() - started
    return wrapper
_boot._module_loaded = timed(_boot._module_loaded)
_boot.Finder.find_spec = timed(_boot.Finder.find_spec)
started = time.process_time()
{statement}
print(spent, time.process_time() - started - spent)
"""
IMPORTS = [
    ("import torch", "current"),
    ("import accelerate", "current"),
    ("import deepspeed", "current"),
    ("from transformers import Trainer", "current"),
    ("import megatron.core", "megatron-old"),
]


def interpreter_start():
    code = START.format(paths=[path for path in sys.path if path])
    seconds = statistics.median(float(python("-S", "-c", code).stdout) for _ in range(31))
    print(f"interpreter start: +{seconds * 1e3:.2f} ms")


def framework_import(statement, stack):
    runs = [
        python("-c", IMPORT.format(statement=statement), env=environment(stack)) for _ in range(5)
    ]
    pairs = [tuple(map(float, done.stdout.splitlines()[-1].split())) for done in runs]
    added, rest = (statistics.median(column) for column in zip(*pairs, strict=True))
    print(f"{statement}: +{added * 1e3:.0f} ms on {rest * 1e3:.0f} ms ({added / rest:.1%})")


def training_step():
    done = run(
        *("torchrun", "--nproc-per-node=2", f"--master-port={free_port()}"),
        ROOT / "tests/runtime/programs/accelerate_job.py",
        env=environment(
            ACCELERATE_USE_FSDP="true",
            FSDP_SHARDING_STRATEGY="HYBRID_SHARD",
            FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP",
            PRETEND_GPUS=8,
        ),
    )
    frames = json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])["frames"]
    print(f"trainguard's frames in each step of a repaired job: {frames}")


if __name__ == "__main__":
    interpreter_start()
    for each in IMPORTS:
        framework_import(*each)
    training_step()
