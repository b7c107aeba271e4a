"""The peak of the tensors, against torch's memory tracker and against CUDA's allocator."""

import shutil

import pytest

from tests.rehearsal.tracking import run_rehearsal, run_tracker

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize(
    "job",
    [
        ("two-layers", "fsdp2", 4096, 8),
        pytest.param(("1b", "plain", 4096, 1), marks=pytest.mark.slow),
        pytest.param(("8b", "fsdp2", 4096, 8), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_peak_is_within_three_percent_of_the_tracker(job):
    assert run_rehearsal(*job)["peak"] == pytest.approx(run_tracker(*job)["peak"], rel=0.03)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
def test_peak_is_close_to_that_of_the_cuda_allocator():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    job = ("1b", "plain", 1024, 1)
    real = run_tracker(*job, mode="gpu")["peak"]
    # The allocator also counts the workspaces of cuBLAS and of the attention kernels.
    assert run_rehearsal(*job)["peak"] == pytest.approx(real, rel=0.05)
