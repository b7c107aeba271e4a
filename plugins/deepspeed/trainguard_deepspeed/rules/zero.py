"""ZeRO settings that do not work at the chosen stage, or with each other."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from trainguard.api import (
    Finding,
    Launch,
    Release,
    Setting,
    either,
    error,
    nearest_divisors,
    note,
    rule,
    source_of,
    warning,
)
from trainguard_deepspeed.coercion import to_int
from trainguard_deepspeed.config import CONFIG, GATHER, ZERO, Config
from trainguard_deepspeed.phases import ONCE_COMPLETE
from trainguard_deepspeed.releases import RELEASES
from trainguard_deepspeed.rules.precision import has_bf16_optimizer, model_dtype
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE, has_flag

_SAVES = r"save_16bit_model|save_model\(|get_state_dict\("


@rule("deepspeed-offload-ignored", "warning", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def offload_ignored(launch: Launch) -> Iterable[Finding]:
    """An offload setting does nothing, or less than it says, at this ZeRO stage.

    Parameters are offloaded only at stage 3, and optimizer states only from stage 1. Below stage 3
    `nvme` means plain CPU offload.
    """
    config = launch[CONFIG]
    param, optimizer = config.offload("param"), config.offload("optimizer")
    if not (param or optimizer) or config.stage >= 3:
        return
    stage = config.stage_setting
    if param:
        message = f"{param} is silently ignored at {stage}. Only stage 3 offloads parameters."
        yield warning(message, "Use stage 3, or delete offload_param.", param)
    if optimizer and config.stage == 0:
        message = f"{optimizer} offloads nothing at {stage}."
        yield warning(message, "Use stage 1, 2 or 3, or delete offload_optimizer.", optimizer)
    elif optimizer and optimizer.value == "nvme":
        message = f"{optimizer} offloads to the CPU at {stage}. Only stage 3 uses NVMe."
        yield warning(message, 'Use stage 3, or the device "cpu".', optimizer)


@rule("deepspeed-nvme-path", "error", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def nvme_path(launch: Launch) -> Iterable[Finding]:
    """Stage 3 offloads to NVMe without an `nvme_path`.

    Building the engine ends in a `TypeError` or an `AssertionError`. Accelerate's default for the
    path is the word `none`, which DeepSpeed takes for a folder in the working directory.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    # Only a running job can show that the config is used without an optimizer.
    trains = usage.trains(config) or not launch.live
    for what in ("optimizer", "param"):
        device, path = config.offload(what), f"{ZERO}offload_{what}.nvme_path"
        if not device or device.value != "nvme" or config.stage != 3:
            continue
        fix = "Set nvme_path to a folder on the drive."
        if config.value(path) in (None, "auto") and (what == "param" or trains):
            message = f"{device} has no {path}, so building the engine fails."
            yield usage.engine_fault(message, fix, device)
        elif config.value(path) == "none":
            message = f"{device} has no {path}, so it offloads to a folder named none."
            fix += f" In Accelerate's settings, the key is offload_{what}_nvme_path."
            yield warning(message, fix, device)


@rule(
    "deepspeed-stage-conflict", "error", needs=DEEPSPEED, per_release=RELEASES, phases=ONCE_COMPLETE
)
def stage_conflict(launch: Launch) -> Iterable[Finding]:
    """DeepSpeed refuses a setting at this ZeRO stage.

    A partial offload `ratio` and `reflow` need stage 3. `compute_grad_norm: false` needs stage 1
    or 2. Stages 2 and 3 with `reduce_scatter` refuse `prescale_gradients` and a
    `gradient_predivide_factor`. `autotp_size` works with stage 3 only since 0.19.4. Apex `amp`
    does not work with ZeRO.
    """
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    for setting, fix in _refused_by_the_config(config, release):
        message = (
            f"DeepSpeed refuses {setting} with {config.stage_setting} when it parses the config."
        )
        yield error(message, fix, setting)
    for setting, fix in _refused_by_the_engine(launch):
        message = (
            f"DeepSpeed refuses {setting} with {config.stage_setting} when it builds the engine."
        )
        yield usage.engine_fault(message, fix, setting)


def _present(config: Config, release: Release, path: str) -> Setting[Any] | None:
    return config.entries.get(path) if path in release.entries else None


def _refused_by_the_config(config: Config, release: Release) -> Iterator[tuple[Setting[Any], str]]:
    path = f"{ZERO}offload_optimizer.ratio"
    if 0 <= config.number(path, 1) < 1 and config.stage != 3:
        yield config.entries[path], "Use stage 3, or delete ratio."
    norm = _present(config, release, f"{ZERO}compute_grad_norm")
    if norm and not config.switch(norm.name, True) and config.stage not in (1, 2):
        yield norm, "Use stage 1 or 2, or delete it."
    reflow = _present(config, release, f"{ZERO}reflow")
    if reflow and config.is_block(reflow.name):
        half = model_dtype(config) != "fp32"
        if config.stage != 3 or not config.offload("optimizer") or not half:
            yield reflow, "Use stage 3 with offload_optimizer and bf16 or fp16, or delete reflow."
    operation = _present(config, release, "gradient_allreduce_op")
    if operation and str(operation.value).lower() == "sum" and config.stage == 3:
        yield operation, 'Use "mean", or a lower stage.'


def _refused_by_the_engine(launch: Launch) -> Iterator[tuple[Setting[Any], str]]:
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    if config.value("prescale_gradients") or config.value("gradient_predivide_factor", 1) != 1:
        averages = str(config.value("gradient_allreduce_op")).lower() != "sum"
        averages = averages or "gradient_allreduce_op" not in release.entries
        scatters = config.stage >= 2 and config.switch(f"{ZERO}reduce_scatter", True)
        if averages and scatters and usage.trains(config):
            key = "prescale_gradients" if config.value("prescale_gradients") else None
            setting = config.entries[key or "gradient_predivide_factor"]
            yield setting, f"Delete it, or set {ZERO}reduce_scatter to false."
    zenflow = _present(config, release, f"{ZERO}zenflow")
    flows = zenflow and config.is_block(zenflow.name) and config.stage in (1, 2)
    if zenflow and flows and not (config.offload("optimizer") or has_bf16_optimizer(config)):
        yield zenflow, "Add offload_optimizer, or delete zenflow."
    if config.switch(f"{ZERO}legacy_stage1") and config.stage:
        yield config.entries[f"{ZERO}legacy_stage1"], "Delete it."
    amp = _present(config, release, "amp.enabled")
    if amp and amp.value and config.stage:
        yield amp, "Use fp16 or bf16 instead of amp."
    split = _present(config, release, "tensor_parallel.autotp_size")
    splits = split and config.number(split.name, 0) > 1
    if split and splits and config.stage == 3 and not release.since("0.19.4"):
        yield split, "Use stage 2, or upgrade to DeepSpeed 0.19.4."
    norm = _present(config, release, f"{ZERO}compute_grad_norm")
    skipped = norm and not config.switch(norm.name, True) and config.stage in (1, 2)
    if norm and skipped and (config.number("gradient_clipping", 1) or config.offload("optimizer")):
        yield norm, "Set gradient_clipping to 0, and do not use offload_optimizer."


@rule("deepspeed-odd-bucket", "error", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def odd_bucket(launch: Launch) -> Iterable[Finding]:
    """`allgather_bucket_size` is odd, which stages 1 and 2 refuse with an `AssertionError`."""
    config, usage = launch[CONFIG], launch[USAGE]
    size = config.get(f"{ZERO}allgather_bucket_size")
    whole = to_int(size.value) if size else None
    odd = whole is not None and whole > 0 and whole % 2 == 1
    if size and whole and odd and config.stage in (1, 2) and not has_bf16_optimizer(config):
        message = f"{size} is odd, so with {config.stage_setting} DeepSpeed fails an assertion."
        yield usage.engine_fault(message, f"Use {whole + 1}.", size)


@rule("deepspeed-group-size", "error", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def group_size(launch: Launch) -> Iterable[Finding]:
    """`zero_hpz_partition_size` or `autotp_size` does not divide the world size.

    Building the process groups fails. DeepSpeed limits the partition size to the world size.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    for path in (f"{ZERO}zero_hpz_partition_size", "tensor_parallel.autotp_size"):
        size = to_int(config.value(path)) or 1
        partition = path.startswith(ZERO)
        if size <= 1 or (partition and config.stage != 3):
            continue
        world = launch.topology.world_size.value
        if world % size and (size < world or not partition):
            setting = config.entries[path]
            message = f"{setting} does not divide the {world} ranks, so building the groups fails."
            fix = f"Use {either(nearest_divisors(size, world))}."
            yield usage.engine_fault(message, fix, setting)


@rule("deepspeed-weights-not-saved", "warning", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def weights_not_saved(launch: Launch) -> Iterable[Finding]:
    """Stage 3 does not gather the weights, so saving the model writes no weights.

    Without `stage3_gather_16bit_weights_on_model_save`, `save_16bit_model` writes nothing, and the
    Trainer leaves only sharded checkpoints for `zero_to_fp32.py`. This is a warning if the program
    visibly saves the model or uses the Trainer. An explicit `false` counts as a deliberate choice.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    names = GATHER, GATHER.replace("stage3_", ""), GATHER.replace("16bit", "fp16")
    if config.value(f"{ZERO}stage") not in (3, "3") or any(map(config.switch, names)):
        return
    source = source_of(launch)
    direct = source.mentions("save_16bit_model\\(")
    if not direct and any(name in config.written or config.comes_from_flag(name) for name in names):
        return
    saves = source.mentions(_SAVES) or (
        not source and usage.consumer == "trainer" and not launch.live
    )
    adapter = has_flag(launch, "lora|peft") or source.mentions("(?i)peft")
    message = (
        f"{config.stage_setting} is set without {GATHER}, "
        "so save_16bit_model and save_model write no consolidated weights."
    )
    fix = "Set it to true (zero3_save_16bit_model for Accelerate), or run zero_to_fp32.py later."
    certain = direct or (saves and not adapter and bool(config.written))
    yield (warning if certain else note)(message, fix, config.stage_setting)


@rule(
    "deepspeed-clipping-default",
    "note",
    needs=DEEPSPEED,
    per_release=RELEASES,
    phases=ONCE_COMPLETE,
)
def clipping_default(launch: Launch) -> Iterable[Finding]:
    """The config leaves `gradient_clipping` to a default that changed from 0 to 1.0 in 0.19.3."""
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    default = release.entries["gradient_clipping"]["default"]
    if usage.consumer == "deepspeed" and "gradient_clipping" not in config.entries and default:
        message = (
            f"{release} clips gradients at {default} by default. Before 0.19.3, it did not clip."
        )
        yield note(message, "Set gradient_clipping. 0 turns it off.", config.origin)
