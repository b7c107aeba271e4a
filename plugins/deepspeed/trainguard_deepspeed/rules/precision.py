"""fp16 and bf16, and the types of gradients and master weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from trainguard.api import (
    Finding,
    Launch,
    NotKnown,
    Release,
    Setting,
    Unknown,
    error,
    rule,
    source_of,
    warning,
)
from trainguard.hardware import supports
from trainguard_deepspeed.coercion import to_bool
from trainguard_deepspeed.config import CONFIG, FILLED_LATER, Config
from trainguard_deepspeed.phases import ONCE_COMPLETE, ONCE_PARSED
from trainguard_deepspeed.releases import RELEASES, is_strict
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE

_SHORT_NAMES = {
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float": "fp32",
}


def _enabled(config: Config, name: str, release: Release | None = None) -> Setting[Any] | None:
    setting = config.get(config.precision_key(name))
    if setting is None:
        return None
    lax = release is not None and not is_strict(release, name)
    return setting if (setting.value if lax else to_bool(setting.value)) else None


def model_dtype(config: Config) -> str:
    return next((name for name in ("fp16", "bf16") if _enabled(config, name)), "fp32")


def accumulation_dtype(config: Config) -> str:
    name = str(config.value("data_types.grad_accum_dtype") or model_dtype(config))
    return _SHORT_NAMES.get(name.removeprefix("torch."), name)


def has_bf16_optimizer(config: Config) -> bool:
    """Return whether DeepSpeed's BF16_Optimizer takes the place of ZeRO's own."""
    types = model_dtype(config), accumulation_dtype(config)
    return config.stage == 1 and types == ("bf16", "fp32") and not config.offload("optimizer")


@rule("deepspeed-fp16-and-bf16", "error", needs=DEEPSPEED, per_release=RELEASES, phases=ONCE_PARSED)
def fp16_and_bf16(launch: Launch) -> Iterable[Finding]:
    """fp16 and bf16 are both on.

    DeepSpeed raises an `AssertionError`. If Accelerate's `mixed_precision` names one of them and
    the config turns on the other, Accelerate raises a `ValueError` before that.
    """
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    switches = [config.entries.get(config.precision_key(name)) for name in ("fp16", "bf16")]
    if any(each.fixed in switches for each in usage.mismatches):
        return
    asked = usage.mixed_precision
    if asked and asked.raw in ("fp16", "bf16", "fp8"):
        other = config.entries.get("bf16.enabled" if asked.raw == "fp16" else "fp16.enabled")
        if other and str(other.raw).lower() == "true":
            message = (
                f"{asked} asks for {asked.raw}, but the DeepSpeed config has {other}, "
                "so Accelerate raises a ValueError."
            )
            yield error(message, f'Set {other.name} to "auto", or ask for that precision.', other)
            return
    if any(each is None or each.raw is False for each in switches):
        return
    if all(each and each.raw is FILLED_LATER for each in switches):
        return  # one choice of precision fills both
    fp16, bf16 = (_enabled(config, name, release) for name in ("fp16", "bf16"))
    if fp16 and bf16:
        message = f"{fp16} and {bf16} are both on, so DeepSpeed raises an AssertionError."
        yield error(message, "Turn one off. On the A100 and later, bf16 is the usual choice.", fp16)


@rule(
    "deepspeed-precision-unsupported",
    "error",
    needs=DEEPSPEED,
    phases=ONCE_COMPLETE,
    evidence="DeepSpeed's source",
)
def precision_unsupported(launch: Launch) -> Iterable[Finding]:
    """The GPU does not support the half precision that the config turns on.

    DeepSpeed raises a `ValueError` for fp16 below compute capability 7, unless the GPU has
    capability 6 and `DS_ALLOW_DEPRECATED_FP16=1` is set. Below capability 8 torch emulates bf16,
    which is slow, and some kernels fail.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    if fp16 := _enabled(config, "fp16"):
        gpu = launch.gpu.value
        major = gpu.capability[0] if gpu.capability else 7
        if major < 6 or (major == 6 and launch.env.value("DS_ALLOW_DEPRECATED_FP16") != "1"):
            message = (
                f"{fp16} needs compute capability 7, but the {gpu} has only {major}. "
                "DeepSpeed raises a ValueError."
            )
            fix = "Turn fp16 off."
            if major == 6:
                fix = "Turn fp16 off, or export DS_ALLOW_DEPRECATED_FP16=1."
            yield usage.engine_fault(message, fix, fp16)
    bf16 = _enabled(config, "bf16")
    # If the Trainer or Accelerate is asked for bf16, another plugin reports it.
    asked = usage.mixed_precision and usage.mixed_precision.raw == "bf16"
    if bf16 and not asked and not supports(launch.gpu.value, "bf16"):
        message = (
            f"{bf16} is set, but the {launch.gpu.value} has no bf16 hardware. "
            "It is emulated slowly, and some cuBLAS and NCCL calls fail."
        )
        yield warning(message, "Use fp16, or a GPU of compute capability 8 or more.", bf16)


@rule(
    "deepspeed-master-weights", "error", needs=DEEPSPEED, per_release=RELEASES, phases=ONCE_PARSED
)
def master_weights(launch: Launch) -> Iterable[Finding]:
    """Master weights or optimizer states are in half precision, but a required setting is missing.

    They need ZeRO, and before 0.18.3 they need stage 2. `bf16_optimizer_states` also needs
    `bf16_master_weights_and_grads`. Half-precision master weights with fp32 states need an
    offloaded optimizer. Otherwise DeepSpeed raises an `AssertionError`.
    """
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    master, states = "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"
    stages = (1, 2, 3) if release.since("0.18.3") else (2,)
    for path in ("fp16.fp16_master_weights_and_grads", master, states):
        if path not in config.entries or path not in release.entries or not config.switch(path):
            continue
        setting = config.entries[path]
        if path.startswith("fp16") and not (is_strict(release, "fp16") or _enabled(config, "fp16")):
            continue
        fails = "so DeepSpeed raises an AssertionError"
        if config.stage not in stages:
            message = f"{setting} does not work with {config.stage_setting}, {fails}."
            yield error(message, f"Use stage 2, or delete {path}.", setting)
        elif path == states and not config.switch(master):
            yield error(
                f"{setting} is set without {master}, {fails}.", f"Turn {master} on.", setting
            )
        elif path != states and _needs_offload(launch, path == master and config.switch(states)):
            message = f"{setting} is set without zero_optimization.offload_optimizer, {fails}."
            yield usage.engine_fault(message, f"Offload the optimizer, or delete {path}.", setting)


def _needs_offload(launch: Launch, half_states: bool) -> bool:
    config, usage = launch[CONFIG], launch[USAGE]
    built = usage.trains(config) and not has_bf16_optimizer(config)
    return built and not half_states and not config.offload("optimizer")


@rule("deepspeed-accumulation-dtype", "error", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def grad_accumulation_dtype(launch: Launch) -> Iterable[Finding]:
    """Without ZeRO, DeepSpeed does not support this type for accumulating gradients.

    At stage 0, `data_types.grad_accum_dtype` must be the type of the model. Otherwise the engine
    raises a `NotImplementedError`. Older releases differ for a bf16 model. Before 0.18.5, they
    also accept fp32. Before 0.17.6, they accept bf16 only for a `PipelineModule`.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    setting = config.get("data_types.grad_accum_dtype")
    if setting is None or setting.value is None:
        return
    accumulation = accumulation_dtype(config)
    if accumulation not in ("fp16", "bf16", "fp32", "int8"):
        message = f"{setting} is not a type, so the engine raises a ValueError."
        yield usage.engine_fault(message, "Use fp32, bf16 or fp16.", setting)
        return
    # DeepSpeed compares the types only if it has an optimizer.
    has_optimizer = usage.has_optimizer or "optimizer" in config.entries or not launch.in_worker
    if config.stage == 0 and has_optimizer and not _accumulates_without_zero(launch, accumulation):
        message = (
            f"{setting} is not supported for a model in {model_dtype(config)} at "
            f"{config.stage_setting}, so the engine raises a NotImplementedError."
        )
        yield usage.engine_fault(message, "Use ZeRO stage 1, or delete the key.", setting)


def _accumulates_without_zero(launch: Launch, accumulation: str) -> bool:
    config, usage = launch[CONFIG], launch[USAGE]
    model = model_dtype(config)
    if (model, accumulation) == ("bf16", "fp32"):
        return not RELEASES.of(launch).since("0.18.5")
    if model != accumulation:
        return False
    if model != "bf16" or usage.is_pipeline or RELEASES.of(launch).since("0.17.6"):
        return True
    if usage.consumer == "trainer" or launch.in_worker:
        return False
    # Only a script that builds its engine in view shows that the model is not a pipeline.
    if usage.may_split or usage.parallel_flags or not source_of(launch).mentions(r"\.initialize\("):
        raise NotKnown(Unknown("the program may train a PipelineModule"))
    return False
