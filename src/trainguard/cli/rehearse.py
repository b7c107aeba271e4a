"""`trainguard rehearse`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator

from trainguard.checking.report import Report
from trainguard.cli import check, formats
from trainguard.cli.main import complain
from trainguard.cost.units import show_bytes
from trainguard.model.files import InputError
from trainguard.rehearsal.api import DEFAULT_TIMEOUT_SECONDS, rehearse
from trainguard.rehearsal.report import Rehearsal, RehearsalReport
from trainguard.rehearsal.result import PHASES, Progress
from trainguard.util.wording import counted, listed

_OUTPUT_LINES = 20
_INTERRUPTED = 130


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="a shell or Slurm script, a job spec or a recipe"
    )
    check.add_launch_options(parser)
    check.add_report_options(parser)
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="the optimizer steps to take (default: 3, or more if the program is cheap)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="end as incomplete after this time (default: %(default)g)",
    )
    parser.add_argument(
        "--unconfined",
        action="store_true",
        help="run even if this machine cannot confine the program, which then overwrites real "
        "files; use this only in a container that you will throw away",
    )
    parser.epilog = (
        "After -- come the script's arguments or, with no FILE, a launch command. "
        "Exits 0 if the rehearsal passed, 1 if it failed, 3 if it is incomplete, "
        "and 2 on unusable input."
    )


def run(options: argparse.Namespace) -> int:
    try:
        with _progress_line() as show_progress:
            report = rehearse(
                options.file,
                steps=options.steps,
                timeout=options.timeout,
                unconfined=options.unconfined,
                on_progress=show_progress,
                **check.launch_options(options),
            )
    except InputError as error:
        report = RehearsalReport(Report([], [], [], [str(error)], [], frozenset()), [])
    except KeyboardInterrupt:
        return _INTERRUPTED
    if options.format == "json":
        for problem in report.checked.problems + report.checked.unusable:
            complain(formats.printable(problem))
        print(json.dumps(report.as_json(), indent=2))
    elif options.format == "github":
        # The program's own text stands only in annotations, where it cannot be taken as a command.
        check.write_report(report.checked._replace(not_checked=report.not_checked), options)
        print(_verdict(report))
    else:
        check.write_report(report.checked, options)
        if not report.checked.unusable:
            lines = [line for each in report.rehearsals for line in _account(each)]
            text = "\n".join(map(formats.printable, [*lines, "", _verdict(report)]))
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding))
    return report.exit_status(options.strict)


def _account(rehearsal: Rehearsal) -> Iterator[str]:
    result, job, (file, line) = rehearsal.result, rehearsal.job, rehearsal.launch.origin
    place = ":".join(str(part) for part in (file, line) if part)
    yield from ("", f"rehearsal of {place or 'the command'}:")
    if job:
        missed = [phase for phase in PHASES if phase not in result.phases]
        yield f"  phases reached: {', '.join(result.phases) or 'none'}"
        if missed:
            yield f"  phases not reached: {', '.join(missed)}"
        yield f"  optimizer steps: {result.steps}"
        if result.live_ranks:
            ranks = listed([str(rank) for rank in result.live_ranks])
            yield f"  ranks that ran: {ranks}, of {counted(job.world_size, 'rank')}"
        peak, capacity = show_bytes(result.tensor_bytes), show_bytes(job.gpu.memory_bytes)
        yield f"  peak of the tensors on a GPU: {peak} of {capacity} ({job.gpu.name})"
        if not job.gpu.stated:
            yield "    This GPU was assumed, so a peak above its memory is no error. Pass --gpu."
        yield f"  peak of the tensors in a node's host memory: {show_bytes(result.host_bytes)}"
    if rehearsal.confinement == "unconfined":
        yield "  The program was not confined, so the files that it wrote are real."
    if stop := result.incomplete:
        yield f"  stopped at {stop.place}:" if job and stop.place.file else "  stopped:"
        yield from (f"    {text}" for text in stop.reason.splitlines())
    elif not result.finished:
        yield "  The program did not get to its end."
    if result.output.strip():
        yield "  the end of the program's output:"
        last_lines = result.output.strip().expandtabs().splitlines()[-_OUTPUT_LINES:]
        yield from (f"    | {text}" for text in last_lines)


def _verdict(report: RehearsalReport) -> str:
    if report.outcome == "incomplete":
        return "The rehearsal is incomplete, so it does not show whether the job will work."
    return f"The rehearsal {report.outcome}."


@contextlib.contextmanager
def _progress_line() -> Iterator[Callable[[Progress], None] | None]:
    """On a terminal, keep one line up to date. Its clock shows that a long phase is still alive."""
    if not sys.stderr.isatty():
        yield None
        return
    updates, started, done = [Progress("starting", 0)], time.monotonic(), threading.Event()

    def draw() -> None:
        while not done.is_set():
            steps = counted(updates[-1].steps, "step")
            text = f"rehearsing: {updates[-1].phase}, {steps}, {time.monotonic() - started:.0f} s"
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
            done.wait(0.25)
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    drawer = threading.Thread(target=draw)
    drawer.start()
    try:
        yield updates.append
    finally:
        done.set()
        drawer.join()
