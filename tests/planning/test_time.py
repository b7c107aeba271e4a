"""`trainguard estimate time`, and its model against published runs."""

import statistics

import pytest

from benchmarks import step_time as benchmark
from tests.planning import jobs
from tests.planning.jobs import answer, run
from tests.support.checking import write_files
from trainguard.cost.time.step import Calibration

PIPELINE = "--pipeline-model-parallel-size 4 --use-distributed-optimizer"


def estimate(folder, flags, *options, nodes=4):
    write_files(folder, {"job.sh": jobs.megatron(nodes, flags)})
    return answer("estimate", "time", "job.sh", *options)


def test_the_figures_agree_with_each_other(folder):
    found = estimate(folder, PIPELINE)
    seconds, (low, high) = found["step_seconds"], found["range_seconds"]
    assert low < seconds < high and all(found["parts_seconds"].values())
    assert sum(found["parts_seconds"].values()) == pytest.approx(seconds)
    assert found["tokens_per_second"] == pytest.approx(256 * 4096 / seconds)
    assert found["gpu_hours"] == pytest.approx(1000 * seconds * 32 / 3600)
    # The products have 7.5 billion weights. Causal attention adds 6 x layers x width x length.
    flops = 6 * 7.5e9 + 6 * 32 * 4096 * 4096
    assert found["mfu"] == pytest.approx(found["tokens_per_second"] * flops / 32 / 989e12, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "part", "change"),
    [
        ("--num-layers-per-virtual-pipeline-stage 2", "bubble", -1),
        ("--overlap-grad-reduce --overlap-param-gather", "communication", -1),
        ("--fp8-format hybrid", "compute", -1),
        ("--tensor-model-parallel-size 4", "communication", 1),
        ("--attention-backend unfused", "compute", 1),
        ("--recompute-granularity full --recompute-method uniform", "compute", 1),
        ("--recompute-granularity selective --recompute-modules mlp", "compute", 1),
        ("--optimizer-cpu-offload", "optimizer", 1),
    ],
)
def test_a_flag_changes_its_part(folder, flags, part, change):
    before = estimate(folder, PIPELINE)["parts_seconds"][part]
    after = estimate(folder, f"{PIPELINE} {flags}")["parts_seconds"][part]
    assert (after / before) ** change > 1.15


def test_a_slower_network_matters_only_between_nodes(folder):
    def slowdown(nodes):
        slow = estimate(folder, "", "--nic-gbps", "25", nodes=nodes)["step_seconds"]
        return slow / estimate(folder, "", nodes=nodes)["step_seconds"]

    assert slowdown(1) == 1 and slowdown(4) > 1.2


def test_it_answers_for_a_faulty_job_that_does_not_fit_and_says_so(folder):
    write_files(folder, {"job.sh": jobs.megatron(1, "--fp16", jobs.MEGATRON_70B)})
    status, text = run("estimate", "time", "job.sh", "--assume", "megatron-core==0.17.0")
    assert status == 0 and "GPU hours" in text
    assert "not expected to fit" in text and "`trainguard check` reports" in text


def test_it_asks_for_the_gpu(folder, capsys):
    write_files(folder, {"job.sh": jobs.megatron(1, "")})
    assert jobs.main(["estimate", "time", "job.sh"]) == 2
    assert "--gpu" in capsys.readouterr().err


def test_a_sample_of_the_published_runs_is_estimated_well():
    rows = benchmark.timed_runs()[::12]
    workloads = benchmark.predictions(rows, benchmark.workload_of)
    runs = [
        (row, benchmark.trainguard_seconds(row, workload, Calibration()))
        for row, workload in zip(rows, workloads, strict=True)
        if workload
    ]
    assert len(runs) > 140 and statistics.median(benchmark.errors(runs)) < 18
