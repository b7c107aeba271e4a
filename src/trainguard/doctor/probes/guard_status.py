"""Asks a child process which guards attach, since importing a framework may crash or hang."""

from __future__ import annotations

import json
import math
import os
import signal
import subprocess
import sys

from trainguard import _boot

# This prefix marks each topic that is a guard's name.
GUARD = "guard "
FAILED = "failed"
# A node records this topic if the child process did not answer in time.
LATE = "late"


def guard_states(seconds: float) -> dict[str, str]:
    command = [sys.executable, "-m", __name__, str(math.ceil(seconds) + 1)]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return {LATE: ""}
    if done.returncode in (-signal.SIGTERM, -signal.SIGALRM):
        return {LATE: ""}
    if done.returncode or not done.stdout.endswith(b"}\n"):
        return {
            GUARD + "all": f"failed: importing the frameworks ends with status {done.returncode}"
        }
    states: dict[str, str] = json.loads(done.stdout.splitlines()[-1])
    return {GUARD + name: state for name, state in states.items()}


def _answer(seconds: int) -> None:
    from trainguard.runtime import session
    from trainguard.runtime.guard_status import attached_guards

    signal.alarm(seconds)  # The parent may die before it can end this process.
    hooked = any(isinstance(finder, _boot.Finder) for finder in sys.meta_path)
    if hooked or session.current().config.mode == "off":
        states = attached_guards()
    else:
        states = {"all": "failed: Python does not run trainguard.pth at start-up"}
    print(f"\n{json.dumps(states)}", flush=True)
    os._exit(0)  # A framework's exit handler must not print after the answer.


if __name__ == "__main__":
    _answer(int(sys.argv[1]))
