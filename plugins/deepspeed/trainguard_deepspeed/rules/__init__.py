"""The DeepSpeed rules, with one module for each topic."""

from __future__ import annotations

import importlib
import os

from trainguard.api import Launch, Rule, rules_in
from trainguard_accelerate.sections import ACCELERATE_YAML
from trainguard_deepspeed.config import CONFIG
from trainguard_deepspeed.sections import DEEPSPEED_LAUNCHER
from trainguard_deepspeed.usage import USAGE


def rules_for(launch: Launch) -> list[Rule]:
    """Import every topic, except those that cannot apply to this launch."""
    consumer = launch[USAGE].consumer if USAGE in launch else None
    applies = {
        "__init__": False,
        "accelerate": consumer in ("trainer", "accelerate") or ACCELERATE_YAML in launch,
        "elasticity": CONFIG in launch and "elasticity" in launch[CONFIG].entries,
        "environment": DEEPSPEED_LAUNCHER in launch,
        "launcher": DEEPSPEED_LAUNCHER in launch,
        "trainer": consumer == "trainer",
        "trainer_flags": consumer == "trainer",
    }
    names = sorted(file[:-3] for file in os.listdir(__path__[0]) if file.endswith(".py"))
    topics = (f"{__name__}.{name}" for name in names if applies.get(name, True))
    return rules_in(*map(importlib.import_module, topics))
