"""Intercepts every operator: computes the small ones, skips the large ones, and tags results."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from trainguard.rehearsal.rank import collectives, computing
from trainguard.rehearsal.rank.computing import Operator
from trainguard.rehearsal.rank.patching import wrap
from trainguard.rehearsal.rank.state import Unsupported, thread
from trainguard.rehearsal.rank.storages import CPU, tag_of, tensors_in

Handler = Callable[[Any, Any], Any]
_Key = torch._C.DispatchKey
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_get_mode = torch._C._get_dispatch_mode
_without_torch_function = torch._C.DisableTorchFunction
# The kernels of these operators only call other operators.
_COMPOSED_NAMESPACES = ("_c10d_functional", "c10d_functional", "_dtensor", "fsdp")
_UNOBSERVED = frozenset(
    """_unsafe_view _wrap_tensor_autograd _has_compatible_shallow_copy_type is_same_size
    is_set_to sym_size sym_stride sym_numel sym_storage_offset""".split()  # noqa: SIM905
)
_handlers: dict[int, Handler] = {}


class Interceptor(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled, and the wrapper that hides a mode from Dynamo is slow.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _get_mode(_FAKE_MODE):  # DTensor infers shapes in this way.
            return func(*args, **kwargs)
        for kind in types:
            if kind.__torch_dispatch__ is not _PLAIN_DISPATCH:
                return NotImplemented
        handler = _handlers.get(id(func))
        if handler is None:
            handler = _handlers[id(func)] = _choose_handler(func)
        return handler(args, kwargs)


_interceptor = Interceptor()


def _intercepting(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function from within an operator, where interception is otherwise off."""
    torch._C._push_on_torch_dispatch_stack(_interceptor)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _choose_handler(func: Any) -> Handler:
    if isinstance(func, torch._ops.HigherOrderOperator):
        return lambda args, kwargs: _run_higher_order(func, args, kwargs)
    name = func._opname
    if func.namespace == "c10d":
        return lambda args, kwargs: collectives.run(func, args, kwargs)
    if name == "record_stream":
        return lambda args, kwargs: None
    if name in _UNOBSERVED or func.namespace in ("profiler", "prim"):
        return lambda args, kwargs: func(*args, **kwargs)
    kernels = [_Key.CompositeImplicitAutograd]  # Under inference_mode these arrive undivided.
    if func.namespace in _COMPOSED_NAMESPACES:
        kernels += [_Key.CPU, _Key.CompositeExplicitAutograd]
    elif _has_kernel(func, _Key.CPU):
        kernels = []
    for key in kernels:
        if _has_kernel(func, key):
            return lambda args, kwargs: _run_composed(func, key, args, kwargs)
    if name in ("resize_", "resize_as_"):
        return lambda args, kwargs: computing.resize(func, args, kwargs)
    if func.is_view or torch.Tag.inplace_view in func.tags or name == "set_":
        return lambda args, kwargs: func(*args, **kwargs)
    operator = Operator(func)
    run = computing.run_each if operator.acts_on_lists else computing.run

    def handler(args: Any, kwargs: dict[str, Any]) -> Any:
        with _without_torch_function():
            return run(operator, args, kwargs)

    return handler


def _has_kernel(func: Any, key: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key))


def _run_composed(func: Any, key: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    before = thread.implied
    pools = (tag_of(tensor).pool for tensor in tensors_in(args, []))
    thread.implied = next((pool for pool in pools if pool.is_gpu), before)
    if func.namespace == "aten":
        args, kwargs = tree_map(_cpu_for_cuda, (args, kwargs))
    try:
        return _intercepting(func._op_dk, key, *args, **kwargs)
    finally:
        thread.implied = before


def _cpu_for_cuda(value: Any) -> Any:
    return CPU if isinstance(value, torch.device) and value.type == "cuda" else value


def _run_higher_order(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func.name() != "run_dtensor_rng_op":
        raise Unsupported(f"The rehearsal cannot run the higher-order operator {func.name()}.")
    return _intercepting(args[2], *args[3:], **kwargs)


def install() -> None:
    @wrap(threading.Thread, "_bootstrap_inner")
    def _(original: Any, self: threading.Thread) -> None:
        # Dispatch modes belong to one thread, and libraries load weights in a pool of threads.
        torch._C._push_on_torch_dispatch_stack(_interceptor)
        original(self)

    torch._C._push_on_torch_dispatch_stack(_interceptor)
