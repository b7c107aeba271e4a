"""Stands for GPU kernels that the CPU lacks, or that would need much more memory on the CPU."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch

from trainguard.rehearsal.rank import gpu_errors, values
from trainguard.rehearsal.rank.computing import not_computed
from trainguard.rehearsal.rank.devices import pool_of
from trainguard.rehearsal.rank.patching import after_import, always, provide_module, wrap
from trainguard.rehearsal.rank.state import rank, refuse
from trainguard.rehearsal.rank.storages import tensors_in


class _FusedAttention(torch.autograd.Function):  # type: ignore[misc]
    """Holds what a fused kernel holds: its inputs, its result and one float for each query."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, mask: Any) -> Any:
        *batch, heads, length, _ = query.shape
        result = query.new_empty(*batch, length, heads, value.shape[-1]).transpose(-3, -2)
        normalizer = query.new_empty(query.shape[:-1], dtype=torch.float32)
        not_computed([result, normalizer], [query, key, value, mask])
        context.save_for_backward(query, key, value, mask, result, normalizer)
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        saved = context.saved_tensors
        pairs = zip(saved, context.needs_input_grad, strict=False)
        gradients = [torch.empty_like(tensor) if needed else None for tensor, needed in pairs]
        not_computed(gradients, [gradient, *saved])
        return tuple(gradients)


def _fused_attention(query: Any, key: Any, value: Any, mask: Any = None) -> Any:
    if torch.is_autocast_enabled():
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    return _FusedAttention.apply(query, key, value, mask)


def _attention(
    original: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The CPU's fused kernel takes fewer arguments than CUDA's, and its fallback is quadratic."""
    if query.is_cuda and query.dim() == 4 and type(query) is torch.Tensor:
        for tensor in tensors_in([key, value, attn_mask], []):
            if not tensor.is_cuda and tensor.dim():
                gpu_errors.mixed_devices("attention", pool_of(query), pool_of(tensor))
        scores = query.shape[:-1].numel() * key.shape[-2]
        if values.too_large(scores, query.dtype):
            dropout_p = 0.0
            learned_mask = attn_mask is not None and attn_mask.requires_grad
            if learned_mask or value.shape[-1] != query.shape[-1]:
                return _fused_attention(query, key, value, attn_mask)
    return original(query, key, value, attn_mask, dropout_p, *args, **kwargs)


def _dropout(
    original: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """CUDA's kernel keeps a mask of one byte for each element. The CPU's keeps a float."""
    if training and 0 < p < 1 and not inplace and type(input) is torch.Tensor and input.is_cuda:
        return torch.native_dropout(input, p, True)[0]
    return original(input, p, training, inplace)


def _sync_batch_norm(original: Any, self: Any, input: Any) -> Any:
    """Normalize with this rank's statistics, and communicate as the CUDA kernels do."""
    if not (self.training and input.is_cuda and torch.distributed.is_initialized()):
        return original(self, input)
    output = torch.nn.modules.batchnorm._BatchNorm.forward(self, input)
    group, channels = self.process_group, input.shape[1]
    size = torch.distributed.get_world_size(group)
    statistics = input.new_zeros(2 * channels + 1, dtype=torch.float32)
    torch.distributed.all_gather_into_tensor(statistics.repeat(size), statistics, group)
    if input.requires_grad and output.requires_grad:
        output.register_hook(lambda _: torch.distributed.all_reduce(statistics[1:], group=group))
    return output


def _patch_flex_attention(module: Any) -> None:
    def flex_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        result = _fused_attention(query, key, value)
        normalizer = result.new_zeros(result.shape[:-1], dtype=torch.float32)
        if kwargs.get("return_aux"):
            return result, module.AuxOutput(lse=normalizer, max_scores=normalizer)
        return (result, normalizer) if kwargs.get("return_lse") else result

    module.flex_attention = flex_attention


def _flash_forward(query: Any, key: Any, value: Any, *args: Any) -> Any:
    if rank.job.gpu.capability < (8, 0):
        refuse(RuntimeError("FlashAttention only supports Ampere GPUs or newer."))
    if query.dtype not in (torch.float16, torch.bfloat16):
        refuse(RuntimeError("FlashAttention only support fp16 and bf16 data type"))
    if not query.is_cuda:
        refuse(RuntimeError("q must be on CUDA"))
    result = torch.empty_like(query)
    normalizer = query.new_empty(query.shape[:-1], dtype=torch.float32).transpose(-1, -2)
    not_computed([result, normalizer], [query, key, value])
    return result, normalizer, query.new_empty(0), query.new_zeros(2, dtype=torch.int64)


def _flash_backward(*args: Any) -> Any:
    inputs, normalizer, gradients = args[:5], args[5], args[6:9]
    not_computed(gradients, inputs)
    return (*gradients, torch.empty_like(normalizer))


def _patch_triton(module: Any) -> None:
    def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
        # Which arguments a kernel writes is not known. Parameters are taken to be only read.
        floats = [t for t in tensors_in([*args, *kwargs.values()], []) if t.is_floating_point()]
        not_computed([t for t in floats if not isinstance(t, torch.nn.Parameter)], floats)

    major, minor = rank.job.gpu.capability
    target = module.backends.compiler.GPUTarget("cuda", 10 * major + minor, 32)

    class Driver:
        get_current_target = always(target)
        get_active_torch_device = always(torch.device("cuda"))
        get_device_interface = always(torch.cuda)
        get_current_device = staticmethod(torch.cuda.current_device)
        get_current_stream = get_benchmarker = always(0)

    module.runtime.driver.set_active(Driver())
    module.runtime.JITFunction.run = module.runtime.Autotuner.run = run


def install() -> None:
    wrap(torch.nn.functional, "scaled_dot_product_attention")(_attention)
    wrap(torch.nn.functional, "dropout")(_dropout)
    wrap(torch.nn.SyncBatchNorm, "forward")(_sync_batch_norm)
    after_import("torch.nn.attention.flex_attention", _patch_flex_attention)
    after_import("triton", _patch_triton)
    if importlib.util.find_spec("flash_attn"):  # Its Python half runs unchanged.
        provide_module(
            "flash_attn_2_cuda",
            fwd=_flash_forward,
            varlen_fwd=_flash_forward,
            bwd=_flash_backward,
            varlen_bwd=_flash_backward,
        )
