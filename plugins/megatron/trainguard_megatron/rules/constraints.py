"""Findings for one setting that requires or excludes another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainguard.api import Finding, Setting, either, error, listed

STOPS = "Megatron stops before training starts."


def is_set(setting: Setting[Any]) -> bool:
    """A path counts as set even if its value is not known."""
    return (setting.given and not setting.known) or bool(setting.value)


def requires(asked: Setting[Any], other: Setting[Any], *allowed: Any) -> Iterator[Finding]:
    """`other` must hold one of `allowed`, and the fix offers the first. With none, any value."""
    if (other.value in allowed) if allowed else is_set(other):
        return
    if allowed:
        wanted = f"{other.holding(either(allowed))}, but the job has {other}"
        fix = f"Set {other.holding(allowed[0])}"
    else:
        switch = str(other.holding(True)).replace("--no-", "--")
        wanted = switch if other.raw is False else other.name
        fix = f"Add {wanted}"
    yield error(f"{asked} needs {wanted}. {STOPS}", f"{fix}, or remove {asked}.", asked)


def excludes(asked: Setting[Any], *others: Setting[Any]) -> Iterator[Finding]:
    """None of `others` may be set."""
    if names := listed(each for each in others if is_set(each)):
        message = f"{asked} cannot be used with {names}. {STOPS}"
        yield error(message, f"Remove {names}, or remove {asked}.", asked)
