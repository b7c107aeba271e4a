"""Issues the steps of a run and collects the answers, even if ranks die meanwhile."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Callable
from time import monotonic
from typing import Any

from trainguard.doctor.outcome import Outcome
from trainguard.doctor.protocol.clock import SHORTEST_STEP, Background, Clock
from trainguard.doctor.protocol.merged_facts import MergedFacts
from trainguard.doctor.protocol.rank_sets import RankSet
from trainguard.doctor.protocol.store import Step
from trainguard.doctor.protocol.worker import Worker
from trainguard.util.wording import counted

# These are fractions of the timeout.
ARRIVAL, _MERGING, _ROLL = 1 / 2, 1 / 8, 1 / 16
_RETRIES = 3
_REPORT_SECONDS = 15.0


class LostLeadership(Exception):
    """Another rank has issued the next step."""


class Leader:
    def __init__(
        self,
        worker: Worker,
        clock: Clock,
        outcome: Outcome,
        *,
        after: int,
        shape: list[int],
        fanout: int,
        progress: Callable[[str], None],
    ) -> None:
        """`after` is the number of the last step in the store."""
        self.store, self.clock, self.outcome = worker.store, clock, outcome
        self.run = secrets.token_hex(4)
        self.members = RankSet.span(0, outcome.world_size)
        self._worker, self.number, self._progress = worker, after, progress
        self._shape, self._fanout = shape, fanout
        self._links: int | None = None

    def call(self, first: bool) -> None:
        """Start a run. A rank that replaces the leader waits less than the leader did."""
        start, everyone = monotonic(), self.members
        seconds = max(SHORTEST_STEP, self.clock.timeout * (ARRIVAL if first else _ROLL))
        self._roll("call", seconds, self.clock.arrival_seconds_left)
        self.outcome.present, self.outcome.missing = self.members, everyone - self.members
        self.outcome.waited += monotonic() - start
        self.outcome.host_count = self.store.node_count(self.run)
        self._links = None if self.store.has(f"{self.run}/no-gloo") else self.number + 1

    def collect(self, task: str, seconds: float = 0, **details: Any) -> MergedFacts:
        """Have every member do a task, and merge the results. Dead ranks leave `members`.

        If a rank's result is missing, that rank or one above it in the tree may be dead. A roll
        call finds out which. The living ranks then merge again over a new tree, first on new
        links and then through the store.
        """
        number, before = self.number + 1, self.members
        self._progress(f"{task}: {counted(len(self.members), 'rank')}")
        for retry in range(_RETRIES + 1):
            if retry == 1 and self._links and not self.clock.hurried:
                self._links = self.number + 1
            elif retry:
                self._links = None
            merged = self._merge(task, number, 0 if retry else seconds, details)
            if merged.ranks == self.members:
                break
            self._roll("roll", self.clock.step(self.clock.timeout * _ROLL))
        if dead := before - self.members:
            self.outcome.dead[task] = self.outcome.dead.get(task, RankSet()) | dead
        return merged

    def claim_report(self) -> None:
        """Only one rank can issue this step, so only one reports."""
        self._issue("report", _REPORT_SECONDS)
        self.clock.renew(_REPORT_SECONDS)

    def end_run(self, status: int) -> Step:
        return self._issue("end", self.clock.step(self.clock.timeout * _ROLL), status=status)

    def _roll(self, task: str, seconds: float, hurried: float = SHORTEST_STEP) -> None:
        step = self._issue(task, seconds)
        self._worker.carry_out(step)

        def all_here(patience: float) -> bool:
            if self.store.wait(f"{step.number}/all", patience):
                return True
            here = self.store.add(f"{step.number}/count", 0)
            self._progress(f"waiting for ranks: {here} of {len(self.members)}")
            return False

        if not self._wait(all_here, step.seconds, hurried):
            self.members = self.store.answered(step)

    def _merge(self, task: str, of: int, seconds: float, details: dict[str, Any]) -> MergedFacts:
        merging = self.clock.step(self.clock.timeout * _MERGING)
        step = self._issue(task, seconds, merging, of, **details)
        work = Background(functools.partial(self._worker.carry_out, step))
        finished = self._wait(work.finished, seconds + merging + 0.5, SHORTEST_STEP + 0.5)
        return (work.result() if finished else None) or MergedFacts()

    def _wait(self, ready: Callable[[float], bool], seconds: float, hurried: float) -> bool:
        def ready_or_hurry(patience: float) -> bool:
            if ready(patience):
                return True
            if self.store.has(f"{self.run}/hurry"):
                self.clock.hurry()
            return False

        return self.clock.wait(ready_or_hurry, seconds, hurried)

    def _issue(
        self, task: str, seconds: float, merge_seconds: float = 0, of: int = 0, /, **details: Any
    ) -> Step:
        step = Step(
            number=self.number + 1,
            run=self.run,
            leader=self._worker.rank,
            task=task,
            seconds=round(seconds, 1),
            merge_seconds=round(merge_seconds, 1),
            left=round(self.clock.left, 1),
            members=self.members.encode(),
            shape=self._shape,
            fanout=self._fanout,
            links=self._links,
            of=of,
            details=details,
        )
        if not self.store.issue(step):
            raise LostLeadership
        self.number += 1
        return step
