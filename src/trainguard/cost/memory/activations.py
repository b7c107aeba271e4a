"""What each part of a layer saves for the backward pass, and needs while that runs.

The sizes follow the operations of the model code.
"""

from __future__ import annotations

from typing import NamedTuple

from trainguard.cost.model import Experts, Model, Tensor
from trainguard.cost.workload import Parallel, State, Workload

_FP32 = 4
# Unfused, the backward pass of an RMS norm holds six fp32 copies of its input at once.
_NORM_COPIES = 6
# The fp32 copies of the logits that each kind of loss makes.
_FP32_COPIES = {"no-copy": 0, "in-place": 1, "compiled": 2}


class Block(NamedTuple):
    """Bytes for each token. `peak` includes `saved`; the gradients of `tensors` come on top."""

    saved: float
    peak: float
    tensors: list[Tensor]


def _recomputed(blocks: list[Block], inputs: float) -> Block:
    """Return one block that saves only its inputs, and runs `blocks` again in the backward pass."""
    saved = peak = 0.0
    for block in blocks:
        peak = max(peak, saved + block.peak)
        saved += block.saved
    return Block(inputs, peak, [tensor for block in blocks for tensor in block.tensors])


class Blocks:
    """The blocks of a model on one GPU, in the order of the forward pass."""

    def __init__(self, model: Model, state: State, workload: Workload) -> None:
        self._model, self._lora, self._casts = model, workload.lora, state.casts
        self._parallel = parallel = workload.parallel or Parallel()
        # The attention scores of one token. A fused kernel keeps none.
        keys = (workload.seq_len or 0) if workload.eager_attention else 0
        self._scores = keys * model.heads / parallel.tensor
        self._recomputes_scores, self._fp8 = workload.recompute_attention, workload.fp8
        self._recomputed = workload.recomputed_parts or frozenset()
        self._element = state.compute_bytes
        self._fused = model.norm == "fused"
        self._stream_element = _FP32 if state.autocast else state.compute_bytes
        # The width of the residual stream that one GPU holds, and then its bytes.
        self._width = model.hidden / (parallel.tensor if parallel.sequence else 1)
        self.stream = self._width * self._stream_element

    def _split(self, width: float) -> float:
        """The bytes of a tensor that tensor parallelism cuts."""
        return width * self._element / self._parallel.tensor

    def _input(self, size: float, tensors: list[Tensor]) -> float:
        """Return what some projections save of the input that they share.

        If the input is cast, each saves its own copy. A frozen one with no adapter saves nothing.
        """
        lora = self._lora
        if self._fp8:
            size /= self._element
        readers = sum(lora.adapts(each) if lora else each.columns > 1 for each in tensors)
        narrow = readers * lora.rank * self._element if lora else 0
        return size * (readers if self._casts else min(readers, 1)) + narrow

    def norm(self, width: float | None = None) -> Block:
        element = self._element if width else self._stream_element
        width = width or self._width
        if self._fused:
            return Block(width * element, 3 * width * element, [])
        scaled = _FP32 if self._model.norm == "rms-fp32" else element
        scaled *= not self._lora  # only the gradient of the weight needs it
        return Block(width * (_FP32 + scaled), width * _FP32 * _NORM_COPIES, [])

    def layer(self, sparse: bool) -> list[Block]:
        model = self._model
        feed = self._sparse(model.experts) if sparse and model.experts else self._mlp(model.ffn)
        if ("experts" if sparse else "mlp") in self._recomputed:
            feed = [_recomputed(feed, self.stream)]
        norm = self.norm()._replace(tensors=model.norm_tensors(model.hidden))
        before, after = [norm] * model.norms_before, [norm] * model.norms_after
        if "hidden" in model.dropout:  # its mask has one byte for each element
            after.append(Block(self._width, self._width + self.stream, []))
        return [*before, *self._attention(), *after, *before, *feed, *after]

    def _attention(self) -> list[Block]:
        model, tensors = self._model, self._model.attention_in()
        query, output = (self._split(model.heads * d) for d in (model.head_dim, model.value_dim))
        key, value = (self._split(model.kv_heads * d) for d in (model.head_dim, model.value_dim))
        saved = self._input(self._width * self._element, tensors)
        peak = saved + 2 * self.stream + query
        # Without latent attention the norm is fused with the projection, and is not recomputed.
        blocks = [Block(0 if model.latent and "norm" in self._recomputed else saved, peak, tensors)]
        if model.latent:
            ranks = model.latent.kv_rank + (model.latent.query_rank or 0)
            norm = self.norm(ranks)
            blocks.append(norm._replace(saved=norm.saved + ranks * self._element))
        elif model.qk_norm:
            query_norm, key_norm = (self.norm(size / self._element) for size in (query, key))
            blocks.append(query_norm._replace(peak=query_norm.peak + key + value))
            blocks.append(key_norm._replace(peak=key_norm.peak + query + value))
        if self._scores:
            return [*blocks, *self._eager_attention(query, output)]
        inputs = query + key + value
        saved = inputs + output + model.heads * _FP32 / self._parallel.tensor
        if model.merged and not self._fused:  # the values are a view of the whole projection
            saved += query + key
        if self._fp8 or (self._lora and self._casts):  # otherwise the two share one tensor
            saved += self._input(output, model.attention_out())
        peak = saved + inputs + output
        if model.latent and "latent projection" in self._recomputed:
            saved -= inputs
        return [*blocks, Block(saved, peak, model.attention_out())]

    def _eager_attention(self, query: float, output: float) -> list[Block]:
        """Keys and values are repeated for every head, and the probabilities are saved."""
        model, plain = self._model, self._scores * self._element
        softmax = self._scores * _FP32 if model.fp32_softmax else plain
        inputs = 2 * query + plain * model.capped_scores
        # The product with the values saves the result of the dropout, or else of the cast.
        kept = plain if softmax > plain else 0
        if "attention" in model.dropout:
            kept = plain + self._scores
        # torch's softmax holds three tensors in its backward pass. A fused one works in place.
        blocks = [
            Block(
                inputs + softmax, inputs + softmax * (3 if model.fp32_softmax else 2) + output, []
            ),
            Block(kept + output, kept + plain + 3 * output, []),
        ]
        if self._recomputes_scores:
            blocks = [_recomputed(blocks, 2 * query + output)]
        projected = self._input(output, model.attention_out()) if self._fp8 else output
        return [*blocks, Block(projected, 2 * output, model.attention_out())]

    def _mlp(self, ffn: int) -> list[Block]:
        first, last = self._model.mlp_in(ffn), self._model.mlp_out(ffn)
        return self._feed(self._width * self._element, self._split(ffn), first, last)

    def _feed(
        self, source: float, inner: float, first: list[Tensor], last: list[Tensor]
    ) -> list[Block]:
        """`source` and `inner` are the bytes of its input and of one intermediate tensor."""
        projected = inner * (2 if self._model.gated else 1)
        # Unfused, the activation's output is saved for the product.
        activated = inner if self._model.gated and not self._fused else 0
        saved_first, saved_last = self._input(source, first), self._input(inner, last)
        # An fp32 adapter takes an fp32 copy of its input, and the frozen output waits for its own.
        adapted = bool(self._lora and self._casts and saved_last)
        passing = 3 * inner + 3 * source if adapted else inner
        return [
            Block(saved_first, saved_first + 2 * source + inner, first),
            Block(projected + activated, 2 * projected + activated + inner, []),
            Block(saved_last, saved_last + passing, last),
        ]

    def _sparse(self, experts: Experts) -> list[Block]:
        """With balanced routing, a GPU's experts receive as many rows as its tokens send."""
        model, parallel = self._model, self._parallel
        copies = experts.top_k * parallel.expert_tensor * self._width / model.hidden
        rows = copies * model.hidden * self._element
        inner = copies * experts.ffn * self._element / parallel.expert_tensor
        routed = self._feed(rows, inner, model.experts_in(experts), model.experts_out(experts))
        routed[0] = routed[0]._replace(peak=2 * rows + inner * (2 if model.gated else 1))
        if not model.gated:  # the activation's output is saved to be scaled by the router's weight
            routed[1] = routed[1]._replace(saved=2 * inner)
        if "expert activation" in self._recomputed:
            routed[-1] = routed[-1]._replace(saved=0)
        source = self._width * self._element
        saved = source + experts.number * _FP32 + experts.top_k * 32  # and four lists of indices
        kept = saved - source * ("norm" in self._recomputed)
        router = Block(kept, saved + 2 * source, model.router(experts))
        # The outputs are saved sorted by expert and by token, and then weighted.
        outputs = rows * (1 if self._fused else 2)
        weighting = 5 * rows + 2 * source if experts.fp32_weights else 2 * rows
        blocks = [router, *routed, Block(outputs, outputs + weighting, [])]
        if not experts.shared_ffn:
            return blocks
        shared = self._mlp(experts.shared_ffn)
        shared[0] = shared[0]._replace(saved=0)  # the router's input
        gate = [Block(source, 3 * source, [])] * experts.shared_gate
        return [*shared, *blocks, *gate]

    def logits(self) -> tuple[float, float, float]:
        """Return their bytes at the peak of the loss, in its backward pass, and as a gradient."""
        vocab = self._model.vocab / self._parallel.tensor
        plain = vocab * self._element
        capped = plain * self._model.capped_logits
        if self._model.loss == "fused":
            # A chunk of logits is as large as the hidden states, and so is their gradient.
            return 2 * self.stream, self.stream, 0
        if (copies := _FP32_COPIES.get(self._model.loss)) is not None:
            peak = copies * vocab * _FP32 + (plain if self._element < _FP32 or not copies else 0)
            return peak, peak, plain
        upcast = plain if self._element < _FP32 else 0
        return capped + upcast + 2 * vocab * _FP32, capped + 3 * vocab * _FP32, plain

    def head_input(self) -> float:
        return 0 if self._lora else self._width * self._element
