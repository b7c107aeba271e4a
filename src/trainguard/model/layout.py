"""Parallel degrees, their arithmetic and the groups of ranks that they form."""

from __future__ import annotations

import itertools
import math


class Layout:
    """A grid of ranks. The first axis varies fastest: `Layout(tp=2, dp=4, pp=2)`."""

    __slots__ = ("degrees",)

    def __init__(self, **degrees: int) -> None:
        if any(degree < 1 for degree in degrees.values()):
            raise ValueError(f"every parallel degree must be positive: {degrees}")
        self.degrees = degrees

    @classmethod
    def fit(cls, world_size: int, **degrees: int | None) -> Layout | None:
        """Give the remaining ranks to the axis that is None. Return None if that fails."""
        fixed = cls(**{axis: degree for axis, degree in degrees.items() if degree is not None})
        left, remainder = divmod(world_size, fixed.size())
        if remainder or left < 1:
            return None
        layout = cls(**{axis: degree or left for axis, degree in degrees.items()})
        return layout if layout.size() == world_size else None

    def size(self, *axes: str) -> int:
        """Return the number of ranks in a group along `axes`, or in the grid if none is named."""
        return math.prod(self.degrees[axis] for axis in axes or self.degrees)

    def stride(self, axis: str) -> int:
        """The distance between neighbouring ranks along `axis`."""
        return math.prod(list(self.degrees.values())[: list(self.degrees).index(axis)])

    def groups(self, *axes: str) -> list[tuple[int, ...]]:
        """Every set of ranks that differ only along `axes`, in ascending order."""
        members = self._offsets(axes)
        firsts = self._offsets(tuple(axis for axis in self.degrees if axis not in axes))
        return [tuple(first + member for member in members) for first in firsts]

    def _offsets(self, axes: tuple[str, ...]) -> list[int]:
        steps = ([i * self.stride(axis) for i in range(self.degrees[axis])] for axis in axes)
        return sorted(map(sum, itertools.product(*steps)))
