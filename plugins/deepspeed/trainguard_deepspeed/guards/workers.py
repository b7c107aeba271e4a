"""Judges a config inside a worker, at each point where more of it is settled."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
from typing import Any

from trainguard.api import Setting, Settings, Unknown
from trainguard.live import Call, must_agree
from trainguard_deepspeed.config import BATCH_KEYS, Config
from trainguard_deepspeed.guards.facts import config_from, judge, worker_launch
from trainguard_deepspeed.readers import auto_values
from trainguard_deepspeed.readers.locate import under_trainer
from trainguard_deepspeed.rules.judging import is_secret

# What holds of a config however the program goes on to complete it.
_SETTLED_EARLY = (
    "deepspeed-removed-key",
    "deepspeed-unknown-key",
    "deepspeed-deprecated-key",
    "deepspeed-duplicate-key",
    "deepspeed-invalid-value",
    "deepspeed-loss-scale",
)
_DECIDED_BY_THE_PARSER = (
    *_SETTLED_EARLY,
    "deepspeed-config-twice",
    "deepspeed-batch-invalid",
    "deepspeed-batch-mismatch",
    "deepspeed-fp16-and-bf16",
    "deepspeed-master-weights",
)
# What belongs to a host, and what only logs.
_MAY_DIFFER = (
    r"path$|dir$|file$|name$|cores|^(aio|nebula)\."
    r"|^(tensorboard|wandb|csv_monitor|comet|flops_profiler|comms_logger)\."
    r"|^(steps_per_print|wall_clock_breakdown|memory_breakdown|dump_state|log_level)$"
)


def before_initialize(call: Call) -> None:
    arguments = call.get("args")
    places = (
        call.get("config"),
        call.get("config_params"),
        getattr(arguments, "deepspeed_config", None),
        getattr(arguments, "deepscale_config", None),
    )
    given = next((each for each in places if each is not None), None)
    config = config_from(worker_launch(), given, "deepspeed", "the config")
    if config is None:
        return
    if any(each is not None for each in places[:2]) and places[2] is not None:
        config.named_twice = Setting("--deepspeed_config", places[2])
    pipeline = sys.modules["deepspeed"].PipelineModule
    model = call.get("model")
    _count_replicas(config, model.mpu() if isinstance(model, pipeline) else call.get("mpu"))
    config.may_split = config.may_split or bool(call.get("mesh_param"))
    if "elasticity" in config.entries:
        config.partitioned = any(hasattr(each, "ds_id") for each in model.parameters())
    config.has_optimizer = call.get("optimizer") is not None
    for block, argument in (("optimizer", "optimizer"), ("scheduler", "lr_scheduler")):
        if call.get(argument) is not None:
            config.overridden.add(block)
    # TRL and its kin wrap a frozen model with a half-filled copy of the training config.
    frozen = call.get("model_parameters") is None and not config.has_optimizer
    if frozen and "optimizer" not in config.entries:
        config.overridden.add("scheduler")
    judge(config, _DECIDED_BY_THE_PARSER if frozen and "accelerate" in sys.modules else None)
    # Ranks that differ may hang in `initialize`, but it may also be what makes the process group.
    if sys.modules["torch.distributed"].is_initialized():
        _compare_ranks(config)
    else:
        call.state = config


def after_initialize(call: Call) -> None:
    if call.state is not None:
        _compare_ranks(call.state)


def _compare_ranks(config: Config) -> None:
    # Not the derived batch sizes, which are known only where the group was there in time.
    shared = {
        path: setting.raw
        for path, setting in config.launch.sections["deepspeed"].entries.items()
        if setting.known and (setting.given or path not in BATCH_KEYS)
        if not is_secret(path) and not re.search(_MAY_DIFFER, path)
    }
    must_agree("deepspeed", shared)


def _count_replicas(config: Config, mpu: Any) -> None:
    if hasattr(mpu, "get_data_parallel_world_size"):
        size: Any = Unknown("the model-parallel groups are not built yet")
        with contextlib.suppress(RuntimeError, AssertionError, AttributeError, ValueError):
            size = mpu.get_data_parallel_world_size()
        config.replicas = Setting("data-parallel size", size, given=False)
    elif mpu is not None:
        config.may_split = True


def before_zero_init(call: Call) -> None:
    given = call.get("config") or call.get("config_dict_or_path")
    config = config_from(worker_launch(), given, "deepspeed", "the config")
    if config is None:
        return
    _count_replicas(config, call.get("mpu"))
    if not sys.modules["deepspeed.comm"].is_initialized():
        config.may_split = True  # DeepSpeed then counts one rank
    judge(config, _DECIDED_BY_THE_PARSER)


def before_trainer_fills(call: Call) -> None:
    if call.get("auto_find_batch_size"):
        return
    arguments, held = call.get("args"), call.get("self").config
    launch = worker_launch()
    world = Setting("world size", arguments.world_size, given=False)
    launch.topology = launch.topology._replace(world_size=world)
    # The file has line numbers and duplicate keys to offer, and was read a moment ago.
    named = arguments.deepspeed if isinstance(arguments.deepspeed, str) else held
    config = config_from(launch, named, "trainer", "--deepspeed")
    if config is not None:
        under_trainer(config, _trainer_settings(arguments), flags_first=True)
        judge(config)


def _trainer_settings(arguments: Any) -> Settings:
    settings = Settings()
    for field in dataclasses.fields(arguments):
        if field.name in auto_values.TRAINER_ARGUMENTS:
            raw = getattr(arguments, field.name)
            given = raw != field.default
            settings[field.name] = Setting(
                f"--{field.name}", getattr(raw, "value", raw), given=given
            )
    return settings


def after_plugin(call: Call) -> None:
    plugin = call.get("self")
    if hasattr(plugin.hf_ds_config, "mismatches"):  # the Trainer's, which has been judged
        return
    config = config_from(worker_launch(), plugin.deepspeed_config, "accelerate", "the config")
    if config is not None:
        auto_values.leave_to_the_job(config)
        judge(config, _SETTLED_EARLY)


def failed_to_load(call: Call) -> None:
    """Accelerate and the Trainer could not read a config; the readers can say why."""
    config_from(worker_launch(), call.get("config_file_or_dict"), "accelerate", "the config")
