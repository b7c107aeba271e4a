"""Findings and phrases that several readers and rules need."""

from __future__ import annotations

from typing import Any

from trainguard.api import Finding, Launch, Rule, Setting, ValueType, error, invalid, warning


def refusal(launch: Launch, message: str, fix: str, at: Setting[Any]) -> Finding:
    """Return an error, or a warning for a config file alone, whose values a flag may replace."""
    if launch.is_lone_config:
        return warning(f"{message} This is harmless only if a flag replaces the value.", fix, at)
    return error(message, fix, at)


def converted(
    launch: Launch, fault: Rule, setting: Setting[Any], expected: ValueType
) -> Setting[Any]:
    """Return the typed setting. A value that is refused is reported, and unknown from then on."""
    typed = expected.convert(setting)
    if typed is None:
        message, fix = expected.refusal(setting)
        launch.report(fault, refusal(launch, f"{message} Every worker fails.", fix, setting))
    return typed or invalid(setting)


def mode_choice(setting: Setting[Any]) -> str:
    """Return what chose a distributed mode: `--use_fsdp`, or `distributed_type=FSDP`."""
    return setting.name if setting.name.startswith("-") else str(setting)
