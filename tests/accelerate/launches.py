"""Pieces from which the tests put launches together."""

import json
import shlex

from tests.support import checking

CURRENT = {"accelerate": "1.16.0", "transformers": "5.27.1"}
LAUNCH = "accelerate launch --config_file a.yaml"
RUN = f"{LAUNCH} train.py"
TORCHRUN = "torchrun --nproc_per_node 8 train.py"
TRAINER = f"{TORCHRUN} --output_dir out"
WRAP = "TRANSFORMER_BASED_WRAP"


def config(kind="MULTI_GPU", **keys):
    """YAML text. A dict becomes a block, and None leaves a key out."""
    lines = []
    for key, value in {"distributed_type": kind, "num_processes": 8, **keys}.items():
        if isinstance(value, dict):
            lines += [f"{key}:", *(f"  {k}: {v}" for k, v in value.items() if v is not None)]
        elif value is not None:
            lines.append(f"{key}: {value}")
    return "\n".join(lines) + "\n"


def fsdp(kind="FSDP", top=None, sizes=None, **keys):
    block = {f"fsdp_{key}": value for key, value in {"auto_wrap_policy": WRAP, **keys}.items()}
    sizes = sizes and {f"parallelism_config_{name}_size": size for name, size in sizes.items()}
    return config(kind, **{"fsdp_config": block, "parallelism_config": sizes, **(top or {})})


def nodes(count=2, processes=16):
    return {"num_machines": count, "num_processes": processes, "main_process_ip": "head"}


def trainer_fsdp(options, **keys):
    return f"{TRAINER} --fsdp '{options}' --fsdp_config {shlex.quote(json.dumps(keys))}"


def job(script=RUN, yaml=None, *, files=None, gpus=8, gpu="H100", **versions):
    """Return a launch script beside `a.yaml`. With no script, the first file is checked alone."""
    files = {**(files or {}), **({} if yaml is None else {"a.yaml": yaml})}
    script = script and f"#!/bin/bash\n{script}\n"
    return checking.job(script, files, gpus_per_node=gpus, gpu=gpu, assume=CURRENT | versions)


def with_config(yaml, flags="", after="", **options):
    return job(f"{LAUNCH} {flags} train.py {after}", yaml, **options)


def with_flags(flags, after="", **options):
    return job(f"accelerate launch {flags} train.py {after}", **options)


def check(*arguments, **options):
    return job(*arguments, **options).check()


def section(report, name):
    (launch,) = report.launches
    return {key: each.raw for key, each in launch.sections[name].entries.items()}
