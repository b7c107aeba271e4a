"""Estimate what the fullest GPU of a launch holds at its peak, and whether that fits."""

from __future__ import annotations

import argparse
from typing import Any

from trainguard.checking.masking import secrets_of
from trainguard.cli.workload_options import (
    add_workload_options,
    place_of,
    print_estimates,
    read_workloads,
    reasons_for_no_verdict,
)
from trainguard.cost.memory.fit import DOES_NOT_FIT, FITS, TIGHT, fit_of, host_bytes_per_node
from trainguard.cost.units import show_bytes
from trainguard.cost.workload import State, Workload
from trainguard.model.launch import Launch

_BAR_WIDTH = 40
_VERDICTS = {
    FITS: "The job fits the {gpu}, with {spare} to spare.",
    TIGHT: "The job is tight on the {gpu}: {spare} are left, and fragmentation may use that up.",
    DOES_NOT_FIT: "The job does not fit the {gpu}: it needs {spare} more.",
}

configure = add_workload_options


def run(options: argparse.Namespace) -> int:
    workloads, failures = read_workloads(options)
    hide = secrets_of([launch for launch, _ in workloads]).hide
    records = [_record(launch, workload, options) for launch, workload in workloads]
    for record in records:
        record["model"] = hide(record["model"])
        for key in ("assumptions", "not_checked"):
            record[key] = list(map(hide, record[key]))
    print_estimates(records, failures, options, _lines, worst_by="tensor_bytes")
    return 0


def _evidence(workload: Workload, state: State) -> str:
    has_state = bool(state.validated) if workload.state_backed is None else workload.state_backed
    if has_state and workload.peak_backed is not False:
        if workload.peak_backed or state.validated == "tracker":
            return "the peak of this layout has been compared with torch's memory tracker, on CPU"
        if state.validated == "rehearsal":
            return "the peak of this layout has been compared with rehearsals, on CPU"
    if has_state:
        return "the state of this layout has been compared with the tensors of real runs on CPU"
    return "the estimate has not been validated for this layout"


def _record(launch: Launch, workload: Workload, options: argparse.Namespace) -> dict[str, Any]:
    gpu = launch.gpu.value if launch.gpu.known else None
    fit = fit_of(workload, gpu)
    memory = fit.memory
    has_stages = workload.parallel and workload.parallel.pipeline > 1
    return {
        "launch": place_of(launch),
        "model": workload.model_name or memory.model.kind,
        "parameter_count": memory.model.parameter_count(),
        "layout": memory.state.name,
        "seq_len": workload.seq_len,
        "micro_batch": workload.micro_batch,
        "recompute": bool(workload.recompute),
        "lora_rank": workload.lora and workload.lora.rank,
        "quantization_bits": workload.quantization_bits,
        "pipeline_stage": memory.stage if has_stages else None,
        "tensor_bytes": memory.tensor_bytes,
        "peak_at": memory.moment,
        "peak_bytes": memory.parts,
        "resident_bytes": memory.resident,
        "overhead_bytes": fit.overhead,
        "total_bytes": fit.total_bytes,
        "host_bytes": host_bytes_per_node(memory, launch.topology),
        "host_capacity_bytes": launch.placement.memory_per_node,
        "gpu": gpu and gpu.name,
        "capacity_bytes": fit.capacity_bytes,
        "verdict": fit.verdict,
        "fits": fit.verdict and fit.verdict != DOES_NOT_FIT,
        "not_checked": reasons_for_no_verdict(launch, workload, options),
        "assumptions": [*memory.state.assumptions, *workload.assumptions],
        "evidence": _evidence(workload, memory.state),
    }


def _lines(record: dict[str, Any]) -> list[str]:
    total, capacity = record["total_bytes"], record["capacity_bytes"]

    def bar(name: str, size: int) -> str:
        marks = "#" * round(_BAR_WIDTH * size / max(total, capacity or 1))
        return f"  {name:14}{show_bytes(size):>10}  {marks}".rstrip()

    traits = [record["layout"], f"{record['micro_batch']} x {record['seq_len']} tokens"]
    optional = {
        "recompute": "recomputation",
        "lora_rank": "LoRA of rank {}",
        "quantization_bits": "{}-bit weights",
    }
    traits += [text.format(record[key]) for key, text in optional.items() if record[key]]
    stage = record["pipeline_stage"]
    where = "a GPU" if stage is None else f"the fullest GPU, of pipeline stage {stage},"
    resident = (f"{name} {show_bytes(size)}" for name, size in record["resident_bytes"].items())
    return [
        f"{record['launch']}: {record['model']}, {record['parameter_count']:,} parameters",
        ", ".join(traits),
        f"Memory of {where} at its peak, in the {record['peak_at']}:",
        *(bar(name, size) for name, size in record["peak_bytes"].items()),
        bar("all tensors", record["tensor_bytes"]),
        *(bar(name, size) for name, size in record["overhead_bytes"].items()),
        bar("total", total),
        *([bar("capacity", capacity)] if capacity else []),
        _verdict_line(record),
        *_host_lines(record["host_bytes"], record["host_capacity_bytes"]),
        f"Every optimizer step needs: {', '.join(resident)}.",
        f"Assumed: {'; '.join(record['assumptions']) or 'nothing'}.",
        f"Evidence: {record['evidence']}.",
    ]


def _verdict_line(record: dict[str, Any]) -> str:
    gpu, capacity, verdict = record["gpu"], record["capacity_bytes"], record["verdict"]
    if verdict == TIGHT and record["total_bytes"] > capacity:
        return (
            f"The job is tight on the {gpu}: it fits only if it keeps less state than is assumed."
        )
    if verdict:
        spare = show_bytes(abs(capacity - record["total_bytes"]))
        return _VERDICTS[verdict].format(gpu=gpu, spare=spare)
    if record["not_checked"]:
        return f"It is not known whether the job fits: {'; '.join(record['not_checked'])}."
    return f"The capacity of the {gpu} is not known." if gpu else "Give --gpu to see if it fits."


def _host_lines(needed: int, requested: int | None) -> list[str]:
    if not needed:
        return []
    line = f"Offloading needs at least {show_bytes(needed)} of host memory on each node"
    if requested:
        line += (
            f", {'but' if needed > requested else 'and'} the job asks for {show_bytes(requested)}"
        )
    return [f"{line}."]
