"""Checks a config inside a worker, at each point where more of it becomes certain."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from trainguard.api import (
    InputError,
    Launch,
    NotKnown,
    Phase,
    Setting,
    Settings,
    Unknown,
    is_secret_name,
)
from trainguard.live import Call, enforce, live_launch, must_agree, own_command
from trainguard_deepspeed.config import BATCH_KEYS, CONFIG
from trainguard_deepspeed.phases import CONFIG_COMPLETE, CONFIG_LOADED, CONFIG_PARSED, LOAD_FAILED
from trainguard_deepspeed.readers import auto_values
from trainguard_deepspeed.readers.loading import load
from trainguard_deepspeed.readers.locate import under_trainer
from trainguard_deepspeed.readers.script_overrides import forget_later_changes
from trainguard_deepspeed.readers.section import publish
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE, Consumer, Usage

# Settings that belong to one host, or that only affect logging.
_MAY_DIFFER = (
    r"path$|dir$|file$|name$|cores|^(aio|nebula)\."
    r"|^(tensorboard|wandb|csv_monitor|comet|flops_profiler|comms_logger)\."
    r"|^(steps_per_print|wall_clock_breakdown|memory_breakdown|dump_state|log_level)$"
)


def _launch_with(given: Any, consumer: Consumer, name: str = "config") -> Launch | None:
    """Return this worker's launch with a copy of the config, or None if it cannot be loaded."""
    if not isinstance(given, Mapping | str | os.PathLike):
        return None
    launch = live_launch()
    launch.program = own_command(sys.argv or [""])
    reference = Setting(name, given if isinstance(given, Mapping) else os.fspath(given))
    try:
        load(launch, reference, consumer)
    except (NotKnown, InputError):
        enforce(launch, phase=LOAD_FAILED)
        return None
    return launch


def _check(launch: Launch, phase: Phase) -> None:
    publish(launch)
    enforce(launch, phase=phase)


def before_initialize(call: Call) -> None:
    direct = [call.get("config"), call.get("config_params")]
    flags = [
        getattr(call.get("args"), f"{each}_config", None) for each in ("deepspeed", "deepscale")
    ]
    given = next((each for each in direct + flags if each is not None), None)
    launch = _launch_with(given, "deepspeed")
    if launch is None:
        return
    config, usage, model = launch[CONFIG], launch[USAGE], call.get("model")
    if any(each is not None for each in direct) and flags[0] is not None:
        usage.named_twice = Setting("--deepspeed_config", flags[0])
    usage.is_pipeline = isinstance(model, sys.modules["deepspeed"].PipelineModule)
    _count_replicas(usage, model.mpu() if usage.is_pipeline else call.get("mpu"))
    usage.may_split = usage.may_split or bool(call.get("mesh_param"))
    if "elasticity" in config.entries:
        usage.partitioned = any(hasattr(each, "ds_id") for each in model.parameters())
    usage.has_optimizer = call.get("optimizer") is not None
    for block, argument in (("optimizer", "optimizer"), ("scheduler", "lr_scheduler")):
        if call.get(argument) is not None:
            usage.overridden.add(block)
    # TRL and similar tools wrap a frozen model with a half-filled copy of the training config.
    frozen = call.get("model_parameters") is None and not usage.has_optimizer
    if frozen and "optimizer" not in config.entries:
        usage.overridden.add("scheduler")
    _check(launch, CONFIG_PARSED if frozen and "accelerate" in sys.modules else CONFIG_COMPLETE)
    # Ranks that differ may hang in `initialize`. But that call may also create the process group.
    if sys.modules["torch.distributed"].is_initialized():
        _compare_ranks(launch)
    else:
        call.state = launch


def after_initialize(call: Call) -> None:
    if call.state is not None:
        _compare_ranks(call.state)


def _compare_ranks(launch: Launch) -> None:
    # Derived batch sizes are left out: a rank knows them only if its process group existed in time.
    shared = {
        path: setting.raw
        for path, setting in launch[DEEPSPEED].entries.items()
        if setting.known and (setting.given or path not in BATCH_KEYS)
        if not is_secret_name(path) and not re.search(_MAY_DIFFER, path)
    }
    must_agree("deepspeed", shared)


def _count_replicas(usage: Usage, mpu: Any) -> None:
    if hasattr(mpu, "get_data_parallel_world_size"):
        size: Any = Unknown("the model-parallel groups are not built yet")
        with contextlib.suppress(RuntimeError, AssertionError, AttributeError, ValueError):
            size = mpu.get_data_parallel_world_size()
        usage.replicas = Setting("data-parallel size", size, given=False)
    elif mpu is not None:
        usage.may_split = True


def before_zero_init(call: Call) -> None:
    if launch := _launch_with(call.get("config") or call.get("config_dict_or_path"), "deepspeed"):
        _count_replicas(launch[USAGE], call.get("mpu"))
        if not sys.modules["deepspeed.comm"].is_initialized():
            launch[USAGE].may_split = True  # DeepSpeed then counts one rank
        _check(launch, CONFIG_PARSED)


def before_trainer_fills(call: Call) -> None:
    if call.get("auto_find_batch_size"):
        return
    arguments = call.get("args")
    # A file gives line numbers and duplicate keys, and the Trainer read it only a moment ago.
    given = arguments.deepspeed if isinstance(arguments.deepspeed, str) else call.get("self").config
    if launch := _launch_with(given, "trainer", "--deepspeed"):
        world = launch[USAGE].replicas = Setting("world size", arguments.world_size, given=False)
        launch.topology = launch.topology._replace(world_size=world)
        under_trainer(launch, _trainer_settings(arguments), flags_first=True)
        forget_later_changes(launch)
        _check(launch, CONFIG_COMPLETE)


def _trainer_settings(arguments: Any) -> Settings:
    settings = Settings()
    for field in dataclasses.fields(arguments):
        if field.name in auto_values.TRAINER_ARGUMENTS:
            raw = getattr(arguments, field.name)
            value, given = getattr(raw, "value", raw), raw != field.default
            settings[field.name] = Setting(f"--{field.name}", value, given=given)
    return settings


def after_plugin(call: Call) -> None:
    plugin = call.get("self")
    if hasattr(plugin.hf_ds_config, "mismatches"):  # the Trainer's config is already checked
        return
    if launch := _launch_with(plugin.deepspeed_config, "accelerate"):
        auto_values.leave_to_the_job(launch[CONFIG])
        _check(launch, CONFIG_LOADED)


def failed_to_load(call: Call) -> None:
    """Accelerate or the Trainer could not read a config. Loading it again reports the cause."""
    _launch_with(call.get("config_file_or_dict"), "accelerate")
