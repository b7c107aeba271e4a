"""Reads the fields of TrainingArguments from a program's flags, or from a tool's recipe."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainguard.api import (
    Command,
    CommandLine,
    FlagProblem,
    FlagTable,
    Launch,
    ScriptSource,
    Section,
    Setting,
    Settings,
    Unknown,
    Word,
    dest_of,
    invalid,
    source_of,
    value_type,
)
from trainguard_transformers.readers.recognition import takes_trainer_flags
from trainguard_transformers.releases import RELEASES, trainer_flags
from trainguard_transformers.sections import Recipe, TrainerArguments

CONFIG_SUFFIXES = (".json", ".yaml", ".yml")

_ONLY_WORKERS_KNOW = Unknown("only the workers see the script's own defaults")
_TRL_DEFAULTS = Unknown("TRL changes the Trainer's defaults")
# TRL's own defaults never choose how the model is sharded.
_SHARDING_FIELDS = ("deepspeed", "fsdp", "fsdp_config")
# Training tools add their own choices to these fields.
_EXTENDED_BY_TOOLS = ("optim", "lr_scheduler_type")
# A shorter prefix, such as --resume, may well be a flag that the script defines.
_LONG_ABBREVIATION = 20


class TrainerInput(NamedTuple):
    """What the rules need to know about how the arguments were given."""

    # What the Trainer refuses, each with the field that it concerns.
    problems: list[tuple[str, FlagProblem]]
    # The words on the command line that belong to no flag.
    positional: tuple[Word, ...]
    # Whether nothing suggests that the script defines arguments or changes their defaults.
    standard: bool


TRAINER_INPUT = Section[TrainerInput]("trainer.input")


def read_flags(launch: Launch, program: Command) -> TrainerArguments | None:
    """Parse the flags as HfArgumentParser does. Return None if they are not the Trainer's."""
    table = trainer_flags(RELEASES.of(launch))
    line = table.parse(program.words[1:])
    if not line.settings.entries and all(each.is_missing_flag for each in line.problems):
        return None
    source, foreign = source_of(launch), _foreign_flags(line)
    if not takes_trainer_flags(program, line, set(map(dest_of, foreign)), source):
        return None
    abbreviations, unknown = _abbreviations(foreign, table, source)
    if abbreviations:
        line = table.parse(program.words[1:], aliases=abbreviations)
        foreign = _foreign_flags(line)
    gap = line.settings.gap or _other_defaults(program, line, foreign, source)
    given = Settings(line.settings.entries, program.origin, gap)
    trainer = _with_defaults(launch, table, given, "--", unknown)
    standard = not (foreign or gap or source.mentions(r"TrainingArguments\):"))
    problems = [(dest_of(each.name), each) for each in line.problems]
    launch[TRAINER_INPUT] = TrainerInput(problems, line.rest, standard)
    return trainer


def read_recipe(launch: Launch, recipe: Recipe) -> TrainerArguments:
    table = trainer_flags(RELEASES.of(launch))
    given = Settings(origin=recipe.trainer.origin, gap=recipe.trainer.gap)
    problems: list[tuple[str, FlagProblem]] = []
    for field, setting in recipe.trainer.entries.items():
        found: list[FlagProblem] = []
        if field in table.names:
            given[field] = _typed(table, field, setting, found)
        elif f"--{field}" in RELEASES.table:
            found.append(table.missing(f"--{field}", setting.origin)._replace(name=setting.name))
        problems += ((field, each) for each in found if setting.given)
    names = [each.name for each in recipe.trainer.entries.values() if each.given]
    as_flags = bool(names) and all(name.startswith("-") for name in names)
    launch[TRAINER_INPUT] = TrainerInput(problems, (), standard=True)
    return _with_defaults(launch, table, given, "--" if as_flags else "", {})


def _typed(
    table: FlagTable, field: str, setting: Setting[Any], problems: list[FlagProblem]
) -> Setting[Any]:
    """A recipe's value may have any type. One that rules cannot work with becomes unknown."""
    facts, raw = table.entries[f"--{field}"], setting.raw
    if field == "fsdp" and isinstance(raw, list):
        return setting.holding(" ".join(map(str, raw)))
    if field == "fsdp" and not isinstance(raw, str | bool | Unknown | None):
        return invalid(setting)
    if field in _EXTENDED_BY_TOOLS or not setting.known or not {"type", "choices"} & facts.keys():
        return setting
    if raw is None:
        return setting if not facts["default"] else invalid(setting)
    if "choices" in facts and isinstance(raw, bool):  # YAML reads `no` as false
        expected = value_type(facts)
        problems.append(
            FlagProblem("invalid-value", setting.name, setting.origin, "", (setting, expected))
        )
        return invalid(setting)
    if isinstance(raw, str):
        return table.typed(field, setting, problems)
    return setting if isinstance(raw, int | float) else invalid(setting)


def _with_defaults(
    launch: Launch, table: FlagTable, given: Settings, prefix: str, unknown: Mapping[str, Unknown]
) -> TrainerArguments:
    """`prefix` is how the user starts a field's name. `unknown` has fields that may be set."""
    trainer = TrainerArguments(given.entries, given.origin, given.gap)
    for field, default in table.defaults.items():
        if field in given:
            continue
        gap = None if given.gap is _TRL_DEFAULTS and field in _SHARDING_FIELDS else given.gap
        doubt = gap or unknown.get(field)
        if launch.live and "fsdp" not in field:
            doubt = doubt or _ONLY_WORKERS_KNOW
        # Releases differ in whether they write "off" as None, False or an empty text.
        newest = table.entries[default.name]["default"]
        raw = doubt or (newest and default.raw)
        trainer[field] = Setting(prefix + field, raw, given.origin, given=False)
    return trainer


def _foreign_flags(line: CommandLine) -> list[str]:
    """Return the flags that no release of the Trainer has had, so the script must define them."""
    missing = (each.name for each in line.problems if each.is_missing_flag)
    return [name for name in missing if f"--{dest_of(name)}" not in RELEASES.table]


def _abbreviations(
    foreign: list[str], table: FlagTable, source: ScriptSource
) -> tuple[dict[str, str], dict[str, Unknown]]:
    """argparse accepts a unique prefix of a flag, unless the script defines that name.

    Return the prefixes that certainly stand for a flag, and the fields that may have been set.
    """
    certain, doubtful = {}, {}
    for name in foreign:
        longer = {flag: each for each, flag in table.flags.items() if each.startswith(name)}
        if len(longer) != 1 or source.mentions(rf"\b{re.escape(dest_of(name))}\s*:"):
            continue
        [(flag, full_name)] = longer.items()
        if len(full_name) - len(name) <= len("_steps") and len(name) >= _LONG_ABBREVIATION:
            certain[name] = full_name
        else:
            doubtful[flag.key] = Unknown(f"{name} may be short for --{flag.key}")
    return certain, doubtful


def _other_defaults(
    program: Command, line: CommandLine, foreign: list[str], source: ScriptSource
) -> Unknown | None:
    """Return why a flag that is absent may not have the Trainer's default."""
    names_file = set(map(dest_of, foreign)) & {"config", "config_file", "config_path"}
    if names_file or program.words[1].text.endswith(CONFIG_SUFFIXES):
        return Unknown("the script reads more Trainer settings from a file of its own")
    if "trl" in source.imports or re.search(r"\btrl\b", program.words[0].text):
        return _TRL_DEFAULTS
    if set(line.settings) == {"deepspeed"} and not source.mentions("HfArgumentParser"):
        return Unknown("--deepspeed is the only Trainer flag, so the script may set the others")
    return None
