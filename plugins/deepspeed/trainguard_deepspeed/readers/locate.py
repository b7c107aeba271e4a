"""Finds a launch's DeepSpeed config and who consumes it, and works out what DeepSpeed will get."""

from __future__ import annotations

import re
from typing import Any

from trainguard.api import Document, Launch, NotKnown, Setting, Settings, Unknown
from trainguard_deepspeed.config import Config, flatten
from trainguard_deepspeed.program import Program
from trainguard_deepspeed.readers import auto_values
from trainguard_deepspeed.readers.loading import is_deepspeed_config, load_config, read_document
from trainguard_deepspeed.readers.script_overrides import (
    forget_what_the_program_assigns,
    only_borrows_the_flag,
    under_deepspeed,
    without_doubtful_values,
)
from trainguard_deepspeed.readers.section import publish
from trainguard_deepspeed.readers.via_accelerate import read_fan_out

_OWN_FLAGS = ("deepspeed_config", "deepscale_config")
_PROGRAMS_FLAGS = ("ds_config", "ds_config_path", "deepspeed_config_file", "deepspeed_config_path")


def read_lone_config(document: Document, launch: Launch) -> bool | None:
    if not is_deepspeed_config(document.text):
        return None
    if config := read_document(launch, document, None):
        _forget_placeholders(config)
        _for_any_consumer(config)
        publish(config)
    return True


def _forget_placeholders(config: Config) -> None:
    """A template, whose words such as BATCH_SIZE or ${stage} a script replaces before use."""
    bare = "deepspeed.not_json" in config.launch.private
    pattern = r"\$\{?\w+\}?,?" + r"|(?!TRUE|FALSE|NULL|NONE|AUTO)[A-Z][A-Z\d_]{2,},?" * bare
    for path, setting in config.entries.items():
        if isinstance(setting.raw, str) and re.fullmatch(pattern, setting.raw):
            reason = f"{setting.raw.rstrip(',')} looks like a placeholder of a template"
            unknown = Unknown(reason, "check the script that fills it in")
            config.entries[path] = setting.holding(unknown)


def resolve(launch: Launch) -> None:
    if "deepspeed" in launch.private:
        return
    if "autotuning" in launch.sections.get("deepspeed.launcher", ()):
        raise NotKnown(Unknown("the autotuner rewrites the DeepSpeed config"))
    if uses_accelerate_plugin(launch):
        read_fan_out(launch)
    program = Program(launch.program)
    trainer = launch.sections.get("trainer")
    own = next((program.flags[key] for key in _OWN_FLAGS if key in program.flags), None)
    trainers = trainer["deepspeed"] if trainer is not None and "deepspeed" in trainer else None
    if trainer is not None and trainers and _names_a_config(trainers):
        borrows = only_borrows_the_flag(program)
        config = _from_file(launch, trainers, None if borrows else "trainer")
        if config and borrows:
            _for_any_consumer(config)
        elif config:
            under_trainer(config, trainer, flags_first=True)
    elif uses_accelerate_plugin(launch):
        config = _under_accelerate(launch, trainer)
    elif own and _names_a_config(own):
        config = _from_file(launch, own, "deepspeed")
        if config:
            under_deepspeed(config, own)
    else:
        other = _programs_own_flag(program)
        config = _from_file(launch, other, None) if other and _names_a_config(other) else None
        if config:
            _for_any_consumer(config)
    if config:
        publish(config)


def _programs_own_flag(program: Program) -> Setting[Any] | None:
    """A flag that names a config, which the program then hands to a consumer of its choice."""
    flags = program.flags.entries
    # `--deepspeed` is as often a switch.
    is_file = "deepspeed" in flags and str(flags["deepspeed"].raw).endswith(".json")
    keys = (*_PROGRAMS_FLAGS, "deepspeed") if is_file else _PROGRAMS_FLAGS
    return next((flags[key] for key in keys if key in flags), None)


def uses_accelerate_plugin(launch: Launch) -> bool:
    if (launcher := launch.sections.get("accelerate")) is not None:
        return launcher.setting("use_deepspeed").raw is True
    variable = "ACCELERATE_USE_DEEPSPEED"
    return variable in launch.env and str(launch.env[variable].raw).lower() == "true"


def accelerate_config_file(launch: Launch) -> Setting[Any] | None:
    launcher = launch.sections.get("accelerate", Settings())
    named = launcher.entries.get("deepspeed_config_file")
    if named is None or named.raw is None:
        named = launch.env.entries.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")
    return named if named and _names_a_config(named) else None


def _names_a_config(setting: Setting[Any]) -> bool:
    return isinstance(setting.raw, str | Unknown) and setting.raw not in ("", "none", "None")


def _from_file(launch: Launch, reference: Setting[Any], consumer: Any) -> Config | None:
    if launch.program is None:
        raise NotKnown(Unknown(f"{reference} is relative to a launch that is not given"))
    return load_config(launch, reference, launch.program.files, consumer)


def _for_any_consumer(config: Config) -> None:
    auto_values.leave_to_the_job(config)
    config.may_split = True
    config.may_resize = config.launch.program is not None


def _under_accelerate(launch: Launch, trainer: Settings | None) -> Config | None:
    consumer: Any = "accelerate" if trainer is None else "trainer"
    if named := accelerate_config_file(launch):
        config = _from_file(launch, named, consumer)
    else:
        launch.sections.get("accelerate", Settings()).get("deepspeed_config_file")  # under a gap
        entries = flatten(auto_values.generated_config(), {}, launch.origin)
        config = Config(launch, entries, consumer, launch.origin)
        config.written = {}
    if config and trainer is not None:
        under_trainer(config, trainer, flags_first=False)
    elif config:
        program = config.program
        plain = not program.has_arguments and launch.program is not None
        if program.source is not None:
            plain = program.mentions(r"Accelerator\(") and not program.mentions("Trainer")
        forget_what_the_program_assigns(config)
        auto_values.fill_from_accelerate(
            config, auto_values.accelerate_option(launch, "mixed_precision")
        )
        auto_values.fill_from_the_program(config, may_be_trainer=not plain)
        _allow_for_sequence_parallelism(config)
    return config


def under_trainer(config: Config, trainer: Settings, *, flags_first: bool) -> None:
    """With `--deepspeed` the Trainer fills the config before Accelerate does, and else after."""
    if not config.launch.live or config.launch.launcher:
        trainer = without_doubtful_values(config.program, trainer)
    config.trainer = trainer
    forget_what_the_program_assigns(config)
    if flags_first:
        auto_values.fill_from_trainer(config, trainer)
    auto_values.fill_from_accelerate(config, auto_values.trainer_precision(config.launch, trainer))
    if not flags_first:
        auto_values.fill_from_trainer(config, trainer)
    auto_values.fill_from_the_program(config, may_be_trainer=True)
    _allow_for_sequence_parallelism(config)


def _allow_for_sequence_parallelism(config: Config) -> None:
    launcher = config.launch.sections.get("accelerate", Settings())
    size = launcher.entries.get("parallelism_config_sp_size")
    if (size and size.raw not in (None, 1)) or "PARALLELISM_CONFIG_SP_SIZE" in config.launch.env:
        config.may_split = True
