"""Checks Accelerate's settings objects in a worker, when they are built."""

from __future__ import annotations

import dataclasses
import enum
import sys
from typing import Any

from trainguard.api import Launch, Phase, Setting, Settings, Unknown
from trainguard.live import Call, enforce, live_launch, plugin_state
from trainguard_accelerate import phases
from trainguard_accelerate.readers.fsdp import read_fsdp
from trainguard_accelerate.readers.parallelism import read_parallelism
from trainguard_accelerate.readers.workers import add_fsdp, read_workers, takes_sizes_from_variables
from trainguard_accelerate.rules.wrapping import depends_on_model
from trainguard_accelerate.sections import CREATES_ACCELERATOR, FSDP, PARALLELISM, switched_on


@dataclasses.dataclass
class _State:
    # Phases whose rules have been applied. A later object holds the same settings under other
    # names, so it would draw the same findings again in other words.
    finished: set[Phase] = dataclasses.field(default_factory=set)


def _enforce(launch: Launch, *due: Phase) -> None:
    for phase in due:
        if phase not in plugin_state(_State).finished:
            enforce(launch, phase=phase)


def enforce_caller_arguments(launch: Launch) -> None:
    read_workers(launch)
    fsdp_phases = [phases.FSDP_OPTIONS_SET, phases.SHARDING_CHOSEN]
    # The Trainer gives a PEFT model a wrap policy of its own, later.
    policy_phases = [] if "peft" in sys.modules else [phases.WRAP_POLICY_FINAL]
    for phase in (*fsdp_phases, *policy_phases, phases.TRAINING_ARGUMENTS_SET):
        enforce(launch, phase=phase)
    if FSDP in launch:
        plugin_state(_State).finished.update(fsdp_phases)
        if launch[FSDP].auto_wrap_policy.raw == "NO_WRAP" and not depends_on_model(launch):
            plugin_state(_State).finished.update(policy_phases)


def before_fsdp_plugin(call: Call) -> None:
    launch = live_launch()
    launch[FSDP] = read_fsdp(launch, _plugin_fields(call.get("self")))
    _enforce(launch, phases.FSDP_OPTIONS_SET)
    # The finished plugin no longer shows that the user asked for no wrapping.
    policy = launch[FSDP].auto_wrap_policy
    if policy.given and policy.raw == "NO_WRAP":
        plugin_state(_State).finished.add(phases.WRAP_POLICY_FINAL)


def before_parallelism_config(call: Call) -> None:
    launch = live_launch()
    launch[PARALLELISM] = read_parallelism(launch, _fields(call.get("self")))
    _enforce(launch, phases.SIZES_SET)


def before_accelerator(call: Call) -> None:
    if any(call.get(name) for name in ("cpu", "deepspeed_plugin", "deepspeed_plugins")):
        return
    launch = live_launch()
    launch[CREATES_ACCELERATOR] = True
    plugin, sizes = call.get("fsdp_plugin"), call.get("parallelism_config")
    if sizes is not None or takes_sizes_from_variables(launch):
        launch[PARALLELISM] = read_parallelism(launch, _fields(sizes))
    if plugin is not None or switched_on(launch, "ACCELERATE_USE_FSDP"):
        add_fsdp(launch, _plugin_fields(plugin))
    _enforce(launch, phases.SHARDING_CHOSEN, phases.ACCELERATOR_CREATED)


def after_wrap_policy(call: Call) -> None:
    """Until the model is prepared, the script may still add a wrap policy."""
    plugin, model = call.get("self"), call.get("model")
    if plugin.auto_wrap_policy is not None or any(map(_is_sharded, model.modules())):
        return
    launch = live_launch()
    fields = _plugin_fields(plugin)
    by_size = plugin.min_num_params == 0
    policy = "SIZE_BASED_WRAP" if by_size else "NO_WRAP"
    fields["auto_wrap_policy"] = Setting("auto_wrap_policy", policy, given=by_size)
    size = sum(each.numel() for each in model.parameters())
    add_fsdp(launch, fields)["parameters"] = Setting("parameters", size)
    _enforce(launch, phases.WRAP_POLICY_FINAL)


def _is_sharded(module: Any) -> bool:
    """Return whether the user has applied FSDP1 or FSDP2 by hand."""
    kinds = {kind.__name__ for kind in type(module).__mro__}
    return bool(kinds & {"FullyShardedDataParallel", "FSDPModule"})


def _plain(value: Any) -> Any:
    return value.name if isinstance(value, enum.Enum) else value


def _fields(holder: Any) -> Settings:
    """Return the fields that are set. The others come from the environment."""
    values = vars(holder) if holder is not None else {}
    return Settings.of({k: _plain(v) for k, v in values.items() if v is not None})


def _plugin_fields(plugin: Any) -> Settings:
    fields = _fields(plugin)
    for name, setting in list(fields.entries.items()):
        if name == "cpu_offload" and not isinstance(setting.raw, bool):
            offloads = getattr(setting.raw, "offload_params", hasattr(setting.raw, "pin_memory"))
            fields[name] = setting.holding(offloads)
        elif not isinstance(setting.raw, str | int | list):
            fields[name] = setting.holding(Unknown(f"{name} is an object"))
    if "fsdp_version" in fields:
        fields["version"] = fields["fsdp_version"]
    return fields
