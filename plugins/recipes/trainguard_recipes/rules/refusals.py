"""Findings that the rules of several tools have in common."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from trainguard.api import Finding, Setting, Settings, counted, either, error, nearest_divisors


def is_set(setting: Setting[Any]) -> bool:
    """Return whether the user certainly gave the setting a value other than off."""
    return setting.given and setting.known and bool(setting.raw)


def exclusive(tool: str, settings: Settings, pairs: Iterable[tuple[str, str]]) -> Iterator[Finding]:
    """Report each pair of keys that the tool refuses together."""
    for one, other in ((settings.setting(a), settings.setting(b)) for a, b in pairs):
        if is_set(one) and is_set(other):
            message = (
                f"{tool} refuses {_brief(one)} together with {_brief(other)}, so the job stops."
            )
            yield error(message, f"Remove {one.name} or {other.name}.", other)


def missing(tool: str, settings: Settings, *keys: str) -> Iterator[Finding]:
    """Report that none of these keys has a value."""
    options = [settings.setting(key) for key in keys]
    if all(each.raw in (None, "", []) for each in options):
        names = either(each.name for each in options)
        message = f"{tool} needs {names}, which is not set, so the job stops."
        yield error(message, f"Set {names}.", options[0])


def indivisible(tool: str, groups: Setting[Any], count: int, factors: str) -> Finding | None:
    """Report that `count` completions, the product of `factors`, do not form whole groups."""
    if count % groups.value == 0:
        return None
    sizes = [size for size in nearest_divisors(groups.value, count) if size > 1]
    fix = f"Change the batch so that it is a multiple of {groups.value}"
    fix += f", or set {groups.name} to {either(sizes)}." if sizes else "."
    message = (
        f"{factors} gives {counted(count, 'completion')}, which is not a multiple of "
        f"{groups.describe()}, so {tool} stops with a ValueError."
    )
    return error(message, fix, groups)


def _brief(setting: Setting[Any]) -> str:
    return setting.name if isinstance(setting.raw, dict | list) else str(setting)
