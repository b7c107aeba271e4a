"""The same rules in real processes: the launcher, its workers, and the config objects."""

import json
import re
from pathlib import Path

import pytest

from tests.support.processes import environment, free_port, python, run

pytestmark = pytest.mark.frameworks

PROGRAMS = Path(__file__).with_name("programs")
ZERO = PROGRAMS / "zero.py"


def torchrun(*arguments, env):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"
    return python(*launcher, "--master-port", free_port(), ZERO, *arguments, env=env)


def losses(done):
    assert done.returncode == 0, done.output
    return sorted(re.findall(r"loss \d [^;]*;", done.stdout))


def rules(text):
    return re.findall(r"trainguard: \w+\[(?:deepspeed-)?([\w-]+)\]", text)


@pytest.mark.parametrize(
    "stack", [pytest.param("deepspeed-old", marks=pytest.mark.slow), "current"]
)
def test_healthy_zero_1_to_3_is_silent_and_unchanged(stack):
    guarded = torchrun(env=environment(stack))
    assert guarded.said == []
    assert len(losses(guarded)) == 6
    assert losses(guarded) == losses(torchrun(env=environment(stack, TRAINGUARD="off")))


def test_the_launcher_speaks_before_the_model_is_built_and_its_workers_do_not_repeat_it():
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": 1, "offload_param": {"device": "cpu"}},
    }
    Path("ds.json").write_text(json.dumps(config))
    launch = f"deepspeed --num_gpus 2 --master_port {free_port()} {ZERO} --deepspeed_config ds.json"
    done = run("sh", "-c", f"exec {launch} 2>&1", env=environment(CUDA_VISIBLE_DEVICES="6,7"))
    assert len(losses(done)) == 2
    assert sorted(rules(done.stdout)) == ["offload-ignored", "visible-devices-ignored"]
    assert done.stdout.rindex("trainguard:") < done.stdout.index("model built")


def test_the_workers_judge_a_config_that_the_program_loads_and_changes():
    Path("ds.json").write_text('{"train_batch_size": 7, "train_micro_batch_size_per_gpu": 2}')
    Path("helper.py").write_text(
        "import json\ndef load(path): return {**json.load(open(path)), 'train_batch_size': 2}\n"
    )
    Path("train.py").write_text(
        "import argparse, deepspeed, helper, torch\n"
        "deepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--deepspeed_config')\n"
        "args, _ = parser.parse_known_args()\n"
        "config = {**helper.load(args.deepspeed_config), 'zero_optimisation': {'stage': 1}}\n"
        "deepspeed.initialize(model=torch.nn.Linear(2, 2), config=config)\n"
    )
    launch = f"--num_gpus 1 --master_port {free_port()} train.py --deepspeed_config ds.json"
    done = run("deepspeed", *launch.split())
    assert done.returncode == 0, done.output
    assert rules(done.output) == ["ignored-key"]


def test_a_launcher_that_raises_is_explained():
    Path("hostfile").write_text("localhost\n")
    done = run("deepspeed", "--hostfile", "hostfile", ZERO, env=environment("deepspeed-old"))
    assert rules(done.stderr) == ["hostfile-invalid"]
    assert "ValueError: Hostfile contains a bad entry" in done.stderr


def test_ranks_whose_configs_differ_are_named_once():
    done = torchrun("--differ", env=environment())
    (said,) = done.said
    assert "ranks-differ" in said and "gradient_clipping" in said
    assert len(losses(done)) == 2


def test_config_objects_are_judged_as_they_are_made():
    done = python(PROGRAMS / "early.py")
    assert done.returncode == 0, done.output
    steps = dict(re.findall(r"(?ms)^step ([^\n]+)\n(.*?)(?=^step |\Z)", done.stderr))
    assert len(steps) == 13
    for name, output in steps.items():
        healthy = name.startswith("healthy")
        assert rules(output) == ([] if healthy else [name.split()[0]]), output
        assert not (healthy and "raised" in output), name
    assert "raised ValueError" in steps["trainer-mismatch by assignment"]
    assert "torchrun" in steps["removed-key"]
    assert "raised DeepSpeedConfigError" in steps["removed-key"]
