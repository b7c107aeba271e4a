"""`trainguard check` beside traincheck-lint and beside the framework's own failure.

    python -m benchmarks.check [--peer VENV/bin/traincheck] [--runs N]

The peer is `pip install traincheck-lint==0.1.0`, in an environment of its own. Every figure is the
median over fresh processes, after one run that fills the bytecode and file caches.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import environment

CASES = Path(__file__).parents[1] / "tests" / "cases"
TRAINGUARD = [str(Path(sys.executable).with_name("trainguard")), "check"]

JOB = """\
#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes 2 --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint "$HEAD:29500" \\
  train.py --deepspeed_config ds.json
"""
WRONG_BATCH = {
    "train_batch_size": 100,
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 1,
}
TRAIN = """\
import deepspeed, torch
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled first
deepspeed.initialize(model=torch.nn.Linear(8, 8), config="ds.json")
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def run_once(command, folder, expect, env):
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        if expect not in (said := output.read()):
            sys.exit(f"{command[:3]} did not say {expect!r}:\n{said[-2000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def measure(label, command, folder, expect, runs, **variables):
    env = environment(TRAINGUARD_DEBUG=None, PYTHONPATH=None, **variables)
    costs = [run_once(command, folder, expect, env) for _ in range(runs + 1)][1:]
    cost = Cost(*map(statistics.median, zip(*costs, strict=True)))
    print(f"| {label} | {cost.seconds:.3f} | {cost.cpu_seconds:.3f} | {cost.megabytes:.0f} |")
    return cost


def thousand_files(folder):
    """The cases' scripts in turn, each in its own copy of its folder."""
    scripts = itertools.cycle(sorted(CASES.rglob("launch.sh")))
    for index, script in zip(range(1000), scripts, strict=False):
        yield str(shutil.copytree(script.parent, folder / str(index)) / script.name)


def long_script(folder, times):
    """A Megatron script of 46 lines with arrays, a `case` and a launch, `times` over."""
    text = (CASES / "shell/shell-arrays-case-global-batch/launch.sh").read_text()
    (folder / f"x{times}.sh").write_text(text * times)
    return [*TRAINGUARD, f"x{times}.sh", "--assume", "megatron-core==0.16.1"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=shutil.which("traincheck"))
    parser.add_argument("--runs", type=int, default=15)
    options = parser.parse_args()
    runs, few = options.runs, max(1, options.runs // 5)
    print("| Run | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.sbatch").write_text(JOB)
        (folder / "ds.json").write_text(json.dumps(WRONG_BATCH))
        (folder / "train.py").write_text(TRAIN)
        measure("An empty interpreter", [sys.executable, "-c", ""], folder, "", runs)
        command = [*TRAINGUARD, "job.sbatch"]
        ours = measure("`trainguard check`", command, folder, "train_batch_size", runs)
        others = {}
        recipe = CASES / "reports/deepspeed-launcher-before-recipe-yaml-fixed"
        command = [*TRAINGUARD, str(next(recipe.glob("*.yaml"))), "--assume=llamafactory==0.9.1"]
        measure("`trainguard check` of a recipe", command, recipe, "Found", runs)
        if options.peer:
            command = [options.peer, "check", "job.sbatch"]
            others["the peer"] = measure("`traincheck check`", command, folder, "", runs)
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", "--nproc_per_node=2", "train.py"]
        label, expect = "DeepSpeed's own failure, on 2 ranks", "Check batch related parameters"
        others["the failure"] = measure(label, command, folder, expect, few, TRAINGUARD="off")

        command = [*TRAINGUARD, "--gpus-per-node=8", "--gpu=H100", *thousand_files(folder)]
        command += ["--assume=megatron-core==0.19.2"]
        measure("1,000 scripts with their configs", command, folder, " launches", few)
        for times in (1, 10, 100):
            label = f"A Megatron script, {times} times over"
            measure(label, long_script(folder, times), folder, f"in {times} launch", runs)
    for label, cost in others.items():
        print(
            f"\n{cost.cpu_seconds / ours.cpu_seconds:.1f} times as fast as {label}, in CPU time",
            end="",
        )
    print()


if __name__ == "__main__":
    main()
