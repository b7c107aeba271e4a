"""Rehearses each job on standard input in a fork, so that the tests import torch only once.

The arguments are further modules to import first. The jobs run unconfined, in temporary folders.
"""

import importlib
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path[:1] = map(str, [ROOT / "src", *ROOT.glob("plugins/*")])

from trainguard.rehearsal.start import ENVIRONMENT  # noqa: E402

os.environ.update(ENVIRONMENT)
for name in [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "trainguard.rehearsal.supervisor.verdict",
    *sys.argv[1:],
]:
    importlib.import_module(name)

from trainguard.rehearsal.job import Job  # noqa: E402
from trainguard.rehearsal.supervisor.main import supervise  # noqa: E402

for line in sys.stdin:
    job = Job.from_json(line)
    if not (pid := os.fork()):
        os.chdir(job.directory)
        os.environ.update(job.environment)
        supervise(job)
    if os.waitpid(pid, 0)[1]:
        print("the supervisor died", flush=True)
