"""The workers get the environment that Accelerate's own launcher would give them."""

import json
import subprocess
import sys

import pytest

from tests.support.checking import check_script
from trainguard.api import NotKnown
from trainguard.rehearsal.from_launch import prepare

pytestmark = pytest.mark.frameworks

HEAD = "compute_environment: LOCAL_MACHINE\nnum_processes: 2\n"
FILES = {
    "train.py": "",
    "ds.json": "{}",
    "zero.yaml": HEAD + "distributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config:\n"
    "  zero_stage: 3\n  zero3_init_flag: true\n  offload_param_device: none\n"
    "  gradient_clipping: 1.0\n  gradient_accumulation_steps: 4\n",
    "file.yaml": HEAD + "distributed_type: DEEPSPEED\ndebug: true\ndeepspeed_config:\n"
    "  deepspeed_config_file: ds.json\n",
    "fsdp1.yaml": HEAD + "distributed_type: FSDP\nfsdp_config:\n  fsdp_sharding_strategy: 1\n"
    "  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n  fsdp_use_orig_params: false\n",
    "fsdp2.yaml": HEAD + "distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 2\n"
    "  fsdp_reshard_after_forward: true\nparallelism_config:\n  parallelism_config_tp_size: 2\n"
    "dynamo_config:\n  dynamo_backend: INDUCTOR\n",
}
LAUNCHES = [
    "--num_processes 1",
    "--cpu",
    "--multi_gpu --num_processes 2 --mixed_precision fp16 --dynamo_backend eager",
    "--use_deepspeed --num_processes 2 --zero_stage 2 --offload_optimizer_device cpu",
    "--use_fsdp --num_processes 2 --fsdp_offload_params true",
    "--config_file zero.yaml --mixed_precision no",
    *(f"--config_file {name}" for name in FILES if name.endswith(".yaml")),
]
ASK_ACCELERATE = """
import json, sys
from accelerate.commands import launch
from accelerate.utils import launch as prepare
found = []
prepare.is_port_in_use = lambda port: False
launch.simple_launcher = lambda args: found.append(prepare.prepare_simple_launcher_cmd_env(args)[1])
launch.multi_gpu_launcher = lambda args: found.append(prepare.prepare_multi_gpu_env(args))
launch.deepspeed_launcher = lambda args: found.append(prepare.prepare_deepspeed_cmd_env(args)[1])
for flags in json.loads(sys.argv[1]):
    sys.argv = ["launch", *flags.split(), "train.py"]
    launch.main()
print(json.dumps(found))
"""


def settings(environment):
    names = ("ACCELERATE_", "FSDP_", "PARALLELISM_", "PYTHONPATH")
    return {name: value for name, value in environment.items() if name.startswith(names)}


def test_the_environment_is_that_of_the_real_launcher(tmp_path):
    ours = []
    for flags in LAUNCHES:
        report = check_script(f"accelerate launch {flags} train.py", FILES, folder=tmp_path)
        ours.append(settings(prepare(report.launches[0], {}).environment))
    answer = subprocess.check_output(
        [sys.executable, "-c", ASK_ACCELERATE, json.dumps(LAUNCHES)],
        cwd=tmp_path,
        env={"HOME": str(tmp_path), "TRAINGUARD": "off"},
    )
    theirs = map(settings, json.loads(answer))
    for flags, mine, real in zip(LAUNCHES, ours, theirs, strict=True):
        assert mine.items() ^ real.items() == set(), flags


@pytest.mark.parametrize("flags", LAUNCHES)
def test_a_launch_with_an_unknown_release_can_be_rehearsed(tmp_path, flags):
    script = f"conda activate elsewhere\naccelerate launch {flags} train.py"
    made = prepare(check_script(script, FILES, folder=tmp_path).launches[0], {})
    assert made.job.interpreter == sys.executable
    assert ("ACCELERATE_USE_FSDP" in made.environment) == ("fsdp" in flags)


def test_a_config_file_that_cannot_be_read_is_not_guessed(tmp_path):
    script = "accelerate launch --num_processes 2 --num_machines 1 --config_file $CONFIG train.py"
    with pytest.raises(NotKnown, match="CONFIG"):
        prepare(check_script(script, FILES, folder=tmp_path).launches[0], {})
