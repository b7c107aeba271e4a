"""Puts generated batch scripts to a real Slurm, and compares what their tasks see with the reader.

python -m tests.shell.slurm_oracle FIRST_SEED COUNT [FILE]

It needs sbatch, and a partition of at least three idle nodes with four GPUs each, which may be
daemons on one host with dummy device files. FILE gets the runs, for the tests to replay.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.scripts import read
from trainguard.launchers import visible_gpus

_NAMES = (
    "NNODES JOB_NUM_NODES NTASKS NPROCS NTASKS_PER_NODE GPUS GPUS_PER_NODE GPUS_ON_NODE"
    " GPUS_PER_TASK NODEID PROCID LOCALID"
)
VARIABLES = [f"SLURM_{name}" for name in _NAMES.split()]
_PROBE = """#!/bin/bash
env | grep -E '^(SLURM|CUDA)' > "$1.$SLURM_JOB_ID.$SLURM_PROCID"
"""


def generate(seed):
    pick = random.Random(seed).choice
    nodes, each = pick([1, 2, 2, 3]), pick([1, 2, 4])
    total = nodes * each
    directives = [
        pick([f"--nodes={nodes}", f"-N {nodes}", f"--nodes {nodes} # a comment"]),
        pick(["", "", f"--ntasks={total}", f"-n{total}", f"--ntasks={nodes}"]),
        pick(["", f"--ntasks-per-node={each}", f"--tasks-per-node {each}", "--ntasks-per-node=1"]),
        pick(
            [
                *("--gres=gpu:4", "--gres gpu:2", "--gpus-per-node=4", "--gpus-per-node=2"),
                *("--gpus-per-task=1", f"--gpus={nodes * 4}", ""),
            ]
        ),
        pick([""] * 6 + ["--exclusive", "--job-name my job", "--nodes=$N", "--requeue"]),
        pick([""] * 30 + ["--cpus_per_task=1", "--nodes = 1"]),
    ]
    step = [
        pick([""] * 4 + [f"-N {nodes}", "--nodes=1", f"--nodes={nodes + 1}"]),
        pick([""] * 4 + [f"-n {nodes}", f"--ntasks={total}", "-n1"]),
        pick([""] * 3 + ["--ntasks-per-node=1", f"--ntasks-per-node={each}"]),
        pick([""] * 6 + ["--gres=gpu:2", "--gpus-per-task=1", "--gpu-bind=none", "--gres=gpu:4"]),
        pick(["", "", "-l", "--kill-on-bad-exit=1", "-u", "--export=ALL", "--wait 60"]),
    ]
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {line}" for line in directives if line),
            pick(["", "", "", "export CUDA_VISIBLE_DEVICES=0"]),
            "./probe batch",
            " ".join(filter(None, ["srun", *step, "./probe task\n"])),
        ]
    )


def run(script, folder):
    """What the batch shell and the tasks see. A part that Slurm refuses is None."""

    def seen(part):
        paths = sorted(folder.glob(f"{part}.{job}.*"), key=lambda path: int(path.suffix[1:]))
        tasks = [dict(row.split("=", 1) for row in p.read_text().splitlines()) for p in paths]
        if not tasks:
            return None
        devices = [task.get("CUDA_VISIBLE_DEVICES", "") for task in tasks]
        return {
            "env": {name: tasks[0][name] for name in VARIABLES if name in tasks[0]},
            "tasks": list(Counter(task["SLURM_NODEID"] for task in tasks).values()),
            "gpus": sorted({len(each.split(",")) if each else 0 for each in devices}),
        }

    def call(*words, text=None):
        done = subprocess.run(words, input=text, cwd=folder, capture_output=True, text=True)
        return done.stdout.strip()

    job = call("sbatch", "--parsable", text=script)
    for _ in range(50):
        if not job or not call("squeue", "-h", "-t", "PD,CF,R", "-j", job):
            break
        time.sleep(0.1)
    else:
        call("scancel", job)
    return {"script": script, "batch": seen("batch"), "task": seen("task")}


def claims(real):
    """Each thing that the reader takes as known, as (what, the reader's value, Slurm's)."""
    reading = read(real["script"])
    findings = [each for found in reading.findings.values() for each in found]
    if any(each.severity == "error" for each in findings):
        yield "refused", True, real["task"] is None
        return
    for part, command in zip(("batch", "task"), reading.commands, strict=True):
        if not (seen := real[part]):
            return
        # Slurm may spread --ntasks unevenly. The reader gives the mean, of GPUs per task too.
        even = len(set((real["task"] or {"tasks": []})["tasks"])) == 1
        for name in VARIABLES:
            setting = command.env.setting(name)
            if setting.known and (even or "ON_NODE" not in name):
                yield f"{part} {name}", setting.raw, seen["env"].get(name)
        placement = command.placement
        nodes = len(seen["tasks"])
        counts = {
            "nodes": (placement.nodes, [nodes]),
            "tasks per node": (placement.tasks_per_node, [sum(seen["tasks"]) / nodes]),
        }
        if even and seen["gpus"] != [0]:  # with no CUDA_VISIBLE_DEVICES, cgroups decide
            counts["GPUs"] = (visible_gpus(placement, command.env), seen["gpus"])
        for what, (setting, values) in counts.items():
            if setting.known:
                yield f"{part} {what}", [setting.raw], values


def main(first, count, file=None):
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).resolve()
        (folder / "probe").write_text(_PROBE)
        (folder / "probe").chmod(0o755)
        runs = [run(generate(int(first) + n), folder) for n in range(int(count))]
    if file:
        Path(file).write_text("".join(json.dumps(each) + "\n" for each in runs))
    judged = [(each["script"], claim) for each in runs for claim in claims(each)]
    wrong = [(script, claim) for script, claim in judged if claim[1] != claim[2]]
    for script, claim in wrong[:20]:
        print(script, claim, "\n")
    print(f"{len(runs)} jobs, {len(judged)} values known to the reader, {len(wrong)} of them wrong")


if __name__ == "__main__":
    main(*sys.argv[1:])
