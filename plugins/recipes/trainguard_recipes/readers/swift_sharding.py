"""ms-swift's --deepspeed and --fsdp, each of which is a preset, a JSON text or a file."""

from __future__ import annotations

import json
from typing import Any

from trainguard.api import (
    ConfigFile,
    Files,
    NotKnown,
    Setting,
    Unknown,
    either,
    error,
    find_config,
    read_config,
)
from trainguard_deepspeed.sections import EmbeddedConfig
from trainguard_recipes.diagnostics import UNKNOWN_PRESET
from trainguard_recipes.readers.arguments import Arguments
from trainguard_recipes.readers.hand_over import implied_by
from trainguard_recipes.readers.launcher_line import with_variables


def _config(
    arguments: Arguments, setting: Setting[Any], presets: dict[str, Any], files: Files
) -> ConfigFile | None:
    """Return a preset or a JSON text as a config, or None for a path. Raises NotKnown."""
    name = setting.value
    if isinstance(name, dict) or name in presets:
        return ConfigFile(name if isinstance(name, dict) else presets[name], setting.origin, {})
    if str(name).lstrip().startswith("{"):
        try:
            return ConfigFile(json.loads(name), setting.origin, {})
        except (ValueError, RecursionError):
            raise NotKnown(
                Unknown(f"ms-swift tries to repair the JSON of {setting.name}")
            ) from None
    if {".", "/"} & set(str(name)) or files.text_at_hand(str(name)) is not None:
        return None
    reason = f"{setting} is neither a file nor a preset of ms-swift"
    if arguments.schema.release.version:
        fix = f"Give the path of a JSON file, or the preset {either(presets)}."
        message = f"{reason}, so the job stops with a JSONDecodeError."
        arguments.launch.report(UNKNOWN_PRESET, error(message, fix, setting))
    raise NotKnown(Unknown(reason))


def deepspeed_config(
    arguments: Arguments, setting: Setting[Any], presets: dict[str, Any], files: Files
) -> Setting[Any]:
    def config() -> Any:
        found = setting.value and _config(arguments, setting, presets, files)
        name = setting.raw if setting.raw in list(presets) else f"the JSON of {setting.name}"
        return EmbeddedConfig(str(name), found) if found else setting.raw or None

    return implied_by(setting, config)


def fsdp_arguments(
    arguments: Arguments, setting: Setting[Any], presets: dict[str, Any], files: Files
) -> dict[str, Setting[Any]]:
    """From 3.12, --fsdp names a config that holds the Trainer's fsdp and fsdp_config."""
    launch = arguments.launch
    try:
        named = {name: config for name, config in presets.items() if name.startswith("fsdp")}
        config = _config(arguments, setting, named, files)
        if config is None:
            config = read_config(launch, find_config(launch, files, setting), "json", "ms-swift")
    except NotKnown as stop:
        return dict.fromkeys(("fsdp", "fsdp_config"), setting.holding(stop.unknown))
    block = config.get("fsdp_config")
    options = {"fsdp_version": 2, **(block if isinstance(block, dict) else {})}
    version = Setting(setting.name, options["fsdp_version"], setting.origin, given=False)
    launch.env = with_variables(launch.env, [("FSDP_VERSION", version)])
    changed: dict[str, Setting[Any]] = {
        "fsdp": setting.holding(config.get("fsdp") or "full_shard auto_wrap"),
        "fsdp_config": setting.holding(options),
    }
    if options.get("activation_checkpointing"):
        changed["gradient_checkpointing"] = Setting(
            setting.name, False, setting.origin, given=False
        )
    return changed
