"""One process's part in a run: it follows orders, and takes the lead if none comes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from time import monotonic

from trainguard.doctor.job import Job
from trainguard.doctor.outcome import Outcome
from trainguard.doctor.protocol.clock import GRACE, SHORTEST_STEP, Background, Clock
from trainguard.doctor.protocol.leader import ARRIVAL, Deposed, Leader
from trainguard.doctor.protocol.store import Order
from trainguard.doctor.protocol.worker import Member
from trainguard.doctor.steps import examine, look_up_hosts

_MOST_CALLS = 4
_NOT_TESTED = "missed a roll call, or its rank was taken, so it was not tested"


class LeftOut(Exception):
    """The run ended without this process. The message completes "rank 3 on node-1 ..."."""


class Participant:
    def __init__(
        self,
        job: Job,
        member: Member,
        clock: Clock,
        fanout: int,
        report: Callable[[Outcome], int],
        progress: Callable[[str], None],
    ) -> None:
        """`report` prints an outcome and returns the exit status."""
        self._job, self._member, self._board, self._clock = job, member, member.board, clock
        self._fanout, self._report, self._progress = fanout, report, progress
        # What is known so far, while this process leads.
        self.outcome: Outcome | None = None
        # Set once there is nothing more to print.
        self.status: int | None = None
        self._number = self._calls = 0
        self._last: Order | None = None
        self._work: Background[object] | None = None
        self._told_to_hurry: str | None = None

    def run(self) -> int:
        start = monotonic()
        self._number = self._board.latest()
        found = self._board.order(self._number) if self._number else None
        # A call of its own would only find that those who waited for this rank have left.
        too_late = found and self._job.rank not in found.ranks and not self._job.restarted
        if self._job.rank == 0 and not too_late:
            self._lead(first=True)
        elif found and found.task == "call":
            # It may be a dead run's, but answering does no harm: a new call will follow.
            self._number -= 1
        while self.status is None:
            if self._next_order_comes():
                self._number += 1
                self._follow(self._board.order(self._number))
            elif too_late and not self._calls:
                raise LeftOut(_NOT_TESTED)
            elif self._calls < _MOST_CALLS:
                self._lead(first=False, waited=monotonic() - start)
            else:
                raise LeftOut("gave up, since one leader after another fell silent")
        return self.status

    def _next_order_comes(self) -> bool:
        last, key = self._last, f"order/{self._number + 1}"
        seconds = last.seconds + last.merge_seconds if last else 0
        if last is None or last.task == "call":
            seconds = max(seconds, self._clock.timeout * ARRIVAL)

        def ready(patience: float) -> bool:
            if last and self._clock.hurried and self._told_to_hurry != last.run:
                self._told_to_hurry = last.run
                self._board.put(f"{last.run}/hurry", "1")
            # The work needs the store's client too, so do not block on it meanwhile.
            if self._work and not self._work.finished(patience):
                return self._board.has(key)
            if self._work and self._work.failure:
                raise self._work.failure
            return self._board.wait(key, patience)

        # The lowest ranks lose patience first, so the report comes from near where it is expected.
        grace = GRACE + 0.1 * min(self._job.rank, 10)
        hurried = self._clock.last_call if last and last.task == "call" else SHORTEST_STEP
        return self._clock.wait(ready, seconds + grace, hurried + SHORTEST_STEP + grace)

    def _follow(self, order: Order) -> None:
        self._last, self._work = order, None
        self._calls += order.task == "call"
        if order.task == "end":
            self._end(order)
            return
        if order.task != "call":
            self._clock.restart(order.left)
        self._work = Background(functools.partial(self._member.obey, order))

    def _end(self, order: Order) -> None:
        if self._member.belongs_to(order):
            self.status = order.details["status"]
            self._member.obey(order)
            if self._job.serves or order.leader == self._job.rank:
                # The store may end with this process, so stay until all have read their status.
                self._clock.renew(order.seconds)
                self._board.wait(f"{order.number}/all", order.seconds)
        elif self._job.restarted:  # that was the attempt before this one
            self._last = None
        else:
            raise LeftOut(_NOT_TESTED)

    def _lead(self, first: bool, waited: float = 0) -> None:
        job, last = self._job, self._last
        outcome = Outcome(job.world_size, job.rank, self._clock.timeout, waited=waited)
        leader = Leader(
            self._member,
            self._clock,
            outcome,
            after=self._number,
            shape=job.shape,
            fanout=self._fanout,
            progress=self._progress,
        )
        with contextlib.suppress(Deposed):
            self.outcome = outcome
            leader.call(first)
            self._calls += 1
            runs = [leader.run]
            if last and last.task != "call":  # its ranks were alive a moment ago
                runs.append(last.run)
                if dead := outcome.missing & last.ranks:
                    outcome.dead[last.task], outcome.missing = dead, outcome.missing - dead
            examine(leader)
            leader.claim_report()
            look_up_hosts(leader, runs, job.allocation)
            self.status = self._report(outcome)
            self._end(leader.dismiss(self.status))
        self.outcome, self._number = None, leader.number
