"""Reads reports.yaml, and tries a report's launch or its fixed twin."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.rehearsal.frameworks.test_recipes import LLAMA_FACTORY_STACK
from tests.reports import inputs
from tests.support.stacks import python_path

HERE = Path(__file__).parent
NOT_KNOWABLE = ("upstream bug", "hardware or network")
_QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


@dataclass
class Report:
    """README.md describes the fields."""

    name: str
    source: str
    symptom: str
    kind: str
    cause: str
    args: list = field(default_factory=list)
    names: str = ""
    fix: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    packages: list = field(default_factory=list)
    timeout: int = 900
    invented: str = ""
    cannot_run: str = ""
    not_reproducible: str = ""
    first_try: str = ""
    caught_by: str = ""
    missed: str = ""

    @property
    def is_knowable(self):
        return self.kind not in NOT_KNOWABLE

    def write(self, folder, fixed, store, skip=()):
        """Write the launch into `folder`. Inputs are made once, and kept in `store`."""
        shutil.copytree(HERE / "launches" / self.name, folder, dirs_exist_ok=True)
        for name in set(self.inputs) - set(skip):
            if not (store / name).exists():
                (store / name).mkdir(parents=True)
                getattr(inputs, name)(store / name)
            shutil.copytree(store / name, folder, dirs_exist_ok=True)
        for edit in self.fix if fixed else []:
            text = (folder / edit["file"]).read_text()
            assert text.count(edit["old"]) == 1, edit
            (folder / edit["file"]).write_text(text.replace(edit["old"], edit["new"]))

    def run(self, command, folder):
        """Return the JSON output of `trainguard check` or `trainguard rehearse`."""
        env = {**os.environ, **_QUIET}
        words = [sys.executable, "-m", "trainguard", command, "job.sh", "--format", "json"]
        if command == "rehearse":
            words += ["--timeout", str(self.timeout)]
            is_llama_factory = self.packages == ["llamafactory"]
            pins = LLAMA_FACTORY_STACK.split() if is_llama_factory else self.packages
            env |= {"PYTHONPATH": python_path(*pins)} if pins else {}
        ran = subprocess.run(words + self.args, cwd=folder, env=env, capture_output=True, text=True)
        assert ran.stdout, ran.stderr
        return json.loads(ran.stdout)

    def is_named_by(self, output):
        return any(re.search(self.names, alarm, re.DOTALL) for alarm in alarms(output))


def alarms(output):
    findings = [each for each in output["findings"] if each["severity"] != "note"]
    return [f"{each['rule']}: {each['message']}" for each in findings]


REPORTS = [Report(**entry) for entry in yaml.safe_load((HERE / "reports.yaml").read_text())]
RESTATED = [report for report in REPORTS if report.fix]
