"""The job of the walk-through, from a recipe that does not fit to a rehearsal that passes."""

import json
import shutil

import pytest

from tests.rehearsal.frameworks.test_recipes import files
from tests.support.checking import write_files
from tests.support.processes import ROOT, environment, run

pytestmark = [pytest.mark.frameworks, pytest.mark.slow, pytest.mark.timeout(1800)]


def test_a_70b_recipe_is_refused_planned_and_rehearsed(tmp_path):
    shutil.copytree(ROOT / "examples/demo_jobs", tmp_path, dirs_exist_ok=True)
    given = {name.replace("model/", "llama-70b/"): text for name, text in files().items()}
    del given["llama-70b/config.json"]
    write_files(tmp_path, given)

    def shell(command):
        env = environment("trl", DS_ACCELERATOR=None, CUDA_VISIBLE_DEVICES=None)
        return run("bash", "-c", command, cwd=tmp_path, env=env, timeout=1700)

    assert "error[gpu-memory]" in shell("trainguard check finetune.sbatch").stdout
    assert shell("trainguard plan finetune.sbatch --format diff | patch -p0").returncode == 0
    assert shell("trainguard check finetune.sbatch").returncode == 0
    done = shell("trainguard rehearse finetune.sbatch --timeout 1500 --format json")
    report = json.loads(done.stdout)
    print(report["tensor_bytes"], report["phases"])
    assert report["outcome"] == "passed", done.output
