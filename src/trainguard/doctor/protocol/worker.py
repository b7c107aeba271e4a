"""Carries out each step on one rank. The leader does this too."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING

from trainguard.doctor import pairs
from trainguard.doctor.probes import guard_status
from trainguard.doctor.protocol.clock import Background
from trainguard.doctor.protocol.merged_facts import MergedFacts
from trainguard.doctor.protocol.merging import Merger
from trainguard.doctor.protocol.store import RankLocation, Step

if TYPE_CHECKING:
    from trainguard.doctor.protocol.process_groups import ProcessGroups

ALL_REDUCE_BYTES = {"gloo": 4 << 20, "nccl": 256 << 20}
RIGHT_SUM, WRONG_SUM = "right", "wrong"


def cause(failure: BaseException) -> str:
    """Return torch's message on one line, without its references to the C++ source."""
    text = re.sub(r"\[[^\[\]]*\.(?:cc|cpp|h):\d+\]( \S+ != nullptr\.)?", "", str(failure))
    text = re.split(r"Exception raised from|This is typically caused|\nAt:", text)[0]
    # NCCL's own words come last, after lines of general advice.
    text = text.partition("\nLast error:\n")[2].strip() or text
    return " ".join(text.split()).rstrip(".") or type(failure).__name__


class Worker:
    def __init__(
        self, rank: int, location: RankLocation, survey: Mapping[str, str], groups: ProcessGroups
    ) -> None:
        self.rank, self._location, self._survey, self._groups = rank, location, survey, groups
        self.store = groups.store
        # The run in which this process holds its rank.
        self._registered_in: str | None = None
        self._merger = Merger(rank, groups)
        self._results: dict[int, MergedFacts] = {}
        self._timer = pairs.Timer(rank, location.node, groups)

    def belongs_to(self, step: Step) -> bool:
        return self._registered_in == step.run and self.rank in step.ranks

    def _register(self, run: str, world_size: int) -> None:
        if self.rank < world_size and self.store.register(run, self.rank, self._location):
            self._registered_in, self._merger = run, Merger(self.rank, self._groups)
            self._timer = pairs.Timer(self.rank, self._location.node, self._groups)
            if "gloo failure" in self._survey:
                self.store.put(f"{run}/no-gloo", "1")
        else:
            self.store.append(f"{run}/extra", json.dumps([self.rank, self._location.host]))

    def carry_out(self, step: Step) -> MergedFacts | None:
        """Do a step. Return the merged facts of this rank's subtree, if the step asks for them."""
        if step.task == "call":
            self._register(step.run, len(step.ranks))
        if not self.belongs_to(step) or step.task == "report":
            return None
        if step.task in ("call", "roll", "end"):
            self.store.answer(step, self.rank)
            return None
        deadline = monotonic() + step.seconds + step.merge_seconds
        if step.of == step.number or step.task == "survey":  # The survey is safe to repeat.
            self._results[step.of] = self._do(step)
        own = MergedFacts.of(self.rank)
        own.merge(self._results.get(step.of, MergedFacts()))
        for peer in self._merger.unreached():
            own.record("no link", str(peer))
        return self._merger.merge(step, own, deadline)

    def _do(self, step: Step) -> MergedFacts:
        if step.task == "survey":
            return MergedFacts.of(self.rank, self._survey)
        if step.task == "all-reduce":
            return self._reduce(step)
        if self.store.first_rank(step, self._location.node) != self.rank:
            return MergedFacts.of(self.rank)
        if step.task == "pairs":
            return self._timer.time(step)
        return MergedFacts.of(self.rank, guard_status.guard_states(step.seconds))

    def _reduce(self, step: Step) -> MergedFacts:
        members, backend = step.ranks.listed(), step.details["backend"]
        size, deadline = ALL_REDUCE_BYTES[backend], monotonic() + step.seconds
        result: dict[str, str] = {}

        def reduce() -> None:
            name, index = f"{step.number}/all", members.index(self.rank)
            group = self._groups.open(name, index, len(members), backend, deadline)
            result["sum"] = RIGHT_SUM if group.sum_is_correct(size) else WRONG_SUM
            seconds = group.time(size, 5, 0.3)
            if self.rank == step.leader:
                result["seconds"] = str(seconds)

        try:
            Background(reduce).result(deadline)
        except TimeoutError:
            pass  # A sum that was checked still counts, even if there was no time to repeat it.
        except (RuntimeError, OSError) as failure:
            result["failure"] = cause(failure)
        return MergedFacts.of(self.rank, result.copy())
