"""Starts a command in the first mode of confinement that this machine allows."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from .plan import Ending, Mode, Plan

_START_WATCHDOG = (
    f"import sys; sys.path.append(sys.argv[1]); from {__package__}.watchdog import main; "
    "main(int(sys.argv[2]))"
)
_KEPT_ERROR_BYTES = 8000


class Unavailable(Exception):
    """This machine allows none of the modes. The message gives the reason for each."""


@dataclass(frozen=True)
class Run:
    mode: Mode
    ending: Ending
    # The end of the command's standard error.
    errors: str


def confining_modes() -> list[Mode]:
    """Return the modes that confine a command, with the one that suits this machine first."""
    _require_linux()
    from .linux import is_within, mounts

    # In a private mount namespace, a folder that is mounted on demand would stay empty.
    on_demand = (path for path, kind in mounts().items() if kind == "autofs")
    if any(not is_within(path, "/proc") for path in on_demand):
        return ["landlock", "namespaces"]
    return ["namespaces", "landlock"]


def run(plan: Plan, modes: Sequence[Mode], on_line: Callable[[str], None]) -> Run:
    """Run the command, and pass each line of its standard output to `on_line`.

    No process of the command is left when this function returns or raises.
    """
    _require_linux()
    reasons = []
    for mode in modes:
        result = _run_in_mode(plan, mode, on_line)
        if result.ending.cause != "unavailable":
            return result
        reasons.append(f"{mode}: {result.ending.detail}")
    raise Unavailable("; ".join(reasons))


def _require_linux() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise Unavailable("it needs Linux on x86_64 or aarch64")


def _run_in_mode(plan: Plan, mode: Mode, on_line: Callable[[str], None]) -> Run:
    endings, reports = os.pipe()
    packages = str(Path(__file__).parents[__name__.count(".")])
    with open(endings) as ending_pipe, open(Path(plan.scratch, "stderr"), "a+b") as errors:
        with open(reports, "w"):
            watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START_WATCHDOG, packages, str(reports)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                pass_fds=[reports],
                start_new_session=True,
            )
        assert watchdog.stdin and watchdog.stdout
        try:
            # The environment may hold secrets, so the plan is in no file and on no command line.
            watchdog.stdin.write(json.dumps([mode, asdict(plan)]).encode() + b"\n")
            watchdog.stdin.flush()
            for line in watchdog.stdout:
                on_line(line.decode(errors="replace"))
            report = ending_pipe.readline()
        finally:
            watchdog.stdin.close()
            watchdog.stdout.close()
            watchdog.wait()
        ending = Ending(**json.loads(report)) if report else Ending("exit", watchdog.returncode)
        errors.seek(max(0, errors.seek(0, os.SEEK_END) - _KEPT_ERROR_BYTES))
        return Run(mode, ending, errors.read().decode(errors="replace"))
