"""Compares `check` with the real DeepSpeed, Trainer and Accelerate on generated launches."""

import json
import random
import shlex
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.deepspeed.oracle.generator import generate
from tests.support.checking import job, write_files
from tests.support.differential import Differential
from tests.support.processes import environment, python


class DeepSpeedDifferential(Differential):
    """python -m tests.deepspeed.differential"""

    releases = ("0.19.3", "0.20.4")

    def generate(self, release, seed, mode):
        return generate(random.Random(f"{release} {seed}"))

    def ask_framework(self, release, launches):
        stack = "current" if release == version("deepspeed") else f"deepspeed=={release}"
        with tempfile.TemporaryDirectory() as scratch:
            folders = [Path(scratch, str(index)) for index in range(len(launches))]
            for folder, launch in zip(folders, launches, strict=True):
                write_files(folder, {**launch.files, "launch.json": json.dumps(launch._asdict())})
            env = environment(stack, TRAINGUARD="off", HF_HOME=scratch, CUDA_VISIBLE_DEVICES=None)
            timeout = 500 + 3 * len(folders)
            done = python("-m", "tests.deepspeed.oracle", *folders, env=env, timeout=timeout)
            assert done.returncode == 0, done.output[-2000:]
            return [json.loads((folder / "verdict.json").read_text()) for folder in folders]

    def job(self, release, launch):
        exports = "".join(f"export {name}={value}\n" for name, value in launch.env.items())
        script = f"#!/bin/bash\n{exports}{shlex.join(launch.words)}\n" if launch.words else None
        return job(script, launch.files, gpus_per_node=launch.gpus, assume={"deepspeed": release})

    def misread(self, launch, verdict, report):
        world = report.launches[0].topology.world_size
        if "world" in verdict and world.raw != verdict["world"]:
            return f"{world.raw} ranks, where DeepSpeed starts {verdict['world']}"
        return None


if __name__ == "__main__":
    sys.exit(DeepSpeedDifferential().main())
