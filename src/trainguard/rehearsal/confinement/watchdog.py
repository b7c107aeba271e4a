"""The process that stays outside the confinement, enforces the limits and cleans up.

It reads a mode and a Plan from its standard input. The caller then keeps that pipe open, so the
end of the input means that the caller has died or wants to stop.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import select
import signal
import sys
import time
from pathlib import Path

from . import init, linux, namespaces, processes
from .plan import Ending, Mode, Plan
from .scratch import remove_scratch

_POLL_SECONDS = 0.2


def main(reports: int) -> None:
    mode, fields = json.loads(sys.stdin.buffer.readline())
    plan = Plan(**fields)
    os.set_inheritable(reports, False)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    # A core dump of tensors that were never touched could fill the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ending = None
    try:
        with contextlib.suppress(KeyboardInterrupt):
            ending = _run(plan, mode)
    finally:
        processes.end_descendants()
    if ending:
        init.report(reports, ending)
    else:
        remove_scratch(plan.scratch)


def _run(plan: Plan, mode: Mode) -> Ending | None:
    try:
        privileged = mode == "namespaces" and namespaces.unshare_processes()
    except OSError as error:
        return Ending("unavailable", detail=str(error))
    endings, reports = os.pipe()

    def become_init() -> None:
        # If the machine runs out of memory after all, the kernel should end the rehearsal first.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        init.main(plan, mode, privileged, reports)

    child = init.fork(become_init)
    os.close(reports)
    deadline = time.monotonic() + plan.seconds
    descendants = processes.Descendants()
    while True:
        ready = select.select([0, endings], [], [], _POLL_SECONDS)[0]
        if 0 in ready:
            return None
        if ready:
            with open(endings) as pipe:
                line = pipe.readline()
            return Ending(**json.loads(line)) if line else Ending("exit", -signal.SIGKILL)
        if time.monotonic() > deadline:
            return Ending("time")
        written = namespaces.written_bytes(child) if mode == "namespaces" else 0
        if processes.uses_more_memory_than(descendants.list(), plan.memory_bytes - written):
            return Ending("memory")
