"""Puts generated launches to `trainguard.check` and to the real Megatron, and compares.

    python -m tests.megatron.differential --count 10000

Releases before 0.17 need MEGATRON_LM, a git clone of Megatron-LM.
"""

import json
import subprocess
import sys

from packaging.version import Version

from tests.megatron.oracle.generator import generate
from tests.support.checking import job
from tests.support.differential import LEAST_CAUGHT, Differential
from tools.tables import megatron_core
from trainguard_megatron.releases import MEGATRON_CORE


class MegatronDifferential(Differential):
    """Compares `check` with Megatron. The mode any-flag adds random switches and choices."""

    releases = ("0.17.1", "0.21.0")
    # The oracle has neither Transformer Engine nor DeepEP.
    exempt_rules = frozenset({"megatron-fp8-gpu", "megatron-flex-unfit", "megatron-deepep-version"})
    modes = {"default": LEAST_CAUGHT, "any-flag": 0}  # noqa: RUF012

    def generate(self, release, seed, mode):
        flags = MEGATRON_CORE.table.at(Version(release)) if mode == "any-flag" else None
        return generate(seed, flags)

    def ask_framework(self, release, launches):
        env = megatron_core.environment(megatron_core.unpack("megatron-core", release))
        env |= {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
        done = subprocess.run(
            [sys.executable, "-m", "tests.megatron.oracle.framework"],
            input="".join(f"{json.dumps(each.question())}\n" for each in launches),
            env=env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()[-len(launches) :]]

    def job(self, release, launch):
        files = {"pretrain_gpt.py": "from megatron.training import pretrain\n"}
        assume = {"megatron-core": release, "transformer-engine": launch.engine}
        return job(
            launch.script(),
            files,
            gpu=launch.gpu,
            assume=assume,
            env={"TRAINGUARD_DISABLE": "gpu-memory"},
        )

    def misread(self, launch, verdict, report):
        asked = int(launch.argv[launch.argv.index("--num-layers") + 1])
        warned = any(each.rule == "megatron-end-stages" for each in report.findings)
        if (verdict["layers"] != asked) != warned:
            return f"{verdict['layers']} of {asked} layers are built"
        return None


if __name__ == "__main__":
    sys.exit(MegatronDifferential().main())
