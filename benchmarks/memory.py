"""The memory estimate against published GPU runs, torch's own tracker and `trainguard rehearse`.

python -m benchmarks.memory published
python -m benchmarks.memory speed
python -m benchmarks.memory fsdp|small|fsdp1|zero|megatron [--jobs 100] [--first-seed 20000]

The tracker judges random jobs under FSDP2 (`fsdp`), and on one GPU or with LoRA (`small`).
A rehearsal judges the other three kinds, and takes about 15 seconds for each job.
"""

import argparse
import collections
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import published_runs
from tests.cost import rehearsed
from tests.cost.cases import LLAMA_8B, Case, arguments, estimate, random_case, random_small_case
from trainguard.checking.api import read_launches
from trainguard.cost.collect import describe
from trainguard.cost.memory.estimate import estimate_memory
from trainguard.cost.memory.fit import DOES_NOT_FIT, FITS, TIGHT, fit_of
from trainguard.model.settings import NotKnown

REAL_SIZE_BYTES = 8 * 2**30
TRACKED_JOBS = {"fsdp": random_case, "small": random_small_case}
ALL_REDUCE = "estimate all_reduce --bytes 32GB --gpu h100 --nodes 2 --gpus-per-node 8"


def cold_seconds(words):
    """The CPU time of the whole command, in a new interpreter."""

    def spent():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = spent()
    command = [sys.executable, "-m", "trainguard", *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return spent() - before


def speed(folder):
    from tests.cost.tracker import peak_bytes

    case = Case(LLAMA_8B, 8, 4096)
    started = time.process_time()
    tracked = peak_bytes(case)
    theirs = time.process_time() - started
    estimated = estimate(case, folder)["tensor_bytes"]
    print(f"Llama-3-8B: {estimated / 2**20:.0f} MiB estimated, {tracked / 2**20:.0f} tracked")
    print(f"the tracker, once imported: {theirs:.1f} s of CPU time")
    memory = arguments(case, folder)
    commands = {
        "estimate memory": memory,
        "check, of the same launch": ["check", *memory[memory.index("--") :]],
        "estimate all_reduce": ALL_REDUCE.split(),
    }
    for name, words in commands.items():
        ours = statistics.median(cold_seconds(words) for _ in range(9))
        print(f"{name}, cold: {ours * 1e3:.0f} ms, {theirs / ours:.0f} times less")


def workloads_of(runs, folder):
    """Yield each run with its workload and its GPU, or with None if it cannot be described."""
    for row in runs:
        try:
            script = published_runs.launch_of(row, folder)
            (launch,) = read_launches(script, **published_runs.cluster_of(row))
            yield row, describe(launch), launch.gpu.value
        except (published_runs.Inexpressible, NotKnown):
            yield row, None, None


def allocation_error(row, workload):
    stage = workload.parallel.pipeline - 1 if row["memory_rank"] == "last" else None
    return abs(estimate_memory(workload, stage).tensor_bytes / row["peak_allocated_bytes"] - 1)


def published(folder):
    errors, verdicts = collections.defaultdict(list), collections.defaultdict(collections.Counter)
    runs = [
        row
        for row in published_runs.rows()
        if row["status"] != "ok" or row["peak_allocated_bytes"] or row["peak_other_bytes"]
    ]
    for row, workload, gpu in workloads_of(runs, folder):
        verdicts[row["source"], row["status"]][workload and fit_of(workload, gpu).verdict] += 1
        if workload and row["peak_allocated_bytes"]:
            size = "8 GiB or more" if row["peak_allocated_bytes"] >= REAL_SIZE_BYTES else "smaller"
            for source in (row["source"], "all sources"):
                errors[size, source].append(allocation_error(row, workload))
    print("Error of the peak allocation")
    for (size, source), each in sorted(errors.items()):
        median, high = statistics.median(each), sorted(each)[len(each) * 9 // 10]
        print(f"  {size:14}{source:18}{len(each):4} runs: median {median:.1%}, p90 {high:.1%}")
    print("Verdicts")
    for (source, status), counts in sorted(verdicts.items()):
        shown = ", ".join(f"{each} {counts[each]}" for each in (FITS, TIGHT, DOES_NOT_FIT, None))
        print(f"  {source:18}{status:16}{counts.total():5} runs: {shown}")


def compare(kind, seed, folder):
    """Return a random job, and the ratio of the estimate to its measured peak."""
    if kind in TRACKED_JOBS:
        from tests.cost.tracker import peak_bytes

        case = TRACKED_JOBS[kind](seed)
        return case, estimate(case, folder)["tensor_bytes"] / peak_bytes(case)
    job, folder = rehearsed.JOBS[kind](seed), folder / str(seed)
    measured = rehearsed.rehearsed_bytes(job, folder)
    return job, rehearsed.estimated(job, folder)["tensor_bytes"] / measured


def accuracy(kind, seeds, folder):
    errors = []
    for seed in seeds:
        case, ratio = compare(kind, seed, folder)
        miss = ratio - 1
        errors.append(abs(miss))
        print(f"seed {seed}: {miss:+.2%}", case if abs(miss) > 0.02 else "", flush=True)
    within = sum(error <= 0.05 for error in errors)
    print(f"{within} of {len(errors)} jobs within 5%", end="; ")
    print(f"median error {statistics.median(errors):.2%}, worst {max(errors):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("published", "speed", *TRACKED_JOBS, *rehearsed.JOBS))
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=20000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.what == "speed":
            speed(Path(name))
        elif options.what == "published":
            published(Path(name))
        else:
            seeds = range(options.first_seed, options.first_seed + options.jobs)
            accuracy(options.what, seeds, Path(name))


if __name__ == "__main__":
    main()
