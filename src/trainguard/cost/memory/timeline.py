"""A GPU's live tensors as a step goes by, and the schedule on which sharded weights come and go."""

from __future__ import annotations

import math
from typing import NamedTuple

from trainguard.cost.memory.parameter_bytes import Holding
from trainguard.cost.workload import Gathering

PARTS = ("parameters", "gradients", "optimizer", "activations", "logits", "buffers")


class Peak(NamedTuple):
    bytes: float
    moment: str
    parts: dict[str, float]


class Ledger:
    def __init__(self) -> None:
        self.live = dict.fromkeys(PARTS, 0.0)
        self.moment = ""
        self.peak = Peak(0, "", {})

    def add(self, **sizes: float) -> None:
        for part, size in sizes.items():
            self.live[part] += size
        self.touch()

    def touch(self, **briefly: float) -> None:
        """Note tensors that exist for a moment."""
        total = sum(self.live.values()) + sum(briefly.values())
        if total > self.peak.bytes:
            parts = {part: size + briefly.get(part, 0) for part, size in self.live.items()}
            self.peak = Peak(total, self.moment, parts)


class Unit:
    """Parameters that are gathered and reduced together."""

    __slots__ = ("accumulated", "gathered", "holding", "prefetched", "reduced")

    def __init__(self, holding: Holding) -> None:
        self.holding = holding
        self.gathered = self.prefetched = False
        # Whether it has gradients from an earlier micro-batch: whole, and as this GPU's share.
        self.accumulated = self.reduced = False


class Schedule:
    """FSDP2's order of events. With no gathering, it only keeps the weights that autocast saves."""

    def __init__(self, ledger: Ledger, gathering: Gathering | None) -> None:
        self._ledger = ledger
        self._sharded = gathering is not None
        self._ranks = gathering.ranks if gathering else 1
        self._copies_out = bool(gathering and gathering.by_rows and gathering.ranks > 1)
        self._replicated = bool(gathering and gathering.replicated)
        # False for the micro-batches whose reduction is deferred.
        self.reduces = True
        # Each is kept until the next one, so that communication overlaps with computation.
        self._gather_buffer = self._reduce_buffer = 0.0

    def prefetch(self, unit: Unit | None) -> None:
        if unit and self._ranks > 1 and not (unit.gathered or unit.prefetched):
            unit.prefetched = True
            self._ledger.add(buffers=unit.holding.in_use)
            self._ledger.touch(buffers=unit.holding.in_use / self._ranks)

    def gather(self, unit: Unit, *, forward: bool) -> None:
        if unit.gathered:
            return
        self.prefetch(unit)
        size = unit.holding.in_use
        if self._copies_out or not unit.prefetched:
            self._ledger.add(buffers=size)
        self.drop_gather_buffer()  # the previous unit's, which outlives this copy
        if self._copies_out:
            self._gather_buffer = size
        if not forward:
            self.drop_gather_buffer()
        unit.gathered, unit.prefetched = True, False

    def drop_gather_buffer(self) -> None:
        self._ledger.add(buffers=-self._gather_buffer)
        self._gather_buffer = 0

    def release(self, unit: Unit) -> None:
        if unit.gathered:
            unit.gathered = False
            self._ledger.add(buffers=-unit.holding.in_use)

    def make_gradients(self, unit: Unit, size: float) -> None:
        if unit.accumulated:
            self._ledger.touch(buffers=size)
        else:
            self._ledger.add(buffers=size)

    def reduce(self, unit: Unit, *, lingers: bool = False) -> None:
        """Turn the whole gradients into this GPU's share.

        They are freed once copied, but for a unit's last, which `lingers` if it is the large one.
        """
        unit.accumulated = not self.reduces
        if not self.reduces:
            return
        ledger, whole, share = self._ledger, unit.holding.whole_gradients, unit.holding.gradients
        if self._sharded:
            size = unit.holding.padded_gradients
            ledger.add(buffers=size - self._reduce_buffer)
            self._reduce_buffer = size
            # The output is then cast to the type of the sharded weights, unless it has that.
            output = 0 if math.isclose(size / self._ranks, share) else size / self._ranks
            ledger.touch(gradients=share, buffers=output - whole * (not lingers))
            whole -= output * self._replicated
        ledger.add(buffers=-whole, gradients=0 if unit.reduced else share)
        unit.reduced = True

    def finish(self) -> None:
        self._ledger.add(buffers=-self._reduce_buffer)
        self._reduce_buffer = 0
