"""Finds a launch's DeepSpeed config and its consumer, and works out what DeepSpeed will get."""

from __future__ import annotations

import re
from typing import Any

from trainguard.api import (
    ConfigFile,
    Document,
    Launch,
    NotKnown,
    Setting,
    Settings,
    Unknown,
    note,
    read_config,
    source_of,
)
from trainguard_accelerate.sections import ACCELERATE
from trainguard_accelerate.sections import uses_deepspeed as uses_accelerate_plugin
from trainguard_deepspeed.config import CONFIG, Config, ConfigValue
from trainguard_deepspeed.diagnostics import HJSON_ONLY
from trainguard_deepspeed.readers import auto_values, detection, script_overrides
from trainguard_deepspeed.readers.loading import is_deepspeed_config, load
from trainguard_deepspeed.readers.section import publish
from trainguard_deepspeed.sections import DEEPSPEED_LAUNCHER
from trainguard_deepspeed.usage import USAGE, attach, program_flags
from trainguard_transformers.sections import TRAINER

_DEEPSPEED_FLAGS = ("deepspeed_config", "deepscale_config")
_CUSTOM_FLAGS = ("ds_config", "ds_config_path", "deepspeed_config_file", "deepspeed_config_path")


def read_lone_config(document: Document, launch: Launch) -> bool | None:
    # Flat YAML is valid Hjson too, and other tools also have a key named train_batch_size.
    is_yaml = str(document.start.file).endswith((".yaml", ".yml"))
    if not is_deepspeed_config(document.text) or (
        is_yaml and not re.match(r"\W*?\{", document.text)
    ):
        return None
    try:
        file = read_config(launch, document, "hjson", "DeepSpeed")
    except NotKnown as stop:
        launch.unread.append(stop.unknown)
        return True
    if fault := file.not_json:
        message = f"DeepSpeed can read this file, but the Trainer needs strict JSON: {fault}."
        fix = "Remove comments and trailing commas."
        launch.report(HJSON_ONLY, note(message, fix, fault.origin))
    attach(launch, Config(file), None)
    _forget_placeholders(launch[CONFIG], has_bare_words=fault is not None)
    _for_any_consumer(launch)
    publish(launch)
    return True


def _forget_placeholders(config: Config, *, has_bare_words: bool) -> None:
    """A template holds words such as BATCH_SIZE or ${stage}, which a script replaces before use."""
    pattern = r"\$\{?\w+\}?,?"
    if has_bare_words:
        pattern += r"|(?!TRUE|FALSE|NULL|NONE|AUTO)[A-Z][A-Z\d_]{2,},?"
    for path, setting in config.entries.items():
        if isinstance(setting.raw, str) and re.fullmatch(pattern, setting.raw):
            reason = f"{setting.raw.rstrip(',')} looks like a placeholder in a template"
            unknown = Unknown(reason, "check the script that fills it in")
            config.entries[path] = ConfigValue(setting.name, unknown, setting.origin)


def resolve(launch: Launch) -> None:
    if CONFIG in launch:
        return
    if "autotuning" in (launch.get(DEEPSPEED_LAUNCHER) or ()):
        raise NotKnown(Unknown("the autotuner rewrites the DeepSpeed config"))
    from_accelerate = uses_accelerate_plugin(launch)
    if from_accelerate:
        from trainguard_deepspeed.readers.via_accelerate import read_multi_node_launch

        read_multi_node_launch(launch)
    from_trainer = detection.trainer_config(launch)
    if from_trainer and not from_trainer.given and (unknown := from_trainer.unknown):
        # Something that was not read may name a config. That must not hide one that is known.
        launch.unread.append(unknown)
        from_trainer = None
    if from_trainer and not script_overrides.is_inference_script(launch):
        load(launch, from_trainer, "trainer")
        under_trainer(launch, launch[TRAINER], flags_first=True)
    elif from_accelerate and not from_trainer:
        _under_accelerate(launch)
    elif not from_trainer and (flag := _first_flag(launch, _DEEPSPEED_FLAGS)):
        load(launch, flag, "deepspeed")
        script_overrides.under_deepspeed(launch, flag)
    elif flag := from_trainer or _custom_flag(launch):
        load(launch, flag, None)
        _for_any_consumer(launch)
    else:
        return
    publish(launch)


def _first_flag(launch: Launch, keys: tuple[str, ...]) -> Setting[Any] | None:
    flags = program_flags(launch)
    return detection.naming_config(next((flags[key] for key in keys if key in flags), None))


def _custom_flag(launch: Launch) -> Setting[Any] | None:
    """Return a flag that names a config, which the program may pass to any consumer."""
    # In many programs, `--deepspeed` is only a switch.
    is_file = str(program_flags(launch).setting("deepspeed").raw).endswith(".json")
    return _first_flag(launch, (*_CUSTOM_FLAGS, "deepspeed") if is_file else _CUSTOM_FLAGS)


def _for_any_consumer(launch: Launch) -> None:
    auto_values.leave_to_the_job(launch[CONFIG])
    launch[USAGE].may_split = True
    launch[USAGE].may_resize = launch.program is not None


def _under_accelerate(launch: Launch) -> None:
    consumer: Any = "trainer" if TRAINER in launch else "accelerate"
    if named := detection.accelerate_config_file(launch):
        load(launch, named, consumer)
    else:
        if ACCELERATE in launch:
            launch[ACCELERATE].setting("deepspeed_config_file").require()
        config = Config(ConfigFile(auto_values.generated_config(), launch.origin, {}))
        config.written = {}
        attach(launch, config, consumer)
    if TRAINER in launch:
        under_trainer(launch, launch[TRAINER], flags_first=False)
        return
    if source := source_of(launch):
        may_be_trainer = source.mentions("Trainer") or not source.mentions(r"Accelerator\(")
    else:
        may_be_trainer = launch.program is None or len(launch.program.words) > 1
    script_overrides.forget_assigned_keys(launch)
    precision = auto_values.accelerate_option(launch, "mixed_precision")
    auto_values.fill_from_accelerate(launch, precision)
    auto_values.fill_from_the_program(launch[CONFIG], may_be_trainer=may_be_trainer)
    _allow_for_sequence_parallelism(launch)


def under_trainer(launch: Launch, trainer: Settings, *, flags_first: bool) -> None:
    """With `--deepspeed`, the Trainer fills the config before Accelerate does. Otherwise after."""
    # A worker holds the real config and arguments, so it need not guess them from the script.
    if not launch.in_worker:
        trainer = script_overrides.without_doubtful_values(launch, trainer)
        script_overrides.forget_assigned_keys(launch)
    launch[USAGE].trainer = trainer
    if flags_first:
        auto_values.fill_from_trainer(launch, trainer)
    auto_values.fill_from_accelerate(launch, auto_values.trainer_precision(launch, trainer))
    if not flags_first:
        auto_values.fill_from_trainer(launch, trainer)
    auto_values.fill_from_the_program(launch[CONFIG], may_be_trainer=True)
    _allow_for_sequence_parallelism(launch)


def _allow_for_sequence_parallelism(launch: Launch) -> None:
    size = (launch.get(ACCELERATE) or Settings()).entries.get("parallelism_config_sp_size")
    if (size and size.raw not in (None, 1)) or "PARALLELISM_CONFIG_SP_SIZE" in launch.env:
        launch[USAGE].may_split = True
