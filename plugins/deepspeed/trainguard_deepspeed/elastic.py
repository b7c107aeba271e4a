"""The arithmetic of DeepSpeed's elasticity, written without numpy or DeepSpeed."""

from __future__ import annotations

import bisect
import math
from typing import NamedTuple

from trainguard.api import NotKnown, Unknown

# The highly composite numbers, by which DeepSpeed scales a micro batch up to a global one.
# fmt: off
_SCALES = (
    1, 2, 4, 6, 12, 24, 36, 48, 60, 120, 180, 240, 360, 720, 840, 1260, 1680, 2520, 5040, 7560,
    10080, 15120, 20160, 25200, 27720, 45360, 50400, 55440, 83160, 110880, 166320, 221760, 277200,
    332640, 498960, 554400, 665280, 720720,
)
# fmt: on
_LARGEST_BATCH = 10**8


class ElasticBlock(NamedTuple):
    version: float
    cap: float
    micro_batches: tuple[int, ...]
    min_gpus: float
    max_gpus: float
    gpus_per_node: int
    model_parallel: int
    prefer_larger: bool

    @property
    def replicas_per_node(self) -> int:
        return self.gpus_per_node // self.model_parallel if self.version == 0.2 else 1


class Plan(NamedTuple):
    """A global batch, and the data-parallel sizes that can run it."""

    batch: int
    sizes: list[int]


def planned(block: ElasticBlock, *, keeps_to_cap: bool) -> Plan:
    """Return the plan that the block gives before the size of the job is known."""
    cap, low, high = block.cap, block.min_gpus, block.max_gpus
    if block.version == 0.2:  # this version plans in whole nodes
        cap = int(cap / block.replicas_per_node)
        low, high = int(low / block.gpus_per_node), int(high / block.gpus_per_node)
    micros = block.micro_batches
    bases = {*micros, math.lcm(*micros)}
    if max(*bases, cap) > _LARGEST_BATCH or len(micros) > 64:
        raise NotKnown(Unknown("the elasticity block is too large to work out"))
    batches = {
        base * _SCALES[max(bisect.bisect_right(_SCALES, cap // base) - 1, 0)]
        for base in bases
        if base <= cap or not keeps_to_cap
    }
    bounds = low or 1, high or cap // min(micros)
    plans = [Plan(batch, _sizes(batch, micros, *bounds)) for batch in batches]
    sign = 1 if block.prefer_larger else -1
    best = max(plans, key=lambda plan: (len(plan.sizes), sign * plan.batch))
    step = block.replicas_per_node
    return Plan(best.batch * step, [size * step for size in best.sizes])


def _sizes(batch: int, micros: tuple[int, ...], low: float, high: float) -> list[int]:
    sizes: set[int] = set()
    for share in (batch // micro for micro in micros if batch % micro == 0):
        small = [size for size in range(1, math.isqrt(share) + 1) if share % size == 0]
        sizes.update(small, (share // size for size in small))
    return sorted(size for size in sizes if low <= size <= high)


def for_size(block: ElasticBlock, plan: Plan, gpus: float) -> Plan:
    """Version 0.2 of elasticity makes a second plan if the first one does not allow this size."""
    if block.version != 0.2 or gpus // block.model_parallel in plan.sizes:
        return plan
    replicas = gpus / block.gpus_per_node * block.replicas_per_node
    batches = [
        math.floor(block.cap / (micro * replicas)) * (micro * replicas)
        for micro in block.micro_batches
    ]
    return Plan(int(max(batches) if block.prefer_larger else min(batches)), [int(replicas)])


def fitting_micro_batches(block: ElasticBlock, batch: int, size: float) -> list[int]:
    return [micro for micro in block.micro_batches if batch // size % micro == 0]
