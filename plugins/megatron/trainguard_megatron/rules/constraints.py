"""Findings for one setting that needs or excludes another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainguard.api import Finding, Setting, either, error
from trainguard_megatron.args import spelt


def is_set(setting: Setting[Any]) -> bool:
    """A path need not be known in order to count."""
    return (setting.given and not setting.known) or bool(setting.value)


def needs(asked: Setting[Any], other: Setting[Any], *allowed: Any) -> Iterator[Finding]:
    """`other` must hold one of `allowed`, of which the first is offered, or else any value."""
    if (other.value in allowed) if allowed else is_set(other):
        return
    if allowed:
        wanted = f"{spelt(other, either(allowed))}, not {other}"
        fix = f"Set {spelt(other, allowed[0])}"
    else:
        wanted = spelt(other, True).replace("--no-", "--") if other.raw is False else other.name
        fix = f"Add {wanted}"
    message = f"{asked} needs {wanted}, so Megatron refuses to start."
    yield error(message, f"{fix}, or drop {asked}.", asked)


def excludes(asked: Setting[Any], *others: Setting[Any]) -> Iterator[Finding]:
    """None of `others` may be set."""
    if names := " and ".join(str(each) for each in others if is_set(each)):
        message = f"{asked} does not work with {names}, so Megatron refuses to start."
        yield error(message, f"Drop {names}, or {asked}.", asked)
