"""Settings that the launcher drops or overwrites before the workers see them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainguard.api import (
    Finding,
    Launch,
    Setting,
    dest_of,
    listed,
    note,
    rule,
    source_of,
    warning,
)
from trainguard_accelerate.fsdp_values import STRATEGY, SWITCH
from trainguard_accelerate.messages import mode_choice
from trainguard_accelerate.readers.launcher import INVOCATION
from trainguard_accelerate.readers.parallelism import SIZES
from trainguard_accelerate.releases import RELEASES
from trainguard_accelerate.sections import (
    ACCELERATE,
    ACCELERATE_FLAGS,
    ACCELERATE_YAML,
    FSDP,
    uses_deepspeed,
)

_DEEPSPEED_FLAGS = (
    "deepspeed_config_file",
    "zero_stage",
    "offload_optimizer_device",
    "offload_param_device",
    "gradient_accumulation_steps",
    "gradient_clipping",
)
_NO_EFFECT = {"gradient_accumulation_steps": (1,), "zero_stage": (0,)}


@rule("accelerate-mode-ignored", "warning", needs=ACCELERATE)
def mode_ignored(launch: Launch) -> Iterator[Finding]:
    """FSDP or DeepSpeed is configured, but the launcher runs another mode.

    `--multi_gpu` replaces the file's `distributed_type`. Under `MULTI_GPU`, nothing reads
    `fsdp_config`, `deepspeed_config` or their flags, so the job runs as DDP with the whole model on
    every GPU. The launcher's `--gradient_clipping` and `--gradient_accumulation_steps` also apply
    only to DeepSpeed.
    """
    mode = launch[INVOCATION].mode
    flags = launch[ACCELERATE_FLAGS]
    if mode.raw == "NO" or mode.value not in ("MULTI_GPU", "FSDP"):
        return
    trainer_shards = FSDP in launch and mode.value != "FSDP"
    if trainer_shards or uses_deepspeed(launch):
        return
    passed_on = {dest_of(word.text) for word in launch[INVOCATION].line.rest[1:]}
    deepspeed = [
        flags[key]
        for key in _DEEPSPEED_FLAGS
        if key in flags
        and key not in passed_on
        and flags[key].raw not in (*_NO_EFFECT.get(key, ()), "none")
    ]
    requests = {"DEEPSPEED": list(map(str, deepspeed))}
    if mode.value == "MULTI_GPU":
        requests["FSDP"] = [str(flags[key]) for key in flags if key.startswith("fsdp_")]
        for kind, asked in requests.items():
            asked[:0] = _in_file(launch, kind)
    for kind, asked in requests.items():
        if asked:
            yield _mode_finding(launch, mode, kind, asked)


def _in_file(launch: Launch, kind: str) -> list[str]:
    config = launch.get(ACCELERATE_YAML)
    if config is None:
        return []
    chosen, block = config.setting("distributed_type"), config.setting(f"{kind.lower()}_config")
    asked = [str(chosen)] if chosen.raw == kind else []
    return [*asked, block.name] if block.known and block.raw else asked


def _mode_finding(launch: Launch, mode: Setting[str], kind: str, asked: list[str]) -> Finding:
    flag = f"--use_{kind.lower()}"
    chooser, fix = mode_choice(mode), f"Write {mode.written_as(kind)}"
    if mode.name.startswith("-"):
        fix = f"Replace {mode.name} with {flag}" if mode.given else f"Pass {flag}"
        chooser = mode.name if mode.given else f"Without {flag}, the launcher"
    runs = "FSDP" if mode.value == "FSDP" else "plain, unsharded DDP"
    # The launch that uses this file may choose the mode with a flag.
    return (note if launch.is_lone_config else warning)(
        f"{chooser} runs {runs}, and ignores {listed(asked)}.",
        f"{fix}, or remove the settings that are not used.",
        mode,
    )


@rule("accelerate-parallelism-dropped", "warning", needs=ACCELERATE)
def parallelism_dropped(launch: Launch) -> Iterator[Finding]:
    """Parallel sizes are given, but the launcher does not pass them to the workers.

    With a mode flag such as `--use_fsdp`, the launcher does not turn on the file's
    `parallelism_config`. The size flags alone do not turn it on either. Before Accelerate 1.12,
    DeepSpeed launches also drop it. The job then uses plain data parallelism over all ranks.
    """
    merged, mode = launch[ACCELERATE], launch[INVOCATION].mode
    enabled = merged.entries.get("use_parallelism_config")
    sizes = {name: merged.setting(f"parallelism_config_{name}", 1) for name in SIZES}
    asked = [size for size in sizes.values() if size.given and size.raw != 1]
    passed_on = "ACCELERATE_USE_PARALLELISM_CONFIG" in launch[INVOCATION].exported
    if enabled is None or not asked or passed_on or mode.value == "NO":
        return
    data_parallel = sizes["dp_shard_size" if mode.value == "FSDP" else "dp_replicate_size"]
    if asked == [data_parallel] and data_parallel.value == launch.topology.world_size.value:
        return
    if "ParallelismConfig(" in source_of(launch).text:
        return
    if enabled.value:
        cause = f"{RELEASES.of(launch)} drops the sizes under {mode_choice(mode)}"
        fix = "Install accelerate>=1.12."
    elif asked[0].name.startswith("-") or not mode.name.startswith("-"):
        cause = "--use_parallelism_config is not given"
        fix = "Pass --use_fsdp --use_parallelism_config, or put the sizes in the config file."
    else:
        cause = f"{mode.name} on the command line leaves the file's parallelism_config off"
        other_way = ", or add --use_parallelism_config" if mode.value == "FSDP" else ""
        fix = f"Remove {mode.name}{other_way}."
    message = f"The job ignores {listed(asked)}, because {cause}."
    yield warning(message, fix, asked[0] if enabled.value else mode)


@rule("accelerate-variable-overwritten", "warning", needs=ACCELERATE)
def variable_overwritten(launch: Launch) -> Iterator[Finding]:
    """`accelerate launch` overwrites an exported variable with its own setting or default.

    The launcher passes its settings to the workers in `FSDP_*`, `PARALLELISM_CONFIG_*` and
    `ACCELERATE_MIXED_PRECISION`, and replaces any earlier values. `gpu_ids` replaces
    `CUDA_VISIBLE_DEVICES`; it does not select from that list.
    """
    invocation = launch[INVOCATION]
    for name, new in invocation.exported.entries.items():
        old = invocation.inherited.entries.get(name)
        if old is None or name.startswith("ACCELERATE_USE_") or _meaning(old) == _meaning(new):
            continue
        if name == "CUDA_VISIBLE_DEVICES":
            if set(new.value.split(",")) <= set(old.value.split(",")):
                continue
            fix = f"Write {new.written_as('all')}, or list the GPUs only there."
        else:
            fix = f"Remove the variable, and write {new.written_as(old.value)}."
        source = new if new.given else f"its default, {new}"
        message = f"{old} has no effect, because the launcher overwrites it with {source}."
        yield warning(message, fix, old)


def _meaning(setting: Setting[Any]) -> str:
    """Return the same text for equal values, such as 1 and true, or 2 and SHARD_GRAD_OP."""
    expected = STRATEGY if setting.name.lower().endswith("sharding_strategy") else SWITCH
    return str((expected.convert(setting) or setting).value).lower()
