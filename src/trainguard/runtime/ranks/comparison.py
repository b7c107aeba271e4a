"""Compares one set of facts across the ranks, at one store operation a rank while they agree.

Each rank adds 1 and its digest to a counter, and can tell from the sum whether all before it had
its digest. Only a rank that cannot posts its facts. One leader waits for the outcome in a thread.
"""

from __future__ import annotations

import json
import threading
import time
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from trainguard.runtime.ranks.membership import Roster, innermost
from trainguard.topology.outliers import Variant
from trainguard.util.internal_errors import contained

_COUNT_BITS = 20
_DIGEST_BITS = 22  # the sum of 2**20 such digests still fits the store's 64-bit counter
_POLL_SECONDS = 0.25
# After a mismatch, how long no new rank must have posted before the absent ones are left out.
_SETTLE_SECONDS = 5.0

Report = Callable[[list[Variant], dict[int, str]], None]


class Tally:
    """`report` gets the variants and the host names, on the leader, if the ranks differ.

    If rank 0 hosts the store, it leads: the store is then as fresh as the job, and nobody else can
    wait on it without an error when it goes. Otherwise the first rank to post leads.
    With `seals`, the leader seals the roster once every rank has posted.
    """

    def __init__(
        self,
        roster: Roster,
        topic: str,
        facts: dict[str, str],
        report: Report,
        *,
        hosted: bool,
        seals: bool = False,
    ) -> None:
        self._roster, self._report, self._seals = roster, report, seals
        self._key = roster.key(topic)
        self._text = json.dumps(facts, sort_keys=True).encode()
        self._checksum = zlib.crc32(self._text)
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._started = time.monotonic()

        store = roster.store
        count, agreed = self._add(store, 1)
        self._first = count == 1
        leads = roster.rank == 0 if hosted else self._first
        if not agreed or (self._first and not leads):
            self._post_facts(store)
        if leads and agreed and count == roster.world_size:
            self._seal(store)
        elif leads:
            self._thread = threading.Thread(target=self._lead, name="trainguard", daemon=True)
            self._thread.start()
        if (not agreed or count == roster.world_size) and (self._thread or not leads):
            store.set(f"{self._key}!", "")

    def close(self, linger: float = 0.0) -> None:
        """End the leader's thread. Ranks get `linger` seconds from this tally's start to post."""
        if self._thread is not None:
            self._thread.join(max(0.0, self._started + linger - time.monotonic()))
            self._closing.set()
            if self._thread.is_alive():
                self._roster.store.set(f"{self._key}!", "")
                self._thread.join(_SETTLE_SECONDS)

    def _add(self, store: Any, times: int) -> tuple[int, bool]:
        """How many ranks have posted, and whether they all have this rank's digest."""
        share = 1 + (self._checksum % 2**_DIGEST_BITS << _COUNT_BITS)
        total = store.add(self._key, share * times)
        count = total % 2**_COUNT_BITS
        return count, total == count * share

    def _post_facts(self, store: Any) -> None:
        if store.add(f"{self._key}/{self._checksum}?", 1) == 1:
            store.set(f"{self._key}/{self._checksum}", zlib.compress(self._text))
        store.append(f"{self._key}/who", f"{self._roster.rank}:{self._checksum}:{self._first:d} ")

    def _seal(self, store: Any) -> None:
        if self._seals:
            self._roster.seal(store)

    def _lead(self) -> None:
        import torch.distributed as dist

        with contained("the comparison of ranks"):
            try:
                self._watch(self._woken_store(dist))
            except dist.DistError:
                return  # the store has gone with its job

    def _woken_store(self, dist: Any) -> Any:
        store, wake = self._roster.store, [f"{self._key}!"]
        if isinstance(innermost(store), dist.TCPStore) and hasattr(store, "clone"):
            store = store.clone()  # a wait on the job's own client would stall its group set-up
            store.wait(wake, timedelta(days=20))
        else:
            while not store.check(wake) and not self._closing.wait(_POLL_SECONDS):
                pass
        return store

    def _watch(self, store: Any) -> None:
        seen, since, reported = 0, time.monotonic(), False
        while True:
            closing = self._closing.is_set()
            count, agreed = self._add(store, 0)
            complete = count >= self._roster.world_size
            if complete:
                self._seal(store)
            if count != seen:
                seen, since = count, time.monotonic()
            settled = time.monotonic() - since > _SETTLE_SECONDS
            if not agreed and not reported and (complete or closing or settled):
                reported = True
                self._compare(store, count)
            if complete or closing or (reported and not self._seals):
                return
            self._closing.wait(_SETTLE_SECONDS if reported else _POLL_SECONDS)

    def _compare(self, store: Any, count: int) -> None:
        time.sleep(_POLL_SECONDS)  # a rank posts its facts just after it adds its digest
        roster = self._roster
        seats = roster.seats(store, all_taken=count >= roster.world_size)
        who = store.get(f"{self._key}/who").split() if store.check([f"{self._key}/who"]) else []
        entries = [tuple(map(int, entry.split(b":"))) for entry in who]
        checksums = {rank: checksum for rank, checksum, _ in entries}
        checksums[roster.rank] = self._checksum
        # Ranks that posted no facts saw no mismatch, so they are like the first.
        first = next((checksum for _, checksum, is_first in entries if is_first), self._checksum)
        if len(seats) == count:
            checksums = {rank: checksums.get(rank, first) for rank in seats}
        by_checksum: dict[int, list[int]] = {}
        for rank, checksum in checksums.items():
            by_checksum.setdefault(checksum, []).append(rank)
        variants = [Variant(json.loads(self._text), by_checksum.pop(self._checksum))]
        for checksum, ranks in by_checksum.items():
            if store.check([key := f"{self._key}/{checksum}"]):
                variants.append(Variant(json.loads(zlib.decompress(store.get(key))), ranks))
        self._report(variants, {rank: seat.host for rank, seat in seats.items()})
