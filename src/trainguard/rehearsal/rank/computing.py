"""Runs or skips one ordinary operator, and keeps the tags of its tensors up to date."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from trainguard.rehearsal.rank import gpu_errors, gpu_random, memory, values
from trainguard.rehearsal.rank.frames import note_invented_value
from trainguard.rehearsal.rank.memory import HOST, NOWHERE, Pool
from trainguard.rehearsal.rank.shapes import Layout, Results, results_of
from trainguard.rehearsal.rank.state import Unsupported, rank, refuse, thread
from trainguard.rehearsal.rank.storages import (
    ABSENT,
    CPU,
    EXACT,
    FROM_DATASET,
    INVENTED,
    Tag,
    fingerprint_of,
    local_part,
    record_write,
    reserve,
    tag_new,
    tag_of,
    tensors_in,
    unobserved,
)

_OVERWRITING = frozenset(
    """copy_ fill_ zero_ normal_ uniform_ random_ bernoulli_ exponential_ _foreach_copy_
    _foreach_zero_""".split()  # noqa: SIM905
)
_COPYING = frozenset({"clone", "_to_copy", "copy_", "_foreach_copy_", "lift_fresh_copy"})
_SELECTING = frozenset({"index", "index_select", "embedding"})
_INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})
_CONSTANTS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero_"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
}
_PACK = "_pack_padded_sequence"
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
# What a CPU kernel says about arguments that the CUDA kernel accepts.
_CPU_ONLY_ERROR = re.compile(
    r"not implemented for '(Half|BFloat16|Float8|ComplexHalf)|mixed dtype \(CPU\)|'CPU' backend"
    r"|histogram_cpu|histc|not supported on CPU|_cpu.* not implemented for '(Bool|Byte)"
)
# Inputs of this size cannot give a large result unless an argument states its size.
_TINY_INPUT = 2048


class Operator:
    """What does not change between calls of one operator."""

    def __init__(self, func: Any) -> None:
        self.func = func
        self.name = name = func._opname
        formals, tags = func._schema.arguments, func.tags
        self.written = [
            (position, formal.name)
            for position, formal in enumerate(formals)
            if formal.alias_info and formal.alias_info.is_write
        ]
        self.out_names = {name for position, name in self.written if formals[position].kwarg_only}
        self.returns = len(func._schema.returns)
        self.returns_written = bool(self.written) and all(
            result.alias_info for result in func._schema.returns
        )
        self.takes_shape_only = name.endswith("_like") or name.startswith("new_")
        self.ignores_first = self.takes_shape_only or name in _OVERWRITING
        self.copies = name in _COPYING
        self.selects = name in _SELECTING
        self.reads_rows = self.copies or name in ("stack", "cat")
        self.is_random = torch.Tag.nondeterministic_seeded in tags and "attention" not in name
        self.is_pointwise = torch.Tag.pointwise in tags
        self.gives_python_value = torch.Tag.data_dependent_output in tags
        self.has_dynamic_shape = name == _PACK or (
            torch.Tag.dynamic_output_shape in tags and name != "index"
        )
        self.needs_one_device = not self.copies and (
            self.is_pointwise or name in gpu_errors.ONE_DEVICE
        )
        self.acts_on_lists = name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", _UNSCALE))
        self.states_sizes = any("int" in str(formal.type).lower() for formal in formals) or (
            not formals or "Tensor" not in str(formals[0].type)
        )
        self.identity = hash(str(func))


def run_each(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a `_foreach` operator one tensor at a time, since each result depends on only one."""
    count = len(args[0])
    if operator.name == _UNSCALE:
        rank.report.traits.add("loss_scaling")
    if not count or any(map(_is_scalar_table, args[1:])):
        return run(operator, args, kwargs)
    results = []
    for position in range(count):
        sliced = [
            value[position : position + 1] if isinstance(value, (list, tuple)) else value
            for value in args
        ]
        results.append(run(operator, sliced, kwargs))
    return [result[0] for result in results] if operator.returns else None


def _is_scalar_table(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 1


def run(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    rank.operators += 1
    inputs = tensors_in(args, [])
    pool = thread.requested
    if kwargs:
        kwargs, pool = _take_device(kwargs, pool)
        tensors_in([v for k, v in kwargs.items() if k not in operator.out_names], inputs)
    tags = [tag_of(tensor) for tensor in inputs]
    if pool is NOWHERE or (_has_no_storage(tags) and not _creates_real(operator, kwargs)):
        return _run_without_storage(operator, args, kwargs, pool)
    pool, guessed = _choose_pool(operator, args, inputs, tags, pool)

    written: list[torch.Tensor] = []
    for position, name in operator.written:
        tensors_in([args[position] if position < len(args) else kwargs.get(name)], written)
    first = tags[0] if tags else None
    if operator.ignores_first:
        inputs, tags = inputs[1:], tags[1:]
    grade, sources, largest, large = EXACT, 0, 0, False
    for tensor, tag in zip(inputs, tags, strict=True):
        count = tensor.numel()
        if not count:
            largest = max(largest, _TINY_INPUT + 1)  # A product of empty matrices can be large.
        else:
            grade = max(grade, tag.grade)
            sources |= tag.sources
            if tag.bit and (torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()):
                sources |= tag.bit  # The second case is the forward of an autograd.Function.
            if count > largest:
                largest = count
            if count > _TINY_INPUT and not (operator.selects and tag is first):
                large = large or values.too_large(count, tensor.dtype)
            if operator.reads_rows and tag.holds_dataset_of(tensor.nbytes):
                sources |= FROM_DATASET
    if operator.name in ("index", "index_select") and first and first.holds_dataset_of(0):
        sources |= FROM_DATASET

    if operator.gives_python_value:
        return _read(operator, args, kwargs, inputs, tags, grade)
    results = None
    if operator.has_dynamic_shape:
        args, grade = _with_known_shape(operator, args, inputs, grade)
        skip = False
    else:
        if operator.name in _INDEXING and (grade == ABSENT or largest > _TINY_INPUT):
            args = (args[0], _masks_as_indices(args[1]), *args[2:])
        skip = large or grade == ABSENT
        for tensor in written:
            skip = skip or values.too_large(tensor.numel(), tensor.dtype)
        if operator.name == "zeros_like" and rank.step_began is not None and first:
            # An optimizer's state for a shard that has no values needs none either.
            skip = skip or (first.grade == ABSENT and args[0].numel() > values.READABLE)
        needs_shapes = largest > _TINY_INPUT or operator.states_sizes or operator.ignores_first
        if skip or needs_shapes:
            results, skip = _plan(operator, args, kwargs, skip, bool(written))
        if grade == ABSENT and (not skip or _decides_by_value(operator, results, largest)):
            args, grade, skip = _plausible(args), INVENTED, False

    fingerprint = None
    if skip or grade:
        fingerprint = _fingerprint(operator, args, kwargs, inputs, tags)
    rank.random_calls += operator.is_random
    if not skip:
        try:
            output = _compute(operator, args, kwargs, pool)
        except RuntimeError as error:
            if not (pool.is_gpu and _CPU_ONLY_ERROR.search(str(error))):
                raise
            results, skip = _plan(operator, args, kwargs, True, bool(written))
            fingerprint = _fingerprint(operator, args, kwargs, inputs, tags)
    if skip:
        assert fingerprint is not None
        gpu_errors.check_skipped(operator.name, operator.func, args)
        if operator.is_random:
            fingerprint = hash((fingerprint, gpu_random.draw(pool.is_gpu, kwargs.get("generator"))))
        output = _skip(operator, args, results, written, pool, fingerprint)
        if operator.name in _CONSTANTS and output.nbytes == tag_of(output).nbytes:
            tag_of(output).constant = _CONSTANTS[operator.name]
    else:
        for tensor in written:
            tag = tag_of(tensor)
            if operator.out_names and tag.pool is not NOWHERE:
                tag.resize(tensor.untyped_storage().nbytes())
            record_write(tensor, tag, grade, fingerprint)

    is_shard = False
    if first and (operator.copies or operator.name == "zeros_like"):
        source, origin = (inputs[0], tags[0]) if operator.copies else (args[0], first)
        is_shard = origin.is_shard and source.numel() > 1
    for tensor in written:
        tag = tag_of(tensor)
        if not tag.bit:
            tag.sources = sources if tensor.nbytes == tag.nbytes else tag.sources | sources
    if not operator.returns_written:
        made = [output] if isinstance(output, torch.Tensor) else tensors_in([output], [])
        if operator.name == _PACK:  # The sizes of its batches stay on the host.
            tag_new(made.pop(), HOST, EXACT)
        for position, tensor in enumerate(made):
            tag = tag_new(tensor, pool, grade)
            if tag not in tags:
                tag.guessed, tag.sources, tag.is_shard = guessed, sources, is_shard
                if fingerprint is not None:
                    tag.fingerprint = hash((fingerprint, position)) if position else fingerprint
    return output


def _take_device(kwargs: dict[str, Any], pool: Pool | None) -> tuple[dict[str, Any], Pool | None]:
    """Replace a device argument that the CPU cannot serve, and return the pool that it names."""
    device = kwargs.get("device")
    if device is not None and device.type == "cuda":
        pool = memory.gpu(thread.current_gpu if device.index is None else device.index)
        kwargs = {**kwargs, "device": CPU}
    elif device is not None and device.type == "meta":
        pool = NOWHERE
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    return kwargs, pool


def _has_no_storage(tags: list[Tag]) -> bool:
    for tag in tags:  # noqa: SIM110 - This runs for every operator, and a generator is slower.
        if tag.pool is NOWHERE:
            return True
    return False


def _creates_real(operator: Operator, kwargs: dict[str, Any]) -> bool:
    return bool(operator.takes_shape_only and kwargs.get("device") == CPU)


def _run_without_storage(
    operator: Operator, args: Any, kwargs: dict[str, Any], pool: Pool | None
) -> Any:
    """Run an operator on meta or sparse tensors."""
    if pool is not NOWHERE:
        for tensor in tensors_in(args, []):
            if tensor.layout != torch.strided and values.is_full_size():
                raise Unsupported("The rehearsal cannot follow sparse tensors at full size.")
    output = operator.func(*args, **kwargs)
    for tensor in tensors_in([output], []):
        tag = tag_of(tensor)
        if operator.returns_written:
            tag.version += 1
        elif tag.pool is HOST:
            if thread.implied:
                tag.move(thread.implied)
            tag.guessed = True
    return output


def _choose_pool(
    operator: Operator,
    args: Any,
    inputs: list[torch.Tensor],
    tags: list[Tag],
    requested: Pool | None,
) -> tuple[Pool, bool]:
    """Return the device of the results, and whether it is only a guess."""
    if not tags:
        return (requested, False) if requested else (thread.implied or HOST, True)
    pool, guessed, mixed = tags[0].pool, tags[0].guessed, False
    for tag in tags:
        if tag.pool is not pool:
            mixed = True
            if tag.pool.is_gpu and (guessed or not pool.is_gpu):
                pool, guessed = tag.pool, tag.guessed
        elif not tag.guessed:
            guessed = False
    if mixed and not guessed:
        if torch._C._current_graph_task_id() == -1:
            if operator.needs_one_device:
                gpu_errors.check_devices(operator.name, inputs, tags, pool)
            elif operator.name == "index":  # An assignment moves its indices by itself.
                gpu_errors.check_indexing(args)
        if operator.written and tags[0].guessed:
            tags[0].move(pool)
    return (requested, False) if requested else (pool, guessed)


def _plan(
    operator: Operator, args: Any, kwargs: dict[str, Any], skip: bool, writes: bool
) -> tuple[Results | None, bool]:
    """Return the shapes of the results, and whether the operator must be skipped."""
    if operator.acts_on_lists and not operator.returns:
        if not skip and not values.is_full_size():
            values.charge(0, args[0][0].numel() if args[0] else 0)
        return None, skip
    try:
        results = results_of(operator.func, args, kwargs, operator.is_pointwise)
    except Exception as error:
        if not skip:
            return None, False  # The true kernel decides.
        if isinstance(error, NotImplementedError) or re.search(
            r"fake impl|\b[Mm]eta\b", str(error)
        ):
            if not writes and all(each.numel() <= 1 << 22 for each in tensors_in(args, [])):
                return None, False
            text = f"The shape of the result of {operator.func} cannot be found without running it."
            raise Unsupported(text) from error
        raise
    if not skip:
        if not values.is_full_size():
            values.charge(0 if writes else results.nbytes, results.work)
        for layout in results.layouts:
            skip = skip or values.too_large(layout.count, layout.dtype)
    elif results.nbytes > 1 << 28:
        values.become_full_size()
    return results, skip


def _decides_by_value(operator: Operator, results: Results | None, largest: int) -> bool:
    """Whether the result is a mask or an integer, which is worth computing from invented floats."""
    if not results or operator.written or largest > 1 << 20:
        return False
    converts = operator.is_pointwise or operator.copies
    return converts and not any(layout.dtype.is_floating_point for layout in results.layouts)


def _plausible(args: Any) -> Any:
    return tree_map(
        lambda value: (
            values.plausible(value, tag_of(value)) if isinstance(value, torch.Tensor) else value
        ),
        args,
    )


def _with_known_shape(
    operator: Operator, args: Any, inputs: list[torch.Tensor], grade: int
) -> tuple[Any, int]:
    if any(tensor.numel() > 1 << 26 for tensor in inputs):
        text = f"The shape of the result of {operator.func} depends on values too large to compute."
        raise Unsupported(text)
    if not grade:
        return args, grade
    note_invented_value()
    return _plausible(args), INVENTED


def _masks_as_indices(indices: Iterable[Any]) -> list[Any]:
    """Replace masks with the positions that they select, which gives the result a known shape."""
    expanded: list[Any] = []
    for index in indices:
        if index is None or index.dtype != torch.bool or not index.dim():
            expanded.append(index)
        elif index.numel() > 1 << 26:
            raise Unsupported("The program selects with a mask that is too large to compute.")
        else:
            tag = tag_of(index)
            if tag.grade:
                note_invented_value()
            expanded += values.plausible(index, tag).nonzero().unbind(1)
    return expanded


def _read(
    operator: Operator,
    args: Any,
    kwargs: dict[str, Any],
    inputs: list[torch.Tensor],
    tags: list[Tag],
    grade: int,
) -> Any:
    """Run an operator that gives Python a number or a truth value."""
    if grade and not thread.in_reducer:
        note_invented_value()
    large = inputs[0].numel() > 1 << 24
    if len(inputs) == 2 and (grade == ABSENT or large):
        first, second = map(fingerprint_of, inputs, tags)
        return inputs[0].shape == inputs[1].shape and first == second
    return operator.func(*(_plausible(args) if grade == ABSENT else args), **kwargs)


def _fingerprint(
    operator: Operator,
    args: Any,
    kwargs: dict[str, Any],
    inputs: list[torch.Tensor],
    tags: list[Tag],
) -> int:
    prints = tuple(map(fingerprint_of, inputs, tags))
    if operator.copies:
        return prints[0]
    numbers = [value for value in (*args, *kwargs.values()) if isinstance(value, (int, float))]
    if operator.acts_on_lists:
        lists = (value for value in args if isinstance(value, list) and value)
        numbers += [value[0] for value in lists if isinstance(value[0], (int, float))]
    return hash((operator.identity, prints, *numbers))


def _compute(operator: Operator, args: Any, kwargs: dict[str, Any], pool: Pool) -> Any:
    if pool.is_gpu:
        if thread.in_loader_worker:
            text = "Cannot re-initialize CUDA in forked subprocess (a worker of a DataLoader)."
            refuse(RuntimeError(text))
        if operator.is_random and kwargs.get("generator") is None:
            with gpu_random.drawing_on_gpu():
                return operator.func(*args, **kwargs)
        if operator.name == "histc" and not args[0].is_floating_point():
            return operator.func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    return operator.func(*args, **kwargs)


def _skip(
    operator: Operator,
    args: Any,
    results: Results | None,
    written: list[torch.Tensor],
    pool: Pool,
    fingerprint: int,
) -> Any:
    if operator.name == _UNSCALE:
        written = written[:-1]  # The flag that says a gradient overflowed stays as it is.
    if operator.out_names and results and len(results.layouts) == len(written):
        for tensor, layout in zip(written, results.layouts, strict=True):
            if tensor.shape != layout.shape:
                resize(torch.Tensor.resize_, (tensor, layout.shape), {})
    for position, tensor in enumerate(written):
        tag = tag_of(tensor)
        # Invented values would spoil a result that keeps most of what it held, such as a counter.
        keeps_values = not tensor.is_floating_point() and not operator.ignores_first
        keeps_values = keeps_values and not operator.out_names and tag.grade != ABSENT
        grade = INVENTED if keeps_values else values.invent(tensor, operator.name, args)
        record_write(tensor, tag, grade, hash((fingerprint, position)) if position else fingerprint)
    if operator.returns_written:
        return None if not operator.returns else written[0] if operator.returns == 1 else written

    def allocate(layout: Any) -> Any:
        if not isinstance(layout, Layout):
            return layout
        tensor = reserve(layout.shape, layout.stride, layout.dtype, layout.nbytes)
        tag_new(tensor, pool, values.invent(tensor, operator.name, args))
        return tensor

    assert results
    if isinstance(results.structure, Layout):
        return allocate(results.structure)
    return tree_map(allocate, results.structure)


def resize(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tag = tag_of(args[0])
    output = func(*args, **kwargs)
    if tag.pool is not NOWHERE:
        tag.resize(output.untyped_storage().nbytes())
        if values.too_large(output.numel(), output.dtype):
            tag.grade = ABSENT
    return output


def not_computed(outputs: Iterable[Any], inputs: Iterable[Any] = ()) -> None:
    """Note that a kernel which the rehearsal skips has written `outputs`, reading `inputs`."""
    with unobserved():
        read = [local_part(tensor) for tensor in tensors_in(inputs, [])]
        tags = [tag_of(tensor) for tensor in read]
        fingerprint = hash(tuple(map(fingerprint_of, read, tags)))
        sources = 0
        for tag in tags:
            sources |= tag.sources | tag.bit
        for position, tensor in enumerate(map(local_part, tensors_in(outputs, []))):
            tag = tag_of(tensor)
            if tag.pool is not NOWHERE:
                grade = values.invent(tensor.detach())
                record_write(tensor, tag, grade, hash((fingerprint, position)))
                tag.sources = 0 if tag.bit else sources
