"""The example plugin adds a job spec with public names only."""

import json
import os
import re
from pathlib import Path

from tests.support.checking import write_files
from tests.support.processes import environment, python

EXAMPLE = Path(__file__).parents[2] / "examples" / "job_spec_plugin"


def test_findings_show_the_specs_own_key_and_line(tmp_path):
    entry_point = "[trainguard]\ntoy_job = trainguard_toy_job\n"
    write_files(tmp_path, {"toy_job-1.dist-info/entry_points.txt": entry_point})
    env = {**environment(), "PYTHONPATH": os.pathsep.join([str(tmp_path), str(EXAMPLE)])}
    done = python("-m", "trainguard", "check", "--format", "json", "job.yaml", env=env, cwd=EXAMPLE)
    (finding,) = json.loads(done.stdout)["findings"]
    assert (finding["rule"], finding["file"], finding["line"]) == (
        "ranks-exceed-gpus",
        "job.yaml",
        6,
    )
    assert "cards=4" in finding["message"]


def test_it_imports_only_public_modules():
    imported = re.findall(r"from (\S+) import", (EXAMPLE / "trainguard_toy_job.py").read_text())
    assert set(imported) == {"trainguard.api", "trainguard.hookspecs"}
