"""Observes the program's forward passes, backward passes and optimizer steps."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from trainguard.rehearsal.protocol import Batch
from trainguard.rehearsal.rank import loaders, progress, weights
from trainguard.rehearsal.rank.devices import pool_of
from trainguard.rehearsal.rank.ending import end_process
from trainguard.rehearsal.rank.frames import user_place
from trainguard.rehearsal.rank.loops import Loop
from trainguard.rehearsal.rank.patching import wrap
from trainguard.rehearsal.rank.state import rank, thread
from trainguard.rehearsal.rank.storages import (
    FROM_DATASET,
    fingerprint_of,
    local_part,
    tag_of,
    tensors_in,
    unobserved,
)
from trainguard.rehearsal.rank.updates import updates

# A library's loop cannot be shortened, so the process is ended when no loop has asked for so long.
_STEPS_WITHOUT_A_LOOP = 3


class _Training:
    def __init__(self) -> None:
        # The modules whose inputs should differ between data-parallel ranks.
        self.data_parallel: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        # For each outermost module, the step at which its parameters were last listed.
        self.listed: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()
        # The optimizers that have had their part in the present step.
        self.stepped: set[int] = set()
        self.inputs: list[int] = []
        self.losses: list[int] = []
        self.from_dataset = False
        self.random = False
        self.drawn = False
        self.random_calls = 0
        self.library_loop: Loop | None = None
        self.library_questions = 0


_training = _Training()


def declare_data_parallel(module: torch.nn.Module, position: tuple[int, ...], size: int) -> None:
    if size > 1:
        _training.data_parallel.update(module.modules())
        rank.report.data_position = position
    progress.enter_phase("setup")


def _input_tensors(values: Iterable[Any], found: list[torch.Tensor]) -> list[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(local_part(value))
        elif isinstance(value, (Mapping, list, tuple)):
            _input_tensors(value.values() if isinstance(value, Mapping) else value, found)
    return found


def _before_outermost_call(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    weights.notice_manual_step()
    if not (module._modules or module._parameters):
        return  # A loss function or a transform is no model.
    rank.forward_calls += 1
    rank.activity += 1
    rank.last_module = id(module)
    with contextlib.suppress(TypeError):  # A module that defines __eq__ cannot be a key.
        if torch.is_grad_enabled():
            if _training.listed.get(module) != rank.steps:
                _training.listed[module] = rank.steps
                weights.watch_module(module)
            if module in _training.data_parallel or not _training.data_parallel:
                rank.report.forward_place = user_place()
            if module in _training.data_parallel:
                _note_inputs(_input_tensors((args, kwargs), []))
        elif _is_evaluated(module):
            progress.enter_phase("evaluation")
            loaders.note_evaluation()


def _is_evaluated(module: torch.nn.Module) -> bool:
    """Tell the trained model from a teacher or a reference model, which no optimizer holds."""
    if module in _training.data_parallel or module in _training.listed:
        return True
    known = (weights.weights.watched.get(id(parameter)) for parameter in module.parameters())
    return any(each and each.was_written for each in known)


def _note_inputs(tensors: list[torch.Tensor]) -> None:
    loaders.note_training()
    _training.drawn |= rank.random_calls != _training.random_calls
    with unobserved():
        for tensor in tensors:
            tag = tag_of(tensor)
            _training.inputs.append(fingerprint_of(tensor, tag))
            is_slice = tensor.numel() > 1 and tag.holds_dataset_of(tensor.nbytes)
            _training.from_dataset |= is_slice or bool(tag.sources & FROM_DATASET)


def _observe_modules() -> None:
    original = torch.nn.Module._call_impl

    def _call_impl(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        depth, random_calls = thread.module_depth, rank.random_calls
        if not depth and torch._C._current_graph_task_id() == -1:
            _before_outermost_call(self, args, kwargs)
        thread.module_depth = depth + 1
        try:
            return original(self, *args, **kwargs)
        finally:
            thread.module_depth = depth
            _training.random |= rank.random_calls != random_calls

    torch.nn.Module._call_impl = _call_impl


class _AutogradEngine:
    """Every backward pass goes through this object, however the program starts it."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        roots = tensors_in([args[0] if args else kwargs["tensors"]], [])
        if torch._C._current_graph_task_id() == -1:
            _before_backward(roots)
        before = thread.requested, thread.implied
        thread.requested = None
        thread.implied = next((pool for pool in map(pool_of, roots) if pool.is_gpu), before[1])
        try:
            return self._engine.run_backward(*args, **kwargs)
        finally:
            thread.requested, thread.implied = before
            if torch._C._current_graph_task_id() == -1:
                weights.after_backward()


def _before_backward(roots: list[torch.Tensor]) -> None:
    weights.notice_manual_step()
    weights.take_snapshot()
    weights.before_backward()
    rank.backward_calls += 1
    rank.activity += 1
    updates.backward_place = user_place()
    progress.enter_phase("training")
    with unobserved():
        for root in map(local_part, roots):
            tag = tag_of(root)
            updates.loss_sources |= tag.sources
            _training.losses.append(fingerprint_of(root, tag))


@contextlib.contextmanager
def optimizer_step(identity: object = None) -> Iterator[None]:
    """Count what happens inside as one step. Optimizers that take turns share a step."""
    if rank.step_began is not None:
        yield
        return
    begins_step = not _training.stepped or id(identity) in _training.stepped
    # An optimizer for each parameter, stepping during the backward pass, must stay cheap.
    observed = begins_step or len(_training.stepped) < 8
    if observed:
        weights.before_backward()
        weights.before_step()
    rank.step_began = rank.operators
    try:
        yield
    finally:
        rank.step_began = None
    if begins_step:
        _training.stepped.clear()
        _finish_batch()
        rank.steps += 1
    _training.stepped.add(id(identity))
    rank.optimizer_calls += 1
    rank.activity += 1
    if observed:
        weights.after_step()
    progress.enter_phase("training")
    if begins_step:
        _end_library_loop()


def _finish_batch() -> None:
    if _training.inputs:
        inputs, loss = hash(tuple(_training.inputs)), hash(tuple(_training.losses))
        batch = Batch(inputs, loss, _training.from_dataset, _training.drawn, _training.random)
        rank.report.batches.append(batch)
    _training.inputs, _training.losses = [], []
    _training.from_dataset = _training.drawn = _training.random = False
    _training.random_calls = rank.random_calls


def _end_library_loop() -> None:
    if not rank.channel or rank.whole_epochs:
        return
    if _training.library_loop is None or _training.library_questions != Loop.training_questions:
        if rank.steps - Loop.last_asked_step < max(rank.job.steps or 0, _STEPS_WITHOUT_A_LOOP):
            return
        _training.library_loop = Loop()
    if not _training.library_loop.goes_on(None, counts_steps=True):
        end_process(None)
    _training.library_questions = Loop.training_questions


def _note_learning_rates(optimizer: Any) -> None:
    if rank.steps not in rank.report.learning_rates:
        rates = (group.get("lr") for group in optimizer.param_groups)
        known = [float(rate) for rate in rates if isinstance(rate, (int, float))]
        rank.report.learning_rates[rank.steps] = known


def _observe_optimizers() -> None:
    optimizer_class = torch.optim.Optimizer

    @wrap(optimizer_class, "__init__")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        weights.weights.has_optimizer = True
        if rank.step_began is None:
            _training.stepped.clear()
        updates.record_of(self).look_at(self)
        progress.enter_phase("setup")

    hook_step = optimizer_class.profile_hook_step

    def profile_hook_step(step: Any) -> Any:
        owner = type("Owner", (), {"step": staticmethod(hook_step(step))})

        @wrap(owner, "step")
        def observed_step(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
            record = updates.record_of(self)
            record.steps += 1
            record.look_at(self)
            _note_learning_rates(self)
            with optimizer_step(self):
                return original(self, *args, **kwargs)

        return observed_step

    optimizer_class.profile_hook_step = staticmethod(profile_hook_step)


def install() -> None:
    _observe_modules()
    _observe_optimizers()
    variable = torch.autograd.Variable
    variable._execution_engine = _AutogradEngine(variable._execution_engine)
