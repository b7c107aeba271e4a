"""`trainguard doctor`"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import sys

import trainguard
from trainguard.doctor.job import MAX_RANKS, find_job
from trainguard.engine.config import UserConfig
from trainguard.model.files import InputError

_LONGEST_TIMEOUT = 86400


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fanout", type=int, metavar="K", help="children per rank, or 0 for any (default: 8)")
    add(
        "--timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="time for the whole run; ranks get half of it to arrive (default: %(default)s)",
    )
    add("--format", choices=("text", "json"), default="text")
    add("--strict", action="store_true", help="exit 1 on warnings too")
    add("--dry-run", action="store_true", help="show the tree and the load, and run nothing")
    add("--nodes", type=int, metavar="N", help="number of nodes, for --dry-run")
    add("--gpus-per-node", type=int, metavar="G", help="GPUs on each node, for --dry-run")


def run(options: argparse.Namespace) -> int:
    config = UserConfig()
    for problem in config.problems:
        print(f"trainguard: {problem}", file=sys.stderr)
    fanout = config.fanout if options.fanout is None else options.fanout
    if fanout < 0 or fanout == 1:
        raise InputError(f"--fanout must be 0, or a whole number from 2, not {fanout}")
    if not 0 < options.timeout <= _LONGEST_TIMEOUT:
        limits = f"more than 0 and at most {_LONGEST_TIMEOUT} seconds"
        raise InputError(f"--timeout must be {limits}, not {options.timeout:g}")
    if options.dry_run:
        return _dry_run(options, fanout)
    if options.nodes is not None or options.gpus_per_node is not None:
        raise InputError("--nodes and --gpus-per-node need --dry-run; a launcher sizes a real run")
    job = find_job()
    if importlib.util.find_spec("torch") is None:
        raise InputError(
            f"doctor needs torch, which {sys.executable} does not have; "
            "run it in the job's own environment (--dry-run needs no torch)"
        )
    from trainguard.cli.check import wants_colour
    from trainguard.cli.doctor_report import render
    from trainguard.doctor.process import Process

    trainguard.deactivate()
    styled = functools.partial(
        render, style=options.format, colour=wants_colour(), strict=options.strict
    )
    return Process(job, options.timeout, fanout, styled).run()


def _dry_run(options: argparse.Namespace, fanout: int) -> int:
    from trainguard.doctor import plan

    nodes, gpus = options.nodes, options.gpus_per_node
    if nodes is None or gpus is None:
        raise InputError("--dry-run needs --nodes and --gpus-per-node")
    if min(nodes, gpus) < 1 or nodes * gpus > MAX_RANKS:
        raise InputError(
            f"--nodes {nodes} and --gpus-per-node {gpus} must each be at least 1, "
            f"and make at most {MAX_RANKS} ranks"
        )
    planned = plan.plan(nodes, gpus, fanout)
    print(json.dumps(planned) if options.format == "json" else plan.describe(planned))
    return 0
