"""The peak of the tensors, against torch's memory tracker."""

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
