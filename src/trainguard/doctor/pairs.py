"""Times hosts in pairs. A host is slow only if it is slow with every partner."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from trainguard.doctor.protocol.clock import Background
from trainguard.doctor.protocol.merged_facts import Summary
from trainguard.doctor.protocol.store import Order

if TYPE_CHECKING:
    from trainguard.doctor.protocol.process_groups import Fabric


class Trial(NamedTuple):
    size: int
    rounds: int
    shortest_round: float
    # A slow host takes this many times the median, and this many seconds more.
    factor: float
    margin: float


# gloo shares the CPU with whatever else runs, so only a gross difference counts there.
TRIALS = {
    "gloo": Trial(size=4 << 20, rounds=7, shortest_round=3.0, factor=4.0, margin=0.025),
    "nccl": Trial(size=128 << 20, rounds=3, shortest_round=10.0, factor=1.7, margin=0.001),
}
_STEPS_PER_DOUBLING = 4


def round_count(hosts: int, backend: str) -> int:
    return min(hosts - 1 + hosts % 2, TRIALS[backend].rounds)


def partner(host: int, hosts: int, turn: int) -> int | None:
    """The circle method: a host has one partner a turn at most, and never the same one twice."""
    circle = hosts - 1 + hosts % 2
    if host == circle:
        return turn
    other = (2 * turn - host) % circle
    if other != host:
        return other
    return circle if circle < hosts else None


class Timer:
    """One node's side. The leader orders a second pass if the first casts doubt on any host."""

    def __init__(self, rank: int, node: str, fabric: Fabric) -> None:
        self._rank, self._node, self._fabric = rank, node, fabric
        self._best = math.inf
        self._answered: set[int] = set()

    def time(self, order: Order) -> Summary:
        """The histogram is of this pass. What counts against a host must hold in every pass."""
        summary, times = Summary.of(self._rank), self._time_partners(order)
        timed = {peer: seconds for peer, seconds in times.items() if seconds is not None}
        self._answered.update(timed)
        for peer in times.keys() - self._answered:
            summary.record("no answer", str(peer))
        if len(times) > 1 and not self._answered:
            summary.record("isolated", "")
        if timed:
            summary.counts[bucket(min(timed.values()))] = 1
            self._best = min(self._best, *timed.values())
            if self._best >= order.details.get("slow", math.inf):
                summary.record("slow", bucket(self._best))
        return summary

    def _time_partners(self, order: Order) -> dict[int, float | None]:
        board, rank, start = self._fabric.board, self._rank, monotonic()
        hosts, backend = order.details["hosts"], order.details["backend"]
        own, rounds = board.node_index(order.run, self._node), round_count(hosts, backend)
        times: dict[int, float | None] = {}
        for turn in range(rounds):
            other = partner(own, hosts, turn)
            peer = None if other is None else board.first_rank(order, board.node(order.run, other))
            if peer is None:
                continue
            # The same for both sides, so that one bad pair does not make the next one late.
            deadline = start + order.seconds * (turn + 1) / rounds
            name = f"{order.number}/pair/{min(rank, peer)}-{max(rank, peer)}"
            timing = functools.partial(
                _time, self._fabric, name, int(rank > peer), backend, deadline
            )
            try:
                times[peer] = Background(timing).result(deadline)
            except (RuntimeError, OSError):
                times[peer] = None
        return times


def _time(fabric: Fabric, name: str, index: int, backend: str, deadline: float) -> float:
    group, size = fabric.open(name, index, 2, backend, deadline), TRIALS[backend].size
    # A very slow link would not carry the full size in time, and must not pass for a cut one.
    scaled = 16 * group.time(size // 16, 4, 0.3)
    return scaled if group.anyone(scaled > 0.5) else group.time(size, 10, 0.3)


def bucket(seconds: float) -> str:
    """Times go up the tree as a histogram."""
    return str(round(math.log2(seconds) * _STEPS_PER_DOUBLING))


def seconds_in(step: str) -> float:
    return math.pow(2, int(step) / _STEPS_PER_DOUBLING)


def median_and_worst(histogram: Mapping[str, int]) -> tuple[float, float]:
    times = sorted(seconds_in(step) for step, count in histogram.items() for _ in range(count))
    return (times[(len(times) - 1) // 2], times[-1]) if times else (0, 0)


def slow_from(median: float, backend: str) -> float:
    trial = TRIALS[backend]
    return max(median * trial.factor, median + trial.margin)
