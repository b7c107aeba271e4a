"""Real launchers and workers, with the installed package and no change to their code."""

import re
import sys
from pathlib import Path

import pytest

from tests.accelerate.launches import fsdp
from tests.support.processes import environment, free_port, python, run

pytestmark = pytest.mark.frameworks

PROGRAMS = Path(__file__).parent / "programs"
BUILDING = "BUILDING THE MODEL"


def rules_said(output):
    return re.findall(r"^trainguard: \w+\[([\w-]+)\]", output, re.MULTILINE)


def launch(folder, yaml, launcher=("accelerate", "launch"), stack="current", **variables):
    (folder / "a.yaml").write_text(yaml)
    flags = ["--config_file", "a.yaml", "--num_processes", 2, "--main_process_port", free_port()]
    env = environment(stack, HF_HOME=folder, **variables)
    return run(*launcher, *flags, PROGRAMS / "train.py", env=env, cwd=folder)


def test_a_healthy_job_is_silent(tmp_path):
    done = launch(tmp_path, fsdp(version=2, auto_wrap_policy=None))
    assert (done.returncode, done.said) == (0, []), done.output
    assert "TRAINED" in done.stdout


@pytest.mark.parametrize(
    ("stack", "launcher"),
    [
        ("current", ("accelerate", "launch")),
        ("accelerate-old", (sys.executable, "-m", "accelerate.commands.launch")),
    ],
)
def test_the_launcher_speaks_once_before_the_model_is_built(tmp_path, stack, launcher):
    yaml = fsdp(
        auto_wrap_policy=None,
        transformer_layer_cls_to_wrap="Block",
        reshard_after_forward="SHARD_GRAD_OP",
        backward_prefetch_policy="BACKWARD_PRE",
    )
    done = launch(tmp_path, yaml, launcher, stack)
    expected = ["accelerate-ignored-key", "fsdp-strategy-ignored", "fsdp-no-wrap-policy"]
    assert rules_said(done.stderr) == rules_said(done.stderr.partition(BUILDING)[0]) == expected
    assert "a.yaml:6" in done.stderr
    assert "TRAINED" in done.stdout, done.output


def test_strict_mode_stops_the_launcher_before_any_worker(tmp_path):
    done = launch(
        tmp_path, fsdp(transformer_layer_cls_to_wrap="Block, Linear"), TRAINGUARD="strict"
    )
    assert rules_said(done.stderr) == ["fsdp-wrap-classes"]
    assert done.returncode != 0
    assert BUILDING not in done.stderr


def test_workers_under_torchrun_speak_once(tmp_path):
    env = environment(
        ACCELERATE_USE_FSDP="true",
        FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP",
        FSDP_RESHARD_AFTER_FORWARD="SHARD_GRAD_OP",
    )
    flags = ["--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    done = run("torchrun", *flags, PROGRAMS / "train.py", env=env, cwd=tmp_path)
    before = done.stderr.partition(BUILDING)[0]
    assert rules_said(done.stderr) == rules_said(before) == ["fsdp-strategy-ignored"]
    assert "TRAINED" in done.stdout, done.output


# Only parses, so no launcher starts and nothing connects.
PARSE_ON_EACH_NODE = """
import os, sys
from accelerate.commands.launch import launch_command_parser
for scene in sys.argv[1:]:
    node, rank, address = scene.split()
    os.environ.pop("TRAINGUARD_SAID", None)
    os.environ.update(SLURM_NODEID=node, SLURM_PROCID=node, SLURMD_NODENAME=f"gpu{node}")
    print("SCENE", scene, file=sys.stderr)
    sys.argv[1:] = f"--multi_gpu --num_machines 3 --num_processes 6 --machine_rank {rank}".split()
    sys.argv += ["--main_process_ip", address, "train.py"]
    launch_command_parser().parse_args()
"""


def test_under_srun_the_second_node_says_that_it_is_rank_0_too(tmp_path):
    faulty = ["0 0 gpu0", "1 0 gpu0", "2 0 gpu0"]
    healthy = ["1 1 gpu0", "1 0 gpu1-ib", "1 0 127.0.0.1"]
    env = environment(HF_HOME=tmp_path, SLURM_LOCALID=0, SLURM_STEP_NUM_NODES=3)
    done = python("-c", PARSE_ON_EACH_NODE, *faulty, *healthy, env=env)
    assert done.returncode == 0, done.output
    said = [rules_said(part) for part in done.stderr.split("SCENE ")[1:]]
    assert said == [[], ["node-rank-repeated"], [], [], [], []]


# What each scene draws, and whether the framework then raises.
SCENES = {
    "healthy-fsdp1": (None, False),
    "healthy-mesh": (None, False),
    "healthy-no-wrap": (None, False),
    "healthy-policy-set-late": (None, False),
    "healthy-trainer": (None, False),
    "healthy-trainer-ddp": (None, False),
    "healthy-trainer-copied": (None, False),
    "strategy-in-reshard": ("fsdp-strategy-ignored", False),
    "classes": ("fsdp-wrap-classes", True),
    "healthy-small-unwrapped": (None, False),
    "no-policy": ("fsdp-no-wrap-policy", False),
    "size": ("accelerate-parallelism-value", True),
    "product": ("accelerate-parallelism-world", True),
    "variables": ("fsdp-not-enabled", False),
    "size-variables": ("accelerate-parallelism-not-enabled", False),
    "trainer-intervals": ("trainer-intervals", True),
    "trainer-unread-key": ("trainer-fsdp-config", False),
    "trainer-checkpointing": ("trainer-sharding-conflict", True),
    "trainer-classes": ("fsdp-wrap-classes", True),
}


@pytest.fixture(scope="module", params=["current", "accelerate-old"])
def scenes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    done = python(PROGRAMS / "objects.py", *SCENES, env=environment(request.param), cwd=folder)
    assert done.returncode == 0, done.output
    return dict(part.split("\n", 1) for part in done.stderr.split("SCENE ")[1:])


@pytest.mark.parametrize("scene", SCENES)
def test_objects_built_in_python(scenes, scene):
    output, (rule, raises) = scenes[scene], SCENES[scene]
    assert rules_said(output) == ([rule] if rule else []), output
    assert ("RAISED" in output) == raises, output
    assert rules_said(output.partition(BUILDING)[2]) == []
