"""Follows the leader's steps, and takes over as leader if no step comes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from time import monotonic

from trainguard.doctor.job import Job
from trainguard.doctor.outcome import Outcome
from trainguard.doctor.protocol.clock import GRACE, SHORTEST_STEP, Background, Clock
from trainguard.doctor.protocol.leader import ARRIVAL, Leader, LostLeadership
from trainguard.doctor.protocol.store import Step
from trainguard.doctor.protocol.worker import Worker
from trainguard.doctor.steps import look_up_hosts, run_tests

_MOST_CALLS = 4
_NOT_TESTED = "missed a roll call, or another process has its rank, so it was not tested"


class LeftOut(Exception):
    """The run ended without this process. The message completes "rank 3 on node-1 ..."."""


class Failover:
    def __init__(
        self,
        job: Job,
        worker: Worker,
        clock: Clock,
        fanout: int,
        report: Callable[[Outcome], int],
        progress: Callable[[str], None],
    ) -> None:
        """`report` prints an outcome and returns the exit status."""
        self._job, self._worker, self._store, self._clock = job, worker, worker.store, clock
        self._fanout, self._report, self._progress = fanout, report, progress
        # While this process leads, this holds what is known so far.
        self.outcome: Outcome | None = None
        # The exit status is set once there is nothing more to print.
        self.status: int | None = None
        self._number = self._calls = 0
        self._last: Step | None = None
        self._work: Background[object] | None = None
        self._told_to_hurry: str | None = None

    def run(self) -> int:
        start = monotonic()
        self._number = self._store.latest()
        found = self._store.step(self._number) if self._number else None
        # The other ranks have stopped waiting for this one, so a roll call of its own is useless.
        too_late = found and self._job.rank not in found.ranks and not self._job.restarted
        if self._job.rank == 0 and not too_late:
            self._lead(first=True)
        elif found and found.task == "call":
            # The roll call may belong to a dead run. Answering it is harmless: a new one follows.
            self._number -= 1
        while self.status is None:
            if self._next_step_comes():
                self._number += 1
                self._follow(self._store.step(self._number))
            elif too_late and not self._calls:
                raise LeftOut(_NOT_TESTED)
            elif self._calls < _MOST_CALLS:
                self._lead(first=False, waited=monotonic() - start)
            else:
                raise LeftOut("gave up, because one leader after another stopped answering")
        return self.status

    def _next_step_comes(self) -> bool:
        last, key = self._last, f"step/{self._number + 1}"
        seconds = last.seconds + last.merge_seconds if last else 0
        if last is None or last.task == "call":
            seconds = max(seconds, self._clock.timeout * ARRIVAL)

        def ready(patience: float) -> bool:
            if last and self._clock.hurried and self._told_to_hurry != last.run:
                self._told_to_hurry = last.run
                self._store.put(f"{last.run}/hurry", "1")
            # The work needs the store's client too, so do not block on it meanwhile.
            if self._work and not self._work.finished(patience):
                return self._store.has(key)
            if self._work and self._work.failure:
                raise self._work.failure
            return self._store.wait(key, patience)

        # Lower ranks take over sooner, so that the report appears near rank 0's output.
        grace = GRACE + 0.1 * min(self._job.rank, 10)
        hurried = (
            self._clock.arrival_seconds_left if last and last.task == "call" else SHORTEST_STEP
        )
        return self._clock.wait(ready, seconds + grace, hurried + SHORTEST_STEP + grace)

    def _follow(self, step: Step) -> None:
        self._last, self._work = step, None
        self._calls += step.task == "call"
        if step.task == "end":
            self._end(step)
            return
        if step.task != "call":
            self._clock.restart(step.left)
        self._work = Background(functools.partial(self._worker.carry_out, step))

    def _end(self, step: Step) -> None:
        if self._worker.belongs_to(step):
            self.status = step.details["status"]
            self._worker.carry_out(step)
            if self._job.serves or step.leader == self._job.rank:
                # The store may end with this process, so stay until all have read their status.
                self._clock.renew(step.seconds)
                self._store.wait(f"{step.number}/all", step.seconds)
        elif self._job.restarted:  # That step belongs to the attempt before this one.
            self._last = None
        else:
            raise LeftOut(_NOT_TESTED)

    def _lead(self, first: bool, waited: float = 0) -> None:
        job, last = self._job, self._last
        outcome = Outcome(job.world_size, job.rank, self._clock.timeout, waited=waited)
        leader = Leader(
            self._worker,
            self._clock,
            outcome,
            after=self._number,
            shape=job.shape,
            fanout=self._fanout,
            progress=self._progress,
        )
        with contextlib.suppress(LostLeadership):
            self.outcome = outcome
            leader.call(first)
            self._calls += 1
            runs = [leader.run]
            if last and last.task != "call":  # Its ranks were alive a moment ago.
                runs.append(last.run)
                if dead := outcome.missing & last.ranks:
                    outcome.dead[last.task], outcome.missing = dead, outcome.missing - dead
            run_tests(leader)
            leader.claim_report()
            look_up_hosts(leader, runs, job.allocation)
            self.status = self._report(outcome)
            self._end(leader.end_run(self.status))
        self.outcome, self._number = None, leader.number
