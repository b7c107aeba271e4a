"""What every rank does when an order arrives, the leader included."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING

from trainguard.doctor import pairs
from trainguard.doctor.probes import guard_status
from trainguard.doctor.protocol.clock import Background
from trainguard.doctor.protocol.merged_facts import Summary
from trainguard.doctor.protocol.merging import Merger
from trainguard.doctor.protocol.store import Order, Seat

if TYPE_CHECKING:
    from trainguard.doctor.protocol.process_groups import Fabric

ALL_REDUCE_BYTES = {"gloo": 4 << 20, "nccl": 256 << 20}
RIGHT_SUM, WRONG_SUM = "right", "wrong"


def cause(failure: BaseException) -> str:
    """torch's message on one line, without its places in the C++ source."""
    text = re.sub(r"\[[^\[\]]*\.(?:cc|cpp|h):\d+\]( \S+ != nullptr\.)?", "", str(failure))
    text = re.split(r"Exception raised from|This is typically caused|\nAt:", text)[0]
    # NCCL's own words come last, after lines of general advice.
    text = text.partition("\nLast error:\n")[2].strip() or text
    return " ".join(text.split()).rstrip(".") or type(failure).__name__


class Member:
    def __init__(self, rank: int, seat: Seat, survey: Mapping[str, str], fabric: Fabric) -> None:
        self.rank, self._seat, self._survey, self._fabric = rank, seat, survey, fabric
        self.board = fabric.board
        # The run in which this process holds its rank.
        self._seated_in: str | None = None
        self._merger = Merger(rank, fabric)
        self._results: dict[int, Summary] = {}
        self._timer = pairs.Timer(rank, seat.node, fabric)

    def belongs_to(self, order: Order) -> bool:
        return self._seated_in == order.run and self.rank in order.ranks

    def _sit_down(self, run: str, world_size: int) -> None:
        if self.rank < world_size and self.board.take_seat(run, self.rank, self._seat):
            self._seated_in, self._merger = run, Merger(self.rank, self._fabric)
            self._timer = pairs.Timer(self.rank, self._seat.node, self._fabric)
            if "gloo failure" in self._survey:
                self.board.put(f"{run}/no-gloo", "1")
        else:
            self.board.append(f"{run}/extra", json.dumps([self.rank, self._seat.host]))

    def obey(self, order: Order) -> Summary | None:
        """Return the summary of this rank's subtree, if the order asks for one."""
        if order.task == "call":
            self._sit_down(order.run, len(order.ranks))
        if not self.belongs_to(order) or order.task == "report":
            return None
        if order.task in ("call", "roll", "end"):
            self.board.answer(order, self.rank)
            return None
        deadline = monotonic() + order.seconds + order.merge_seconds
        if order.of == order.number or order.task == "survey":  # which is safe to repeat
            self._results[order.of] = self._do(order)
        own = Summary.of(self.rank)
        own.merge(self._results.get(order.of, Summary()))
        for peer in self._merger.unreached():
            own.record("no link", str(peer))
        return self._merger.merge(order, own, deadline)

    def _do(self, order: Order) -> Summary:
        if order.task == "survey":
            return Summary.of(self.rank, self._survey)
        if order.task == "all-reduce":
            return self._reduce(order)
        if self.board.first_rank(order, self._seat.node) != self.rank:
            return Summary.of(self.rank)
        if order.task == "pairs":
            return self._timer.time(order)
        return Summary.of(self.rank, guard_status.guard_states(order.seconds))

    def _reduce(self, order: Order) -> Summary:
        members, backend = order.ranks.listed(), order.details["backend"]
        size, deadline = ALL_REDUCE_BYTES[backend], monotonic() + order.seconds
        said: dict[str, str] = {}

        def reduce() -> None:
            name, index = f"{order.number}/all", members.index(self.rank)
            group = self._fabric.open(name, index, len(members), backend, deadline)
            said["sum"] = RIGHT_SUM if group.sums_rightly(size) else WRONG_SUM
            seconds = group.time(size, 5, 0.3)
            if self.rank == order.leader:
                said["seconds"] = str(seconds)

        try:
            Background(reduce).result(deadline)
        except TimeoutError:
            pass  # a sum that was checked stands, even if there was no time to repeat it
        except (RuntimeError, OSError) as failure:
            said["failure"] = cause(failure)
        return Summary.of(self.rank, said.copy())
