"""Finds and loads the config file of `accelerate launch`."""

from __future__ import annotations

import os
from typing import Literal

from trainguard.api import (
    Command,
    Document,
    Launch,
    NotKnown,
    Setting,
    Settings,
    Unknown,
    find_config,
    hole,
    read_config,
)


def load_launcher_config(launch: Launch, document: Document, path: str) -> Settings:
    """Return the top-level keys and the keys of their blocks, or a gap if they cannot be read."""
    grammar: Literal["json", "yaml"] = "json" if path.endswith(".json") else "yaml"
    try:
        keys = read_config(launch, document, grammar, "accelerate launch").settings()
        if keys.value("compute_environment") == "AMAZON_SAGEMAKER":
            raise NotKnown(Unknown("trainguard does not read a SageMaker config"))
    except NotKnown as stop:
        return Settings(gap=stop.unknown)
    two_levels = {
        key: setting
        for key, setting in keys.entries.items()
        if setting.name in (key, key.partition(".")[2])
    }
    return Settings(two_levels, keys.origin)


def find_launcher_config(launch: Launch, command: Command, flags: Settings) -> Settings | None:
    """Return the config that the launcher loads, or None if it loads none."""
    try:
        if path := flags.get("config_file"):
            named = find_config(launch, command.files, path)
            return load_launcher_config(launch, named, str(path.raw))
        if "cpu" in flags:
            return None
        # `accelerate config` writes the default file before the job, so only this disk counts.
        default_path = _default_path(command.env)
        document = command.files.read_default(default_path)
    except NotKnown as stop:
        return Settings(gap=stop.unknown)
    return document and load_launcher_config(launch, document, default_path)


def _default_path(env: Settings) -> str:
    def variable(name: str, default: str) -> str:
        raw = env.entries.get(name, Setting(name, default)).raw
        return raw if isinstance(raw, str) else hole(name)

    home = variable("HF_HOME", os.path.join(variable("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    if home.startswith("~/"):
        home = variable("HOME", os.path.expanduser("~")) + home[1:]
    return os.path.join(home, "accelerate", "default_config.yaml")
