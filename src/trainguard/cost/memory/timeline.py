"""The live tensors of a GPU during a step, and when sharded weights are gathered and freed."""

from __future__ import annotations

import math
from typing import NamedTuple

from trainguard.cost.memory.parameter_bytes import Holding
from trainguard.cost.workload import Gathering


class Peak(NamedTuple):
    bytes: float
    moment: str
    parts: dict[str, float]


class LiveTensors:
    """The bytes that are allocated now, by kind, and the highest sum so far."""

    def __init__(self, parameters: float, optimizer: float) -> None:
        self._parameters, self._optimizer = parameters, optimizer
        self.gradients = self.activations = self.logits = self.buffers = 0.0
        self.moment = ""
        self._highest = -math.inf
        self._at_peak: tuple[str, float, float, float, float, float] = ("", 0, 0, 0, 0, 0)

    def add(
        self, gradients: float = 0, activations: float = 0, logits: float = 0, buffers: float = 0
    ) -> None:
        self.gradients += gradients
        self.activations += activations
        self.logits += logits
        self.buffers += buffers
        if self.gradients + self.activations + self.logits + self.buffers > self._highest:
            self.briefly()

    def briefly(
        self,
        gradients: float = 0,
        activations: float = 0,
        logits: float = 0,
        buffers: float = 0,
        optimizer: float = 0,
    ) -> None:
        """Count tensors that are allocated and freed again."""
        gradients += self.gradients
        activations += self.activations
        logits += self.logits
        buffers += self.buffers
        total = gradients + optimizer + activations + logits + buffers
        if total > self._highest:
            self._highest = total
            self._at_peak = self.moment, gradients, optimizer, activations, logits, buffers

    def peak(self) -> Peak:
        moment, gradients, scratch, activations, logits, buffers = self._at_peak
        parts = {
            "parameters": self._parameters,
            "gradients": gradients,
            "optimizer": self._optimizer + scratch,
            "activations": activations,
            "logits": logits,
            "buffers": buffers,
        }
        return Peak(sum(parts.values()), moment, parts)


class Unit:
    """Parameters that are gathered and reduced together."""

    __slots__ = ("accumulated", "gathered", "holding", "prefetched", "reduced")

    def __init__(self, holding: Holding) -> None:
        self.holding = holding
        self.gathered = self.prefetched = False
        # Whether it has gradients from an earlier micro-batch: whole, and as this GPU's share.
        self.accumulated = self.reduced = False


class Schedule:
    """FSDP's order of events. Without sharding, it tracks only the weights that autocast saves."""

    def __init__(self, live: LiveTensors, gathering: Gathering | None) -> None:
        self._live = live
        self._sharded = gathering is not None
        self._ranks = gathering.ranks if gathering else 1
        self._copies_out = bool(gathering and gathering.by_rows and gathering.ranks > 1)
        self._replicated = bool(gathering and gathering.replicated)
        self._flat = bool(gathering and gathering.flat)
        # False for the micro-batches whose reduction is deferred.
        self.reduces = True
        # Each is kept until the next one, so that communication overlaps with computation.
        self._gather_buffer = self._reduce_buffer = 0.0

    def prefetch(self, unit: Unit | None) -> None:
        if unit and self._ranks > 1 and not (unit.gathered or unit.prefetched):
            unit.prefetched = True
            self._live.add(buffers=unit.holding.in_use)
            self._live.briefly(buffers=unit.holding.in_use / self._ranks)

    def gather(self, unit: Unit, *, forward: bool) -> None:
        if unit.gathered:
            return
        self.prefetch(unit)
        size = unit.holding.in_use
        if self._copies_out or not unit.prefetched:
            self._live.add(buffers=size)
        self.drop_gather_buffer()  # the previous unit's, which outlives this copy
        if self._copies_out and forward:
            self._gather_buffer = size
        elif self._copies_out:
            self._live.buffers -= size
        unit.gathered, unit.prefetched = True, False

    def drop_gather_buffer(self) -> None:
        self._live.buffers -= self._gather_buffer
        self._gather_buffer = 0

    def keep(self, unit: Unit) -> None:
        """Count a unit as gathered, without the temporary buffers of the gathering."""
        if not unit.gathered:
            unit.gathered = True
            self._live.buffers += unit.holding.in_use

    def release(self, unit: Unit) -> None:
        if unit.gathered:
            unit.gathered = False
            self._live.buffers -= unit.holding.in_use

    def make_gradients(self, unit: Unit, size: float) -> None:
        if unit.accumulated:
            self._live.briefly(buffers=size)
        else:
            self._live.add(buffers=size)

    def flatten_gradients(self, unit: Unit) -> None:
        if self._flat:
            self._live.briefly(buffers=unit.holding.whole_gradients * (1 + unit.accumulated))

    def reduce(self, unit: Unit, *, keeps_input: bool = False) -> None:
        """Turn the whole gradients into this GPU's share.

        They are copied into a buffer and freed. With `keeps_input`, they are freed only after the
        reduction, which matters when one tensor makes up almost the whole unit.
        """
        whole, share = unit.holding.whole_gradients, unit.holding.gradients
        if self.reduces and self._flat:
            self._live.briefly(gradients=share, buffers=whole / self._ranks)
        elif self.reduces and self._sharded:
            size = unit.holding.padded_gradients
            self._live.add(buffers=size - self._reduce_buffer)
            self._reduce_buffer = size
            freed = 0 if keeps_input else whole
            self._live.briefly(gradients=share, buffers=self._output(unit) - freed)
        self.settle(unit)

    def _output(self, unit: Unit) -> float:
        """The result of a reduce-scatter is an extra tensor if it has to be cast."""
        size = unit.holding.padded_gradients / self._ranks
        return 0 if math.isclose(size, unit.holding.gradients) else size

    def settle(self, unit: Unit) -> None:
        """Count what is left after a reduction, without its temporary buffers."""
        unit.accumulated = not self.reduces
        if self.reduces:
            kept = self._output(unit) if self._replicated else 0
            share = 0 if unit.reduced else unit.holding.gradients
            self._live.add(buffers=kept - unit.holding.whole_gradients, gradients=share)
            unit.reduced = True

    def finish(self) -> None:
        self._live.buffers -= self._reduce_buffer
        self._reduce_buffer = 0
