"""The estimate against published runs on GPUs, and against rehearsals of the real frameworks."""

import statistics

import pytest

from benchmarks import memory, published_runs
from trainguard.cost.memory.fit import DOES_NOT_FIT, fit_of


def test_published_runs_of_real_size(tmp_path):
    runs = [
        row
        for row in published_runs.rows()
        if row["status"] == "oom" or (row["peak_allocated_bytes"] or 0) >= memory.REAL_SIZE_BYTES
    ]
    errors = []
    for row, workload, gpu in memory.workloads_of(runs, tmp_path):
        assert (fit_of(workload, gpu).verdict == DOES_NOT_FIT) == (row["status"] == "oom")
        if row["peak_allocated_bytes"]:
            errors.append(memory.allocation_error(row, workload))
    assert len(errors) >= 25 and statistics.median(errors) < 0.03


@pytest.mark.slow
@pytest.mark.frameworks
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("kind", "seed"), [("fsdp1", 30), ("zero", 1), ("zero", 16), ("zero", 23), ("megatron", 1)]
)
def test_the_peak_of_a_rehearsal(kind, seed, tmp_path):
    assert memory.compare(kind, seed, tmp_path)[1] == pytest.approx(1, abs=0.05)
