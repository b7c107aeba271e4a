"""Follows one GPU through a training step: forward pass, loss, backward pass and optimizer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from trainguard.cost.memory.layers import Layers, LayerSizes, Run
from trainguard.cost.memory.parameter_bytes import Holding
from trainguard.cost.memory.timeline import LiveTensors, Peak, Schedule, Unit
from trainguard.cost.model import Tensor
from trainguard.cost.workload import Gathering


class Part(NamedTuple):
    """One layer, or the middle of a run of layers, and what its forward pass saves."""

    unit: Unit
    run: Run
    sizes: LayerSizes
    saved: float


def _sum(holdings: Iterable[Holding]) -> Holding:
    return Holding._make(map(sum, zip(*holdings, strict=True)))


class Step:
    """A GPU of one pipeline stage, from the second optimizer step on."""

    def __init__(self, layers: Layers, stage: int, runs: tuple[Run, ...]) -> None:
        model, state, hold = layers.model, layers.state, layers.parameters.hold
        self._layers, self._model, self._state, self._stage = layers, model, state, stage
        self._workload, self._parallel = layers.workload, layers.parallel
        self._blocks, self._tokens = layers.blocks, layers.tokens
        self._gathering = state.gathering or Gathering(1, reshard_after_forward=False)
        self._stream = self._tokens * self._blocks.stream

        self._first, self._last = stage == 0, stage == self._parallel.pipeline - 1
        self._shared = model.tied and self._first and self._last
        embedding = model.embedding() if self._first else []
        tail = model.norm_tensors(model.hidden) + model.head() if self._last else []
        self._tail = Unit(hold(tail + embedding[1:] if self._shared else tail))
        self._embedding = self._tail if self._shared else Unit(hold(embedding))
        self._parts = [self._part(run) for run in runs]
        self._body = None
        if self._parts and not self._gathering.per_layer:  # they are gathered for the whole step
            self._body = Unit(_sum(part.unit.holding for part in self._parts))
            self._parts = [part._replace(unit=self._body) for part in self._parts]
        self._others = Unit(hold(self._other_tensors()))
        self._units = {self._embedding, self._tail, self._others, *(p.unit for p in self._parts)}
        self.total = _sum(unit.holding for unit in self._units)
        self._live = LiveTensors(self.total.weights, self.total.optimizer)
        self._schedule = Schedule(self._live, state.gathering)

    def _part(self, run: Run) -> Part:
        sizes = self._layers.sizes(run.sparse)
        holding = sizes.holding.times(run.layers) if run.layers > 1 else sizes.holding
        saved = self._stream if run.recomputed else sizes.saved
        return Part(Unit(holding), run, sizes, saved * run.layers)

    def _other_tensors(self) -> list[Tensor]:
        """Return the parameters whose temporary buffers are not followed."""
        model, tensors = self._model, []
        if self._first and model.other_parameters:
            # Of an unknown architecture, nearly all the parameters are in linear layers.
            name = "other" if model.shape_known else "experts"
            tensors.append(Tensor(name, model.other_parameters, 1, "tensor"))
        if self._last and model.prediction_layers:
            tensors += model.prediction() + model.head() * (not self._first and not model.tied)
        return tensors

    def peak(self) -> Peak:
        live, total, state = self._live, self.total, self._state
        buckets = total.buckets + state.bucket_bytes + self._placeholder_bytes()
        live.add(buffers=buckets)
        accumulation = self._workload.accumulation or 1
        defers = self._gathering.defers_reduction
        if state.gradients_stay or (accumulation > 1 and not defers):
            live.add(gradients=total.gradients)
            for unit in self._units:
                unit.reduced = True
        # The first micro-batch, one from the middle, and the last.
        for left in reversed(range(min(accumulation, 3) if defers else 1)):
            self._schedule.reduces = not left
            live.moment = "forward pass"
            self._forward()
            live.moment = "backward pass"
            self._backward()
            live.activations = 0
        live.moment = "optimizer step"
        live.gradients, live.buffers = total.gradients, buckets
        live.briefly(buffers=self._norm_bytes())
        live.gradients *= not state.step_frees_gradients
        most = state.scratch_parameters * (state.scratch.bytes or 1)
        live.briefly(optimizer=min(total.scratch, most))
        return live.peak()

    def _placeholder_bytes(self) -> float:
        """With fused gradients, autograd gets a placeholder. One is kept for each shape."""
        if self._state.new_gradients != "fused":
            return 0
        dense = [part.sizes.holding for part in self._parts if not part.run.sparse][:1]
        return sum(each.whole_gradients for each in dense + [self._tail.holding] * self._last)

    def _norm_bytes(self) -> float:
        """The norm is computed on a wider copy of each gradient, or of the rank's part of it."""
        state = self._state
        if self._workload.lora or not (state.norm_bytes and self.total.optimizer):
            return 0
        ends = (self._tail.holding.whole_gradients, self._embedding.holding.whole_gradients)
        largest = max(*ends, *(part.sizes.largest for part in self._parts)) / state.compute_bytes
        if state.gathering:
            return state.norm_bytes * largest / state.gathering.ranks
        return state.norm_bytes * min(largest, self.total.optimizer / state.optimizer.bytes)

    def _others_in_flight(self) -> float:
        """Return the micro-batches, besides one, whose activations a stage holds under 1F1B."""
        depth, chunks = self._parallel.pipeline, self._parallel.chunks
        later = depth - 1 - self._stage
        ahead = later if chunks == 1 else (2 * later + (chunks - 1) * depth + 1) / chunks - 1
        return min(ahead, (self._workload.accumulation or depth) - 1)

    def _saved_by_others(self) -> float:
        """Return the activations of other micro-batches, and the tables of rotary embeddings."""
        saved = sum(part.saved for part in self._parts)
        positions = (self._workload.seq_len or 0) / self._parallel.context
        rotary = 2 * positions * self._model.head_dim * self._state.compute_bytes
        return saved * self._others_in_flight() + rotary

    def _forward(self) -> None:
        live, schedule, gathering = self._live, self._schedule, self._gathering
        live.add(activations=self._saved_by_others())
        for unit in (self._body, self._tail if gathering.ends_stay else None, self._embedding):
            if unit and (self._state.gathering or unit is self._tail):
                schedule.gather(unit, forward=True)
        if gathering.reshard_after_forward and not (self._shared or gathering.ends_stay):
            schedule.release(self._embedding)
        for part in self._parts:
            casts_anew = part.run.recomputed and not self._state.gathering
            frees = (gathering.reshard_after_forward or casts_anew) and not self._body
            if part.run.layers == 1:
                schedule.gather(part.unit, forward=True)
            elif not frees:
                schedule.keep(part.unit)
            live.add(activations=part.saved)
            if frees:
                schedule.release(part.unit)
        if self._last:
            schedule.gather(self._tail, forward=True)
            self._forward_tail()
        schedule.drop_gather_buffer()

    def _forward_tail(self) -> None:
        saved = self._blocks.norm().saved + self._blocks.head_input()
        self._live.add(activations=self._tokens * saved + self._prediction_saved())
        self._live.briefly(logits=self._tokens * self._blocks.logits()[0])

    def _prediction_saved(self) -> float:
        """Each layer of multi-token prediction saves a layer's activations, and a softmax."""
        if not (self._model.prediction_layers and self._parts):
            return 0
        element = self._state.compute_bytes if self._model.loss == "no-copy" else 4
        softmax = self._tokens * self._model.vocab / self._parallel.tensor * element
        return self._model.prediction_layers * (self._parts[-1].saved + 6 * self._stream + softmax)

    def _backward(self) -> None:
        live, schedule = self._live, self._schedule
        units = [self._embedding if self._state.gathering else None]
        units += [part.unit for part in self._parts if part.run.layers == 1]
        if not self._gathering.prefetches:
            units = [None] * len(units)
        if self._last:
            self._backward_tail(units[-1])
            live.activations -= self._prediction_saved()
        live.add(activations=self._stream)  # the gradient of the residual stream
        for part in reversed(self._parts):
            if part.run.layers == 1:
                units.pop()
                self._backward_layer(part, units[-1])
            else:
                self._backward_run(part)
        if self._first:
            self._backward_embedding()
        if self._body:
            schedule.flatten_gradients(self._body)
            schedule.release(self._body)
            schedule.reduce(self._body)
        schedule.finish()

    def _backward_tail(self, following: Unit | None) -> None:
        live, schedule, tokens, tail = self._live, self._schedule, self._tokens, self._tail
        _, backward, gradient = self._blocks.logits()
        whole, ends_stay = tail.holding.whole_gradients, self._gathering.ends_stay
        # A fused loss adds the gradient of each chunk to that of the head.
        live.briefly(logits=tokens * backward, buffers=2 * whole * (self._model.loss == "fused"))
        live.add(logits=tokens * gradient, activations=self._stream)
        if self._shared:  # it waits for the embedding's, to be added to that
            live.add(buffers=whole)
        else:
            schedule.make_gradients(tail, whole)
        live.add(logits=-tokens * gradient, activations=-tokens * self._blocks.head_input())
        # FSDP2 finishes the group once the head is done, and gathers it again for the norm.
        if not ends_stay:
            schedule.release(tail)
        if (tail.accumulated or not self._shared) and not self._gathering.flat:
            schedule.reduce(tail, keeps_input=True)
        if self._gathering.by_rows:
            schedule.gather(tail, forward=False)
        schedule.prefetch(following)
        norm = self._blocks.norm()
        live.add(activations=-self._stream - tokens * norm.saved)
        live.briefly(activations=tokens * norm.peak)
        if not ends_stay:
            schedule.release(tail)
        if self._gathering.by_rows:
            schedule.finish()  # the norm's own reduction takes the buffer's place

    def _backward_layer(self, part: Part, following: Unit | None) -> None:
        live, schedule, unit = self._live, self._schedule, part.unit
        schedule.gather(unit, forward=False)
        if not self._body:
            schedule.prefetch(following)
        live.activations -= 0 if part.run.recomputed else part.saved
        # Gradients that are added to those of an earlier micro-batch are freed at once.
        kept = not unit.accumulated or self._gathering.flat
        activations, before, own = max(
            part.sizes.backward, key=lambda block: block[0] + block[1] * kept + block[2]
        )
        live.briefly(activations=activations, buffers=before * kept + own)
        live.activations -= part.saved if part.run.recomputed else 0
        if not unit.accumulated:
            live.add(buffers=part.sizes.holding.whole_gradients)
        if not self._body:
            schedule.flatten_gradients(unit)
            schedule.release(unit)
            schedule.reduce(unit)

    def _backward_run(self, part: Part) -> None:
        self._live.activations -= part.saved
        if not part.unit.accumulated:
            self._live.buffers += part.sizes.holding.whole_gradients * part.run.layers
        if not self._body:
            self._schedule.release(part.unit)
            self._schedule.settle(part.unit)

    def _backward_embedding(self) -> None:
        live, schedule, unit = self._live, self._schedule, self._embedding
        if self._state.gathering:
            schedule.gather(unit, forward=False)
        whole = unit.holding.whole_gradients
        live.briefly(buffers=whole)
        live.add(activations=-self._stream)
        if self._shared:  # the two gradients of a tied weight, and their sum
            live.briefly(buffers=2 * whole)
            live.add(buffers=-whole)
        schedule.make_gradients(unit, whole)
        if self._gathering.flat:  # the embedding and the head are one unit
            ends = {unit, self._tail}
            flat = sum(end.holding.whole_gradients * (1 + end.accumulated) for end in ends)
            live.briefly(buffers=flat)
            if not self._shared:
                schedule.release(self._tail)
                schedule.settle(self._tail)
        schedule.release(unit)
        schedule.reduce(unit, keeps_input=True)
