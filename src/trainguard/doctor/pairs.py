"""Times hosts in pairs. A host is slow only if it is slow with every partner."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from trainguard.doctor.protocol.clock import Background
from trainguard.doctor.protocol.merged_facts import MergedFacts
from trainguard.doctor.protocol.store import Step

if TYPE_CHECKING:
    from trainguard.doctor.protocol.process_groups import ProcessGroups


class Trial(NamedTuple):
    size: int
    rounds: int
    shortest_round: float
    # A slow host takes this many times the median, and this many seconds more.
    factor: float
    margin: float


# gloo shares the CPU with whatever else runs, so only a large difference counts there.
TRIALS = {
    "gloo": Trial(size=4 << 20, rounds=7, shortest_round=3.0, factor=4.0, margin=0.025),
    "nccl": Trial(size=128 << 20, rounds=3, shortest_round=10.0, factor=1.7, margin=0.001),
}
_STEPS_PER_DOUBLING = 4


def round_count(hosts: int, backend: str) -> int:
    return min(hosts - 1 + hosts % 2, TRIALS[backend].rounds)


def partner(host: int, hosts: int, turn: int) -> int | None:
    """Return a host's partner in a round-robin tournament, or None if it rests in this turn."""
    circle = hosts - 1 + hosts % 2
    if host == circle:
        return turn
    other = (2 * turn - host) % circle
    if other != host:
        return other
    return circle if circle < hosts else None


class Timer:
    """Times one node with its partners. If any host looks slow, there is a second pass."""

    def __init__(self, rank: int, node: str, groups: ProcessGroups) -> None:
        self._rank, self._node, self._groups = rank, node, groups
        self._best = math.inf
        self._answered: set[int] = set()

    def time(self, step: Step) -> MergedFacts:
        """Do one pass. A host is recorded as slow or cut off only if it was so in every pass."""
        merged, times = MergedFacts.of(self._rank), self._time_partners(step)
        timed = {peer: seconds for peer, seconds in times.items() if seconds is not None}
        self._answered.update(timed)
        for peer in times.keys() - self._answered:
            merged.record("no answer", str(peer))
        if len(times) > 1 and not self._answered:
            merged.record("isolated", "")
        if timed:
            merged.counts[bucket(min(timed.values()))] = 1
            self._best = min(self._best, *timed.values())
            if self._best >= step.details.get("slow", math.inf):
                merged.record("slow", bucket(self._best))
        return merged

    def _time_partners(self, step: Step) -> dict[int, float | None]:
        store, rank, start = self._groups.store, self._rank, monotonic()
        hosts, backend = step.details["hosts"], step.details["backend"]
        own, rounds = store.node_index(step.run, self._node), round_count(hosts, backend)
        times: dict[int, float | None] = {}
        for turn in range(rounds):
            other = partner(own, hosts, turn)
            peer = None if other is None else store.first_rank(step, store.node(step.run, other))
            if peer is None:
                continue
            # Both sides have the same deadline, so one bad pair does not delay the next.
            deadline = start + step.seconds * (turn + 1) / rounds
            name = f"{step.number}/pair/{min(rank, peer)}-{max(rank, peer)}"
            timing = functools.partial(
                _time, self._groups, name, int(rank > peer), backend, deadline
            )
            try:
                times[peer] = Background(timing).result(deadline)
            except (RuntimeError, OSError):
                times[peer] = None
        return times


def _time(groups: ProcessGroups, name: str, index: int, backend: str, deadline: float) -> float:
    group, size = groups.open(name, index, 2, backend, deadline), TRIALS[backend].size
    # A very slow link would not carry the full size in time, and must not look like a broken one.
    scaled = 16 * group.time(size // 16, 4, 0.3)
    return scaled if group.anyone(scaled > 0.5) else group.time(size, 10, 0.3)


def bucket(seconds: float) -> str:
    """Return the histogram bucket of a time. Only histograms are sent up the tree."""
    return str(round(math.log2(seconds) * _STEPS_PER_DOUBLING))


def seconds_in(time_bucket: str) -> float:
    return math.pow(2, int(time_bucket) / _STEPS_PER_DOUBLING)


def median_and_worst(histogram: Mapping[str, int]) -> tuple[float, float]:
    times = sorted(
        seconds_in(time_bucket) for time_bucket, count in histogram.items() for _ in range(count)
    )
    return (times[(len(times) - 1) // 2], times[-1]) if times else (0, 0)


def slow_from(median: float, backend: str) -> float:
    trial = TRIALS[backend]
    return max(median * trial.factor, median + trial.margin)
