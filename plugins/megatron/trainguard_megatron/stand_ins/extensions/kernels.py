"""The fused kernels. Each returns tensors of the right shape, and keeps what the real one keeps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from trainguard.rehearsal.stand_ins import not_computed


class _Skipped(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, shape: Sequence[int], keeps: str, *inputs: Tensor) -> Tensor:
        output = result(shape, inputs[0].dtype, inputs)
        context.layouts = [(each.shape, each.dtype) for each in inputs]
        context.save_for_backward(
            *(inputs if "inputs" in keeps else ()), *[output] * ("output" in keeps)
        )
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sources = [gradient, *context.saved_tensors]
        wanted = zip(context.layouts, context.needs_input_grad[2:], strict=True)
        gradients = (
            result(shape, dtype, sources) if need else None for (shape, dtype), need in wanted
        )
        return None, None, *gradients


def result(shape: Sequence[int], dtype: torch.dtype, inputs: Sequence[Tensor]) -> Tensor:
    output = inputs[0].new_empty(shape, dtype=dtype)
    not_computed([output], list(inputs))
    return output


def skipped(shape: Sequence[int], *inputs: Tensor | None, keeps: str = "") -> Tensor:
    """Stand for a kernel that has a backward pass. `keeps` names "inputs", "output" or both."""
    return _Skipped.apply(shape, keeps, *(each for each in inputs if each is not None))


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any) -> Tensor:
    return skipped(x.shape, x, weight, bias, keeps="inputs")


def apply_rotary_pos_emb(t: Tensor, *_arguments: Any, **_options: Any) -> Tensor:
    return skipped(t.shape, t)


def parallel_cross_entropy(logits: Tensor, labels: Tensor, *_: Any, **_options: Any) -> Tensor:
    return skipped(labels.shape, logits, keeps="inputs").float()


def general_gemm(
    a: Tensor, b: Tensor, *, out_dtype: Any = None, layout: str = "TN", **_options: Any
) -> tuple[Tensor, None, None, None]:
    """The layout is that of cuBLAS, whose matrices are transposed."""
    rows, columns = b.shape[layout[1] == "T"], a.shape[layout[0] == "N"]
    return result((rows, columns), out_dtype or b.dtype, [a, b]), None, None, None


def accumulate_weight_gradient(x: Tensor, gradient: Tensor, main_gradient: Tensor) -> None:
    not_computed([main_gradient], [x, gradient, main_gradient])


def split_along_dim(x: Tensor, dim: int, sizes: Any, *_: Any) -> tuple[Tensor, ...]:
    return tuple(torch.split(x, sizes, dim))


def moe_permute(x: Tensor, routing_map: Tensor, num_out_tokens: Any = -1, **_: Any) -> Any:
    rows = routing_map.sum() if num_out_tokens in (None, -1) else num_out_tokens
    row_ids = result((len(x), 2 * routing_map.shape[1] + 1), torch.int32, [routing_map])
    return skipped((int(rows), x.shape[1]), x), row_ids


def moe_permute_with_probs(x: Tensor, probs: Tensor, *arguments: Any, **options: Any) -> Any:
    permuted, row_ids = moe_permute(x, *arguments, **options)
    return permuted, skipped(permuted.shape[:1], probs), row_ids


def moe_unpermute(x: Tensor, row_ids: Tensor, merging_probs: Any = None, **_: Any) -> Tensor:
    keeps = "" if merging_probs is None else "inputs"
    return skipped((len(row_ids), x.shape[1]), x, merging_probs, keeps=keeps)


def moe_sort_chunks_by_index(x: Tensor, *_: Any) -> Tensor:
    return skipped(x.shape, x)


def moe_sort_chunks_by_index_with_probs(x: Tensor, probs: Tensor, *_: Any) -> Any:
    return skipped(x.shape, x), skipped(probs.shape, probs)


def checkpoint(function: Any, *arguments: Any, **options: Any) -> Any:
    for name in ("distribute_saved_activations", "get_rng_state_tracker", "tp_group"):
        options.pop(name, None)
    return torch.utils.checkpoint.checkpoint(
        lambda *given: function(*given, **options), *arguments, use_reentrant=True
    )


class FP8GlobalStateManager:
    enabled = False

    @classmethod
    def is_fp8_enabled(cls) -> bool:
        return cls.enabled

    @staticmethod
    def get_fp8_recipe() -> None:
        return None


@contextlib.contextmanager
def fp8_autocast(enabled: bool = True, **_options: Any) -> Iterator[None]:
    before, FP8GlobalStateManager.enabled = FP8GlobalStateManager.enabled, enabled
    try:
        yield
    finally:
        FP8GlobalStateManager.enabled = before
