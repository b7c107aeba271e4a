"""The errors that a GPU's kernels raise, and that neither CPU kernels nor meta kernels do."""

from __future__ import annotations

from typing import Any

import torch

from trainguard.rehearsal.rank.memory import HOST, Pool
from trainguard.rehearsal.rank.state import refuse
from trainguard.rehearsal.rank.storages import Tag, tag_of, tensors_in

MATRIX_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"})
# Besides pointwise operators, these are known to insist on one device. Many others do not.
ONE_DEVICE = MATRIX_PRODUCTS | frozenset(
    """convolution embedding _embedding_bag cat stack gather scatter scatter_ scatter_add
    scatter_add_ index_select index_add index_add_ masked_fill masked_fill_ masked_select where
    native_layer_norm native_batch_norm native_group_norm nll_loss_forward nll_loss2d_forward
    mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
    _scaled_dot_product_flash_attention_for_cpu""".split()  # noqa: SIM905
)


def mixed_devices(name: str, first: Pool, second: Pool) -> None:
    text = (
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first.device} and {second.device}! (in the operator {name})"
    )
    refuse(RuntimeError(text))


def check_devices(name: str, tensors: list[torch.Tensor], tags: list[Tag], pool: Pool) -> None:
    """Check an operator that runs on the GPU `pool` and has an input somewhere else."""
    for tensor, tag in zip(tensors, tags, strict=True):
        is_host_scalar = tag.pool is HOST and not tensor.dim()
        if tag.pool is not pool and not tag.guessed and not is_host_scalar and tensor.numel():
            mixed_devices(name, pool, tag.pool)


def check_indexing(args: Any) -> None:
    """A tensor on the host cannot be indexed with one on a GPU. The reverse is allowed."""
    indexed = tag_of(args[0])
    if indexed.pool is HOST and not indexed.guessed:
        for index in tensors_in(args[1], []):
            if index.dim() and tag_of(index).pool.is_gpu and not tag_of(index).guessed:
                text = "indices should be either on cpu or on the same device as the indexed tensor"
                refuse(RuntimeError(f"{text} (cpu)"))


def check_skipped(name: str, func: Any, args: Any) -> None:
    """Check an operator whose kernel does not run."""
    if name in MATRIX_PRODUCTS and "dtype" not in func._overloadname:
        first, second = tensors_in(args, [])[-2:]
        if first.dtype != second.dtype:
            text = (
                f"mat1 and mat2 must have the same dtype, but got {first.dtype} and {second.dtype}"
            )
            refuse(RuntimeError(text), needs_gpu=False)
    elif name == "convolution" and args[0].dtype != args[1].dtype:
        text = f"Input type ({args[0].dtype}) and weight type ({args[1].dtype}) should be the same"
        refuse(RuntimeError(text), needs_gpu=False)
    elif name == "embedding":
        _check_range(args[1], len(args[0]), "an embedding of {} rows")
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        classes = args[0].shape[1 if args[0].dim() > 1 else 0]
        _check_range(args[1], classes, "a loss over {} classes", ignored=args[4])
    elif name in ("gather", "index_select", "scatter", "scatter_") and args[0].dim():
        _check_range(args[2], args[0].shape[args[1]], "a dimension of size {}")


def _check_range(index: torch.Tensor, size: int, what: str, ignored: int | None = None) -> None:
    if tag_of(index).grade or index.is_floating_point():
        return
    used = index if ignored is None else index[index != ignored]
    if used.numel():
        low, high = int(used.min()), int(used.max())
        if low < 0 or high >= size:
            text = f"The index {low if low < 0 else high} is out of range for {what.format(size)}."
            if tag_of(index).pool.is_gpu:
                text += " On a GPU this shows as 'CUDA error: device-side assert triggered'."
            refuse(IndexError(text), needs_gpu=False)
