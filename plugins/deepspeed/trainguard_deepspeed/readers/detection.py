"""Decides quickly whether a launch involves DeepSpeed, so that other launches import no more."""

from __future__ import annotations

import re
from typing import Any

from trainguard.api import Launch, Setting
from trainguard_accelerate.sections import ACCELERATE
from trainguard_accelerate.sections import uses_deepspeed as uses_accelerate_plugin
from trainguard_deepspeed.sections import DEEPSPEED, DEEPSPEED_LAUNCHER
from trainguard_transformers.sections import TRAINER


def may_have_config(launch: Launch) -> bool:
    words = launch.program.words[1:] if launch.program else ()
    has_flag = any(re.match(r"-+(deepspeed|deepscale|ds[_-]config)", each.text) for each in words)
    return has_flag or uses_deepspeed(launch) or trainer_config(launch) is not None


def uses_deepspeed(launch: Launch) -> bool:
    return DEEPSPEED in launch or DEEPSPEED_LAUNCHER in launch or uses_accelerate_plugin(launch)


def trainer_config(launch: Launch) -> Setting[Any] | None:
    """Return the Trainer's `deepspeed` argument, if it names a config or is unknown."""
    return naming_config(launch[TRAINER].entries.get("deepspeed")) if TRAINER in launch else None


def accelerate_config_file(launch: Launch) -> Setting[Any] | None:
    named = (
        launch[ACCELERATE].entries.get("deepspeed_config_file") if ACCELERATE in launch else None
    )
    if named is None or named.raw is None:
        named = launch.env.entries.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")
    return naming_config(named)


def naming_config(setting: Setting[Any] | None) -> Setting[Any] | None:
    """Return the setting, unless its value is a switch or says that there is no config."""
    if setting is None or isinstance(setting.raw, int | float | list):
        return None
    return None if setting.raw in (None, "", "none", "None", {}) else setting
