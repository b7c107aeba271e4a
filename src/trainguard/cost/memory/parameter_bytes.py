"""The bytes that one GPU holds for a group of parameters."""

from __future__ import annotations

import math
from typing import NamedTuple

from trainguard.cost.model import Tensor
from trainguard.cost.workload import Lora, Parallel, Share, State


class Holding(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    scratch: float
    buckets: float
    # The weights as the forward pass uses them: gathered, or cast by autocast.
    in_use: float
    # The gradients as the backward pass makes them, and padded for the reduce-scatter.
    whole_gradients: float
    padded_gradients: float


def adapters(tensors: list[Tensor], lora: Lora) -> list[Tensor]:
    """The two matrices that LoRA adds to each projection that it targets."""
    return [
        matrix
        for t in tensors
        if lora.adapts(t)
        for matrix in (Tensor("lora", lora.rank, t.columns), Tensor("lora", t.rows, lora.rank))
    ]


def hold(tensors: list[Tensor], state: State, parallel: Parallel, lora: Lora | None) -> Holding:
    frozen, trained = (tensors, adapters(tensors, lora)) if lora else ([], tensors)
    gathering = state.gathering
    cuts = {None: 1, "tensor": parallel.tensor, "expert": parallel.expert * parallel.expert_tensor}

    def held(share: Share, group: list[Tensor] = trained) -> float:
        elements = 0.0
        for tensor in group:
            ranks: float = share.ranks
            if tensor.cut == "expert" and ranks > 1:  # fewer GPUs hold copies of the same expert
                ranks = max(1, ranks * parallel.tensor / cuts["expert"])
            rows = tensor.rows / ranks
            if gathering and gathering.by_rows:
                rows = math.ceil(rows)
            elements += rows * tensor.columns / cuts[tensor.cut]
        return elements * share.bytes

    def gathered(group: list[Tensor]) -> float:
        ranks = gathering.ranks if gathering else 1
        return held(Share(state.compute_bytes, ranks), group) * ranks

    return Holding(
        held(state.weights) + held(state.frozen, frozen),
        held(state.gradients),
        held(state.optimizer),
        held(state.scratch),
        held(state.buckets),
        gathered(frozen + trained) if gathering or state.autocast else 0,
        held(Share(4 if state.casts else state.compute_bytes)),
        gathered(trained),
    )
