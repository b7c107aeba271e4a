"""Finds trainable parameters that the program never updates."""

from __future__ import annotations

import weakref
from typing import Any

from trainguard.rehearsal.rank import weights
from trainguard.rehearsal.rank.frames import user_place
from trainguard.rehearsal.rank.state import rank
from trainguard.rehearsal.rank.weights import Watched
from trainguard.rehearsal.result import Fault, Place


class OptimizerRecord:
    """What one torch optimizer was given and has done."""

    def __init__(self) -> None:
        self.place = user_place()
        self.parameters: dict[int, Watched] = {}
        self.steps = 0
        self.had_learning_rate = False

    def look_at(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            self.had_learning_rate |= bool(self.steps) and _is_positive(group.get("lr", 1))
            for parameter in group["params"]:
                known = weights.watch(parameter)
                self.parameters[id(known)] = known


def _is_positive(rate: Any) -> bool:
    return not isinstance(rate, (int, float)) or rate > 0


class Updates:
    def __init__(self) -> None:
        self.by_optimizer: weakref.WeakKeyDictionary[Any, OptimizerRecord] = (
            weakref.WeakKeyDictionary()
        )
        self.optimizers: list[OptimizerRecord] = []
        # The bits of the parameters that any loss was computed from.
        self.loss_sources = 0
        # True if a framework updates the parameters from copies of its own.
        self.by_framework = False
        self.backward_place = Place()

    def record_of(self, optimizer: Any) -> OptimizerRecord:
        if optimizer not in self.by_optimizer:
            self.by_optimizer[optimizer] = OptimizerRecord()
            self.optimizers.append(self.by_optimizer[optimizer])
        return self.by_optimizer[optimizer]


updates = Updates()


def _names(parameters: list[Watched]) -> str:
    names = [
        known.history.name or f"a tensor of shape {known.history.shape}" for known in parameters
    ]
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def _fault(message: str, place: Place, certain: bool = True) -> Fault:
    return Fault("never-updated", message, place, certain=certain)


def find_faults() -> list[Fault]:
    """Judge a program that has ended without an exception."""
    if not rank.backward_calls or updates.by_framework or "loss_scaling" in rank.report.traits:
        return [] if updates.by_framework or not rank.steps else _left_out()
    if not rank.steps:
        if not updates.optimizers or rank.report.departures.loop_cut:
            return []
        message = (
            f"The program made {rank.backward_calls} backward passes and ended without an "
            "optimizer step, so no parameter was updated."
        )
        return [_fault(message, updates.backward_place)]
    return _idle_optimizers() or _left_out()


def _idle_optimizers() -> list[Fault]:
    faults = []
    for record in updates.optimizers:
        held = [known for known in record.parameters.values() if not known.is_empty]
        if record.steps < 2 or not held:
            continue
        depends_on_data = False
        if not any(known.was_written or known.had_gradient_at_step for known in held):
            cause = (
                "none of its parameters has a gradient when it steps. The gradients are cleared "
                "too early, or it holds other tensors than the ones that the model uses"
            )
        elif not record.had_learning_rate and not rank.report.departures.loop_cut:
            cause = "its learning rate is always 0"
        elif record.had_learning_rate and all(map(_kept_exact_values, held)):
            cause = "its steps leave every value as it was"
            # Later batches may give a gradient, as when rewards begin to differ.
            if depends_on_data := all(known.gradients_were_zero for known in held):
                cause = f"all its gradients were zero in {record.steps} steps"
        else:
            continue
        # Where some other optimizer does train, this one may be waiting for a later stage.
        alone = all(other is record or not other.steps for other in updates.optimizers)
        message = f"This optimizer never updates {_names(held)}, because {cause}."
        certain = not depends_on_data and (alone or not rank.report.departures.loop_cut)
        faults.append(_fault(message, record.place, certain))
    return faults


def _kept_exact_values(known: Watched) -> bool:
    seen = {*known.history.after_step.values(), *known.history.before_next_step.values()}
    return len(seen) == 1 and all(isinstance(each, tuple) and each[0] for each in seen)


def _left_out() -> list[Fault]:
    """Find the parameters that stay as they are, in a model whose other parameters are trained."""
    trained_models = {known.model for known in weights.weights.all if known.was_written}
    holders = {key: record for record in updates.optimizers for key in record.parameters}
    stepping = next((record for record in updates.optimizers if record.steps), None)
    if stepping is None:
        return []
    omitted: list[Watched] = []
    unstepped: list[Watched] = []
    detached: list[Watched] = []
    unused: list[Watched] = []
    for known in weights.weights.all:
        parameter, owner = known.parameter(), known.owner() if known.owner else None
        if known.was_written or not known.history.after_step:
            continue
        if known.is_empty or (parameter is not None and not parameter.requires_grad):
            continue
        holder = holders.get(id(known))
        if holder is None:
            frozen_by_mode = owner is not None and not owner.training
            if known.had_gradient and known.model in trained_models and not frozen_by_mode:
                omitted.append(known)
        elif known.had_gradient:
            if not holder.steps:
                unstepped.append(known)
        elif holder.steps and known.model:
            (detached if updates.loss_sources & known.bit else unused).append(known)

    cut = bool(rank.report.departures.loop_cut)
    faults = []
    if omitted:
        message = (
            f"These trainable parameters receive gradients but are in no optimizer, so they never "
            f"update: {_names(omitted)}."
        )
        later = cut and "adds_parameters" in rank.report.traits
        faults.append(_fault(message, stepping.place, not later))
    if unstepped:
        message = (
            f"This optimizer never steps, so these parameters never update: {_names(unstepped)}."
        )
        faults.append(_fault(message, holders[id(unstepped[0])].place, not cut))
    if detached:
        message = (
            "The loss depends on these trainable parameters, but no gradient reaches them, so they "
            f"never update: {_names(detached)}. Their results are detached from the graph."
        )
        faults.append(_fault(message, rank.report.forward_place))
    if unused and not cut and "finds_unused_parameters" not in rank.report.traits:
        message = f"These trainable parameters never received a gradient: {_names(unused)}."
        faults.append(_fault(message, holders[id(unused[0])].place, certain=False))
    return faults
