"""The time that one GPU computes on one micro-batch, without any communication."""

from __future__ import annotations

import functools
from typing import NamedTuple

from trainguard.cost.model import Model, Tensor, elements
from trainguard.cost.time.rates import Rates
from trainguard.cost.workload import Lora

# FP8 doubles the peak, but the inputs must be scaled, cast and transposed first.
_FP8_SPEEDUP = 1.6
# fp32 products run at half the 16-bit rate with TF32, and far slower without it.
_FP32_SLOWDOWN = 4
# How often the forward pass of a layer reads or writes an element of the residual stream, in its
# norms, rotary embeddings, residual sums and copies. An eager RMSNorm is six kernels in fp32.
_STREAM_ACCESSES = {"fused": 16, "layer norm": 24, "eager rms": 44}
# The bytes that a pass moves for each element of the score matrix in unfused attention.
_SCORE_BYTES = 13
# The bytes that the forward and backward pass of the loss move for each logit.
_LOGIT_BYTES = {"plain": 36, "in-place": 24, "compiled": 16, "no-copy": 8, "fused": 6}
# An adapter casts, drops out, scales and adds tensors as large as its layer's input and output.
_ADAPTER_ACCESSES = 8
_WITH_SPLIT_INPUT = ("o_proj", "down_proj")
_MLP = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")


class Work(NamedTuple):
    """All that the time of a layer depends on. It is small, so that results can be cached."""

    model: Model
    rates: Rates
    seq_len: int
    # The tokens of a micro-batch that this GPU's tensor-parallel group works on.
    tokens: float
    tensor: int
    sequence_parallel: bool
    expert: int
    expert_tensor: int
    element_bytes: int
    fp8: bool
    eager_attention: bool
    lora: Lora | None
    compiled: bool

    @property
    def frozen(self) -> bool:
        """Whether the base weights need no gradients."""
        return self.lora is not None

    @property
    def uses_transformer_engine(self) -> bool:
        """Only Megatron has these kinds of loss, so they tell the two stacks apart."""
        return self.model.loss in ("in-place", "compiled", "no-copy")


class Passes(NamedTuple):
    """Seconds for one layer, or for the output head."""

    forward: float
    backward: float
    # The parts of `forward` that the attention core and the products of the MLP take.
    attention: float = 0
    mlp: float = 0


@functools.lru_cache(maxsize=4096)
def layer_passes(work: Work, sparse: bool) -> Passes:
    projections, mlp = _product_seconds(work, sparse)
    products = projections + mlp
    attention, attention_backward = _attention_seconds(work)
    elementwise = _elementwise_bytes(work, sparse) / work.rates.memory
    backward_products = products if work.frozen else 2 * products
    return Passes(
        products + attention + elementwise,
        backward_products + attention_backward + 2 * elementwise,
        attention,
        mlp,
    )


@functools.lru_cache(maxsize=4096)
def head_passes(work: Work) -> Passes:
    model, rates = work.model, work.rates
    vocabulary = model.vocab / work.tensor
    product = rates.product_seconds(work.tokens, vocabulary, model.hidden) * _slowdown(work)
    logit_bytes = _LOGIT_BYTES.get(model.loss, _LOGIT_BYTES["plain"])
    if work.compiled:
        logit_bytes = min(logit_bytes, _LOGIT_BYTES["compiled"])
    loss = work.tokens * vocabulary * logit_bytes / rates.memory
    return Passes(product + loss / 2, (product if work.frozen else 2 * product) + loss / 2)


@functools.lru_cache(maxsize=64)
def layer_parameters(model: Model, sparse: bool) -> tuple[int, int]:
    """Return the parameters of a layer outside its experts, and those inside them."""
    tensors = model.layer(sparse)
    in_experts = elements([each for each in tensors if each.cut == "expert"])
    return elements(tensors) - in_experts, in_experts


@functools.lru_cache(maxsize=64)
def parameters_of_layers(model: Model) -> tuple[int, int]:
    """Return the parameters of all layers outside their experts, and those inside them."""
    counts = [layer_parameters(model, model.is_sparse(layer)) for layer in range(model.layers)]
    return sum(dense for dense, _ in counts), sum(in_experts for _, in_experts in counts)


def flops_per_token(model: Model, seq_len: int, *, frozen: bool) -> float:
    """Count the forward and backward pass, with causal attention and without recomputation."""
    passes = 2 if frozen else 3
    if not model.shape_known:
        return 2 * passes * model.parameter_count()
    routed = model.experts.top_k / model.experts.number if model.experts else 0
    dense, in_experts = parameters_of_layers(model)
    active = model.vocab * model.hidden + dense + in_experts * routed
    attention = model.layers * seq_len * model.heads * (model.head_dim + model.value_dim)
    return 2 * passes * active + 3 * attention


def _slowdown(work: Work) -> float:
    return _FP32_SLOWDOWN if work.element_bytes == 4 else 1


def _product_seconds(work: Work, sparse: bool) -> tuple[float, float]:
    """Return the time of the projections around attention, and that of the MLP or the experts."""
    model, rates = work.model, work.rates
    matrices = [each for each in model.layer(sparse) if each.columns > 1 and each.cut != "expert"]
    seconds = [0.0, 0.0]
    for each in matrices:
        seconds[each.name in _MLP] += rates.product_seconds(*_local_shape(work, each))
    if sparse and (experts := model.experts):
        local_experts = experts.number / work.expert
        rows = work.tokens * experts.top_k * work.expert_tensor / work.tensor / local_experts
        width = experts.ffn / work.expert_tensor
        up = rates.product_seconds(rows, width * (2 if model.gated else 1), model.hidden)
        seconds[1] += local_experts * (up + rates.product_seconds(rows, model.hidden, width))
    factor = 1 / _FP8_SPEEDUP if work.fp8 else _slowdown(work)
    return seconds[0] * factor, seconds[1] * factor


def _local_shape(work: Work, matrix: Tensor) -> tuple[float, float, float]:
    if matrix.cut is None:
        return work.tokens / _stream_split(work), matrix.rows, matrix.columns
    if matrix.name in _WITH_SPLIT_INPUT:
        return work.tokens, matrix.rows, matrix.columns / work.tensor
    return work.tokens, matrix.rows / work.tensor, matrix.columns


def _stream_split(work: Work) -> int:
    return work.tensor if work.sequence_parallel else 1


def _attention_seconds(work: Work) -> tuple[float, float]:
    model, rates = work.model, work.rates
    scores = work.tokens * work.seq_len * model.heads / work.tensor
    flops = 2 * scores * (model.head_dim + model.value_dim) * _slowdown(work)
    if work.eager_attention:
        forward = flops / rates.gemm + scores * _SCORE_BYTES / rates.memory
        return forward, 2 * forward
    # The causal mask saves half of the work, and the backward pass computes the scores again.
    rate = rates.tuned_attention if work.uses_transformer_engine else rates.common_attention
    forward = flops / 2 / rate
    return forward, 2.5 * forward


def _elementwise_bytes(work: Work, sparse: bool) -> float:
    model = work.model
    kernels = "layer norm" if "norm" in model.biases or not model.gated else "eager rms"
    if model.norm == "fused" or work.compiled:
        kernels = "fused"
    stream = _STREAM_ACCESSES[kernels] * model.hidden / _stream_split(work)
    width: float = model.ffn
    if sparse and (experts := model.experts):
        width = experts.ffn * experts.top_k + experts.shared_ffn
        # Each copy of a token is sorted by expert and back, before and after the exchange.
        stream += 8 * experts.top_k * model.hidden / work.tensor
    if lora := work.lora:
        adapted = filter(lora.adapts, model.layer(sparse))
        stream += _ADAPTER_ACCESSES * sum(each.rows + each.columns for each in adapted)
    activation = (3 if model.gated else 2) + (0 if kernels == "fused" else 2)
    return work.tokens * (stream + activation * width / work.tensor) * work.element_bytes
