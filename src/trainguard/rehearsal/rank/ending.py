"""Ends a process of the program, and leaves its Report for the supervisor."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import sys
import traceback
from typing import NoReturn

from trainguard.rehearsal.protocol import Ended, Failure
from trainguard.rehearsal.rank import channel, failures, memory, updates, weights
from trainguard.rehearsal.rank.frames import user_place
from trainguard.rehearsal.rank.state import rank

_exit = os._exit
_OUR_FILES = re.compile(r"/trainguard(/rehearsal|_\w+/stand_ins)/")


def report_path(folder: str, pid: int) -> str:
    return os.path.join(folder, f"report-{pid}")


def end_process(error: BaseException | None, *, interrupted: bool = False) -> NoReturn:
    """`error` is the exception that ended the program, if one did."""
    report = rank.report
    try:
        if error and not (isinstance(error, SystemExit) and not error.code):
            _print_without_our_frames(error)
            report.failure = failures.describe(error)
        report.place = user_place()
        memory.add_to_report()
        if not interrupted and not report.failure:
            weights.notice_manual_step()
            weights.take_snapshot()
            report.update_faults = updates.find_faults()
        watched = weights.weights.all
        report.parameters = [each.history for each in watched if not each.is_local]
    except Exception as own_error:
        traceback.print_exc()
        classes, doubt = (type(own_error).__name__,), "the rehearsal's own code failed"
        report.failure = Failure(classes, str(own_error), report.place, doubt)
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    if rank.channel:
        path = report_path(rank.folder, os.getpid())
        with open(f"{path}.new", "wb") as file:
            pickle.dump(report, file)
        os.rename(f"{path}.new", path)
        if not interrupted:
            channel.tell(Ended())
    _exit(1 if report.failure else 0)


def _print_without_our_frames(error: BaseException) -> None:
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link:
        link.stack[:] = [each for each in link.stack if not _OUR_FILES.search(each.filename)]
        link = link.__cause__ or link.__context__
    print("".join(summary.format()), end="", file=sys.stderr)


def install() -> None:
    def exit_at_once(status: int) -> NoReturn:
        """Some programs end with `os._exit`, to avoid a hang as the interpreter shuts down."""
        if rank.channel:
            end_process(SystemExit(status))
        _exit(status)

    os._exit = exit_at_once
