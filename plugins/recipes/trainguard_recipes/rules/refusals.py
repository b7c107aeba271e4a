"""Findings that the rules of several tools have in common."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from trainguard.api import Finding, Setting, Settings, either, error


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


def _brief(setting: Setting[Any]) -> str:
    return setting.name if isinstance(setting.raw, dict | list) else str(setting)
