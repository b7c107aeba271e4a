"""The options and the reading that `estimate memory`, `estimate time` and `plan` share."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable
from typing import Any

from trainguard.checking.api import read_launches
from trainguard.checking.masking import secrets_of
from trainguard.checking.unread import unread_arguments
from trainguard.cli.check import add_launch_options, launch_options
from trainguard.cli.formats import printable
from trainguard.cost.collect import describe
from trainguard.cost.memory.fit import ASSUMED_SEQ_LEN, open_questions
from trainguard.cost.workload import Workload
from trainguard.model.files import InputError
from trainguard.model.holes import shown
from trainguard.model.launch import Launch
from trainguard.model.sections import CONFIGURED_RANKS
from trainguard.model.settings import NotKnown, Setting, Unknown

_LARGEST_COUNT = 10**8
_LAUNCHES = "a script, a job spec, a recipe or a launcher's config"


def add_workload_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help=_LAUNCHES)
    add("--model", metavar="DIR", help="a folder with a config.json, or a model's id on the Hub")
    add("--seq-len", type=int, metavar="N", help="the tokens of a sequence")
    add("--micro-batch", type=int, metavar="N", help="the sequences of one forward pass on a GPU")
    add_launch_options(parser)


def read_workloads(options: argparse.Namespace) -> tuple[list[tuple[Launch, Workload]], list[str]]:
    """Return each launch with its workload, and a message for each launch that has none."""
    for flag, value in (("--seq-len", options.seq_len), ("--micro-batch", options.micro_batch)):
        if value is not None and not 1 <= value <= _LARGEST_COUNT:
            nearest = "at least 1" if value < 1 else f"at most {_LARGEST_COUNT}"
            raise InputError(f"{flag} {value} is impossible; use {nearest}")
    if not (options.files or options.trailing):
        raise InputError(f"name the launch: {_LAUNCHES}, or a command after --")
    launches = read_launches(*options.files, **launch_options(options))
    if not launches:
        raise InputError(
            f"{', '.join(options.files) or 'the command'}: no launch found; expected {_LAUNCHES} "
            "(a model's config.json goes after --model)"
        )
    workloads, failures = [], []
    for launch in launches:
        try:
            workloads.append((launch, workload_of(launch, options)))
        except NotKnown as stop:
            reason, remedy = stop.unknown
            failures.append(
                f"{place_of(launch)}: {shown(reason)}" + (f" ({remedy})" if remedy else "")
            )
    return workloads, list(map(secrets_of(launches).hide, failures))


def reasons_for_no_verdict(
    launch: Launch, workload: Workload, options: argparse.Namespace
) -> list[str]:
    """Return the clauses that say why the job may differ from what was estimated."""
    return list(map(shown, open_questions(workload)))


def place_of(launch: Launch) -> str:
    return ":".join(str(part) for part in launch.origin if part) or "the command"


def workload_of(launch: Launch, options: argparse.Namespace) -> Workload:
    """Return the launch's workload with the options applied. Raises NotKnown if it has none."""
    assumptions = _fill_ranks(launch, options)
    workload = describe(launch, options.model, download=True)
    doubts = [each.reason for each in unread_arguments(launch)]
    seq_len = options.seq_len or workload.seq_len
    micro_batch = options.micro_batch or workload.micro_batch
    if seq_len is None:
        assumptions.append(f"sequences of {ASSUMED_SEQ_LEN} tokens (--seq-len)")
        if "seq_len" in workload.unread:
            doubts.append("the sequence length is not known (--seq-len)")
    if micro_batch is None:
        assumptions.append("a micro-batch of 1 (--micro-batch)")
        if "micro_batch" in workload.unread:
            doubts.append("the micro-batch is not known (--micro-batch)")
    return workload.with_layout(
        seq_len=seq_len or ASSUMED_SEQ_LEN,
        micro_batch=micro_batch or 1,
        assumptions=(*workload.assumptions, *assumptions),
        doubts=(*doubts, *workload.doubts),
    )


def _fill_ranks(launch: Launch, options: argparse.Namespace) -> list[str]:
    """Give a config with no launch one rank for each GPU, unless its own count matches the GPUs."""
    if launch.launcher or launch.topology.world_size.known:
        return []
    gpus = options.gpus_per_node
    nodes, ranks = launch.get(CONFIGURED_RANKS) or (1, gpus)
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
    return [f"{nodes} x {ranks} ranks"]


def print_estimates(
    records: list[dict[str, Any]],
    failures: list[str],
    options: argparse.Namespace,
    lines_of: Callable[[dict[str, Any]], Iterable[str]],
    worst_by: str,
) -> None:
    """Print one estimate for each launch, and then raise InputError if any could not be made.

    JSON leads with the record that has the largest value under the key `worst_by`.
    """
    if records and options.format == "json":
        worst = max(records, key=lambda record: record[worst_by])
        print(json.dumps({**worst, "launches": records} if records[1:] else worst, indent=2))
    elif records:
        print("\n\n".join("\n".join(map(printable, lines_of(record))) for record in records))
    if failures:
        raise InputError(printable("; ".join(failures)))
