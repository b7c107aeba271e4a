"""A step in which each gradient goes into a buffer at once, as in DeepSpeed and Megatron."""

from __future__ import annotations

from trainguard.cost.memory.step import Part, Step


class BucketedStep(Step):
    """No layer keeps its whole gradients, and sharded weights are gathered a module at a time."""

    def _forward(self) -> None:
        self._live.add(activations=self._saved_by_others() + sum(p.saved for p in self._parts))
        self._gathered = 0.0
        self._gather_ahead(self.total.in_use, self._tail.holding.in_use)
        if self._last:
            self._forward_tail()

    def _gather_ahead(self, left: float, needed: float) -> None:
        """`left` are the bytes of the weights that the step will use, and `needed` it uses now."""
        gathered = max(needed, min(left, self._gathering.live_bytes)) if left else 0
        self._live.add(buffers=gathered - self._gathered)
        self._gathered = gathered

    def _backward(self) -> None:
        live, state = self._live, self._state
        live.add(buffers=state.backward_bytes)
        if self._last:
            self._backward_head()
        # A rank's share is allocated in one piece, as soon as its first gradient is reduced.
        if state.gradients.ranks > 1:
            copies = state.accumulation_copies if (self._workload.accumulation or 1) > 1 else 1
            live.gradients = self.total.gradients * copies
        live.add(activations=self._stream)
        left = sum(
            unit.holding.in_use for unit in (self._embedding, *(p.unit for p in self._parts))
        )
        unreduced = 0.0
        for part in reversed(self._parts):
            self._gather_ahead(left, part.sizes.largest)
            unreduced += part.unit.holding.whole_gradients
            self._backward_part(part, flushes=unreduced > state.reduce_copy_bytes)
            left -= part.unit.holding.in_use
        self._gather_ahead(left, self._embedding.holding.in_use)
        live.activations -= self._stream
        if self._first:
            whole = self._embedding.holding.whole_gradients
            if self._shared and state.new_gradients != "fused":
                live.briefly(buffers=2 * whole)  # the second gradient of a tied weight, and the sum
                live.buffers -= whole
            live.briefly(buffers=self._reduce_copy(whole))
        self._gather_ahead(0, 0)
        live.gradients = max(live.gradients, self.total.gradients)
        live.briefly(buffers=min(unreduced, state.reduce_copy_bytes))

    def _reduce_copy(self, whole: float) -> float:
        """A gradient that is larger than a bucket is reduced alone. ZeRO-3 needs no copy for it."""
        bucket = self._state.reduce_copy_bytes
        return whole + (min(whole, bucket) if self._state.gathering else whole * bool(bucket))

    def _backward_head(self) -> None:
        live, tokens = self._live, self._tokens
        _, backward, gradient = self._blocks.logits()
        whole = self._tail.holding.whole_gradients * (self._state.new_gradients != "fused")
        live.briefly(logits=tokens * backward, buffers=2 * whole * (self._model.loss == "fused"))
        live.briefly(logits=tokens * gradient, activations=self._stream, buffers=whole)
        norm = self._blocks.norm()
        live.activations -= tokens * (self._blocks.head_input() + norm.saved)
        live.activations -= self._prediction_saved()
        if self._shared:  # it waits for the embedding's, to be added to that
            live.buffers += whole
        elif self._state.reduce_copy_bytes:
            live.briefly(buffers=self._reduce_copy(whole))
        self._keep(self._tail.holding.gradients * (not self._shared))
        live.briefly(activations=tokens * norm.peak)

    def _backward_part(self, part: Part, flushes: bool) -> None:
        live, sizes = self._live, part.sizes
        live.activations -= 0 if part.run.recomputed else part.saved
        if part.run.layers == 1:
            makes = self._state.new_gradients != "fused"
            activations, _, own = max(sizes.backward, key=lambda each: each[0] + each[2] * makes)
            live.briefly(activations=activations, buffers=min(own, sizes.largest) * makes)
            if flushes:  # it may happen at any point of the layer
                live.briefly(activations=sizes.saved, buffers=self._state.reduce_copy_bytes)
        live.activations -= part.saved if part.run.recomputed else 0
        self._keep(part.unit.holding.gradients)

    def _keep(self, gradients: float) -> None:
        """Gradients that are not sharded stay, unless an earlier micro-batch has made them."""
        if self._live.gradients < self.total.gradients and self._state.gradients.ranks == 1:
            self._live.add(gradients=gradients)
