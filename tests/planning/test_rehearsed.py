"""The first choice for a job that does not fit runs in the real framework, and fits there too."""

import pytest

from tests.planning import jobs
from tests.rehearsal.frameworks import jobs as rehearsed
from tests.rehearsal.frameworks.test_recipes import TRL_RECIPE
from tests.rehearsal.frameworks.test_recipes import files as model_and_data
from tests.support.checking import write_files
from tests.support.stacks import python_path

pytestmark = [pytest.mark.frameworks, pytest.mark.slow, pytest.mark.timeout(1800)]

DDP = "distributed_type: MULTI_GPU\nmixed_precision: bf16\nnum_processes: 8\n"


def plan_and_rehearse(folder, files, stack, *options):
    write_files(folder, files)
    found = jobs.answer("plan", "job.sh", "--gpus-per-node", "8", *options)
    assert found["present"]["verdict"] != "fits" and found["layouts"]
    jobs.apply(found["diff"])
    script = (folder / "job.sh").read_text()
    report = rehearsed.rehearse(
        folder, script, env={"PYTHONPATH": python_path(stack)}, timeout=1500
    )
    print(found["diff"], f"Estimated: {found['layouts'][0]['tensor_bytes'] / 2**30:.1f} GiB")
    rehearsed.require_pass(report)
    assert report.tensor_bytes < found["capacity_bytes"]


def test_megatron(folder):
    script = jobs.megatron(1, "", batch=16).replace("pretrain_gpt.py", "pretrain.py")
    plan_and_rehearse(folder, {"job.sh": script}, "megatron-lm-old")


def test_trl(folder):
    recipe = TRL_RECIPE.replace("dtype: bfloat16", "dtype: float32")
    recipe += "gradient_accumulation_steps: 2\nmax_length: 1024\n"
    script = "trl sft --config sft.yaml --accelerate_config ddp.yaml\n"
    files = {"job.sh": script, "sft.yaml": recipe, "ddp.yaml": DDP, **model_and_data()}
    plan_and_rehearse(folder, files, "trl")
