"""Maps `cuda` onto the CPU in torch's Python interface.

A call that names a GPU runs on the CPU, and the tag of its result says which GPU was meant.
`Tensor.device` answers from that tag, so programs and frameworks take their CUDA paths.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

from trainguard.rehearsal.rank import memory, values
from trainguard.rehearsal.rank.frames import note_invented_value
from trainguard.rehearsal.rank.memory import HOST, NOWHERE, Pool
from trainguard.rehearsal.rank.patching import nothing, wrap
from trainguard.rehearsal.rank.state import rank, refuse, thread
from trainguard.rehearsal.rank.storages import (
    ABSENT,
    CPU,
    Tag,
    local_part,
    release_pages,
    reserve,
    tag_of,
    tag_storage,
    unobserved,
)

_Base = torch._C.TensorBase
_Device = torch.device
_parse_to = torch._C._nn._parse_to
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FACTORIES = """empty empty_strided empty_permuted zeros ones full eye arange range linspace
    logspace rand randn randint randperm normal scalar_tensor tril_indices triu_indices hann_window
    hamming_window blackman_window bartlett_window kaiser_window""".split()  # noqa: SIM905
_LIKE_FACTORIES = [f"{name}_like" for name in "empty zeros ones full rand randn randint".split()]  # noqa: SIM905
_METHOD_FACTORIES = ["new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"]
_LEGACY_TYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


def visible_gpus() -> list[str]:
    """Return the names of the GPUs that this process sees. The program may have chosen them."""
    job = rank.job
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return [name.strip() for name in listed.split(",") if name.strip() not in ("", "-1")]
    if job.visible_gpus is not None:
        return [str(index) for index in range(job.visible_gpus)]
    count = max(job.ranks_per_node, rank.world_size // job.nodes, max(memory.gpus, default=0) + 1)
    return [str(index) for index in range(count)]


def gpu_pool(index: int | None) -> Pool:
    index = thread.current_gpu if index is None else index
    if index not in memory.gpus:
        count = len(visible_gpus())
        stated = rank.job.visible_gpus is not None or "CUDA_VISIBLE_DEVICES" in os.environ
        if index >= count and (stated or (rank.job.nodes > 1 and index >= 8)):
            text = f"CUDA error: invalid device ordinal. GPU {index} was asked for"
            refuse(RuntimeError(f"{text}, and the process sees {count}."))
    return memory.gpu(index)


def pool_named(device: Any) -> Pool:
    if type(device) is not _Device:
        device = Device(device)
    kind = device.type
    return gpu_pool(device.index) if kind == "cuda" else HOST if kind == "cpu" else NOWHERE


def _tag(tensor: torch.Tensor) -> Tag:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # It is inside vmap or grad.
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if type(tensor) in _PLAIN and not torch._C._len_torch_function_stack():
        return tag_of(tensor)
    with torch._C.DisableTorchFunction():
        if hasattr(tensor, "_local_shards"):  # A ShardedTensor has no storage of its own.
            return _tag(tensor._local_shards[0].tensor) if tensor._local_shards else Tag()
        return tag_of(local_part(tensor))


def pool_of(tensor: torch.Tensor) -> Pool:
    return _tag(tensor).pool


def _cuda_for_number(device: Any) -> Any:
    return _Device("cuda", device) if type(device) is int else device


class _SameAsDevice(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            return _Device(_cuda_for_number(args[0]))
        return _Device(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Device)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is _Device

    def __hash__(cls) -> int:
        return hash(_Device)


# `torch.device(0)` asks C++ which accelerator there is, so the class itself must be replaced.
Device = _SameAsDevice("device", (), {"__module__": "torch"})


def _in_pool(pool: Pool, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before, thread.requested = thread.requested, pool
    try:
        return function(*args, **kwargs)
    finally:
        thread.requested = before


def _create(original: Any, default: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    device = kwargs.get("device")
    if device is None and (device := default) is None:
        return original(*args, **kwargs)
    pool = pool_named(device)
    if pool is NOWHERE:
        return original(*args, **kwargs)
    pinned = kwargs.pop("pin_memory", False)
    if pool.is_gpu:
        kwargs["device"] = CPU
    tensor = _in_pool(pool, original, *args, **kwargs)
    if pinned:
        _tag(tensor).pinned = True
    return tensor


def _default_device() -> Any:
    """Return the device of the innermost `with torch.device(...)` or `set_default_device`."""
    for position in reversed(range(torch._C._len_torch_function_stack())):
        mode = torch._C._get_function_stack_at(position)
        if isinstance(mode, torch.utils._device.DeviceContext):
            return mode.device
    return None


def _factory(original: Any, *args: Any, **kwargs: Any) -> Any:
    if "out" in kwargs or (original.__name__ == "normal" and _has_tensor(args, kwargs)):
        if kwargs.get("device") is not None and pool_named(kwargs["device"]).is_gpu:
            kwargs["device"] = CPU
        return original(*args, **kwargs)
    return _create(original, _default_device() or CPU, args, kwargs)


def _has_tensor(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values()))


def _like_factory(original: Any, *args: Any, **kwargs: Any) -> Any:
    return _create(original, None, args, kwargs)


def _from_data(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand for `torch.tensor` and its relatives, whose results no operator creates."""
    data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    device = kwargs.pop("device", None)
    if device is None and len(args) == 3 and original.__name__ == "as_tensor":
        device, args = args[-1], args[:2]
    if device is None and not isinstance(data, torch.Tensor):
        device = _default_device()
    kwargs.pop("pin_memory", None)
    if device is None:
        return original(*args, **kwargs)
    pool = pool_named(device)
    tensor = original(*args, **kwargs, device=device if pool is NOWHERE else CPU)
    if pool is NOWHERE or pool_of(tensor) is pool:
        return tensor
    if original.__name__ not in (
        "tensor",
        "new_tensor",
    ):  # The result may share its input's memory.
        return tensor.to(device)
    _tag(tensor).move(pool)
    return tensor


def _new_tensor(original: Any, self: torch.Tensor, data: Any, **kwargs: Any) -> Any:
    kwargs["dtype"] = kwargs.get("dtype") or self.dtype
    kwargs["device"] = self.device if kwargs.get("device") is None else kwargs["device"]
    return torch.tensor(data, **kwargs)


def _new(original: Any, self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("device", None)
    pool = pool_of(self)
    if pool is NOWHERE:
        return original(self, *args, **kwargs)
    tensor = _in_pool(pool, original, self, *args, **kwargs)
    if pool_of(tensor) is not pool:
        _tag(tensor).move(pool)
    return tensor


class _Transfer(torch.autograd.Function):  # type: ignore[misc]
    """A copy to another device, whose gradient is copied back."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, pool: Pool, options: dict[str, Any]) -> Any:
        context.device, context.dtype = tensor.device, tensor.dtype
        return _in_pool(pool, _Base.to, tensor, **options)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return gradient.to(context.device, context.dtype), None, None


def _parse_arguments_of_to(*args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _cuda_for_number(kwargs["device"])
    if args and isinstance(args[0], torch.Tensor):
        return (args[0].device, *_parse_to(*args, **kwargs)[1:])
    return _parse_to(*map(_cuda_for_number, args[:1]), *args[1:], **kwargs)


def _to(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and len(args) == 1 and type(args[0]) is torch.dtype:
        return _Base.to(self, args[0])
    copy = kwargs.pop("copy", False)
    if len(args) > 2 and type(args[-1]) is bool and type(args[-2]) is bool:
        args, copy = args[:-1], args[-1]
    device, dtype, _, memory_format = _parse_arguments_of_to(*args, **kwargs)
    options = {"dtype": dtype, "copy": copy}
    if memory_format is not None:
        options["memory_format"] = memory_format
    if device is None:
        return _Base.to(self, **options)
    pool, tag = pool_named(device), _tag(self)
    if pool is NOWHERE or tag.pool is NOWHERE:
        return _Base.to(self, device=CPU if pool.is_gpu else device, **options)
    if pool is tag.pool:
        return _Base.to(self, **options)
    options["copy"] = True
    if self.requires_grad and torch.is_grad_enabled() and (dtype or self.dtype).is_floating_point:
        return _Transfer.apply(self, pool, options)
    return _in_pool(pool, _Base.to, self, **options)


def _cuda(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return self.to("cuda" if device is None else device, **kwargs)


class _LegacyType(type):
    """Stands for a class such as `torch.cuda.FloatTensor`."""

    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda(device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


def _type(self: torch.Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        name = _Base.type(self)
        return name.replace("torch.", "torch.cuda.") if self.is_cuda else name
    if isinstance(dtype, torch.dtype):
        return _Base.type(self, dtype)
    if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
        dtype = getattr(torch.cuda, dtype.rpartition(".")[2])
    if isinstance(dtype, _LegacyType):
        return self.to(self.device if self.is_cuda else "cuda", dtype.dtype)
    return _Base.type(self.cpu(), dtype)


def _pin_memory(self: torch.Tensor, device: Any = None) -> torch.Tensor:
    tag = _tag(self)
    if tag.pool.is_gpu and not tag.guessed:
        refuse(RuntimeError(f"cannot pin '{self.type()}' only dense CPU tensors can be pinned"))
    tag.pinned = True
    return self


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor whose values Python may read without any operator."""
    tag = _tag(tensor)
    if tag.grade:
        note_invented_value()
    if tag.grade == ABSENT and tensor.numel() <= 1 << 22 and type(tensor) in _PLAIN:
        with unobserved():
            return values.plausible(tensor, tag).contiguous().requires_grad_(tensor.requires_grad)
    return tensor


def _numpy(original: Any, self: torch.Tensor, *, force: bool = False) -> Any:
    tag = _tag(self)
    if tag.pool.is_gpu and not tag.guessed and not force:
        text = f"can't convert {tag.pool.device} device type tensor to numpy."
        refuse(TypeError(f"{text} Use Tensor.cpu() to copy the tensor to host memory first."))
    return original(_readable(self), force=force)


def _resize_storage(original: Any, self: Any, nbytes: int) -> Any:
    tag = tag_storage(self)
    if tag.pool is NOWHERE:
        return original(self, nbytes)
    tag.resize(nbytes)
    if tag.grade == ABSENT and self.resizable():
        original(self, 0)  # Otherwise torch would copy, and so touch, the old memory.
    if self.resizable() or tag.grade != ABSENT:
        original(self, nbytes)
    if values.too_large(nbytes // 4, torch.float32):
        tag.grade = ABSENT
        if nbytes > 1 << 24 and self.resizable():
            release_pages(self)
    return self


def _clone_storage(original: Any, self: Any) -> Any:
    """This is how `copy.deepcopy` copies a tensor."""
    tag, nbytes = tag_storage(self), self.nbytes()
    if tag.pool is NOWHERE:
        return original(self)
    values.charge(nbytes, 0)
    with unobserved():
        copy = reserve((nbytes,), (1,), torch.uint8, nbytes).untyped_storage()
        skipped = tag.grade == ABSENT or values.too_large(nbytes // 8, torch.float32)
        if not skipped:
            copy.copy_(self)
    new = copy.tag = Tag()
    new.pool, new.guessed, new.is_shard = tag.pool, tag.guessed, tag.is_shard
    new.grade, new.fingerprint = ABSENT if skipped else tag.grade, tag.read(0, tag.nbytes)
    new.resize(nbytes)
    return copy


def _answer_from_tag(name: str, answer: Callable[[Pool], Any]) -> None:
    real = getattr(_Base, name).__get__

    def getter(tensor: torch.Tensor) -> Any:
        pool = _tag(tensor).pool
        return answer(pool) if pool.is_gpu else real(tensor)

    setattr(torch.Tensor, name, property(getter))


def install_storages() -> None:
    """Install what a program needs even if it has no GPUs."""
    wrap(torch.Tensor, "numpy")(_numpy)
    wrap(torch.Tensor, "tolist")(lambda original, self: original(_readable(self)))
    wrap(torch.UntypedStorage, "resize_")(_resize_storage)
    wrap(torch.UntypedStorage, "clone")(_clone_storage)


def install() -> None:
    torch.utils._device._device_constructors()  # It must remember torch's own functions.
    for name in _FACTORIES:
        wrap(torch, name)(_factory)
    for name in _LIKE_FACTORIES:
        wrap(torch, name)(_like_factory)
    for name in _METHOD_FACTORIES:
        wrap(torch.Tensor, name)(_like_factory)
    for name in ("tensor", "as_tensor", "asarray"):
        wrap(torch, name)(_from_data)
    wrap(torch.Tensor, "new_tensor")(_new_tensor)
    wrap(torch.Tensor, "new")(_new)

    methods = {
        "to": _to,
        "cuda": _cuda,
        "cpu": lambda self, **kwargs: self.to(CPU, **kwargs),
        "type": _type,
        "type_as": lambda self, other: self.to(other.device, other.dtype),
        "pin_memory": _pin_memory,
        "is_pinned": lambda self, device=None: _tag(self).pinned,
        "get_device": lambda self: self.device.index if self.is_cuda else -1,
        "record_stream": nothing,
    }
    for name, method in methods.items():
        setattr(torch.Tensor, name, method)
    _answer_from_tag("device", lambda pool: pool.device)
    _answer_from_tag("is_cuda", lambda pool: True)
    _answer_from_tag("is_cpu", lambda pool: False)
    torch.device, torch._C._nn._parse_to = Device, _parse_arguments_of_to
    torch.UntypedStorage.pin_memory = lambda self, *args, **kwargs: self

    def make_wrapper(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        # Autograd would look for the CUDA driver if C++ saw a true cuda device.
        on_gpu = device is not None and pool_named(device).is_gpu
        return _Base._make_wrapper_subclass(*args, device=CPU if on_gpu else device, **kwargs)

    torch.Tensor._make_wrapper_subclass = staticmethod(make_wrapper)

    for prefix, dtype in _LEGACY_TYPES.items():
        name = f"{prefix}Tensor"
        setattr(torch.cuda, name, _LegacyType(name, (), {"dtype": dtype}))

    @wrap(torch, "set_default_tensor_type")
    def _(original: Any, kind: Any) -> None:
        if isinstance(kind, str) and kind.startswith("torch.cuda."):
            kind = getattr(torch.cuda, kind.rpartition(".")[2])
        on_gpu = isinstance(kind, _LegacyType)
        torch.set_default_device("cuda" if on_gpu else None)
        original(getattr(torch, kind.__name__) if on_gpu else kind)
