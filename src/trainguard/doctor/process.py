"""Runs the doctor in this process, and makes sure that the process ends, even after a hang.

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
from trainguard.doctor.probes.host_facts import own_location, survey
from trainguard.doctor.protocol.clock import SHORTEST_STEP, Background, Clock, poll
from trainguard.doctor.protocol.failover import Failover, LeftOut
from trainguard.doctor.protocol.rank_sets import RankSet
from trainguard.doctor.protocol.store import RankLocation
from trainguard.doctor.protocol.worker import Worker, cause
from trainguard.runtime.rank_info import node_name

# A cold import from a shared file system can take minutes, and is not counted in the timeout.
_IMPORT_SECONDS = 600.0
_FROZEN_SECONDS = 120.0

# A shell gives this status for SIGTERM. A run that was cut short does not prove the job healthy.
STOPPED = 128 + signal.SIGTERM

Render = Callable[[Outcome], tuple[str, int]]


class Process:
    def __init__(self, job: Job, timeout: float, fanout: int, render: Render) -> None:
        """`render` gives an outcome's report and exit status."""
        self._job, self._fanout, self._render = job, fanout, render
        self._clock = Clock(timeout)
        self._failover: Failover | None = None
        # This rank prints this about the master if it has to give up now.
        self._master_problem: str | None = None
        self._progress_shown = False
        # gloo and NCCL log to the standard output, which must hold only the report.
        sys.stdout.flush()
        self._stdout = os.dup(1)
        os.dup2(2, 1)

    def run(self) -> NoReturn:
        signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
        if self._job.master:
            # When a rank dies, the others of its node get SIGTERM. They stay to report it.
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
            os._exit(status)  # Abandoned threads and their groups would block a normal exit.

    def _work(self) -> int:
        job, clock = self._job, self._clock
        os.environ.setdefault(
            "TORCH_CPP_LOG_LEVEL", "FATAL"
        )  # torch logs each wait that times out.
        from trainguard.doctor.protocol.process_groups import ProcessGroups

        clock.restart(clock.timeout)
        if job.master:
            self._reach(*job.master)
        clock.renew(clock.timeout)
        groups = ProcessGroups(job)
        self._master_problem = None
        seconds = max(clock.timeout / 4, 30)
        clock.renew(2 * seconds)
        worker = Worker(job.rank, own_location(job), survey(job, groups, seconds), groups)
        if job.master:
            self._master_problem = f"lost the master at {network.describe_route(*job.master)}"
        self._failover = Failover(job, worker, clock, self._fanout, self._report, self._progress)
        return self._failover.run()

    def _reach(self, host: str, port: int) -> None:
        """torch retries a refused connection slowly and hides the cause, so try it here first."""
        route = network.describe_route(host, port)
        if self._job.serves:
            self._master_problem = f"cannot open the master's store at {route}"
            return
        self._master_problem = f"cannot reach the master at {route}"
        failures: list[Exception] = []

        def connects() -> bool:
            try:
                socket.create_connection((host, port), SHORTEST_STEP).close()
            except (OSError, UnicodeError) as failure:
                failures[:] = [failure]
                return False
            return True

        def answers(seconds: float) -> bool:
            return poll(connects, monotonic() + seconds)

        if not self._clock.wait(answers, self._clock.timeout, hurried=SHORTEST_STEP):
            raise ConnectionError(getattr(failures[0], "strerror", None) or str(failures[0]))

    def _conclude(self, work: Background[int]) -> int:
        job, failover = self._job, self._failover
        if failover and failover.status is not None:
            return failover.status
        failure = work.failure or TimeoutError("no answer in time")
        if isinstance(failure, LeftOut):
            return self._print_error(f"rank {job.rank} on {node_name()} {failure}", 1)
        if self._clock.terminated and not work.failure:
            if not (failover and failover.outcome):
                message = f"rank {job.rank} on {node_name()} was terminated before the run ended"
                return self._print_error(message, STOPPED)
            failover.outcome.interrupted = True
            return self._report(failover.outcome)
        if failover is None and self._master_problem is None:
            return self._print_error(f"cannot start torch.distributed: {cause(failure)}", 2)
        if not isinstance(failure, RuntimeError | OSError):
            raise failure
        outcome = failover and failover.outcome
        outcome = outcome or Outcome(job.world_size, job.rank, self._clock.timeout)
        outcome.master_failure = f"{self._master_problem or 'is stuck'}: {cause(failure)}"
        outcome.locations.setdefault(job.rank, RankLocation(node_name(), node_name()))
        outcome.ranks_on.setdefault(outcome.locations[job.rank].node, RankSet.of([job.rank]))
        # Launchers join all ranks' output, which must hold only one report.
        return self._report(outcome, to=self._stdout if job.rank == 0 else 2)

    def _report(self, outcome: Outcome, to: int | None = None) -> int:
        text, status = self._render(outcome)
        self._progress("")
        with (
            contextlib.suppress(BrokenPipeError),  # The output may go to `head`.
            open(to or self._stdout, "w", errors="backslashreplace", closefd=False) as stream,
        ):
            stream.write(text)
        return status

    def _print_error(self, message: str, status: int) -> int:
        self._progress("")
        sys.stderr.write(f"trainguard: {message}\n")
        return status

    def _progress(self, text: str) -> None:
        if (text or self._progress_shown) and os.isatty(2):
            sys.stderr.write(f"\r\x1b[K{text}")
            sys.stderr.flush()
            self._progress_shown = bool(text)
