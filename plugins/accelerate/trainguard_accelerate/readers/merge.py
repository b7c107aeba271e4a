"""Merges flags, config file and defaults in the same order as the launcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trainguard.api import (
    INTEGER,
    Launch,
    NotKnown,
    Release,
    Setting,
    Settings,
    ValueType,
    derive,
    invalid,
    one_of,
)
from trainguard_accelerate.releases import RELEASES, launcher_flags
from trainguard_accelerate.sections import LauncherOptions

# Each mode's switch and its distributed_type, in the order in which the launcher tries them.
MODES = {
    "use_deepspeed": "DEEPSPEED",
    "use_fsdp": "FSDP",
    "use_tp": "TP",
    "use_megatron_lm": "MEGATRON_LM",
    "multi_gpu": "MULTI_GPU",
    "tpu": "XLA",
}
_SWITCHES = (*MODES, "use_parallelism_config")
# No config file can change these.
_ONLY_FLAGS = ("cpu", "module", "no_python", "rdzv_backend", "same_network", "config_file")


def nested_dest(launch: Launch, block: str, key: str) -> str:
    """Return the launcher's name for a key of a block."""
    prefix = {"fsdp_config": "fsdp", "fp8_config": "fp8", "dynamo_config": "dynamo"}.get(block)
    if prefix is None or key.startswith(prefix):
        return key
    if prefix == "dynamo" and not launch.versions.match("accelerate", ">=1.14"):
        return key
    return f"{prefix}_{key}"


def merge(
    launch: Launch, flags: Settings, config: Settings | None, gpus: Setting[int]
) -> tuple[LauncherOptions, list[tuple[Setting[Any], ValueType]]]:
    """Return the options, and the values on which the launcher fails, which are then unknown.

    `gpus` is the number of GPUs that the launcher's own process sees.
    """
    release = RELEASES.of(launch)
    dashes = "--" if config is None else ""
    origin = config.origin if config and config.origin.file else flags.origin
    merged = LauncherOptions(origin=origin)
    for dest, default in launcher_flags(release).defaults.items():
        gap = flags.gap or (config.gap if config and dest not in _ONLY_FLAGS else None)
        name = f"--{dest}" if dest in _ONLY_FLAGS else dashes + dest
        merged[dest] = Setting(name, gap or default.raw, origin, given=False)
    if config is not None and not flags.gap:
        _apply_file(merged, config, release)
    merged.entries.update(flags.entries)
    if config is not None and not flags.gap:
        _apply_blocks(launch, merged, config, flags)
    _choose_mode(merged, flags, config)
    _fill(merged, "num_machines", 1)
    _fill(merged, "mixed_precision", "no")
    if config is None and merged["num_processes"].raw is None:
        _fill(merged, "num_processes", 1 if "cpu" in flags else gpus.unknown or max(gpus.value, 1))
    refused = _convert_values(merged, release)
    if config is None and not any(switch in flags for switch in (*MODES, "cpu")) and not flags.gap:
        processes = merged["num_processes"]
        # If the GPU count is unknown, a request for several processes implies several GPUs.
        several = derive("", lambda: processes.value > 1 and (not gpus.known or gpus.value > 1))
        merged["multi_gpu"] = merged["multi_gpu"].holding(several.raw)
    return merged, refused


def mode_of(merged: Settings) -> Setting[str]:
    """Return the distributed_type that takes effect, named after the setting that chose it."""
    if merged["cpu"].raw is not True:
        for switch, mode in MODES.items():
            if switch in merged and merged[switch].raw is not False:
                return merged[switch].convert(lambda _, mode=mode: mode)  # type: ignore[misc]
    return Setting("distributed_type", "NO", merged.origin, given=False)


def _fill(merged: Settings, dest: str, value: Any) -> None:
    if merged[dest].raw is None:
        merged[dest] = Setting(merged[dest].name, value, merged.origin, given=False)


def _apply_file(merged: Settings, config: Settings, release: Release) -> None:
    """The launcher uses a top-level key only if the default of its flag is None."""
    for dest, setting in merged.entries.items():
        if setting.raw is None and (facts := release.entries.get(f"key:{dest}")):
            merged[dest] = config.setting(dest, facts["default"])
    if "mixed_precision" not in config and "fp16" in config and config["fp16"].raw:
        merged["mixed_precision"] = config["fp16"].holding("fp16")
    if "dynamo_backend" in config:
        merged["dynamo_backend"] = config["dynamo_backend"]
    if "num_processes" not in config and config.setting("distributed_type").raw == "NO":
        merged["num_processes"] = merged["num_processes"].holding(1)
    if "use_cpu" in config:
        merged["use_cpu"] = config["use_cpu"]


def _apply_blocks(launch: Launch, merged: Settings, config: Settings, flags: Settings) -> None:
    for path, setting in config.entries.items():
        block, _, key = path.partition(".")
        if not key:
            continue
        dest = key
        try:
            dest = nested_dest(launch, block, key)
            if dest not in flags or launch.versions.match("accelerate", "<1.5"):
                merged[dest] = setting
        except NotKnown as stop:
            if dest in flags and str(flags[dest].raw).lower() != str(setting.raw).lower():
                merged[dest] = flags[dest].holding(stop.unknown)


def _choose_mode(merged: Settings, flags: Settings, config: Settings | None) -> None:
    switches = [switch for switch in _SWITCHES if switch in merged]
    if any(switch in flags for switch in (*MODES, "tpu_use_cluster")):
        for switch in switches:
            if switch not in flags and not (flags.gap and switch not in MODES):
                merged[switch] = merged[switch].holding(False)
    elif config is not None and not config.gap and not flags.gap:
        kind = config.setting("distributed_type")
        # MULTI_XPU, MULTI_NPU and the like are launched as MULTI_GPU is.
        devices = str(kind.raw).startswith("MULTI_") and kind.raw != "MULTI_CPU"
        for switch in switches:
            if switch in MODES:
                chosen = ("MULTI_GPU" if devices else kind.raw) == MODES[switch]
                merged[switch] = kind.holding(kind.unknown or chosen)
            else:
                block = config.setting("parallelism_config")
                merged[switch] = block.holding(block.raw not in (None, {}))


def _exactly(wanted: type) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        if not isinstance(value, wanted):
            raise TypeError(value)
        return value

    return parse


def _convert_values(merged: Settings, release: Release) -> list[tuple[Setting[Any], ValueType]]:
    """The launcher does not convert the file's values, so a wrong type fails when it is used."""
    unquoted = ValueType(_exactly(int), "a whole number without quotes")
    expected_types = {
        "num_machines": unquoted,
        "gpu_ids": ValueType(
            _exactly(str), "text, such as all, '0' in quotes, or 0,1 with no brackets"
        ),
    }
    if precisions := release.entries["enum:PrecisionType"].get("values"):
        expected_types["mixed_precision"] = one_of(precisions, str.lower)
    backends = release.entries["enum:DynamoBackend"].get("values")
    if backends and merged["use_deepspeed"].raw is False:
        expected_types["dynamo_backend"] = one_of(backends, str.upper)
    if merged["num_machines"].raw == 1 and mode_of(merged).raw != "NO":
        # On one machine the count goes to torchrun as text, and torchrun accepts these words.
        if merged["num_processes"].raw in ("auto", "cpu", "gpu", "xpu"):
            merged["num_processes"] = merged["num_processes"].convert(int)
        expected_types |= {"num_processes": INTEGER, "main_process_port": unquoted}
    else:
        expected_types["num_processes"] = unquoted
    if merged["num_machines"].raw != 1 and mode_of(merged).raw != "NO":
        expected_types["machine_rank"] = INTEGER
        if merged["machine_rank"].raw == 0:
            expected_types["main_process_port"] = unquoted
    refused = []
    for dest, expected in expected_types.items():
        if merged[dest].raw is not None:
            if (typed := expected.convert(merged[dest])) is None:
                refused.append((merged[dest], expected))
            merged[dest] = typed or invalid(merged[dest])
    return refused
