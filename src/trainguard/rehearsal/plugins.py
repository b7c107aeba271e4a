"""Collects the plugins' stand-ins for a Job."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection

from trainguard.engine.registry import load_registry


def stand_ins(disabled: Collection[str] = ()) -> tuple[tuple[tuple[str, str], ...], dict[str, str]]:
    """Return the values of `Job.stand_ins` and `Job.packages`."""
    answers = load_registry(frozenset(disabled)).hook.trainguard_stand_ins()
    pairs = tuple(pair for answer in answers for pair in answer.items())
    packages = {}
    for name in {target.partition(":")[0].partition(".")[0] for _, target in pairs}:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            packages[name] = spec.origin
    return pairs, packages
