"""Decides which values are computed, and invents the ones that the program needs to see.

A small program is computed in full, so its values are those of the real job. Once it holds or
computes too much, it counts as full-size, and only small tensors are computed from then on.
Integers stay exact for much longer than floats, because token ids and masks steer the program.
"""

from __future__ import annotations

from typing import Any

import torch

from trainguard.rehearsal.rank import memory
from trainguard.rehearsal.rank.state import rank
from trainguard.rehearsal.rank.storages import ABSENT, CPU, INVENTED, Tag

_SMALL_PROGRAM_BYTES = 256 << 20
# In elements written, where sixteen multiplications of a matrix product count as one.
_SMALL_PROGRAM_WORK = 3e9
_FULL_SIZE_FLOATS = 1 << 16
_INTEGERS = 1 << 24
# A result with no more elements than this is given invented values, since Python may read it.
READABLE = 256

_RANKING_OPERATORS = frozenset({"topk", "sort", "argsort", "kthvalue"})
_CHOOSING_OPERATORS = frozenset({"argmax", "argmin", "max", "min", "multinomial", "mode"})


class Limits:
    floats = 1 << 26
    work = 0.0


limits = Limits()


def is_full_size() -> bool:
    return limits.floats == _FULL_SIZE_FLOATS


def charge(nbytes: int, work: float) -> None:
    """Account for an operator that is about to be computed. The program may become full-size."""
    limits.work += work
    if limits.work > _SMALL_PROGRAM_WORK or memory.total_bytes() + nbytes > _SMALL_PROGRAM_BYTES:
        become_full_size()


def become_full_size() -> None:
    if not is_full_size():
        limits.floats = _FULL_SIZE_FLOATS
        within_step = -1 if rank.step_began is None else rank.operators - rank.step_began
        rank.report.full_size_since = (rank.steps, within_step)


def too_large(count: int, dtype: torch.dtype) -> bool:
    return count > (limits.floats if dtype.is_floating_point or dtype.is_complex else _INTEGERS)


def plausible(tensor: torch.Tensor, tag: Tag) -> torch.Tensor:
    """Return the tensor, or if it has no values, one of its shape with an invented value."""
    if tag.grade != ABSENT:
        return tensor
    value = rank.plan.invented_value if tensor.is_floating_point() else 1
    value = value if tag.constant is None else tag.constant
    return torch.full((), value, dtype=tensor.dtype, device=CPU).expand(tensor.shape)


def invent(result: torch.Tensor, operator: str = "", args: Any = ()) -> int:
    """Fill the result of a skipped operator if the program may act on it. Return its grade."""
    count = result.numel()
    if result.dtype == torch.int64 and count <= _INTEGERS and (choices := _choices(operator, args)):
        # Every choice is taken in turn, so that the experts of a MoE layer are evenly loaded.
        # Ranks with other data start elsewhere, so that with few tokens they use other experts.
        first = sum(rank.report.data_position or ())
        order = torch.arange(first, first + count, device=CPU)
        if operator in _CHOOSING_OPERATORS and operator != "multinomial":
            choices = max(args[0].numel() // max(count, 1), 1)
        result.copy_(order.remainder_(choices).view(result.shape))
    elif count > READABLE:
        return ABSENT
    elif result.dtype == torch.bool:
        result.fill_(operator in ("all", "_is_all_true"))
    else:
        result.fill_(rank.plan.invented_value if result.is_floating_point() else 1)
    return INVENTED


def _choices(operator: str, args: Any) -> int:
    if operator not in _RANKING_OPERATORS and operator not in _CHOOSING_OPERATORS:
        return 0
    position = 2 if operator in ("topk", "kthvalue") else 1
    ranks_along = operator in _RANKING_OPERATORS and len(args) > position
    return int(args[0].shape[args[position] if ranks_along else -1]) if args[0].dim() else 1
