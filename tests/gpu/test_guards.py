"""The guards and the doctor over NCCL."""

import json
from pathlib import Path

import pytest

from tests.gpu.launching import last_json_line, torchrun

pytestmark = pytest.mark.gpu

PROGRAM = Path(__file__).parent / "programs/hybrid_shard.py"


def test_a_healthy_run_is_unchanged_and_cuda_is_not_started_early(gpus):
    guarded = torchrun(gpus, PROGRAM)
    assert last_json_line(guarded) == last_json_line(torchrun(gpus, PROGRAM, TRAINGUARD="off"))
    assert guarded.said == []


def test_fewer_ranks_than_gpus_are_repaired(gpus):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    assert "group_size" in torchrun(gpus - 1, PROGRAM, TRAINGUARD="off").output
    guarded = torchrun(gpus - 1, PROGRAM)
    losses = last_json_line(guarded)["losses"]
    assert losses[-1] < losses[0]
    assert len(guarded.said) == 1


def test_the_doctor_runs_its_all_reduce_over_nccl(torch, gpus):
    done = torchrun(gpus, "-m", "trainguard", "doctor", "--format=json")
    assert done.returncode == 0, done.output
    report = json.loads(done.stdout)
    print("all-reduce:", report["all_reduce"])
    assert report["facts"]["GPU"] == torch.cuda.get_device_name(0)
    assert report["all_reduce"]["backend"] == "nccl"
    assert report["all_reduce"]["correct"]
