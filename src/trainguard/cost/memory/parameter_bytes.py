"""The bytes that one GPU holds for a group of parameters."""

from __future__ import annotations

import math
from typing import NamedTuple

from trainguard.cost.model import Tensor
from trainguard.cost.workload import Lora, Parallel, Share, State, Workload

# NF4 has a scale for every 64 weights: 1/16 of a byte each, or 1/64 if that is quantized too.
_QUANTIZED_BYTES = {4: 0.5 + 1 / 32}


class Holding(NamedTuple):
    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    scratch: float = 0
    buckets: float = 0
    host: float = 0
    setup: float = 0
    # The weights as the forward pass uses them: gathered, or cast by autocast.
    in_use: float = 0
    # The gradients as the backward pass makes them, and padded for the reduce-scatter.
    whole_gradients: float = 0
    padded_gradients: float = 0

    def times(self, count: float) -> Holding:
        return Holding._make(size * count for size in self)


def adapters(tensors: list[Tensor], lora: Lora) -> list[Tensor]:
    """Return the two matrices that LoRA adds to each projection that it targets."""
    return [
        matrix
        for t in tensors
        if lora.adapts(t)
        for matrix in (Tensor("lora", lora.rank, t.columns), Tensor("lora", t.rows, lora.rank))
    ]


class ParameterBytes:
    """Applies a training state and a parallel layout to lists of tensors."""

    def __init__(self, state: State, workload: Workload) -> None:
        self._state, self._lora, self._bits = state, workload.lora, workload.quantization_bits
        self._parallel = parallel = workload.parallel or Parallel()
        experts = parallel.expert * parallel.expert_tensor
        self._cuts = {None: 1, "tensor": parallel.tensor, "expert": experts}
        self._by_rows = bool(state.gathering and state.gathering.by_rows)

    def _elements(self, tensors: list[Tensor], ranks: int) -> float:
        elements = 0.0
        for _, rows, columns, cut in tensors:
            share = rows / ranks
            if cut == "expert" and ranks > 1:  # fewer GPUs hold copies of the same expert
                share = rows / max(1, ranks * self._parallel.tensor / self._cuts[cut])
            elements += (math.ceil(share) if self._by_rows else share) * columns / self._cuts[cut]
        return elements

    def largest(self, tensors: list[Tensor]) -> float:
        sizes = (rows * columns / self._cuts[cut] for _, rows, columns, cut in tensors)
        return max(sizes, default=0) * self._state.compute_bytes

    def whole_gradients(self, tensors: list[Tensor]) -> float:
        trained = adapters(tensors, self._lora) if self._lora else tensors
        return self._elements(trained, 1) * (4 if self._state.casts else self._state.compute_bytes)

    def hold(self, tensors: list[Tensor]) -> Holding:
        state, lora, bits = self._state, self._lora, self._bits
        linear = [each for each in tensors if each.is_linear]
        groups = {"trained": tensors, "frozen": [], "quantized": [], "linear": linear}
        if lora:
            groups |= {"trained": adapters(tensors, lora), "frozen": tensors}
        if lora and bits:
            groups |= {"frozen": [t for t in tensors if not t.is_linear], "quantized": linear}
        counts: dict[tuple[str, int], float] = {}

        def held(share: Share, group: str = "trained") -> float:
            if not (share.bytes and groups[group]):
                return 0
            if (group, share.ranks) not in counts:
                counts[group, share.ranks] = self._elements(groups[group], share.ranks)
            return counts[group, share.ranks] * share.bytes

        quantized = _QUANTIZED_BYTES.get(bits, bits / 8) if bits else 0

        def frozen(share: Share) -> float:
            narrow = Share(quantized if share.bytes else 0, share.ranks)
            return held(share, "frozen") + held(narrow, "quantized")

        ranks = state.gathering.ranks if state.gathering else 1
        gathered = Share(state.compute_bytes, ranks)
        in_use = 0.0
        if state.gathering:
            in_use = (held(gathered) + frozen(gathered)) * ranks
        elif state.autocast:
            in_use = held(gathered) + held(gathered, "frozen")
        return Holding(
            held(state.weights) + frozen(state.frozen),
            held(state.gradients),
            held(state.optimizer),
            held(state.scratch),
            held(state.buckets) + held(state.weight_copies, "linear"),
            held(state.host) + frozen(state.host_frozen),
            held(state.setup_copy),
            in_use,
            held(Share(4 if state.casts else state.compute_bytes)),
            held(gathered) * ranks,
        )
