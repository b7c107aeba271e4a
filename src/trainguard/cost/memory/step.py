"""Walks one GPU through a training step: forward, loss, backward, optimizer."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from trainguard.cost.memory.activations import Block, Blocks
from trainguard.cost.memory.parameter_bytes import Holding, hold
from trainguard.cost.memory.timeline import Ledger, Peak, Schedule, Unit
from trainguard.cost.model import Model, Tensor
from trainguard.cost.workload import Gathering, Parallel, State, Workload


class Layer(NamedTuple):
    """Its blocks as (saved, peak, gradients) in bytes, and what it saves in the forward pass."""

    unit: Unit
    blocks: list[tuple[float, float, float]]
    saved: float
    recomputed: bool


def stage_layers(model: Model, parallel: Parallel, stage: int) -> list[int]:
    """An interleaved schedule deals chunks of layers to the stages in turn."""
    if parallel.stage_layers:
        first = sum(parallel.stage_layers[:stage])
        return list(range(first, first + parallel.stage_layers[stage]))
    chunks = parallel.pipeline * parallel.chunks

    def start(chunk: int) -> int:
        return -(-chunk * model.layers // chunks)

    own = range(stage, chunks, parallel.pipeline)
    return [layer for chunk in own for layer in range(start(chunk), start(chunk + 1))]


def _sum(units: Iterable[Unit]) -> Holding:
    return Holding._make(map(math.fsum, zip(*(unit.holding for unit in units), strict=True)))


class Step:
    """One pipeline stage's GPU, from the second optimizer step on."""

    def __init__(self, model: Model, state: State, workload: Workload, stage: int) -> None:
        self._model, self._state, self._workload, self._stage = model, state, workload, stage
        self._parallel = parallel = workload.parallel or Parallel()
        self._gathering = state.gathering or Gathering(1, reshard_after_forward=False)
        scores = (workload.seq_len or 0) if workload.eager_attention else 0
        self._blocks = Blocks(model, parallel, state, scores, workload.lora)
        self._tokens = (workload.seq_len or 0) * (workload.micro_batch or 1) / parallel.context
        self._stream = self._tokens * self._blocks.stream
        self._ledger = Ledger()
        self._schedule = Schedule(self._ledger, state.gathering)

        self._first, self._last = stage == 0, stage == parallel.pipeline - 1
        self._shared = model.tied and self._first and self._last
        embedding = model.embedding() * self._first
        tail = (model.norm_tensors(model.hidden) + model.head()) * self._last
        self._tail = Unit(self._hold(tail + embedding[1:] if self._shared else tail))
        self._embedding = self._tail if self._shared else Unit(self._hold(embedding))
        self._layers = self._build_layers()
        self._body = None
        units = [layer.unit for layer in self._layers]
        if units and not self._gathering.per_layer:  # they are gathered for the whole step
            self._body = Unit(_sum(units))
            self._layers = [layer._replace(unit=self._body) for layer in self._layers]
            units = [self._body]
        self._units = {*units, self._embedding, self._tail}
        self.total = _sum(self._units)

    def _hold(self, tensors: list[Tensor]) -> Holding:
        return hold(tensors, self._state, self._parallel, self._workload.lora)

    def _build_layers(self) -> list[Layer]:
        def in_bytes(block: Block) -> tuple[float, float, float]:
            gradients = self._hold(block.tensors).whole_gradients
            return block.saved * self._tokens, block.peak * self._tokens, gradients

        @functools.cache
        def of_kind(sparse: bool) -> tuple[Holding, list[tuple[float, float, float]]]:
            blocks = list(map(in_bytes, self._blocks.layer(sparse)))
            return self._hold(self._model.layer(sparse)), blocks

        layers = []
        recompute = self._workload.recompute or 0
        for place, index in enumerate(stage_layers(self._model, self._parallel, self._stage)):
            holding, blocks = of_kind(self._model.is_sparse(index))
            recomputed = recompute is True or place < recompute
            saved = self._stream if recomputed else sum(block[0] for block in blocks)
            layers.append(Layer(Unit(holding), blocks, saved, recomputed))
        return layers

    def peak(self) -> Peak:
        ledger, total = self._ledger, self.total
        buckets = total.buckets + self._state.bucket_bytes
        ledger.add(parameters=total.weights, optimizer=total.optimizer, buffers=buckets)
        accumulation = self._workload.accumulation or 1
        defers = self._gathering.defers_reduction
        if self._state.gradients_stay or (accumulation > 1 and not defers):
            ledger.add(gradients=total.gradients)
            for unit in self._units:
                unit.reduced = True
        # The first micro-batch, one from the middle, and the last.
        for left in reversed(range(min(accumulation, 3) if defers else 1)):
            self._schedule.reduces = not left
            ledger.moment = "forward pass"
            self._forward()
            ledger.moment = "backward pass"
            self._backward()
            ledger.live["activations"] = 0
        ledger.moment = "optimizer step"
        ledger.live.update(gradients=total.gradients, buffers=buckets)
        most = self._state.scratch_parameters * (self._state.scratch.bytes or 1)
        ledger.touch(optimizer=min(total.scratch, most))
        return ledger.peak

    def _others_in_flight(self) -> float:
        """The micro-batches, besides one, whose activations a stage holds under 1F1B."""
        depth, chunks = self._parallel.pipeline, self._parallel.chunks
        later = depth - 1 - self._stage
        ahead = later if chunks == 1 else (2 * later + (chunks - 1) * depth + 1) / chunks - 1
        return max(0, min(ahead, (self._workload.accumulation or depth) - 1))

    def _forward(self) -> None:
        ledger, schedule, gathering = self._ledger, self._schedule, self._gathering
        saved = sum(layer.saved for layer in self._layers)
        rotary = (
            2 * (self._workload.seq_len or 0) * self._model.head_dim * self._state.compute_bytes
        )
        ledger.add(activations=saved * self._others_in_flight() + rotary / self._parallel.context)
        for unit in (self._body, self._tail if gathering.ends_stay else None, self._embedding):
            if unit and (self._state.gathering or unit is self._tail):
                schedule.gather(unit, forward=True)
        if gathering.reshard_after_forward and not (self._shared or gathering.ends_stay):
            schedule.release(self._embedding)
        for layer in self._layers:
            schedule.gather(layer.unit, forward=True)
            ledger.add(activations=layer.saved)
            casts_anew = layer.recomputed and not self._state.gathering
            if (gathering.reshard_after_forward or casts_anew) and not self._body:
                schedule.release(layer.unit)
        if self._last:
            schedule.gather(self._tail, forward=True)
            ledger.add(activations=self._tokens * self._tail_saved)
            ledger.touch(logits=self._tokens * self._blocks.logits()[0])
        schedule.drop_gather_buffer()

    @property
    def _tail_saved(self) -> float:
        return self._blocks.norm().saved + self._blocks.head_input()

    def _backward(self) -> None:
        units = [self._embedding if self._state.gathering else None]
        units += [layer.unit for layer in self._layers]
        if self._last:
            self._backward_tail(units[-1])
        self._ledger.add(activations=self._stream)  # the gradient of the residual stream
        for layer, following in reversed(list(zip(self._layers, units, strict=False))):
            self._backward_layer(layer, following)
        if self._first:
            self._backward_embedding()
        if self._body:
            self._schedule.release(self._body)
            self._schedule.reduce(self._body)
        self._schedule.finish()

    def _backward_tail(self, following: Unit | None) -> None:
        ledger, schedule, tokens, tail = self._ledger, self._schedule, self._tokens, self._tail
        _, backward, gradient = self._blocks.logits()
        ledger.touch(logits=tokens * backward)
        ledger.add(logits=tokens * gradient, activations=self._stream)
        if self._shared:  # it waits for the embedding's, to be added to that
            ledger.add(buffers=tail.holding.whole_gradients)
        else:
            schedule.make_gradients(tail, tail.holding.whole_gradients)
        ledger.add(logits=-tokens * gradient, activations=-tokens * self._blocks.head_input())
        # FSDP2 finishes the group once the head is done, and gathers it again for the norm.
        if not self._gathering.ends_stay:
            schedule.release(tail)
        if tail.accumulated or not self._shared:
            schedule.reduce(tail, lingers=True)
        if self._gathering.by_rows:
            schedule.gather(tail, forward=False)
        schedule.prefetch(following)
        norm = self._blocks.norm()
        ledger.add(activations=-self._stream - tokens * norm.saved)
        ledger.touch(activations=tokens * norm.peak)
        if not self._gathering.ends_stay:
            schedule.release(tail)
        if self._gathering.by_rows:
            schedule.finish()  # the norm's own reduction takes the buffer's place

    def _backward_layer(self, layer: Layer, following: Unit | None) -> None:
        ledger, schedule, unit = self._ledger, self._schedule, layer.unit
        schedule.gather(unit, forward=False)
        if not self._body:
            schedule.prefetch(following)
        if layer.recomputed:
            ledger.add(activations=sum(block[0] for block in layer.blocks))
        for saved, peak, gradients in reversed(layer.blocks):
            ledger.add(activations=-saved)
            ledger.touch(activations=peak, buffers=gradients)
            schedule.make_gradients(unit, gradients)
        ledger.add(activations=-self._stream * layer.recomputed)
        if not self._body:
            schedule.release(unit)
            schedule.reduce(unit)

    def _backward_embedding(self) -> None:
        ledger, schedule, unit = self._ledger, self._schedule, self._embedding
        if self._state.gathering:
            schedule.gather(unit, forward=False)
        whole = unit.holding.whole_gradients
        ledger.touch(buffers=whole)
        ledger.add(activations=-self._stream)
        if self._shared:  # the two gradients of a tied weight, and their sum
            ledger.touch(buffers=2 * whole)
            ledger.add(buffers=-whole)
        schedule.make_gradients(unit, whole)
        schedule.release(unit)
        schedule.reduce(unit, lingers=True)
