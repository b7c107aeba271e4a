"""Measures the CPU time that each mode of confinement adds: python benchmarks/confinement.py"""

import os
import resource
import sys

from trainguard.rehearsal.confinement.plan import Plan
from trainguard.rehearsal.confinement.run import Unavailable, run
from trainguard.rehearsal.confinement.scratch import scratch_folder

PROGRAMS = {
    "nothing": "pass",
    "20,000 stat calls": "import os\nfor _ in range(20_000): os.stat(os.__file__)",
    "import torch": "import torch",
}


def cpu_seconds(mode, source):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with scratch_folder() as scratch:
        plan = Plan([sys.executable, "-c", source], scratch, dict(os.environ), scratch, 300, 2**32)
        assert run(plan, [mode], print).ending.status == 0
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    for name, source in PROGRAMS.items():
        for mode in ("unconfined", "namespaces", "landlock"):
            try:
                print(f"{name:20}{mode:12}{min(cpu_seconds(mode, source) for _ in range(3)):.2f} s")
            except Unavailable as error:
                print(f"{name:20}{error}")
