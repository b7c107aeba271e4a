"""Small DeepSpeed launches for the tests."""

import json

from tests.deepspeed.oracle.mutations import put
from tests.support.checking import job

NATIVE = "deepspeed --num_gpus 8 train.py --deepspeed_config ds_config.json"
TRAINER = "deepspeed --num_gpus 8 train.py --deepspeed ds_config.json --output_dir out"
ACCELERATE = "accelerate launch --config_file accelerate.yaml train.py"
HOSTS = "a slots=8\nb slots=8\n"
# As the value of a change, this removes the key.
ABSENT = object()

_FIXED = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 1.0,
    "optimizer.type": "AdamW",
    "zero_optimization.stage": 2,
}
_AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization.stage": 2,
}


def config_text(changes, *, auto=False):
    """`changes` are by dotted path, in which "zero." is short for "zero_optimization."."""
    changes = {key.replace("zero.", "zero_optimization."): value for key, value in changes.items()}
    config = {}
    for path, value in {**(_AUTO if auto else _FIXED), **changes}.items():
        if value is not ABSENT:
            put(config, path, value)
    return json.dumps(config, indent=2)


def accelerate_yaml(block="deepspeed_config_file: ds_config.json", top=""):
    return (
        "compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\nnum_machines: 1\n"
        f"num_processes: 8\ndeepspeed_config: {{{block}}}\n{top}\n"
    )


def launch(script=NATIVE, config=None, files=None, version="0.20.4", **options):
    """With no `script` the config is checked alone. `config` is its text, or changes to it."""
    if not isinstance(config, str):
        config = config_text(config or {}, auto=bool(script) and "--deepspeed_config" not in script)
    saved = {"ds_config.json": config, "hostfile": HOSTS, "accelerate.yaml": accelerate_yaml()}
    assume = {"accelerate": "1.16.0", "transformers": "5.27.1", **options.pop("assume", {})}
    if version:
        assume["deepspeed"] = version
    options = {"gpus_per_node": 8, "gpu": "h100", "assume": assume, **options}
    return job(script and f"#!/bin/bash\n{script}\n", saved | (files or {}), **options)


def check(*arguments, **options):
    return launch(*arguments, **options).check()
