"""Transformer Engine's layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainguard.rehearsal.stand_ins import Unsupported, nothing, refuse
from trainguard_megatron.stand_ins.extensions import kernels


class _MissingAttribute(Unsupported, AttributeError):
    """The real layer may have this attribute, so the program is not to blame."""


class _Layer(torch.nn.Module):  # type: ignore[misc]
    fp8 = fp8_calibration = save_original_input = False
    init_fp8_metadata = backward_dw = set_tensor_parallel_group = staticmethod(nothing)

    def __init__(self, params_dtype: Any = None, device: Any = "cuda", **options: Any) -> None:
        super().__init__()
        self.fp8_meta = {"fp8_checkpoint": False}
        self._placement = {"dtype": params_dtype, "device": device}
        self.tp_group, self.tp_size = options.get("tp_group"), options.get("tp_size", 1)
        self.sequence_parallel = options.get("sequence_parallel", False)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            message = f"The stand-in for {type(self).__name__} has no attribute {name}."
            raise _MissingAttribute(message) from None

    def _norm_parameter(self, size: int, value: float) -> Tensor:
        parameter = torch.nn.Parameter(torch.full((size,), value, **self._placement))
        parameter.sequence_parallel = self.sequence_parallel
        return parameter


class _WithExtraState(_Layer):
    """Without FP8 scales, the extra state in a checkpoint is an empty tensor."""

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, _state: Any) -> None:
        pass


class RMSNorm(_WithExtraState):
    def __init__(self, normalized_shape: int = 0, hidden_size: int = 0, **options: Any) -> None:
        super().__init__(**options)
        self.weight = self._norm_parameter(normalized_shape or hidden_size, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return kernels.normalize(x, self.weight, getattr(self, "bias", None))


class LayerNorm(RMSNorm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.bias = self._norm_parameter(len(self.weight), 0.0)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """A linear layer's product, with the collectives of tensor and sequence parallelism."""

    @staticmethod
    def forward(context: Any, layer: _Linear, x: Tensor, *weights: Tensor) -> Tensor:
        if x.shape[-1] != layer.in_features:
            message = f"GEMM not possible: {x.shape[-1]} input features, not {layer.in_features}"
            refuse(AssertionError(message))
        context.layer, context.weights = layer, weights
        in_fp8 = kernels.FP8GlobalStateManager.enabled
        context.save_for_backward(kernels.result(x.shape, torch.uint8, [x]) if in_fp8 else x)
        whole = layer.gathered(x) if layer.parallel_mode == "column" else x
        output = kernels.result((*whole.shape[:-1], layer.out_features), x.dtype, [whole, *weights])
        return layer.reduced(output) if layer.parallel_mode == "row" else output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer, weights, (x,) = context.layer, context.weights, context.saved_tensors
        if layer.parallel_mode == "row":
            gradient = layer.gathered(gradient)
        elif layer.parallel_mode == "column":
            x = layer.gathered(x)
        of_input = kernels.result(x.shape, gradient.dtype, [gradient, *weights])
        if layer.parallel_mode == "column":
            of_input = layer.reduced(of_input)
        return None, of_input, *(layer.weight_gradient(each, x, gradient) for each in weights)


class _Linear(_WithExtraState):
    # With fused accumulation, autograd gets a dummy that all weights of one shape share.
    _dummy_gradients: dict[Any, Tensor] = {}  # noqa: RUF012

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(**options)
        self.parallel_mode = options.get("parallel_mode")
        self.use_bias, self.return_bias = options.get("bias", True), options.get("return_bias")
        self.fuse_wgrad_accumulation = options.get("fuse_wgrad_accumulation", False)
        self._init_method: Callable[[Tensor], Any] = options.get("init_method") or nothing
        self.in_features = self._share(in_features, "row")
        self.out_features = self._share(out_features, "column")

    def _share(self, features: int, mode: str) -> int:
        parts: int = self.tp_size if self.parallel_mode == mode else 1
        if features % parts:
            refuse(AssertionError(f"{features} is not divisible by {parts}"))
        return features // parts

    def _add_weight_and_bias(self, suffix: str = "") -> None:
        shape = (self.out_features, self.in_features)
        weight = torch.nn.Parameter(torch.empty(shape, **self._placement))
        with torch.no_grad():
            self._init_method(weight)
        _mark_as_split(weight, 1 if self.parallel_mode == "row" else 0)
        bias = torch.zeros(self.out_features if self.use_bias else 0, **self._placement)
        if self.use_bias:
            bias = torch.nn.Parameter(bias)
            if self.parallel_mode == "row":
                bias.sequence_parallel = self.sequence_parallel
            elif self.parallel_mode == "column":
                _mark_as_split(bias, 0)
        setattr(self, f"weight{suffix}", weight)
        setattr(self, f"bias{suffix}", bias)

    def gathered(self, x: Tensor) -> Tensor:
        if self.tp_size == 1 or not self.sequence_parallel:
            return x
        whole = x.new_empty((len(x) * self.tp_size, *x.shape[1:]))
        dist.all_gather_into_tensor(whole, x.contiguous(), group=self.tp_group)
        return whole

    def reduced(self, x: Tensor) -> Tensor:
        if self.tp_size > 1 and self.sequence_parallel:
            part = x.new_empty((len(x) // self.tp_size, *x.shape[1:]))
            dist.reduce_scatter_tensor(part, x, group=self.tp_group)
            return part
        if self.tp_size > 1:
            dist.all_reduce(x, group=self.tp_group)
        return x

    def weight_gradient(self, weight: Tensor, x: Tensor, gradient: Tensor) -> Tensor | None:
        if not weight.requires_grad:
            return None
        if not self.fuse_wgrad_accumulation:
            return kernels.result(weight.shape, weight.dtype, [gradient, x])
        kernels.accumulate_weight_gradient(x, gradient, weight.main_grad)
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        weight.grad_added_to_main_grad = True
        return get_dummy_wgrad(weight.shape, weight.dtype)


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    key = (tuple(shape), dtype)
    if key not in _Linear._dummy_gradients:
        _Linear._dummy_gradients[key] = torch.zeros(shape, dtype=dtype, device="cuda")
    return _Linear._dummy_gradients[key].detach()


def _mark_as_split(parameter: Tensor, dim: int) -> None:
    parameter.tensor_model_parallel = True
    parameter.partition_dim, parameter.partition_stride = dim, 1


class Linear(_Linear):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self._add_weight_and_bias()

    def forward(self, x: Tensor, **_options: Any) -> Any:
        return _linear(self, x)


class LayerNormLinear(_Linear):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self.layer_norm_weight = self._norm_parameter(in_features, 1.0)
        has_bias = options.get("normalization") != "RMSNorm"
        self.layer_norm_bias = self._norm_parameter(in_features, 0.0) if has_bias else None
        self._add_weight_and_bias()

    def forward(self, x: Tensor, **_options: Any) -> Any:
        return _linear(self, kernels.normalize(x, self.layer_norm_weight, self.layer_norm_bias))


def _linear(layer: _Linear, x: Tensor) -> Any:
    output = _Product.apply(layer, x, layer.weight)
    if layer.return_bias:
        return output, layer.bias
    return output + layer.bias if layer.use_bias else output


class GroupedLinear(_Linear):
    def __init__(self, num_gemms: int, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self.num_gemms = num_gemms
        for number in range(num_gemms):
            self._add_weight_and_bias(str(number))

    def forward(self, x: Tensor, _rows_of_each: Sequence[int], **_options: Any) -> Any:
        weights, biases = (
            [getattr(self, f"{name}{number}") for number in range(self.num_gemms)]
            for name in ("weight", "bias")
        )
        output = _Product.apply(self, x, *weights)
        if self.return_bias:
            return output, biases
        return kernels.skipped(output.shape, output, *biases) if self.use_bias else output


class DotProductAttention(_WithExtraState):
    """Flash attention. The exchange of keys and values under context parallelism is left out."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if options.get("softmax_type") == "learnable" or options.get("return_max_logit"):
            raise Unsupported(
                "The rehearsal's stand-in for Transformer Engine's attention has no learnable"
                " softmax offset, and does not return the largest logit."
            )
        for name in ("cp_group", "cp_global_ranks", "cp_stream", "cp_comm_type", "attention_type"):
            setattr(self, name, options.get(name))

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **_options: Any
    ) -> Tensor:
        shape = (*query.shape[:-2], query.shape[-2] * value.shape[-1])
        return kernels.skipped(shape, query, key, value, keeps="inputs and output")
