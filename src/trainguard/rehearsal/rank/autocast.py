"""Makes autocast for `cuda` act on tensors that are really on the CPU."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from trainguard.rehearsal.rank.devices import pool_of
from trainguard.rehearsal.rank.patching import wrap
from trainguard.rehearsal.rank.state import refuse

# CUDA's autocast runs these in float32, and the CPU's leaves them alone. The source is
# AT_FORALL_FP32 and AT_FORALL_FP32_SET_OPT_DTYPE in ATen/autocast_mode.h.
_FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm
    cosine_similarity dist pdist renorm logsumexp softmax.int log_softmax.int cumprod cumsum sum
    sum.dim_IntList linalg_vector_norm norm.Scalar norm.ScalarOpt_dim upsample_nearest2d
    upsample_bilinear2d upsample_bicubic2d""".split()  # noqa: SIM905
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
# A kernel stays registered only while its library exists.
_libraries: list[Any] = []


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.float() if narrow and pool_of(tensor).is_gpu else tensor


def _in_float32(operator: Any) -> Any:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            if not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
                args = tree_map_only(torch.Tensor, _widen, args)
            return operator(*args, **kwargs)

    return kernel


def _on_cpu(original: Any, *args: Any) -> Any:
    if args and isinstance(args[0], str):
        return original("cpu" if args[0] == "cuda" else args[0], *args[1:])
    return original("cpu", *args)


def install() -> None:
    torch.set_autocast_dtype("cpu", torch.float16)  # This is CUDA's default.
    for verb in ("set_autocast_enabled", "is_autocast_enabled"):
        wrap(torch, verb)(_on_cpu)
    for verb in ("set_autocast_dtype", "get_autocast_dtype"):
        wrap(torch, verb)(_on_cpu)
    torch.get_autocast_gpu_dtype = lambda: torch.get_autocast_dtype("cpu")

    @wrap(torch.autocast, "__init__")
    def _(
        original: Any, self: Any, device_type: str, dtype: Any = None, *args: Any, **kw: Any
    ) -> None:
        if device_type == "cpu" and dtype is None:
            dtype = torch.bfloat16
        original(self, device_type, dtype, *args, **kw)

    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _FLOAT32:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, _in_float32(operator), "AutocastCPU")

    @wrap(torch.nn.functional, "binary_cross_entropy")
    def _(original: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if input.is_cuda and torch.is_autocast_enabled():
            text = "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe"
            refuse(RuntimeError(f"{text} to autocast. Use binary_cross_entropy_with_logits."))
        return original(input, *args, **kwargs)
