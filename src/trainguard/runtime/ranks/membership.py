"""Which ranks of a process group run trainguard, kept in the store that the job opened.

Keys outlive a torchrun restart, so they are grouped in epochs. A rank takes its seat in the current
epoch, and opens the next one if the seat is already taken. A free seat proves nothing, since the
rank may have died before taking it last time. So an epoch counts only once it is sealed by a rank
that knows it to be fresh, which is the one that entered it first: everybody else came later.
"""

from __future__ import annotations

import json
import time
import zlib
from typing import Any, NamedTuple

from trainguard.model.topology import Node

_POLL_SECONDS = 0.05


class Seat(NamedTuple):
    """What a rank posts about itself."""

    # Ranks with another trainguard or other toggles would not make the same repairs.
    toggles: str
    visible_devices: int | None
    node_marks: list[Any]

    @property
    def host(self) -> str:
        return str(self.node_marks[-1])


class Roster:
    """Takes this rank's seat. No method makes a call that blocks on the store."""

    def __init__(self, store: Any, namespace: str, rank: int, world_size: int, seat: Seat) -> None:
        self.store = store
        self.rank = rank
        self.world_size = world_size
        self.seat = seat
        self._namespace = namespace
        self._verdicts: dict[str, tuple[Node, ...] | None] = {}
        self._votes: dict[str, bool] = {}
        self._epoch = self._current_epoch()
        self._take_seat()

    def key(self, name: object) -> str:
        return f"{self._namespace}/{self._epoch}/{name}"

    def _current_epoch(self) -> int:
        return int(self.store.add(self._namespace, 0))

    def _take_seat(self) -> None:
        while not self.claim(f"{self.rank}?"):
            successor = str(self._epoch + 1)
            self._epoch = int(self.store.compare_set(self._namespace, str(self._epoch), successor))
        self.store.set(self.key(self.rank), json.dumps(self.seat, separators=(",", ":")))

    def follow_epoch(self) -> bool:
        """Move on if this rank sat down in a stale epoch before anyone could tell. True if so."""
        # A verdict binds the rank to its epoch: the others must not count on it in another.
        if self._verdicts or (current := self._current_epoch()) == self._epoch:
            return False
        self._epoch = current
        self._take_seat()
        return True

    def claim(self, name: str) -> bool:
        """True for the one rank that asks first."""
        return bool(self.store.add(self.key(name), 1) == 1)

    def seats(self, store: Any, *, all_taken: bool) -> dict[int, Seat]:
        ranks = [r for r in range(self.world_size) if all_taken or store.check([self.key(r)])]
        records = store.multi_get([self.key(rank) for rank in ranks])
        return {r: Seat(*json.loads(record)) for r, record in zip(ranks, records, strict=True)}

    def seal(self, store: Any) -> None:
        store.set(self.key("s"), "")

    def verdict(self, topic: str, *, give_up: bool) -> tuple[bool, tuple[Node, ...] | None]:
        """Whether the verdict is in, and the verdict: the nodes, or None if ranks are missing.

        One atomic key holds it, so ranks that give up and ranks that do not still read the same.
        """
        if topic not in self._verdicts:
            key = self.key(f"verdict/{topic}")
            if self.store.check([key]):
                stored = self.store.get(key)
            elif self.store.check([self.key("s")]) and (give_up or self.claim(f"judge/{topic}")):
                nodes = nodes_of(self.seats(self.store, all_taken=True))
                stored = self.store.compare_set(key, b"", _packed(nodes))
            elif give_up:
                stored = self.store.compare_set(key, b"", _packed(None))
            else:
                self._pause()
                return False, None
            listed = json.loads(zlib.decompress(stored))
            self._verdicts[topic] = listed and tuple(Node(*map(tuple, node)) for node in listed)
        return True, self._verdicts[topic]

    def vote(self, topic: str, consent: bool, deadline: float) -> bool:
        """As with a verdict, one atomic key holds the outcome."""
        if topic not in self._votes:
            key = self.key(f"vote/{topic}")
            carried = consent and self.store.add(f"{key}+", 1) == self.world_size
            waits = consent and not carried
            while waits and time.monotonic() < deadline and not self.store.check([key]):
                self._pause()
            self._votes[topic] = self.store.compare_set(key, b"", b"y" if carried else b"n") == b"y"
        return self._votes[topic]

    def _pause(self) -> None:
        time.sleep(_POLL_SECONDS * (1 + self.world_size // 64))


def innermost(store: Any) -> Any:
    """The store beneath any prefixes."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def nodes_of(seats: dict[int, Seat]) -> tuple[Node, ...] | None:
    """A device count that a rank could not take is 0."""
    if len({seat.toggles for seat in seats.values()}) > 1:
        return None
    kinds = zip(*(seat.node_marks for seat in seats.values()), strict=True)
    marks = next(kind for kind in kinds if None not in kind)
    by_mark: dict[object, list[int]] = {}
    for rank, mark in zip(seats, marks, strict=True):
        by_mark.setdefault(mark, []).append(rank)
    return tuple(
        Node(tuple(ranks), tuple(seats[rank].visible_devices or 0 for rank in ranks))
        for ranks in by_mark.values()
    )


def _packed(nodes: tuple[Node, ...] | None) -> bytes:
    return zlib.compress(json.dumps(nodes).encode())
