"""The rules about the job's Python environment, and about its script's path."""

import json

import pytest

from tests.check.environments import SITE, environment_files
from tests.support.checking import job, write_files
from tests.support.processes import environment, python
from tests.support.rule_cases import RuleCase, each_case

LAUNCH = "torchrun --nproc_per_node 2 t.py"


def on(gpu, torch):
    return job(LAUNCH, gpu=gpu, assume={"torch": torch})


def in_environment(gpu="B200", version_py=None, **packages):
    files = environment_files("env", **packages)
    if version_py:
        files[f"env/{SITE}/torch/version.py"] = version_py
    return job(f"source env/bin/activate\n{LAUNCH}", files, gpu=gpu)


def built(version, cuda):
    text = f"__version__ = '{version}'\ncuda: Optional[str] = '{cuda}'\n"
    return in_environment(torch=version.partition("+")[0], version_py=text)


def pinning(runtime):
    needs = [f'nvidia-cuda-runtime-cu12=={runtime}; platform_system == "Linux"']
    return in_environment(torch="2.7.0", requires={"torch": needs})


def with_trl(requirement, transformers="4.50.0"):
    return in_environment(trl="0.24.0", transformers=transformers, requires={"trl": [requirement]})


def trainer(version, ranks=2):
    script = f"torchrun --nproc_per_node {ranks} t.py --output_dir o --bf16 true --max_steps 5"
    return job(script, assume={"transformers": version})


def zero(version, stage=2, accumulation=4, offload="none"):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "zero_optimization": {"stage": stage, "offload_optimizer": {"device": offload}},
    }
    script = "deepspeed --num_gpus 2 t.py --deepspeed_config ds.json"
    return job(script, {"ds.json": json.dumps(config)}, assume={"deepspeed": version})


def script(path, beside, before=""):
    return job(f"{before}torchrun {path}", {beside: ""})


KERNELS, WRONG, MISSING = "torch-lacks-gpu-kernels", "release-trains-wrongly", "script-not-found"
CASES = [
    RuleCase(KERNELS, "error", on("B200", "2.5.1+cu121"), on("H100", "2.5.1+cu121"), "12.1 12.8"),
    RuleCase(KERNELS, "error", on("RTX 5090", "2.7.0+cu126"), on("RTX 5090", "2.7.0+cu128")),
    RuleCase(KERNELS, "error", on("V100", "2.9.0+cu130"), on("T4", "2.9.0+cu130"), "sm_70 12.6"),
    RuleCase(KERNELS, "error", on("V100", "2.11.0+cu128"), on("V100", "2.9.0+cu128")),
    RuleCase(KERNELS, "error", on("MI300X", "2.9.0+cu128"), on("MI300X", "2.9.0+rocm6.4"), "ROCm"),
    RuleCase(KERNELS, "error", built("2.5.1+cu124", "12.4"), on("B200", "2.5.1"), "env B200"),
    RuleCase(KERNELS, "error", pinning("12.6.77"), pinning("12.8.90")),
    RuleCase(KERNELS, "warning", built("2.5.1", "12.6"), built("2.7.0", "12.8"), "PTX"),
    RuleCase(KERNELS, "warning", in_environment(torch="2.9.0+cpu"), job(LAUNCH, gpu="B200")),
    RuleCase(
        "requirements-conflict",
        "note",
        with_trl("transformers>=4.56.1"),
        with_trl('transformers>=4.56.1; extra == "dev"'),
        "trl transformers>=4.56.1 4.50.0",
    ),
    RuleCase(
        "requirements-conflict",
        "note",
        with_trl("Transformers[torch] (<5,>=4.57)"),
        with_trl("transformers>=4.57", "4.57.0.dev0"),
    ),
    RuleCase(WRONG, "error", trainer("4.46.2"), trainer("4.46.3"), "4.46.2 4.46.3 https://"),
    RuleCase(WRONG, "error", trainer("4.46.2"), trainer("4.46.2", ranks=1)),
    RuleCase(WRONG, "error", zero("0.17.6"), zero("0.17.5"), "ZeRO-2 0.18.3"),
    RuleCase(WRONG, "error", zero("0.18.2"), zero("0.18.3")),
    RuleCase(WRONG, "error", zero("0.18.0"), zero("0.18.0", stage=3)),
    RuleCase(WRONG, "error", zero("0.18.0"), zero("0.18.0", accumulation=1)),
    RuleCase(WRONG, "error", zero("0.18.0"), zero("0.18.0", offload="cpu")),
    RuleCase(MISSING, "error", script("stf.py", "sft.py"), script("dpo.py", "ppo.py"), "sft.py"),
    RuleCase(
        MISSING, "error", script("a/trian.py", "a/train.py"), script("a/train.py", "train.py")
    ),
    RuleCase(
        MISSING,
        "error",
        script("run-clm.py", "run_clm.py"),
        script("train_v3.py", "train_v2.py"),
        "run_clm.py",
    ),
    RuleCase(
        MISSING,
        "error",
        script("trainn.py", "train.py"),
        script("trainn.py", "train.py", before="apptainer exec x.sif "),
    ),
    RuleCase(
        MISSING,
        "error",
        script("trainn.py", "train.py"),
        script("trainn.py", "train.py", before="cp train.py trainn.py\n"),
    ),
]


@each_case(CASES)
def test_rule(case):
    case.verify()


IN_A_JOB = """
import transformers
from tests.support.fake_gpus import GB200, fake_gpus
fake_gpus(1, GB200, initialized=True)
transformers.TrainingArguments("out", use_cpu=True, report_to=[])
"""


@pytest.mark.frameworks
def test_a_running_job_is_told_that_torch_lacks_its_kernels(here):
    write_files(here, environment_files("env", torch="2.13.0+cu126"))
    env = environment()
    env["PYTHONPATH"] += f":{here}/env/{SITE}"
    done = python("-c", IN_A_JOB, env=env, cwd=here)
    assert done.returncode == 0, done.output
    (said,) = done.said
    assert "error[torch-lacks-gpu-kernels]: torch 2.13.0+cu126" in said
