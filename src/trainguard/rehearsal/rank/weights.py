"""Follows the trainable parameters: which are updated, and what their fingerprints are."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from trainguard.rehearsal.protocol import ParameterHistory
from trainguard.rehearsal.rank import progress, values
from trainguard.rehearsal.rank.frames import user_place
from trainguard.rehearsal.rank.memory import NOWHERE
from trainguard.rehearsal.rank.state import rank
from trainguard.rehearsal.rank.storages import fingerprint_of, local_part, tag_of, unobserved


class Watched:
    """One trainable parameter."""

    def __init__(self, parameter: torch.Tensor, name: str, position: int) -> None:
        self.parameter = weakref.ref(parameter)
        # A small program may average its weights last of all, just before it drops the model.
        # It is kept only once it has been trained, since sharding replaces the first parameters.
        self.kept: torch.Tensor | None = None
        self.history = ParameterHistory(name, tuple(parameter.shape))
        self.bit = 2 << position
        # The outermost module that it was first seen in, and the module that owns it.
        self.model = 0
        self.owner: weakref.ref[torch.nn.Module] | None = None
        self.had_gradient = False
        self.had_gradient_at_step = False
        self.gradients_were_zero = True
        self.was_written = False
        # True if the program has said that each rank has its own values.
        self.is_local = type(parameter).__name__ == "DTensor"
        self._state: Hashable = None

    @property
    def is_empty(self) -> bool:
        """Under FSDP, a small parameter lies wholly on a few ranks."""
        parameter = self.parameter()
        return 0 in (self.history.shape if parameter is None else local_part(parameter).shape)

    def check_written(self, parameter: torch.Tensor) -> bool:
        """Return whether the parameter has been written or replaced since the last call."""
        tag = tag_of(local_part(parameter))
        tag.bit |= self.bit
        state, self._state = self._state, (weakref.ref(tag), tag.version)
        changed = state is not None and state != self._state
        self.was_written |= changed
        return changed


class Weights:
    def __init__(self) -> None:
        self.watched: dict[int, Watched] = {}
        self.all: list[Watched] = []
        self.has_optimizer = False
        self.backward_calls_at_step = 0


weights = Weights()


def watch(parameter: torch.Tensor, name: str = "") -> Watched:
    known = weights.watched.get(id(parameter))
    if known is None or known.parameter() is not parameter:
        known = Watched(parameter, name, len(weights.all))
        weights.watched[id(parameter)] = known
        weights.all.append(known)
        with unobserved():
            tag_of(local_part(parameter)).bit |= known.bit
    known.history.name = known.history.name or name
    return known


def watch_module(model: torch.nn.Module) -> None:
    for prefix, module in model.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.requires_grad:
                if torch.nn.parameter.is_lazy(parameter):
                    continue
                known = watch(parameter, f"{prefix}.{name}".lstrip(".").removeprefix("module."))
                known.model = known.model or id(model)
                known.owner = known.owner or weakref.ref(module)


def alive() -> Iterable[tuple[Watched, torch.Tensor]]:
    for known in weights.all:
        if (parameter := known.parameter()) is not None:
            yield known, parameter


def fingerprint(tensor: torch.Tensor) -> Hashable:
    """Return a fingerprint, together with whether it is one of true values."""
    tensor = local_part(tensor)
    tag = tag_of(tensor)
    return None if tag.pool is NOWHERE else (not tag.grade, fingerprint_of(tensor, tag))


def before_backward() -> None:
    """Note the state that the first update will start from."""
    with unobserved():
        for known, parameter in alive():
            if not known.history.after_step and not known.history.before_next_step:
                known.check_written(parameter)
                known.history.before_next_step[rank.steps] = fingerprint(parameter)


def after_backward() -> None:
    for known, parameter in alive():
        known.had_gradient = known.had_gradient or parameter.grad is not None


def before_step() -> None:
    with unobserved():
        for known, parameter in alive():
            if parameter.grad is not None:
                known.had_gradient = known.had_gradient_at_step = True
                known.history.gradients[rank.steps] = fingerprint(parameter.grad)
                if known.gradients_were_zero:
                    known.gradients_were_zero = _is_zero(local_part(parameter.grad))


def _is_zero(gradient: torch.Tensor) -> bool:
    tag = tag_of(gradient)
    return tag.pool is not NOWHERE and not tag.grade and not gradient.any()


def after_step() -> None:
    weights.backward_calls_at_step = rank.backward_calls
    rank.report.step_place = user_place()
    with unobserved():
        for known, parameter in alive():
            known.check_written(parameter)
            known.kept = None if values.is_full_size() else parameter
            history = known.history
            history.after_step[rank.steps] = fingerprint(parameter)
            history.before_next_step[rank.steps] = history.after_step[rank.steps]


def take_snapshot() -> None:
    """Note what has happened since the last step. The program may have averaged the weights."""
    if rank.steps and rank.step_began is None:
        with unobserved():
            for known, parameter in alive():
                if known.check_written(parameter):
                    known.history.before_next_step[rank.steps] = fingerprint(parameter)


def notice_manual_step() -> None:
    """Count a step if the program, which has no optimizer, has changed its parameters itself."""
    if weights.has_optimizer or rank.backward_calls == weights.backward_calls_at_step:
        return
    with unobserved():
        changes = [known.check_written(parameter) for known, parameter in alive()]
    if any(changes):
        rank.steps += 1
        rank.optimizer_calls += 1
        after_step()
        progress.enter_phase("training")


def declare_replicas(parameters: Iterable[Any], members: tuple[int, ...]) -> None:
    for parameter in parameters:
        if parameter.requires_grad:
            watch(parameter).history.group = members
