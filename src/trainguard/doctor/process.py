"""Runs the doctor in this process, and ends the process whatever happens.

All the work is in a daemon thread. The main thread only watches the clock and signals, so it can
still print what is known when the work is stuck in a socket or a driver.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from time import monotonic
from typing import NoReturn

from trainguard.doctor.job import Job
from trainguard.doctor.outcome import Outcome
from trainguard.doctor.probes import network
from trainguard.doctor.probes.host_facts import own_seat, survey
from trainguard.doctor.protocol.clock import SHORTEST_STEP, Background, Clock, poll
from trainguard.doctor.protocol.failover import LeftOut, Participant
from trainguard.doctor.protocol.rank_sets import RankSet
from trainguard.doctor.protocol.store import Seat
from trainguard.doctor.protocol.worker import Member, cause
from trainguard.runtime.rank_info import node_name

# A cold import from a shared file system can take minutes, and is not counted in the timeout.
_IMPORT_SECONDS = 600.0
_FROZEN_SECONDS = 120.0

# What a shell gives for SIGTERM. A run that was cut short has not shown the job to be healthy.
STOPPED = 128 + signal.SIGTERM

Render = Callable[[Outcome], tuple[str, int]]


class Process:
    def __init__(self, job: Job, timeout: float, fanout: int, render: Render) -> None:
        """`render` gives an outcome's report and exit status."""
        self._job, self._fanout, self._render = job, fanout, render
        self._clock = Clock(timeout)
        self._participant: Participant | None = None
        # What this rank would say of the master if it had to give up now.
        self._trouble: str | None = None
        self._progress_shown = False
        # gloo and NCCL log to the standard output, which is to hold only the report.
        sys.stdout.flush()
        self._stdout = os.dup(1)
        os.dup2(2, 1)

    def run(self) -> NoReturn:
        signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
        if self._job.master:
            # One rank's death brings SIGTERM to the rest of its node. They stay to name it.
            signal.signal(signal.SIGTERM, lambda *_: self._clock.terminate())
        self._clock.renew(_IMPORT_SECONDS)
        work = Background(self._work)
        while not work.finished(1) and not self._clock.lease_expired:
            # This fires only if native code never lets go of the interpreter.
            faulthandler.dump_traceback_later(_FROZEN_SECONDS + self._clock.timeout, exit=True)
        status = 2
        try:
            status = self._conclude(work)
        except Exception:
            traceback.print_exc()
        finally:
            sys.stderr.flush()
            os._exit(status)  # abandoned threads and their groups would block a normal exit

    def _work(self) -> int:
        job, clock = self._job, self._clock
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # it logs every wait that times out
        from trainguard.doctor.protocol.process_groups import Fabric

        clock.restart(clock.timeout)
        if job.master:
            self._reach(*job.master)
        clock.renew(clock.timeout)
        fabric = Fabric(job)
        self._trouble = None
        seconds = max(clock.timeout / 4, 30)
        clock.renew(2 * seconds)
        member = Member(job.rank, own_seat(job), survey(job, fabric, seconds), fabric)
        if job.master:
            self._trouble = f"lost the master at {network.describe_route(*job.master)}"
        self._participant = Participant(
            job, member, clock, self._fanout, self._report, self._progress
        )
        return self._participant.run()

    def _reach(self, host: str, port: int) -> None:
        """torch retries a refused connection slowly and hides the cause, so knock first."""
        route = network.describe_route(host, port)
        if self._job.serves:
            self._trouble = f"cannot open the master's store at {route}"
            return
        self._trouble = f"cannot reach the master at {route}"
        failures: list[Exception] = []

        def knock() -> bool:
            try:
                socket.create_connection((host, port), SHORTEST_STEP).close()
            except (OSError, UnicodeError) as failure:
                failures[:] = [failure]
                return False
            return True

        def answers(seconds: float) -> bool:
            return poll(knock, monotonic() + seconds)

        if not self._clock.wait(answers, self._clock.timeout, hurried=SHORTEST_STEP):
            raise ConnectionError(getattr(failures[0], "strerror", None) or str(failures[0]))

    def _conclude(self, work: Background[int]) -> int:
        job, participant = self._job, self._participant
        if participant and participant.status is not None:
            return participant.status
        failure = work.failure or TimeoutError("no answer in time")
        if isinstance(failure, LeftOut):
            return self._complain(f"rank {job.rank} on {node_name()} {failure}", 1)
        if self._clock.terminated and not work.failure:
            if not (participant and participant.outcome):
                message = f"rank {job.rank} on {node_name()} was terminated before the run ended"
                return self._complain(message, STOPPED)
            participant.outcome.interrupted = True
            return self._report(participant.outcome)
        if participant is None and self._trouble is None:
            return self._complain(f"cannot start torch.distributed: {cause(failure)}", 2)
        if not isinstance(failure, RuntimeError | OSError):
            raise failure
        outcome = participant and participant.outcome
        outcome = outcome or Outcome(job.world_size, job.rank, self._clock.timeout)
        outcome.master_failure = f"{self._trouble or 'is stuck'}: {cause(failure)}"
        outcome.seats.setdefault(job.rank, Seat(node_name(), node_name()))
        outcome.ranks_on.setdefault(outcome.seats[job.rank].node, RankSet.of([job.rank]))
        # Launchers join all ranks' output, and it is to hold one report.
        return self._report(outcome, to=self._stdout if job.rank == 0 else 2)

    def _report(self, outcome: Outcome, to: int | None = None) -> int:
        text, status = self._render(outcome)
        self._progress("")
        with (
            contextlib.suppress(BrokenPipeError),  # as under `| head`
            open(to or self._stdout, "w", errors="backslashreplace", closefd=False) as stream,
        ):
            stream.write(text)
        return status

    def _complain(self, message: str, status: int) -> int:
        self._progress("")
        sys.stderr.write(f"trainguard: {message}\n")
        return status

    def _progress(self, text: str) -> None:
        if (text or self._progress_shown) and os.isatty(2):
            sys.stderr.write(f"\r\x1b[K{text}")
            sys.stderr.flush()
            self._progress_shown = bool(text)
