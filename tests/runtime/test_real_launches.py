import json

import pytest

from tests.support.processes import ROOT, environment, free_port, python, run

pytestmark = pytest.mark.frameworks

FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}


def healthy(stack="current", **variables):
    done = run(
        *("torchrun", "--nproc-per-node=2", f"--master-port={free_port()}"),
        ROOT / "tests/runtime/programs/accelerate_job.py",
        env=environment(stack, **variables),
    )
    assert done.returncode == 0, done.output
    return json.loads(done.stdout.partition("RESULT")[2].splitlines()[0]), done


def assert_no_frames(result):
    # If a step imports a module, Python asks every import hook about it.
    assert len(result["frames"]) == 4
    assert {name for step in result["frames"] for name in step} <= {"trainguard._boot.find_spec"}


@pytest.mark.parametrize("variables", [{}, {**FSDP, "FSDP_VERSION": 2}], ids=["ddp", "fsdp2"])
def test_a_healthy_job_is_unchanged_and_silent(variables):
    stock, _ = healthy(TRAINGUARD="off", **variables)
    guarded, done = healthy(**variables)
    assert guarded["losses"] == stock["losses"]
    assert guarded["losses"][-1] < guarded["losses"][0]
    assert "trainguard" not in done.stderr
    assert done.said == []
    assert_no_frames(guarded)


def test_hybrid_sharding_is_repaired_under_an_old_accelerate():
    hybrid = {**FSDP, "FSDP_SHARDING_STRATEGY": "HYBRID_SHARD", "PRETEND_GPUS": 8}
    result, done = healthy("accelerate-old", FSDP_USE_ORIG_PARAMS="true", **hybrid)
    [line] = done.said
    assert "repaired HYBRID_SHARD -> FULL_SHARD" in line
    assert result["losses"][-1] < result["losses"][0]
    assert_no_frames(result)


def test_the_demo_shows_each_fault_and_its_repair():
    done = python("-m", "examples.demo", cwd=ROOT, timeout=590)
    assert done.returncode == 0, done.output
    text = " ".join(done.stdout.split())
    for expected in (
        "error[recipe-unknown-key]",
        "error[rehearse-hang]",
        '"stage": 3',
        "The arg 'group_size' (8) must not exceed the world size (2)",
        "trained with FULL_SHARD",
        "ZeroDivisionError",
        "global batch 1680, micro batch 6",
        "DeepEP is accepted",
    ):
        assert expected in text
    assert text.count("[fsdp-hybrid-shard]") == 1
