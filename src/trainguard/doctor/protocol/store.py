"""The doctor's keys in the job's store: the list of steps, the ranks' locations, and messages.

Keys outlive a torchrun restart, so no key is ever reused. Each key contains the number of a step
or the random name of a run, and a process ignores the steps from before its own start.
"""

from __future__ import annotations

import contextlib
import json
from datetime import timedelta
from typing import Any, NamedTuple

from trainguard.doctor.protocol.clock import poll
from trainguard.doctor.protocol.rank_sets import RankSet

_PREFIX = "trainguard-doctor/"


class Step(NamedTuple):
    """One step of a run. All ranks build their tree from it, so they cannot disagree."""

    number: int
    run: str
    leader: int
    task: str
    # The time for the task, and the time for merging its results.
    seconds: float
    merge_seconds: float
    # What remains of the run's timeout.
    left: float
    members: str
    shape: list[int]
    fanout: int
    # The step that opened the tree's gloo links. After two failures it is None: use the store.
    links: int | None
    # The step whose results are merged. It is an earlier one if some results were missing then.
    of: int
    details: dict[str, Any]

    @property
    def ranks(self) -> RankSet:
        return RankSet.decode(self.members)


class RankLocation(NamedTuple):
    """Where a rank runs. It is read only for the few ranks that a finding names."""

    host: str
    # This tells nodes apart even if their host names are the same.
    node: str
    # The address on which its gloo listens, and that address's interface.
    address: str | None = None
    interface: str | None = None


class DoctorStore:
    def __init__(self, store: Any) -> None:
        self._store = store

    def put(self, key: str, value: str | bytes) -> None:
        self._store.set(_PREFIX + key, value)

    def has(self, key: str) -> bool:
        return bool(self._store.check([_PREFIX + key]))

    def read(self, key: str) -> bytes:
        """Read a key that exists. The store would block on any other."""
        return bytes(self._store.get(_PREFIX + key))

    def lines(self, key: str) -> list[str]:
        return self.read(key).decode().splitlines() if self.has(key) else []

    def append(self, key: str, line: object) -> None:
        self._store.append(_PREFIX + key, f"{line}\n")

    def add(self, key: str, amount: int = 1) -> int:
        return int(self._store.add(_PREFIX + key, amount))

    def claim(self, key: str, value: str) -> bool:
        """Set a key unless it exists. `value` must be different on every rank."""
        return bytes(self._store.compare_set(_PREFIX + key, "", value)) == value.encode()

    def wait(self, key: str, seconds: float) -> bool:
        """Wait for a key. This blocks the other threads, and raises if the store is gone."""
        with contextlib.suppress(RuntimeError):  # A timeout and a lost store look alike.
            self._store.wait([_PREFIX + key], timedelta(seconds=seconds))
            return True
        return self.has(key)

    def fetch(self, key: str, deadline: float) -> bytes:
        """Wait for a key by polling, which does not block the other threads."""
        if not poll(lambda: self.has(key), deadline):
            raise TimeoutError("no answer in time")
        return self.read(key)

    def issue(self, step: Step) -> bool:
        """Write the next step, which makes this rank the leader. Return False if it exists."""
        won = self.claim(f"step/{step.number}", json.dumps(step, separators=(",", ":")))
        if won:
            self.put("latest", str(step.number))
        return won

    def step(self, number: int) -> Step:
        return Step(*json.loads(self.read(f"step/{number}")))

    def latest(self) -> int:
        """Return the number of the last step, or 0."""
        number = int(next(iter(self.lines("latest")), 0))
        while self.has(f"step/{number + 1}"):
            number += 1
        return number

    def register(self, run: str, rank: int, location: RankLocation) -> bool:
        """Record where a rank runs. Return False if another process has this rank."""
        if self.add(f"{run}/claims/{rank}") > 1:
            return False
        self.put(f"{run}/location/{rank}", json.dumps(location))
        if self.add(f"{run}/size/{location.node}") == 1:
            index = self.add(f"{run}/nodes") - 1
            self.put(f"{run}/node/{index}", location.node)
            self.add(f"{run}/index/{location.node}", index)
            self.put(f"{run}/host/{location.host.partition('.')[0]}", "1")
        self.append(f"{run}/ranks/{location.node}", rank)
        return True

    def location(self, run: str, rank: int) -> RankLocation | None:
        lines = self.lines(f"{run}/location/{rank}")
        return RankLocation(*json.loads(lines[0])) if lines else None

    def has_host(self, run: str, host: str) -> bool:
        return self.has(f"{run}/host/{host.partition('.')[0]}")

    def node_count(self, run: str) -> int:
        return self.add(f"{run}/nodes", 0)

    def node(self, run: str, index: int) -> str:
        """Return a node's name. Nodes are numbered in the order in which they arrive."""
        return "".join(self.lines(f"{run}/node/{index}"))

    def node_index(self, run: str, node: str) -> int:
        return self.add(f"{run}/index/{node}", 0)

    def ranks_on(self, run: str, node: str) -> RankSet:
        return RankSet.of(map(int, self.lines(f"{run}/ranks/{node}")))

    def first_rank(self, step: Step, node: str) -> int | None:
        """Return the lowest living rank of a node, which tests the node as a whole."""
        return next(iter((self.ranks_on(step.run, node) & step.ranks).listed()), None)

    def answer(self, step: Step, rank: int) -> None:
        """Answer a roll call. The last rank sets a key, so the leader need not read the list."""
        self.append(f"{step.number}/roll", rank)
        if self.add(f"{step.number}/count") == len(step.ranks):
            self.put(f"{step.number}/all", "1")

    def answered(self, step: Step) -> RankSet:
        return RankSet.of(map(int, self.lines(f"{step.number}/roll")))
