"""Adds this plugin's sections to a launch, and tells Accelerate what the Trainer passes to it."""

from __future__ import annotations

import re

from trainguard.api import Launch, source_of
from trainguard_accelerate.sections import CALLER_ARGUMENTS, CallerArguments
from trainguard_transformers.readers.fsdp import late_changes, plugin_arguments
from trainguard_transformers.readers.model_options import read_model_options
from trainguard_transformers.readers.trainer import read_flags, read_recipe
from trainguard_transformers.sections import (
    MODEL_OPTIONS,
    RECIPE,
    TRAINER,
    ModelOptions,
    TrainerArguments,
)

_RANK_VARIABLES = ("LOCAL_RANK", "RANK", "WORLD_SIZE")
_STARTS_RANKS = r"spawn|subprocess|torchrun|launch|submitit|\bray\b|LOCAL_RANK"


def read_program(launch: Launch) -> None:
    if recipe := launch.get(RECIPE):
        trainer = read_recipe(launch, recipe)
        options = ModelOptions(recipe.model.entries, recipe.model.origin, recipe.model.gap)
    elif launch.program and (from_flags := read_flags(launch, launch.program)):
        trainer, options = from_flags, read_model_options(launch.program)
    else:
        return
    if trainer.is_on("use_liger_kernel"):
        options["fused_loss"] = trainer["use_liger_kernel"]
    launch[MODEL_OPTIONS] = options
    add_trainer(launch, trainer)


def add_trainer(launch: Launch, trainer: TrainerArguments) -> None:
    # Later releases rename gradient_checkpointing, and the new name has priority.
    renamed = trainer.setting("activation_checkpointing")
    if renamed.given and renamed.raw is not None:
        trainer["gradient_checkpointing"] = renamed
    launch[TRAINER] = trainer
    fsdp = plugin_arguments(launch, trainer)
    halves = [(name, trainer[name]) for name in ("fp16", "bf16") if trainer.is_on(name)]
    options = launch.get(MODEL_OPTIONS)
    launch[CALLER_ARGUMENTS] = CallerArguments(
        fsdp=fsdp,
        fsdp_switch=trainer.fsdp.name,
        fsdp_changes=late_changes(launch),
        may_add_wrap_policy=bool(options and options.tuning.raw not in (None, "full")),
        lacks_process_group=fsdp is not None and _joins_no_group(launch),
        deepspeed=trainer.asks_for("deepspeed"),
        precision=halves[0] if halves else None,
    )


def _joins_no_group(launch: Launch) -> bool:
    """Return whether the program runs as one plain process, and does not seem to start others."""
    if launch.launcher not in ("python", "accelerate launch") or launch.placement.spawner:
        return False
    alone = launch.topology.world_size.raw == 1 and launch.topology.rendezvous is None
    if not alone or launch.env.gap or any(name in launch.env for name in _RANK_VARIABLES):
        return False
    script = launch.program.words[0].text if launch.program else ""
    return not (re.search(_STARTS_RANKS, script) or source_of(launch).mentions(_STARTS_RANKS))
