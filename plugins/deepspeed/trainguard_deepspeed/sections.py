"""What this plugin stores on a launch. Other plugins may import this module."""

from __future__ import annotations

from dataclasses import dataclass

from trainguard.api import ConfigFile, Field, Section, Settings


class DeepSpeedSettings(Settings):
    """The config that DeepSpeed will get, by dotted path, with "auto" values and defaults set."""

    stage = Field[int]("zero_optimization.stage", 0)
    fp16 = Field[bool]("fp16.enabled", False)
    bf16 = Field[bool]("bf16.enabled", False)
    train_batch_size = Field[int]()
    train_micro_batch_size_per_gpu = Field[int]()
    gradient_accumulation_steps = Field[int]()
    offload_optimizer = Field[str | None]("zero_optimization.offload_optimizer.device")
    offload_param = Field[str | None]("zero_optimization.offload_param.device")


class LauncherFlags(Settings):
    """The flags that the user gave to the `deepspeed` launcher, by argparse's `dest`."""

    no_local_rank = Field[bool](default=False)

    @property
    def adds_local_rank(self) -> bool:
        """Whether the launcher certainly passes `--local_rank=N` to the program."""
        # With several hosts, MPI and Slurm start the program themselves and add no flag.
        backend = str(self.setting("launcher", "pdsh").raw).lower()
        return self.no_local_rank.raw is False and backend == "pdsh"


@dataclass(frozen=True)
class EmbeddedConfig:
    """A DeepSpeed config that has no file of its own: a block of a recipe, or a tool's preset.

    Store it as the value of the Trainer's `deepspeed` setting. Findings point to the line of each
    key in `file`. For a preset, pass `ConfigFile(mapping, origin_of_the_setting, {})`.
    """

    # How the user wrote it, such as "zero3".
    name: str
    file: ConfigFile
    # Where the config starts in the file.
    path: tuple[str | int, ...] = ()

    def __str__(self) -> str:
        return self.name


# This one is added in `trainguard_resolve`.
DEEPSPEED = Section[DeepSpeedSettings]("deepspeed")
DEEPSPEED_LAUNCHER = Section[LauncherFlags]("deepspeed.launcher")
