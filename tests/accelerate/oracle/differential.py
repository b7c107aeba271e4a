"""Puts generated launches both to `check` and to the real Accelerate and Trainer.

python -m tests.accelerate.oracle.differential --count 10000
python -m tests.accelerate.oracle.differential --releases accelerate==1.4.0 --mode no-trainer
"""

import functools
import json
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from tests.accelerate.oracle.generator import generate
from tests.support.checking import job
from tests.support.differential import LEAST_CAUGHT, Differential
from tests.support.processes import environment, python
from tests.support.stacks import STACKS

REPLAY = Path(__file__).with_name("replay.py")


@functools.cache
def versions_of(stack):
    pins = dict(pin.split("==") for pin in STACKS.get(stack, stack.split(",")))
    return {
        name: pins.get(name) or metadata.version(name) for name in ("accelerate", "transformers")
    }


class AccelerateDifferential(Differential):
    """A release is the name of a stack, or pins such as accelerate==1.4.0,transformers==4.50.0."""

    releases = ("accelerate-old", "current")
    modes = dict.fromkeys(("default", "no-trainer"), LEAST_CAUGHT)

    def generate(self, release, seed, mode):
        return generate(seed, trainer=mode == "default")

    def ask_framework(self, release, launches):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "cases.json").write_text(json.dumps(launches))
            variables = {"HF_HOME": folder, "TMPDIR": folder, "CUDA_VISIBLE_DEVICES": None}
            env = environment(*release.split(","), TRAINGUARD="off", **variables)
            done = python(REPLAY, "cases.json", "verdicts.json", env=env, cwd=folder, timeout=None)
            assert done.returncode == 0, done.output
            return json.loads(Path(folder, "verdicts.json").read_text())

    def job(self, release, launch):
        options = {"gpus_per_node": launch["gpus"], "assume": versions_of(release)}
        return job(launch["argv"], launch["files"], env=launch["env"], **options)

    def misread(self, launch, verdict, report):
        """Return the settings that trainguard claims to know, but that were built otherwise."""
        read, built = report.launches[0], verdict["built"]
        fsdp = read.sections.get("fsdp")
        if (fsdp is not None) != ("version" in built) and built["world"] > 1:
            return {"fsdp": fsdp is not None}
        ours = {"world": read.topology.world_size, **(fsdp.entries if fsdp else {})}
        return {
            key: (ours[key].raw, value)
            for key, value in built.items()
            if key in ours and ours[key].known and ours[key].raw != value
        }


if __name__ == "__main__":
    sys.exit(AccelerateDifferential().main())
