"""Checks TrainingArguments in a worker, wherever their values came from."""

from __future__ import annotations

import dataclasses
import enum
import sys
from typing import Any

from trainguard.api import Setting
from trainguard.live import Call, live_launch, own_command
from trainguard_accelerate.sections import enforce_caller_arguments
from trainguard_transformers.readers.program import add_trainer
from trainguard_transformers.sections import TrainerArguments


def before_training_arguments(call: Call) -> None:
    arguments = call.get("self")
    trainer = TrainerArguments()
    for field in dataclasses.fields(arguments):
        value = _plain(getattr(arguments, field.name, None))
        if field.name == "fsdp" and isinstance(value, list):
            value = " ".join(map(_plain, value))
        simple = isinstance(value, str | int | float | None)
        trainer[field.name] = Setting(field.name, value, given=not simple or value != field.default)
    launch = live_launch()
    launch.program = own_command(sys.argv)
    add_trainer(launch, trainer)
    enforce_caller_arguments(launch)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, enum.Enum) else value
