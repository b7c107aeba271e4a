"""The job's store, as the doctor uses it: a log of orders, a register of ranks, and mailboxes.

Keys outlive a torchrun restart. So no key is ever reused: each carries the number of an order or
the random name of a run, and a process heeds only orders from the time of its own start.
"""

from __future__ import annotations

import contextlib
import json
from datetime import timedelta
from typing import Any, NamedTuple

from trainguard.doctor.protocol.clock import poll
from trainguard.doctor.protocol.rank_sets import RankSet

_PREFIX = "trainguard-doctor/"


class Order(NamedTuple):
    """One step of a run. It holds all that a rank needs, so ranks cannot disagree on the tree."""

    number: int
    run: str
    leader: int
    task: str
    # For the task, then for merging its results.
    seconds: float
    merge_seconds: float
    # What remains of the run's timeout.
    left: float
    members: str
    shape: list[int]
    fanout: int
    # The order that opened the tree's gloo links. None once they have failed twice: use the store.
    links: int | None
    # The order whose results are to be merged. An earlier one, if a rank went unheard then.
    of: int
    details: dict[str, Any]

    @property
    def ranks(self) -> RankSet:
        return RankSet.decode(self.members)


class Seat(NamedTuple):
    """Where a rank runs. It is read only for the few ranks that a finding names."""

    host: str
    # Tells nodes apart even where their host names are the same.
    node: str
    # The address on which its gloo listens, and that address's interface.
    address: str | None = None
    interface: str | None = None


class Board:
    def __init__(self, store: Any) -> None:
        self._store = store

    def put(self, key: str, value: str | bytes) -> None:
        self._store.set(_PREFIX + key, value)

    def has(self, key: str) -> bool:
        return bool(self._store.check([_PREFIX + key]))

    def read(self, key: str) -> bytes:
        """Only for a key that exists: the store would block on any other."""
        return bytes(self._store.get(_PREFIX + key))

    def lines(self, key: str) -> list[str]:
        return self.read(key).decode().splitlines() if self.has(key) else []

    def append(self, key: str, line: object) -> None:
        self._store.append(_PREFIX + key, f"{line}\n")

    def add(self, key: str, amount: int = 1) -> int:
        return int(self._store.add(_PREFIX + key, amount))

    def claim(self, key: str, value: str) -> bool:
        """Set a key unless it exists. `value` must be one that no rival would write."""
        return bytes(self._store.compare_set(_PREFIX + key, "", value)) == value.encode()

    def wait(self, key: str, seconds: float) -> bool:
        """One message, but it holds up the other threads. Raises if the store is gone."""
        with contextlib.suppress(RuntimeError):  # a timeout and a lost store look alike
            self._store.wait([_PREFIX + key], timedelta(seconds=seconds))
            return True
        return self.has(key)

    def fetch(self, key: str, deadline: float) -> bytes:
        """Wait for a key without holding up other threads."""
        if not poll(lambda: self.has(key), deadline):
            raise TimeoutError("no answer in time")
        return self.read(key)

    def issue(self, order: Order) -> bool:
        """Whoever writes the next order leads. False if another rank was first."""
        won = self.claim(f"order/{order.number}", json.dumps(order, separators=(",", ":")))
        if won:
            self.put("latest", str(order.number))
        return won

    def order(self, number: int) -> Order:
        return Order(*json.loads(self.read(f"order/{number}")))

    def latest(self) -> int:
        """The number of the last order, or 0."""
        number = int(next(iter(self.lines("latest")), 0))
        while self.has(f"order/{number + 1}"):
            number += 1
        return number

    def take_seat(self, run: str, rank: int, seat: Seat) -> bool:
        """False if another process holds this rank."""
        if self.add(f"{run}/claims/{rank}") > 1:
            return False
        self.put(f"{run}/seat/{rank}", json.dumps(seat))
        if self.add(f"{run}/size/{seat.node}") == 1:
            index = self.add(f"{run}/nodes") - 1
            self.put(f"{run}/node/{index}", seat.node)
            self.add(f"{run}/index/{seat.node}", index)
            self.put(f"{run}/host/{seat.host.partition('.')[0]}", "1")
        self.append(f"{run}/ranks/{seat.node}", rank)
        return True

    def seat(self, run: str, rank: int) -> Seat | None:
        lines = self.lines(f"{run}/seat/{rank}")
        return Seat(*json.loads(lines[0])) if lines else None

    def has_host(self, run: str, host: str) -> bool:
        return self.has(f"{run}/host/{host.partition('.')[0]}")

    def node_count(self, run: str) -> int:
        return self.add(f"{run}/nodes", 0)

    def node(self, run: str, index: int) -> str:
        """Nodes are numbered as they arrive."""
        return "".join(self.lines(f"{run}/node/{index}"))

    def node_index(self, run: str, node: str) -> int:
        return self.add(f"{run}/index/{node}", 0)

    def ranks_on(self, run: str, node: str) -> RankSet:
        return RankSet.of(map(int, self.lines(f"{run}/ranks/{node}")))

    def first_rank(self, order: Order, node: str) -> int | None:
        """The member that speaks for a node."""
        return next(iter((self.ranks_on(order.run, node) & order.ranks).listed()), None)

    def answer(self, order: Order, rank: int) -> None:
        """Answer a roll call. The last to do so says so, which spares the leader the list."""
        self.append(f"{order.number}/roll", rank)
        if self.add(f"{order.number}/count") == len(order.ranks):
            self.put(f"{order.number}/all", "1")

    def answered(self, order: Order) -> RankSet:
        return RankSet.of(map(int, self.lines(f"{order.number}/roll")))
