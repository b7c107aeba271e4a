"""Estimate what the fullest GPU of a launch holds at its peak."""

from __future__ import annotations

import argparse
import json
from typing import Any

from trainguard.checking.api import read_launches
from trainguard.checking.masking import secrets_of
from trainguard.cli.check import add_launch_options, launch_options
from trainguard.cli.formats import printable
from trainguard.cost.collect import describe
from trainguard.cost.memory.estimate import estimate_memory
from trainguard.cost.units import show_bytes
from trainguard.cost.workload import Workload
from trainguard.model.files import InputError
from trainguard.model.holes import shown
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Setting, Settings, Unknown

_ASSUMED_SEQ_LEN = 2048
_MOST = 10**8
_BAR = 40
_LAUNCHES = "a script, an Accelerate YAML or a DeepSpeed config"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help=_LAUNCHES)
    add("--model", metavar="DIR", help="a folder with a config.json, or a cached model's id")
    add("--seq-len", type=int, metavar="N", help="the tokens of a sequence")
    add("--micro-batch", type=int, metavar="N", help="the sequences of one forward pass on a GPU")
    add_launch_options(parser)


def run(options: argparse.Namespace) -> int:
    for flag, value in (("--seq-len", options.seq_len), ("--micro-batch", options.micro_batch)):
        if value is not None and not 1 <= value <= _MOST:
            nearest = "at least 1" if value < 1 else f"at most {_MOST}"
            raise InputError(f"{flag} {value} is impossible; use {nearest}")
    if not (options.files or options.trailing):
        raise InputError(f"name the launch: {_LAUNCHES}, or a command after --")
    launches = read_launches(*options.files, **launch_options(options))
    if not launches:
        raise InputError(
            f"{', '.join(options.files) or 'the command'}: no launch found; expected {_LAUNCHES} "
            "(a model's config.json goes after --model)"
        )
    records, failures = [], []
    for launch in launches:
        try:
            records.append(_record(launch, _workload(launch, options)))
        except NotKnown as stop:
            reason, remedy = stop.unknown
            failures.append(f"{_place(launch)}: {shown(reason)}" + f" ({remedy})" * bool(remedy))
        except InputError as error:
            failures.append(str(error))
    hide = secrets_of(launches).hide
    for record in records:
        record["model"] = hide(record["model"])
        record["assumptions"] = list(map(hide, record["assumptions"]))
    if records and options.format == "json":
        fullest = max(records, key=lambda record: record["tensor_bytes"])
        print(json.dumps({**fullest, "launches": records} if records[1:] else fullest, indent=2))
    elif records:
        print("\n\n".join("\n".join(map(printable, _lines(record))) for record in records))
    if failures:
        raise InputError(printable(hide("; ".join(failures))))
    return 0


def _place(launch: Launch) -> str:
    return ":".join(str(part) for part in launch.origin if part) or "the command"


def _written_ranks(launch: Launch) -> tuple[int, int] | None:
    """The nodes, and the ranks of each, that a lone config asks for."""
    section = launch.sections.get("accelerate", Settings())
    written = section.setting("num_processes")
    ranks, nodes = written.raw, section.setting("num_machines").raw
    if written.given and type(ranks) is int and type(nodes) is int and 0 < nodes <= ranks:
        return nodes, ranks // nodes
    return None


def _fill_ranks(launch: Launch, options: argparse.Namespace) -> tuple[str, ...]:
    """A lone config gets a rank for each GPU of the options, unless its own count fits them."""
    if launch.launcher or launch.topology.world_size.known:
        return ()
    gpus = options.gpus_per_node
    nodes, ranks = _written_ranks(launch) or (1, gpus)
    if options.nodes not in (None, nodes):
        nodes, ranks = options.nodes, gpus or ranks
    if ranks is None:
        raise NotKnown(Unknown("the number of ranks is not known", "--gpus-per-node, --nodes"))
    ranks = min(ranks, gpus or ranks)
    launch.topology = launch.topology._replace(
        nodes=Setting("nodes", nodes),
        ranks_per_node=Setting("ranks per node", ranks),
        world_size=Setting("world size", nodes * ranks),
    )
    return (f"{nodes} x {ranks} ranks",)


def _workload(launch: Launch, options: argparse.Namespace) -> Workload:
    assumed = _fill_ranks(launch, options)
    asked = Workload(seq_len=options.seq_len, micro_batch=options.micro_batch, assumptions=assumed)
    workload = asked.over(describe(launch, options.model))
    if workload.seq_len is None:
        clause = f"sequences of {_ASSUMED_SEQ_LEN} tokens (--seq-len)"
        workload = workload.over(Workload(seq_len=_ASSUMED_SEQ_LEN, assumptions=(clause,)))
    if workload.micro_batch is None:
        clause = "a micro-batch of 1 (--micro-batch)"
        workload = workload.over(Workload(micro_batch=1, assumptions=(clause,)))
    return workload


def _evidence(workload: Workload) -> str:
    if workload.peak_backed and workload.state_backed:
        return "the peak of this layout is held to torch's memory tracker, on CPU"
    if workload.state_backed:
        return "the state of this layout is held to real CPU runs; no run backs the other parts"
    return "no run backs this layout's figures"


def _record(launch: Launch, workload: Workload) -> dict[str, Any]:
    memory = estimate_memory(workload)
    gpu = launch.gpu.value if launch.gpu.known else None
    capacity = gpu and gpu.capacity_bytes
    return {
        "launch": _place(launch),
        "model": workload.model_name or memory.model.kind,
        "parameter_count": memory.model.parameter_count(),
        "layout": memory.state.name,
        "seq_len": workload.seq_len,
        "micro_batch": workload.micro_batch,
        "recompute": bool(workload.recompute),
        "lora_rank": workload.lora and workload.lora.rank,
        "pipeline_stage": memory.stage
        if workload.parallel and workload.parallel.pipeline > 1
        else None,
        "tensor_bytes": memory.tensor_bytes,
        "peak_at": memory.moment,
        "peak_bytes": memory.parts,
        "resident_bytes": memory.resident,
        "gpu": gpu and gpu.name,
        "capacity_bytes": capacity,
        "fits": memory.tensor_bytes <= capacity if capacity else None,
        "assumptions": list(workload.assumptions),
        "evidence": _evidence(workload),
    }


def _lines(record: dict[str, Any]) -> list[str]:
    total, capacity = record["tensor_bytes"], record["capacity_bytes"]
    scale = max(total, capacity or 1)

    def bar(name: str, size: int) -> str:
        return f"  {name:12}{show_bytes(size):>10}  {'#' * round(_BAR * size / scale)}".rstrip()

    traits = [record["layout"], f"{record['micro_batch']} x {record['seq_len']} tokens"]
    traits += ["recomputation"] * record["recompute"]
    traits += [f"LoRA of rank {record['lora_rank']}"] * bool(record["lora_rank"])
    stage = record["pipeline_stage"]
    where = "a GPU" if stage is None else f"the fullest GPU, of pipeline stage {stage},"
    lines = [
        f"{record['launch']}: {record['model']}, {record['parameter_count']:,} parameters",
        ", ".join(traits),
        f"Tensors on {where} at their peak, in the {record['peak_at']}:",
        *(bar(name, size) for name, size in record["peak_bytes"].items()),
        bar("total", total),
    ]
    if capacity:
        spare = show_bytes(abs(capacity - total))
        verdict = f"They fit the {record['gpu']}, with {spare} to spare."
        if not record["fits"]:
            verdict = f"They do not fit the {record['gpu']}: {spare} too much."
        lines += [bar("capacity", capacity), verdict]
    else:
        lines.append(
            "Its capacity is not known." if record["gpu"] else "Give --gpu to see if they fit."
        )
    resident = (f"{name} {show_bytes(size)}" for name, size in record["resident_bytes"].items())
    return [
        *lines,
        f"Every optimizer step needs: {', '.join(resident)}.",
        "Not counted: the CUDA context, NCCL's buffers and the allocator's slack.",
        f"Assumed: {'; '.join(record['assumptions'])}.",
        f"Evidence: {record['evidence']}.",
    ]
