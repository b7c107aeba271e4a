"""The shapes of an operator's results, from torch's meta kernels, which also check arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from trainguard.rehearsal.rank.storages import tensors_in

_META = torch.device("meta")
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0}


class Layout:
    """The layout of one result. It is not a tuple, so that pytrees take it for a leaf."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.stride, self.dtype = tensor.shape, tensor.stride(), tensor.dtype
        self.count, self.nbytes = tensor.numel(), tensor.untyped_storage().nbytes()


class Results(NamedTuple):
    # What the operator returns, with a Layout in place of each tensor.
    structure: Any
    layouts: list[Layout]
    nbytes: int
    work: float


_known: dict[Any, Results] = {}


def _signature(values: Any, any_float: bool) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, (list, tuple)):
            parts.append(_signature(value, any_float))
        elif isinstance(value, torch.Generator) or (any_float and type(value) is float):
            parts.append(None)
        else:
            parts.append((type(value), value))
    return tuple(parts)


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
    return _META if isinstance(value, torch.device) else value


def results_of(func: Any, args: Any, kwargs: dict[str, Any], is_pointwise: bool) -> Results:
    # A learning rate changes with every step, but has no effect on the shapes.
    key = (id(func), _signature((args, tuple(kwargs.items())) if kwargs else args, is_pointwise))
    results = _known.get(key)
    if results is None:
        kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
        meta_args, meta_kwargs = tree_map(_on_meta, (args, kwargs))
        structure = tree_map(
            lambda value: Layout(value) if isinstance(value, torch.Tensor) else value,
            func(*meta_args, **meta_kwargs),
        )
        layouts = [leaf for leaf in tree_leaves(structure) if isinstance(leaf, Layout)]
        nbytes = sum(layout.nbytes for layout in layouts)
        results = Results(structure, layouts, nbytes, _work(func._opname, args, layouts))
        _known[key] = results
    return results


def _work(name: str, args: Any, layouts: list[Layout]) -> float:
    """Estimate the time that computing would take, as a number of elements written."""
    written = sum(layout.count for layout in layouts)
    inputs = tensors_in(args, [])
    if name in _PRODUCTS:
        depth = inputs[_PRODUCTS[name]].shape[-1]
    elif name.startswith("convolution"):
        weight = inputs[2 if name.endswith("backward") else 1]
        depth = weight.numel() // max(len(weight), 1)
    elif name.startswith("_scaled_dot_product"):
        depth = 4 * inputs[1].shape[-2]
    else:
        return written
    # Most CPUs have no instructions for products in half precision.
    return float(written * (1 + depth / (16 if inputs[0].element_size() > 2 else 2)))
