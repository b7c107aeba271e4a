"""`trainguard check`."""

from __future__ import annotations

import argparse
import atexit
import gc
import os
import sys
from typing import Any

from trainguard.checking.api import check
from trainguard.checking.report import Report
from trainguard.cli import formats
from trainguard.cli.main import complain
from trainguard.model.files import InputError


def add_launch_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that describe the job. `launch_options` reads them back."""
    parser.add_argument("--nodes", type=int, metavar="N", help="the nodes of the job")
    parser.add_argument(
        "--gpus-per-node",
        type=int,
        metavar="G",
        help="the GPUs that a node has, before CUDA_VISIBLE_DEVICES",
    )
    parser.add_argument("--gpu", metavar="NAME", help="the GPU model, such as H100")
    parser.add_argument(
        "--assume",
        action="append",
        default=[],
        metavar="PKG==VERSION",
        help="the version that the job runs, in place of the installed one; may be repeated",
    )


def launch_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `check` and `read_launches`."""
    named = {name: getattr(options, name) for name in ("nodes", "gpus_per_node", "gpu", "assume")}
    return {**named, "args": options.trailing}


def add_report_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `write_report` needs."""
    parser.add_argument("--format", choices=("text", "json", "github"), default="text")
    parser.add_argument("--strict", action="store_true", help="exit 1 on warnings too")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="a script, a job spec, a recipe, a config or a directory; - is standard input",
    )
    add_launch_options(parser)
    add_report_options(parser)
    parser.add_argument(
        "--skip-unrelated",
        action="store_true",
        help="skip the files that hold no launch or cannot be read",
    )
    parser.epilog = (
        "After -- come the script's arguments or, with no FILE, a launch command. "
        "Exits 0 with no errors, 1 with errors, and 2 on unusable input or if no launch is found."
    )


def run(options: argparse.Namespace) -> int:
    atexit.register(gc.freeze)  # collecting every module at exit is a tenth of a cold check
    try:
        report = check(
            *options.files, skip_unrelated=options.skip_unrelated, **launch_options(options)
        )
    except InputError as error:
        report = Report([], [], [], [str(error)], [], frozenset())
    return write_report(report, options)


def write_report(report: Report, options: argparse.Namespace) -> int:
    """Print a report in the format that was asked for, and return the exit status."""
    for problem in report.problems + report.unusable:
        complain(formats.printable(problem))
    empty = not (report.launches or report.findings or report.not_checked)
    if options.format == "json":
        _write(formats.as_json(report))
    elif options.format == "github" and (report.unusable or not empty):
        _write(formats.as_github(report))
    elif not empty:
        _write(formats.TextFormat(wants_colour())(report))
    return 0 if empty and not report.unusable else report.exit_status(options.strict)


def wants_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    on_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    return on_terminal or bool(os.environ.get("FORCE_COLOR"))


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
