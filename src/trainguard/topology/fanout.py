"""Builds a tree over the ranks in which no rank talks to more than a few others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence


def bounded_shape(shape: Sequence[int], fanout: int) -> list[int]:
    """Split each extent until none exceeds `fanout`: [1024, 8] becomes [8, 8, 8, 2, 8] at 8.

    An extent that does not divide is rounded up, so 13 becomes [8, 2]. 0 leaves the shape alone.
    """
    return [part for extent in shape for part in _split(extent, fanout)]


def _split(extent: int, fanout: int) -> list[int]:
    if fanout < 0 or fanout == 1 or extent < 1:
        raise ValueError(f"cannot split an extent of {extent} with a fan-out of {fanout}")
    parts = []
    while fanout and extent > fanout:
        parts.append(fanout)
        extent = -(-extent // fanout)
    return [*parts, extent]


class FanoutTree:
    """The ranks of a mesh, in row-major order, with rank 0 at the root.

    Each dimension of the bounded shape cuts a block of ranks into smaller ones. A block is led by
    its first rank that does not lead a larger one, so a rank leads one block at most and has at
    most `fanout` children however deep the tree is. With no fan-out, rank 0 leads every rank.
    """

    def __init__(self, shape: Sequence[int], fanout: int) -> None:
        self.size = math.prod(shape)
        shape = shape if fanout else [self.size]
        # A level is (parts, unit). Blocks are cut at multiples of the unit, such as whole hosts.
        self._levels = [
            (parts, math.prod(shape[axis + 1 :]))
            for axis, extent in enumerate(shape)
            for parts in bounded_shape([extent], fanout)
            if parts > 1
        ]

    def edges(self) -> Iterator[tuple[int, int]]:
        """Yield every (parent, child). The edge to a rank comes before the edges below it."""
        pending = [(0, range(self.size), 0)]
        while pending:
            leader, block, level = pending.pop()
            for child, part in self._cut(leader, block, level):
                yield leader, child
                pending.append((child, part, level + 1))

    def family(self, rank: int) -> tuple[int | None, list[int]]:
        """Return one rank's parent and children, without walking the whole tree."""
        if not 0 <= rank < self.size:
            raise ValueError(f"there is no rank {rank} among {self.size}")
        parent, leader, block, level = None, 0, range(self.size), 0
        while leader != rank:
            parent = leader
            leader, block = next(cut for cut in self._cut(leader, block, level) if rank in cut[1])
            level += 1
        return parent, [child for child, _ in self._cut(leader, block, level)]

    def _cut(self, leader: int, block: range, level: int) -> list[tuple[int, range]]:
        """Cut a block into parts. Return (leader, part) for each part that has a free rank."""
        if level == len(self._levels):
            return []
        parts, unit = self._levels[level]
        units = len(block) // unit
        cuts = [block.start + unit * (units * index // parts) for index in range(parts + 1)]
        pieces = map(range, cuts, cuts[1:])
        return [(max(p.start, leader + 1), p) for p in pieces if p and p.stop > leader + 1]
