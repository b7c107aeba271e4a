"""The `optimizer` block, and the checks that it shares with `scheduler`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from trainguard.api import (
    Finding,
    Launch,
    NotKnown,
    Release,
    Setting,
    Unknown,
    error,
    nearest_name,
    note,
    rule,
    source_of,
    warning,
)
from trainguard_deepspeed.coercion import is_number
from trainguard_deepspeed.config import CONFIG, Config, ConfigValue
from trainguard_deepspeed.phases import ONCE_COMPLETE
from trainguard_deepspeed.releases import RELEASES, entry_names, is_strict
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE, Usage

_TORCH = "class:torch.optim."
# The class behind each type: on the GPU, and with the optimizer offloaded.
_CLASSES = {
    "adam": ("FusedAdam", "DeepSpeedCPUAdam"),
    "adamw": ("FusedAdam", "DeepSpeedCPUAdam"),
    "adagrad": ("torch.optim.Adagrad", "DeepSpeedCPUAdagrad"),
    "lamb": ("FusedLamb", "FusedLamb"),
    "lion": ("FusedLion", "DeepSpeedCPULion"),
    "onebitadam": ("OnebitAdam", "OnebitAdam"),
    "onebitlamb": ("OnebitLamb", "OnebitLamb"),
    "zerooneadam": ("ZeroOneAdam", "ZeroOneAdam"),
}
_NEVER_WITH_ZERO = ("onebitadam", "onebitlamb", "zerooneadam")
_NUMBERS: tuple[str, ...] = ("lr", "eps", "weight_decay", "warmup_min_lr", "warmup_max_lr")
_NUMBERS += ("warmup_num_steps", "total_num_steps", "warmup_min_ratio", "cos_min_ratio")


def block_type(launch: Launch, block: str) -> Setting[Any] | None:
    config, usage = launch[CONFIG], launch[USAGE]
    setting = config.get(f"{block}.type")
    if setting is None or setting.value is None:
        return None
    if block in usage.overridden:
        raise NotKnown(Unknown(f"the program may pass its own {block} to deepspeed.initialize"))
    return setting


def _is_optimizer(name: str, release: Release) -> bool:
    return f"optimizer:{name.lower()}" in release.entries or _TORCH + name in release.entries


@rule("deepspeed-type-missing", "error", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def type_missing(launch: Launch) -> Iterable[Finding]:
    """An `optimizer` or `scheduler` block has no `type`, so DeepSpeed builds nothing from it.

    The Trainer sees the block and does not build an optimizer either, so the job has none.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    for block in ("optimizer", "scheduler"):
        if not config.children(block) or config.get(f"{block}.type") or block in usage.overridden:
            continue
        start, fix = f"{block} has no {block}.type", f"Add {block}.type, or delete the block."
        if block == "optimizer" and usage.consumer == "trainer":
            message = f"{start}, so neither DeepSpeed nor the Trainer builds an optimizer."
            yield error(message, fix, config.entries[block])
        elif usage.consumer:  # an unknown program may read the parameters itself
            reads = source_of(launch).mentions(rf"""["']{block}["']""")
            message = f"{start}, so DeepSpeed silently ignores the block."
            yield (note if reads else warning)(message, fix, config.entries[block])


@rule(
    "deepspeed-optimizer-type", "error", needs=DEEPSPEED, per_release=RELEASES, phases=ONCE_COMPLETE
)
def optimizer_type(launch: Launch) -> Iterable[Finding]:
    """The optimizer's type is unknown, or ZeRO refuses it.

    The type must be one of DeepSpeed's own, in upper or lower case, or the exact name of a class in
    `torch.optim`. So `SGD` works, but `sgd` and the Trainer's `adamw_torch` do not. 0.19.7 removed
    the 1-bit optimizers. With ZeRO, optimizers other than Adam, Adagrad, Lion and Muon need
    `zero_allow_untested_optimizer`. Lamb needs dynamic loss scaling.
    """
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    setting = block_type(launch, "optimizer")
    if setting is None:
        return
    name = str(setting.value)
    if not _is_optimizer(name, release):
        key = f"optimizer:{name.lower()}"
        if gone := release.removed_in(key):
            cause, fix = f"was removed in DeepSpeed {gone}", "Use AdamW or Lamb."
        elif added := release.added_in(key):
            cause, fix = f"needs DeepSpeed {added}", "Upgrade, or use AdamW."
        else:
            near = nearest_name(name, entry_names(release, _TORCH), cutoff=0.55) or "AdamW"
            cause, fix = "is not an optimizer of DeepSpeed or torch.optim", f'Use "{near}".'
        message = f"{setting} {cause}, so the engine raises an AssertionError."
        yield usage.engine_fault(message, fix, setting)
    elif name.lower() in _NEVER_WITH_ZERO and config.stage:
        message = (
            f"{setting} does not work with {config.stage_setting}, so building the engine fails."
        )
        yield usage.engine_fault(message, "Use stage 0, or AdamW.", setting)
    elif config.stage and _is_untested(config, release, name):
        message = (
            f"{setting} is untested with {config.stage_setting}, and without "
            "zero_allow_untested_optimizer the engine raises an AssertionError."
        )
        yield usage.engine_fault(message, 'Add "zero_allow_untested_optimizer": true.', setting)
    elif name.lower() == "lamb" and _has_fixed_scale(config, release):
        scale = config.entries["fp16.loss_scale"]
        message = (
            f"{setting} needs dynamic loss scaling, but {scale} is a fixed scale. "
            "The engine raises an AssertionError."
        )
        yield usage.engine_fault(message, "Set fp16.loss_scale to 0.", scale)


def _has_fixed_scale(config: Config, release: Release) -> bool:
    counts = is_strict(release, "fp16") or config.switch("fp16.enabled")
    return counts and config.number("fp16.loss_scale", 0) > 0


def _is_untested(config: Config, release: Release, name: str) -> bool:
    own = f"optimizer:{name.lower()}" in release.entries
    tested = own and name.lower() not in ("lamb", "musgd")
    return not tested and not config.value("zero_allow_untested_optimizer")


def _accepted(config: Config, release: Release, name: str) -> Collection[str] | None:
    """Return the parameters that the optimizer takes, or None if they are not known."""
    if f"optimizer:{name.lower()}" not in release.entries:
        return release.entries.get(_TORCH + name, {}).get("params")
    if name.lower() not in _CLASSES or config.is_block("zero_optimization.zenflow"):
        return None
    chosen = _CLASSES[name.lower()][config.offload("optimizer") is not None]
    if name.lower() not in ("adam", "adamw"):
        return set(release.entries[f"class:{chosen}"]["params"])
    if config.value("optimizer.params.torch_adam"):
        chosen = "torch.optim.AdamW"
    taken = {*release.entries[f"class:{chosen}"]["params"], "torch_adam", "adam_w_mode"}
    if release.since("0.19.6"):
        taken.add("fp32_optimizer_states")
    return taken - {"adamw_mode"}  # the engine passes that one itself


@rule(
    "deepspeed-optimizer-params",
    "error",
    needs=DEEPSPEED,
    per_release=RELEASES,
    phases=ONCE_COMPLETE,
)
def optimizer_params(launch: Launch) -> Iterable[Finding]:
    """`optimizer.params` has a parameter that the optimizer does not take.

    The engine raises a `TypeError`. For `max_grad_norm` it raises a `ValueError`, because clipping
    belongs in the top-level key `gradient_clipping`.
    """
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    setting = block_type(launch, "optimizer")
    if setting is None or not _is_optimizer(str(setting.value), release):
        return
    params = config.children("optimizer.params")
    if norm := params.pop("max_grad_norm", None):
        message = f"{norm} is not an optimizer parameter, so the engine raises a ValueError."
        yield usage.engine_fault(message, "Move it to the top level, as gradient_clipping.", norm)
    accepted = _accepted(config, release, str(setting.value))
    if accepted is not None:
        yield from parameter_faults(usage, setting, params, accepted)


def parameter_faults(
    usage: Usage, kind: Setting[Any], params: dict[str, ConfigValue], accepted: Collection[str]
) -> Iterator[Finding]:
    for key, param in params.items():
        if key not in accepted:
            near = "lr" if key == "learning_rate" else nearest_name(key, sorted(accepted), 0.75)
            message = f"{kind} does not take {param.name}, so the engine raises a TypeError."
            fix = f"Did you mean {near}?" if near else "Delete it."
            yield usage.engine_fault(message, fix, param)
        elif not param.known or param.raw == "auto":
            continue
        elif key in _NUMBERS and isinstance(param.raw, str):
            message = f"{param} is a string and not a number, so training fails with a TypeError."
            yield usage.engine_fault(message, "Remove the quotes.", param)
        elif key == "betas" and not _is_pair(param.raw):
            message = f"{param} is not a list of two numbers, so the optimizer fails."
            yield usage.engine_fault(message, "Write it as in [0.9, 0.999].", param)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) >= 2 and all(map(is_number, value))
