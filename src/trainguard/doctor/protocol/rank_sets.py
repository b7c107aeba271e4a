"""Sets of ranks that stay small when they are sent."""

from __future__ import annotations

import base64
import functools
import operator
import zlib
from collections.abc import Iterable, Sequence


class RankSet:
    """An immutable bitmap."""

    __slots__ = ("_bits",)

    def __init__(self, bits: int = 0) -> None:
        self._bits = bits

    @classmethod
    def of(cls, ranks: Iterable[int]) -> RankSet:
        return cls(sum(1 << rank for rank in set(ranks)))

    @classmethod
    def union(cls, sets: Iterable[RankSet]) -> RankSet:
        return functools.reduce(operator.or_, sets, cls())

    @classmethod
    def span(cls, start: int, stop: int) -> RankSet:
        return cls((1 << stop) - (1 << start))

    @classmethod
    def decode(cls, text: str) -> RankSet:
        start, dash, stop = text.partition("-")
        if dash:
            return cls.span(int(start), int(stop))
        return cls(int.from_bytes(zlib.decompress(base64.b64decode(text)), "little"))

    def encode(self) -> str:
        """Encode the set as a range if it has no gap, and otherwise as a compressed bitmap."""
        ranks = self.listed()
        if isinstance(ranks, range):
            return f"{ranks.start}-{ranks.stop}"
        packed = self._bits.to_bytes(ranks[-1] // 8 + 1, "little")
        return base64.b64encode(zlib.compress(packed)).decode()

    def listed(self) -> Sequence[int]:
        stop = self._bits.bit_length()
        start = stop - len(self)
        if self == RankSet.span(start, stop):
            return range(start, stop)
        return [rank for rank, bit in enumerate(reversed(f"{self._bits:b}")) if bit == "1"]

    def __or__(self, other: RankSet) -> RankSet:
        return RankSet(self._bits | other._bits)

    def __and__(self, other: RankSet) -> RankSet:
        return RankSet(self._bits & other._bits)

    def __sub__(self, other: RankSet) -> RankSet:
        return RankSet(self._bits & ~other._bits)

    def __contains__(self, rank: int) -> bool:
        return bool(self._bits >> rank & 1)

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RankSet) and self._bits == other._bits

    def __hash__(self) -> int:
        return hash(self._bits)
