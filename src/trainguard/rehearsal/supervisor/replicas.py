"""Compares the ranks' parameters, to find replicas that drift apart."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from dataclasses import replace

from trainguard.rehearsal.protocol import ParameterHistory, Report
from trainguard.rehearsal.result import Fault

_Pair = tuple[ParameterHistory, ParameterHistory]


def find_drift(first: Report, second: Report, can_run_longer: bool) -> Fault | None:
    pairs = [pair for pair in _pairs(first, second) if _are_comparable(*pair)]
    drifted = [pair for pair in pairs if _drifts(*pair)]
    traits = first.traits | second.traits
    # A program that averages its weights now and then may not have come to that yet.
    hint = "communicates" if can_run_longer else "averages_parameters"
    may_average = bool(first.departures.loop_cut and traits & {hint, "averages_parameters"})
    ranks = (first.rank, second.rank)

    def fault(found: list[_Pair], cause: str, certain: bool) -> Fault:
        names = [mine.name for mine, _ in found if mine.name] or ["a parameter"]
        more = f" and {len(found) - 1} more" if len(found) > 1 else ""
        message = (
            f"After the optimizer's steps, ranks {ranks[0]} and {ranks[1]} hold different values "
            f"of {names[0]}{more}, so each rank trains a model of its own. {cause}"
        )
        place = first.forward_place if first.forward_place.file else first.step_place
        return Fault("replicas-drift", message, place, ranks, certain)

    if declared := [pair for pair in drifted if second.rank in (pair[0].group or ())]:
        if all(mine.missed_by_wrapper for mine, _ in declared):
            cause = "They became trainable after the model was wrapped, so DDP ignores them."
            return fault(declared, cause, "exchanges_tensors" not in traits)
        if not any(_start_equal(*pair) for pair in declared):
            return fault(declared, "They were already different before the first step.", True)
        bypassed = "wrapper_called" not in traits
        skips_averaging = bypassed or "no_sync" in traits
        on_purpose = "local_updates" in traits or (
            skips_averaging and (may_average or "exchanges_tensors" in traits)
        )
        cause = "The gradients that the optimizer uses are not the averaged ones."
        if bypassed:
            cause = "The forward pass does not go through the DDP wrapper, so nothing is averaged."
        elif _learning_rates_differ(first, second):
            cause = "Their learning rates differ. Step the scheduler in the same way on every rank."
            return replace(fault(declared, cause, not on_purpose), place=first.step_place)
        return fault(declared, cause, not on_purpose)

    if "sharded" in traits:
        return None
    plain = [pair for pair in pairs if not pair[0].group]
    drifted = [pair for pair in drifted if not pair[0].group]
    averaged = [pair for pair in drifted if _gradients_are_equal(*pair)]
    if len(averaged) > 1 and len(averaged) >= 0.8 * len(plain):
        cause = "The gradients are averaged, but the ranks start or update differently."
        return fault(averaged, cause, True)
    each_saves = {save.path for save in second.saves} - {save.path for save in first.saves}
    if not drifted or each_saves or "exchanges_tensors" in traits:
        return None  # They may be the shards of one model, or models that are meant to differ.
    beside_wrapped = len(plain) < len(pairs)
    looks_parallel = beside_wrapped or "distributed_sampler" in traits
    cause = "No DDP wrapper holds these parameters, and nothing else averages their gradients."
    if all(_start_equal(*pair) for pair in drifted):
        if looks_parallel or first.saves:
            return fault(drifted, cause, looks_parallel and not may_average)
    elif looks_parallel and any(mine.name for mine, _ in drifted):
        return fault(drifted, cause, bool(first.saves) and not beside_wrapped and not may_average)
    return None


def _learning_rates_differ(first: Report, second: Report) -> bool:
    theirs = second.learning_rates
    return any(theirs.get(step, rates) != rates for step, rates in first.learning_rates.items())


def _pairs(first: Report, second: Report) -> list[_Pair]:
    theirs: dict[Hashable, collections.deque[ParameterHistory]] = {}
    for history in second.parameters:
        theirs.setdefault((history.name, history.shape), collections.deque()).append(history)
    return [
        (history, theirs[history.name, history.shape].popleft())
        for history in first.parameters
        if theirs.get((history.name, history.shape))
    ]


def _common_steps(mine: ParameterHistory, theirs: ParameterHistory) -> list[int]:
    return sorted(mine.after_step.keys() & theirs.after_step.keys())


def _are_comparable(mine: ParameterHistory, theirs: ParameterHistory) -> bool:
    """True values on one rank cannot be compared with a fingerprint of their origin on another."""
    seen = [
        (mine.after_step[step], theirs.after_step[step]) for step in _common_steps(mine, theirs)
    ]
    return bool(seen) and all(
        isinstance(one, tuple) and isinstance(other, tuple) and one[0] == other[0]
        for one, other in seen
    )


def _drifts(mine: ParameterHistory, theirs: ParameterHistory) -> bool:
    """Whether the copies became different, and never became equal again."""
    apart = False
    for step in _common_steps(mine, theirs):
        differs = mine.after_step[step] != theirs.after_step[step]
        if (apart and not differs) or (
            differs and mine.before_next_step[step] == theirs.before_next_step[step]
        ):
            return False
        apart = differs
    return apart


def _start_equal(mine: ParameterHistory, theirs: ParameterHistory) -> bool:
    return next(iter(mine.before_next_step.values())) == next(
        iter(theirs.before_next_step.values())
    )


def _gradients_are_equal(mine: ParameterHistory, theirs: ParameterHistory) -> bool:
    return bool(mine.gradients) and mine.gradients == theirs.gradients
