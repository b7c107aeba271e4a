"""Runs `tracked_job.py` in each of its ways, and returns what it has measured."""

import json
import subprocess
import sys
from pathlib import Path

from tests.rehearsal.models import CONFIGS
from tests.rehearsal.support import rehearse, require_pass
from trainguard.rehearsal.job import GpuModel

JOB = Path(__file__).with_name("tracked_job.py")


def _arguments(mode, model, parallelism, tokens, world_size):
    return (mode, parallelism, json.dumps(CONFIGS[model]), str(world_size), str(tokens))


def run_tracker(model, parallelism, tokens, world_size):
    command = [sys.executable, JOB, *_arguments("tracker", model, parallelism, tokens, world_size)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def run_rehearsal(model, parallelism, tokens, world_size):
    result = rehearse(
        JOB.read_text(),
        imports=None,
        arguments=_arguments("rehearsal", model, parallelism, tokens, world_size),
        nodes=-(-world_size // 8),
        ranks_per_node=min(world_size, 8),
        gpu=GpuModel(memory_bytes=1 << 40),
    )
    require_pass(result)
    return json.loads(result.output.splitlines()[-1])
