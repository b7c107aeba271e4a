"""Stands in for the operators that DeepSpeed compiles when they are first used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from trainguard.rehearsal.stand_ins import Unsupported, always, not_computed, nothing, wrap


def _update_on_host(*arguments: Any) -> None:
    """Each of these kernels takes the parameter, then its gradient, then what else it writes."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    parameter, gradient, *others = tensors
    not_computed([parameter, *others], [parameter, gradient])


def _update_many(_chunk_size: int, _overflow: Any, lists: list[list[Any]], *_: Any) -> None:
    for gradient, parameter, *states in zip(*lists, strict=True):
        not_computed([parameter, *states], [parameter, gradient])


def _lamb(parameter: Any, copy: Any, mean: Any, variance: Any, gradient: Any, *_: Any) -> Any:
    not_computed([parameter, copy, mean, variance], [parameter, gradient])
    return parameter.new_ones(1, dtype=torch.float32)


def _host_optimizer(name: str) -> dict[str, Callable[..., Any]]:
    return {
        f"create_{name}": nothing,
        f"destroy_{name}": nothing,
        f"{name}_update": _update_on_host,
    }


_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "cpu_adam": {
        **_host_optimizer("adam"),
        "adam_update_copy": _update_on_host,
        "adam_update_scaled": _update_on_host,
        "adam_update_scaled_copy": _update_on_host,
        "adam_copy_supported": always(True),
        "adam_grad_scale_supported": always(True),
        "adam_block_numel": always(128),
    },
    "cpu_adagrad": _host_optimizer("adagrad"),
    "cpu_lion": _host_optimizer("lion"),
    "fused_adam": {"multi_tensor_adam": _update_many},
    "fused_lion": {"multi_tensor_lion": _update_many},
    "fused_lamb": {"lamb": _lamb},
    # DeepSpeed asks this before it saves, and then uses zlib.
    "async_io": {"has_fast_crc32": always(False)},
    "utils": {
        "flatten": torch._utils._flatten_dense_tensors,
        "unflatten": torch._utils._unflatten_dense_tensors,
    },
}


class _Operator:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, function: str) -> Callable[..., Any]:
        if function.startswith("_"):
            raise AttributeError(function)

        def unsupported(*_arguments: Any, **_options: Any) -> None:
            raise Unsupported(
                f"The rehearsal has no stand-in for {function}, which is part of DeepSpeed's"
                f" compiled operator {self._name}."
            )

        return _FUNCTIONS.get(self._name, {}).get(function, unsupported)


def patch_builder(module: Any) -> None:
    @wrap(module.OpBuilder, "load")
    def _(original: Any, builder: Any, *_arguments: Any, **_options: Any) -> _Operator:
        return _Operator(builder.name)

    @wrap(module.OpBuilder, "__init__")
    def _(original: Any, builder: Any, *arguments: Any, **options: Any) -> None:
        original(builder, *arguments, **options)
        # Each builder has its own test, which would run compilers that this machine may lack.
        builder.is_compatible = always(builder.name in _FUNCTIONS and builder.name != "async_io")
