"""The fields of FullyShardedDataParallelPlugin, from its arguments or the FSDP_* variables."""

from __future__ import annotations

from typing import Any

from trainguard.api import INTEGER, Launch, Setting, Settings, ValueType, invalid, warning
from trainguard_accelerate.diagnostics import FSDP_INVALID_VALUE
from trainguard_accelerate.fsdp_values import (
    POLICY,
    PREFETCH,
    STATE_DICT,
    STRATEGY,
    SWITCH,
    variable_of,
)
from trainguard_accelerate.messages import converted, refusal
from trainguard_accelerate.releases import RELEASES
from trainguard_accelerate.sections import ACCELERATE, FsdpOptions

_RESHARD = SWITCH._replace(wanted="true or false, because FSDP2 takes no strategy or group size")


def read_fsdp(launch: Launch, arguments: Settings) -> FsdpOptions:
    """A field that this version of FSDP does not read stays as it was written."""
    fsdp = FsdpOptions()
    flags = RELEASES.of(launch).entries
    env = worker_variables(launch)

    def read(field: str, default: Any, expected: ValueType | None = None) -> Any:
        # A default gets the name under which this user would set it.
        name = f"fsdp_{field}" if ACCELERATE in launch else None
        setting = arguments.entries.get(field) or env.setting(variable_of(field), default, name)
        if field not in arguments and arguments.gap:
            setting = setting.holding(arguments.gap)
        if expected:
            setting = converted(launch, FSDP_INVALID_VALUE, setting, expected)
        fsdp[field] = setting
        return setting.raw

    version: object = 1
    if "--fsdp_version" in flags:
        version = read("version", 1, INTEGER._replace(wanted="1 or 2"))
        if isinstance(version, int) and version not in (1, 2):
            _report_version(launch, fsdp.version, read("reshard_after_forward", "FULL_SHARD"))
            fsdp["version"] = invalid(fsdp.version)
    else:
        fsdp["version"] = Setting("FSDP version", 1, given=False)
    read("sharding_strategy", "FULL_SHARD", STRATEGY if version == 1 else None)
    fsdp["asked_strategy"] = fsdp.sharding_strategy
    if version != 1:
        fsdp["sharding_strategy"] = Setting("sharding strategy", fsdp.version.unknown, given=False)
    if version == 2:
        read("reshard_after_forward", True, _RESHARD)
    else:
        as_argument = version == 1 and "reshard_after_forward" in arguments
        read("reshard_after_forward", None, STRATEGY if as_argument else None)
    read("backward_prefetch", "NO_PREFETCH", PREFETCH)
    default_state = "SHARDED_STATE_DICT" if version == 2 else "FULL_STATE_DICT"
    read("state_dict_type", fsdp.version.unknown or default_state, STATE_DICT)
    policy = read("auto_wrap_policy", "NO_WRAP", POLICY)
    read("transformer_cls_names_to_wrap", None)
    read("min_num_params", 0, INTEGER if policy == "SIZE_BASED_WRAP" else None)
    for field in ("cpu_offload", "activation_checkpointing", "cpu_ram_efficient_loading"):
        read(field, False, SWITCH)
    for field in ("use_orig_params", "sync_module_states", "forward_prefetch"):
        read(field, False, SWITCH if version == 1 else None)
    if "--fsdp_activation_checkpointing_offload" in flags:
        read("activation_checkpointing_offload", False, SWITCH)
    return fsdp


def worker_variables(launch: Launch) -> Settings:
    """A config file alone is judged as if the launcher's variables were the only ones."""
    alone = launch.is_lone_config and ACCELERATE in launch
    return Settings(launch.env.entries) if alone else launch.env


def _report_version(launch: Launch, version: Setting[int], reshard: object) -> None:
    """The plugin treats any other version as a half-configured FSDP1, if it gets that far."""
    message, fix = f"{version} is neither 1 nor 2", f"Write {version.written_as(2)}."
    if STRATEGY.convert(version.holding(reshard)) is None:
        finding = refusal(launch, f"{message}, so every worker raises KeyError.", fix, version)
    else:
        finding = warning(f"{message}, so Accelerate ignores most FSDP settings.", fix, version)
    launch.report(FSDP_INVALID_VALUE, finding)
