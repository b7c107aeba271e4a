"""What becomes of a value in a recipe file. Each tool converts in one of these ways."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from trainguard.api import (
    INTEGER,
    Facts,
    Finding,
    Setting,
    ValueType,
    boolean,
    error,
    invalid,
    value_type,
    warning,
)
from trainguard_recipes.readers.schema import Schema

Converted = tuple[Setting[Any], Finding | None]
Conversion = Callable[[str, Setting[Any], Schema], Converted]

# Choices in a file are not tested by the parser. These are tested by the code that uses them.
_TESTED_CHOICES = (
    "eval_strategy",
    "save_strategy",
    "logging_strategy",
    "hub_strategy",
    "lr_scheduler_type",
    "optim",
    "stage",
    "finetuning_type",
)
# Every training run computes with these.
_ALWAYS_USED = (
    "learning_rate",
    "weight_decay",
    "adam_epsilon",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "max_steps",
)
_OMEGACONF_FLOAT = r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+"
_PYDANTIC = {
    "int": INTEGER._replace(parse=lambda value: _whole(float(value)), wanted="a whole number"),
    "bool": boolean("on", "off"),
}


def as_argparse_default(key: str, setting: Setting[Any], schema: Schema) -> Converted:
    """TrlParser makes the values defaults, and argparse converts a default only if it is text."""
    facts = schema.facts[key]
    if key in _TESTED_CHOICES and "choices" in facts:
        return _chosen(setting, facts, schema)
    if not isinstance(setting.raw, str) or "type" not in facts:
        return setting, None
    if setting.raw.lower() in ("none", "null"):
        return setting.holding(None), None
    return _converted(setting, value_type({"type": facts["type"]}))


def unconverted(key: str, setting: Setting[Any], schema: Schema) -> Converted:
    """HfArgumentParser's `parse_dict` gives the dataclass each value as the loader made it."""
    facts = schema.facts[key]
    if key in _TESTED_CHOICES and "choices" in facts:
        return _chosen(setting, facts, schema)
    if not isinstance(setting.raw, str) or "type" not in facts:
        return setting, None
    meant, fault = _converted(setting, value_type({"type": facts["type"]}))
    if meant.raw is True:
        return meant, None
    fix = fault.fix if fault else f"Write {setting.written_as(_in_yaml(meant.raw))}."
    message = f"{setting} is read as text, and nothing converts it"
    if facts["type"] == "bool":
        return setting.holding(bool(setting.raw)), warning(
            f"{message}, so it counts as true.", fix, setting
        )
    if re.fullmatch(_OMEGACONF_FLOAT, setting.raw):
        fix += " YAML needs a decimal point and a sign in the exponent, and no quotes."
    if key in _ALWAYS_USED:
        message += " to a number, so training fails with a TypeError."
        return invalid(setting), error(message, fix, setting)
    message += " to a number, so the job fails if it uses this value."
    return invalid(setting), warning(message, fix, setting)


def after_omegaconf(key: str, setting: Setting[Any], schema: Schema) -> Converted:
    """As `unconverted`, but OmegaConf's loader also reads 1e-4 as a number."""
    is_number = isinstance(setting.raw, str) and re.fullmatch(_OMEGACONF_FLOAT, setting.raw)
    return unconverted(key, setting.convert(float) if is_number else setting, schema)


def by_pydantic(key: str, setting: Setting[Any], schema: Schema) -> Converted:
    """pydantic converts text to a number or a boolean, and refuses what it cannot convert."""
    facts = schema.facts[key]
    if "choices" in facts:
        return _chosen(setting, facts, schema)
    if key == "learning_rate":
        return _converted(setting, value_type({"type": "float"}))
    if key in ("eval_strategy", "save_strategy") and setting.raw is False:
        return _converted(setting, value_type({"choices": ["no", "steps", "epoch"]}))
    if "type" not in facts or schema.release.untested:
        return setting, None
    return _converted(setting, _PYDANTIC.get(facts["type"]) or value_type(facts))


def _chosen(setting: Setting[Any], facts: Facts, schema: Schema) -> Converted:
    converted, fault = _converted(setting, value_type(facts))
    # A release that is not known may have more choices, but false is never one of them.
    certain = setting.raw is False or schema.release.version is not None
    return converted, fault if certain else None


def _converted(setting: Setting[Any], expected: ValueType) -> Converted:
    if converted := expected.convert(setting):
        return converted, None
    return invalid(setting), error(*expected.refusal(setting), setting)


def _whole(number: float) -> int:
    if not number.is_integer():
        raise ValueError(number)
    return int(number)


def _in_yaml(value: object) -> str:
    return re.sub(r"^(-?\d+)e", r"\1.0e", str(value).lower())
