"""CPU time of the shell reader on a usual batch script, and on larger ones.

python benchmarks/scripts.py
"""

import os
import time
import timeit

from trainguard.engine.registry import load_registry
from trainguard.launchers.names import launcher_names
from trainguard.model.command import Placement
from trainguard.model.files import Document
from trainguard.model.settings import Origin
from trainguard.shell.script import read_script

HEAD = """#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
ARGS=""
"""
SETTING = """# Setting {n}.
SIZE_{n}=${{SIZE_{n}:-{n}}}
if [ "$SIZE_{n}" -ge 0 ]; then
    ARGS="$ARGS --size-{n} $((SIZE_{n} * 2))"
fi
"""
LAUNCH = """srun bash -c "torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 \\
    --master_addr $HEAD --node_rank \\$SLURM_NODEID train.py $ARGS"
"""


def milliseconds(text: str) -> float:
    document, env = Document(text, Origin("job.sbatch", 1)), dict(os.environ)

    def read() -> None:
        launchers = launcher_names(load_registry())
        assert len(read_script(document, (), env, Placement(), launchers).commands) == 1

    return 1000 * min(timeit.repeat(read, timer=time.process_time, number=3, repeat=7)) / 3


if __name__ == "__main__":
    for settings in (20, 200, 2000):
        script = HEAD + "".join(SETTING.format(n=n) for n in range(settings)) + LAUNCH
        print(f"{script.count(chr(10)):6} lines {milliseconds(script):8.1f} ms")
