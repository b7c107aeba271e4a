"""Gives a tool's settings to the Trainer's rules and to the estimates."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from trainguard.api import Launch, Setting, Settings, derive
from trainguard_recipes.readers.arguments import Arguments
from trainguard_transformers.sections import RECIPE, TRANSFORMERS_RELEASES, ModelOptions, Recipe

# Without one of these, a tool pads a batch only to its longest sample.
_FILLS_SEQ_LEN = ("packing", "neat_packing", "sample_packing", "pad_to_sequence_len")


def hand_over(
    launch: Launch,
    arguments: Arguments,
    trainer: Mapping[str, Setting[Any]],
    model: Mapping[str, Setting[Any]],
) -> None:
    settings = arguments.settings
    if switches := [settings[key] for key in _FILLS_SEQ_LEN if key in settings]:
        fills = any(each.raw is True for each in switches) or settings.setting("stage").raw == "pt"
        model = {**model, "fills_seq_len": switches[0].holding(fills)}
    launch[RECIPE] = Recipe(
        arguments.title,
        Settings(trainer, settings.origin, settings.gap),
        ModelOptions(model, settings.origin, settings.gap),
    )


def trainer_fields(arguments: Arguments) -> dict[str, Setting[Any]]:
    """Return the settings of a tool that uses the Trainer's own names."""
    fields = TRANSFORMERS_RELEASES.of(arguments.launch).entries
    return {key: each for key, each in arguments.settings.entries.items() if f"--{key}" in fields}


def first_of(settings: Settings, *keys: str) -> Setting[Any]:
    """Return the setting under whichever name the user gave, or else the first that exists."""
    found = [settings[key] for key in keys if key in settings]
    given = [each for each in found if each.given]
    return (given or found or [settings.setting(keys[0])])[0]


def implied_by(source: Setting[Any], compute: Callable[[], Any]) -> Setting[Any]:
    """Return a computed value under the name and the line of the setting that decides it."""
    return source.holding(derive(source.name, compute).raw)


def module_names(value: object) -> list[str] | None:
    """Return LoRA's targets as a list."""
    if not value:
        return None
    names = value if isinstance(value, list) else re.split(r"\s*,\s*", str(value).strip())
    return ["all-linear" if name == "all" else str(name) for name in names]


def quantization_bits(settings: Settings) -> Setting[Any]:
    """For a tool that has load_in_4bit and load_in_8bit."""
    four, eight = settings.setting("load_in_4bit"), settings.setting("load_in_8bit")
    source = eight if eight.is_known_true() else four
    return implied_by(source, lambda: 4 if four.value else 8 if eight.value else None)
