"""Runs the doctor's ranks, with faults.

`python -m tests.doctor.ranks PLAN` forks one process for each rank of the plan, so that torch is
imported once. Under torchrun there is no PLAN, and FAULTS holds each rank's faults by its number.
"""

import ctypes
import json
import os
import platform
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

# torch looks up the name of each store's address, and a resolver may take seconds to answer.
os.environ.update(TORCH_CPP_LOG_LEVEL="FATAL", RES_OPTIONS="attempts:0")

import torch  # noqa: F401

from trainguard.cli.main import main
from trainguard.doctor.probes import guard_status
from trainguard.doctor.protocol.clock import poll
from trainguard.doctor.protocol.worker import Worker
from trainguard.runtime import session


def run_rank(arguments, faults):
    """A rank is `late`, or starts `after` a port opens.

    `at` a step it gets `signal` or runs `command`.
    """
    guard_status.guard_states = lambda seconds: {"guard example": "attached"}
    carry_out = Worker.carry_out

    def faulty(worker, step):
        if step.task == faults.get("at"):
            del faults["at"]
            if "command" in faults:
                subprocess.run(faults["command"], check=True)
            else:
                os.kill(os.getpid(), getattr(signal, faults["signal"]))
        return carry_out(worker, step)

    Worker.carry_out = faulty
    time.sleep(faults.get("late", 0))
    if port := faults.get("after"):
        poll(lambda: not socket.socket().connect_ex(("127.0.0.1", port)), time.monotonic() + 60)
    return main(["doctor", *arguments])


def _become(rank, output):
    for number, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{output}.{suffix}", os.O_WRONLY | os.O_CREAT), number)
    for name, value in rank["env"].items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: str(value)})
    platform.node = lambda: rank["host"]
    if namespace := rank.get("namespace"):
        assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY), 0) == 0
    os._exit(run_rank(rank["arguments"], rank.get("faults", {})))


def fork_ranks(path):
    _ = session.current().registry  # once, in place of once a rank
    ranks, children = json.loads(path.read_text()), []
    for index, rank in enumerate(ranks):
        children.append(os.fork() or _become(rank, path.with_name(str(index))))
    frozen = [rank.get("faults", {}).get("signal") == "SIGSTOP" for rank in ranks]
    statuses = [os.waitpid(c, os.WUNTRACED * f)[1] for c, f in zip(children, frozen, strict=True)]
    for child, status in zip(children, statuses, strict=True):
        if os.WIFSTOPPED(status):
            os.kill(child, signal.SIGKILL)
    print(
        json.dumps([None if os.WIFSTOPPED(s) else os.waitstatus_to_exitcode(s) for s in statuses])
    )


if __name__ == "__main__":
    if "FAULTS" in os.environ:
        first_attempt = not os.path.exists(marker := os.environ["FAULTS_ONCE"] + os.environ["RANK"])
        Path(marker).touch()
        faults = json.loads(os.environ["FAULTS"]).get(os.environ["RANK"], {})
        sys.exit(run_rank(sys.argv[1:], faults if first_attempt else {}))
    fork_ranks(Path(sys.argv[1]))
