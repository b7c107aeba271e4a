"""What is known about the program that uses a DeepSpeed config."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from trainguard.api import (
    Finding,
    Flag,
    Launch,
    Section,
    Setting,
    Settings,
    dest_of,
    error,
    looks_like_flag,
    parse_flags,
    warning,
)
from trainguard_deepspeed.config import CONFIG, Config, ConfigValue

# What loads the config. It is None if that is not known, as for a config that is checked alone.
Consumer = Literal["deepspeed", "trainer", "accelerate"] | None


class Mismatch(NamedTuple):
    """A fixed value of the config, and the different one that follows from the Trainer's flags."""

    fixed: ConfigValue
    expected: Any
    flags: tuple[Setting[Any], ...]


@dataclass
class Usage:
    consumer: Consumer
    # The data-parallel size that DeepSpeed's batch check uses.
    replicas: Setting[int]
    # The program's flags that divide the world size to give `replicas`.
    parallel_flags: list[Setting[Any]] = field(default_factory=list)
    # The program may split the ranks further, so the real size may be any divisor of `replicas`.
    may_split: bool = False
    # The model is a PipelineModule. Only a worker knows this for certain.
    is_pipeline: bool = False
    # The program may change the batch sizes in a way that trainguard cannot read.
    may_resize: bool = False
    # The program is known to pass an optimizer if the config has none.
    has_optimizer: bool = False
    # The blocks, "optimizer" or "scheduler", that the program may replace with its own object.
    overridden: set[str] = field(default_factory=set)
    # `zero.Init` has partitioned the model before the engine is built.
    partitioned: bool = False
    # The flag that names a config, if the program passes another one to `initialize` as well.
    named_twice: Setting[Any] | None = None
    # The precision that Accelerate is asked for, directly or by the Trainer.
    mixed_precision: Setting[Any] | None = None
    # The Trainer's arguments. Those that the script may change are unknown.
    trainer: Settings = field(default_factory=Settings)
    mismatches: list[Mismatch] = field(default_factory=list)

    def trains(self, config: Config) -> bool:
        """Stage 3 without an optimizer is inference, so DeepSpeed skips the optimizer's checks."""
        return config.stage < 3 or "optimizer" in config.entries or self.has_optimizer

    def engine_fault(self, message: str, fix: str, at: Setting[Any]) -> Finding:
        """Report a fault that shows only when an engine is built, which may never happen."""
        return (error if self.consumer else warning)(message, fix, at)


USAGE = Section[Usage]("deepspeed.usage")
# The arguments of a call of `compute_elastic_config`.
ELASTIC_ARGUMENTS = Section[Settings]("deepspeed.elastic_call")
_PROGRAM_FLAGS = Section[Settings]("deepspeed.program_flags")


def attach(launch: Launch, config: Config, consumer: Consumer) -> None:
    """Store a config on the launch. Rules apply to it only after `publish`."""
    launch[CONFIG] = config
    launch[USAGE] = Usage(consumer, launch.topology.world_size, has_optimizer=consumer == "trainer")


def program_name(launch: Launch) -> str:
    return launch.program.words[0].text if launch.program and launch.program.words else ""


def program_flags(launch: Launch) -> Settings:
    """Return every flag of the program, by its `dest`. A flag without a value holds True."""
    if _PROGRAM_FLAGS not in launch:
        words = launch.program.words[1:] if launch.program else ()
        names = (word.flag_name for word in words if looks_like_flag(word.text))
        flags = {name: Flag(dest_of(name), "?") for name in names}
        launch[_PROGRAM_FLAGS] = parse_flags(words, flags).settings
    return launch[_PROGRAM_FLAGS]


def has_flag(launch: Launch, pattern: str) -> bool:
    return any(re.search(pattern, key) for key in program_flags(launch))
