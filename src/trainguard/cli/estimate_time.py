"""Estimate how long an optimizer step of a launch takes, and where the time goes."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from trainguard.checking.masking import secrets_of
from trainguard.cli.network_options import add_network_options, assumed_options, network_of
from trainguard.cli.workload_options import (
    add_workload_options,
    place_of,
    print_estimates,
    read_workloads,
)
from trainguard.cost.collectives.network import Network
from trainguard.cost.memory.fit import DOES_NOT_FIT, TIGHT, fit_of
from trainguard.cost.time.limits import limits_of
from trainguard.cost.time.step import step_time, throughput_of
from trainguard.cost.units import show_seconds
from trainguard.cost.workload import Workload
from trainguard.model.findings import Finding
from trainguard.model.holes import shown
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown
from trainguard.planning.verification import faults_of
from trainguard.util.wording import counted, listed

_PART_NAMES = {
    "compute": "compute",
    "communication": "exposed communication",
    "bubble": "pipeline bubble",
    "optimizer": "optimizer",
}
_MEMORY_WARNINGS = {
    DOES_NOT_FIT: "The job is not expected to fit in GPU memory. `trainguard plan` looks for a "
    "layout that does.",
    TIGHT: "The job is tight in GPU memory, so it may run out.",
}
_HOUR = 3600


def configure(parser: argparse.ArgumentParser) -> None:
    add_workload_options(parser)
    add_network_options(parser)


def run(options: argparse.Namespace) -> int:
    workloads, failures = read_workloads(options)
    hide = secrets_of([launch for launch, _ in workloads]).hide
    records = []
    for launch, workload in workloads:
        try:
            records.append(_record(launch, workload, options, hide))
        except NotKnown as stop:
            failures.append(hide(failure_of(launch, stop)))
    print_estimates(records, failures, options, _lines, worst_by="step_seconds")
    return 0


def failure_of(launch: Launch, stop: NotKnown) -> str:
    reason, remedy = stop.unknown
    return f"{place_of(launch)}: {shown(reason)}" + (f" ({remedy})" if remedy else "")


def network_for(launch: Launch, options: argparse.Namespace) -> Network:
    """Raises NotKnown if the launch's GPU or its number of ranks is not known."""
    gpu, topology = launch.gpu.value, launch.topology
    ranks = topology.world_size.value
    nodes = topology.nodes.value if topology.nodes.known else 1
    return network_of(options, gpu, max(1, nodes), max(1, ranks // max(1, nodes)))


def faults_sentence(faults: Sequence[Finding]) -> str:
    counts = {kind: sum(each.severity == kind for each in faults) for kind in ("error", "warning")}
    found = listed([counted(count, kind) for kind, count in counts.items() if count])
    rules = ", ".join(dict.fromkeys(each.rule for each in faults))
    return f"`trainguard check` reports {found} for this launch ({rules})."


def _record(
    launch: Launch, workload: Workload, options: argparse.Namespace, hide: Callable[[str], str]
) -> dict[str, Any]:
    assert workload.model is not None and workload.state is not None
    network = network_for(launch, options)
    time = step_time(workload, network)
    throughput = throughput_of(workload, network, time)
    verdict, faults = fit_of(workload, network.gpu).verdict, faults_of(launch)
    warnings = [_MEMORY_WARNINGS[verdict]] if verdict in _MEMORY_WARNINGS else []
    warnings += [faults_sentence(faults)] if faults else []
    total = workload.steps and workload.steps * time.seconds
    assumptions = [*workload.assumptions, *assumed_options(options, network)]
    return {
        "launch": place_of(launch),
        "model": hide(workload.model_name or workload.model.kind),
        "layout": workload.state.name,
        "gpu": network.gpu.name,
        "gpus": network.ranks,
        "seq_len": workload.seq_len,
        "micro_batch": workload.micro_batch,
        "global_batch": workload.global_batch,
        "step_seconds": time.seconds,
        "range_seconds": list(time.likely_range),
        "parts_seconds": time._asdict(),
        "tokens_per_step": throughput.tokens_per_step,
        "tokens_per_second": throughput.tokens_per_second,
        "mfu": throughput.mfu,
        "steps": workload.steps,
        "total_seconds": total,
        "gpu_hours": total and total * network.ranks / _HOUR,
        "verdict": verdict,
        "fits": verdict and verdict != DOES_NOT_FIT,
        "warnings": warnings,
        "not_checked": [hide(shown(each)) for each in (*workload.doubts, *workload.omissions)],
        "extrapolations": list(limits_of(workload, network)),
        "assumptions": list(map(hide, ["every sequence has its full length", *assumptions])),
    }


def _duration(seconds: float) -> str:
    for unit, size in (("days", 24 * _HOUR), ("hours", _HOUR), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return show_seconds(seconds)


def _lines(record: dict[str, Any]) -> list[str]:
    seconds, (low, high) = record["step_seconds"], record["range_seconds"]
    rate, gpus = record["tokens_per_second"], record["gpus"]
    lines = [
        f"{record['launch']}: {record['model']}, {record['layout']}, on {gpus} x {record['gpu']}",
        f"A step trains on {counted(record['global_batch'], 'sequence')} of "
        f"{record['seq_len']:,} tokens.",
        f"  {'step time':24}{show_seconds(seconds):>8}  "
        f"(likely {show_seconds(low)} to {show_seconds(high)})",
    ]
    lines += [
        f"    {_PART_NAMES[part]:22}{show_seconds(size) if size else '0':>8}{size / seconds:6.0%}"
        for part, size in record["parts_seconds"].items()
    ]
    lines.append(f"  {'tokens per second':22}{rate:10,.0f}  ({rate / gpus:,.0f} on each GPU)")
    lines.append(f"  {'MFU':24}{record['mfu']:8.0%}  (of the 16-bit peak)")
    if steps := record["steps"]:
        hours = record["gpu_hours"]
        lines.append(
            f"The job of {steps:,} steps takes about {_duration(steps * seconds)} "
            f"(likely {_duration(steps * low)} to {_duration(steps * high)}), which is "
            f"{hours:,.{0 if hours >= 10 else 2}f} GPU hours."
        )
    lines += record["warnings"]
    lines += [f"Not checked: {reason}." for reason in record["not_checked"]]
    lines += [f"Extrapolated: {reason}." for reason in record["extrapolations"]]
    return [*lines, f"Assumed: {'; '.join(record['assumptions'])}."]
