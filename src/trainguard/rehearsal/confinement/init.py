"""The parent of the confined command. It sets up the confinement and answers the paused calls."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from . import landlock, linux, namespaces, paused_calls, seccomp
from .file_calls import FileCalls
from .host_calls import HostCalls
from .plan import Cause, Ending, Mode, Plan
from .processes import end_descendants


def report(pipe: int, ending: Ending) -> None:
    """Send an ending to the watchdog or the caller. The first one that is sent counts."""
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, json.dumps(asdict(ending)).encode() + b"\n")


def fork(body: Callable[[], object]) -> int:
    if pid := os.fork():
        return pid
    try:
        body()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def main(plan: Plan, mode: Mode, privileged: bool, reports: int) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGTERM, lambda *_: _stop())
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    with _or_report(reports, "unavailable"):
        handlers, shares_host = _confine(plan, mode, privileged)
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGTERM)

    ours, theirs = socket.socketpair()
    command = fork(lambda: _become_command(plan, mode, handlers, shares_host, theirs, reports))
    theirs.close()
    for listener in socket.recv_fds(ours, 1, 1)[1]:
        with _or_report(reports, "unavailable"):
            # Yama can forbid this, and then no call could be answered.
            os.close(os.open(f"/proc/{command}/mem", os.O_RDWR))
        threading.Thread(target=paused_calls.serve, args=(listener, handlers), daemon=True).start()

    pid, status = os.wait()
    while pid != command:
        pid, status = os.wait()
    report(reports, Ending("exit", os.waitstatus_to_exitcode(status)))
    _stop()


def _confine(
    plan: Plan, mode: Mode, privileged: bool
) -> tuple[dict[str, paused_calls.Handler], bool]:
    """Return the calls to answer, and whether the host's sockets are within reach."""
    if mode == "unconfined":
        return {}, True
    isolated = mode == "namespaces" and namespaces.enter(plan.scratch, privileged)
    linux.drop_privileges()
    # Version 1 would stop this process from moving files, so it restricts only the command.
    if mode == "landlock" and landlock.version() > 1:
        landlock.restrict(plan.scratch, answers_calls=True)
    handlers = {} if isolated else HostCalls(plan.scratch).handlers()
    # In a user namespace, an overlay cannot change anything below a folder that belongs to another
    # user or group, which is how most shared file systems are laid out. It fails with EOVERFLOW.
    if not (isolated and privileged):
        handlers |= FileCalls(plan.scratch).handlers()
    return handlers, not isolated


def _become_command(
    plan: Plan,
    mode: Mode,
    handlers: dict[str, paused_calls.Handler],
    shares_host: bool,
    parent: socket.socket,
    reports: int,
) -> None:
    os.setsid()
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    with _or_report(reports, "unavailable"):
        if mode == "landlock":
            landlock.restrict(plan.scratch)
        if mode != "unconfined" and (listener := seccomp.install(handlers, shares_host)):
            socket.send_fds(parent, [b"."], [listener])
            os.close(listener)
    parent.close()
    with _or_report(reports, "not started"):
        for link, target in plan.links.items():
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(target, link)
        for folder in plan.folders:
            with contextlib.suppress(OSError):  # The script's own mkdir would fail as well.
                os.makedirs(folder, exist_ok=True)
        os.makedirs(plan.directory, exist_ok=True)
        os.chdir(plan.directory)
        temporary = Path(plan.scratch, "tmp")
        temporary.mkdir(exist_ok=True)
        os.execvpe(plan.command[0], plan.command, {**plan.environment, "TMPDIR": str(temporary)})


@contextlib.contextmanager
def _or_report(reports: int, cause: Cause) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        report(reports, Ending(cause, detail=str(error)))
        _stop()


def _stop() -> NoReturn:
    end_descendants()
    os._exit(0)
