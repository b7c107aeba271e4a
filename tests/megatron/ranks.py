"""Runs `scenarios` on real gloo ranks, forked from a server that has imported Megatron once."""

import contextlib
import importlib
import json
import multiprocessing
import subprocess
import sys

from tests.support.cluster import Job, changed, ranks_of, run_ranks
from tests.support.processes import environment

SCENARIOS = "tests.megatron.scenarios"


@contextlib.contextmanager
def megatron(*stacks):
    """Yields run(scenario, layout, mode, unguarded, env, **arguments), which returns a Job."""
    command = [sys.executable, "-m", "tests.megatron.ranks"]
    env = environment(*stacks, TORCHDYNAMO_DISABLE=1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as server:

        def run(scenario, layout="1/1", mode="repair", unguarded=(), env=None, **arguments):
            ranks = changed(ranks_of(layout), TRAINGUARD=mode, **env or {})
            ranks = changed(ranks, unguarded, TRAINGUARD="off")
            print(json.dumps([scenario, ranks, arguments]), file=server.stdin, flush=True)
            return Job(*json.loads(server.stdout.readline()))

        yield run


def play(scenario, arguments):
    from trainguard.runtime.ranks import exchange

    exchange.REGISTRATION_SECONDS = 3.0
    return getattr(importlib.import_module(SCENARIOS), scenario)(**arguments)


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload([SCENARIOS])
    for line in sys.stdin:
        scenario, ranks, arguments = json.loads(line)
        print(json.dumps(run_ranks(play, ranks, scenario, arguments, timeout=120)), flush=True)
