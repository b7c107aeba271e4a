"""Values of the wrong type, out of bounds, or left as "auto"."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

from trainguard.api import Facts, Finding, Launch, either, error, rule, warning
from trainguard_deepspeed.coercion import CONVERTERS, is_number, to_bool, to_float, to_int
from trainguard_deepspeed.config import BATCH_KEYS, CONFIG, Block
from trainguard_deepspeed.phases import ELASTIC_CALL, ONCE_COMPLETE, ONCE_LOADED
from trainguard_deepspeed.releases import RELEASES, is_strict, key_facts
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE

_KINDS = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "a string"}
_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}
_DTYPES = ("fp16", "bf16", "fp32", "float16", "bfloat16", "float32", "half", "float", "int8")
# Keys that DeepSpeed checks without pydantic: their choices, and whether case is ignored.
_CHOICES = {
    "communication_data_type": (_DTYPES[:3], True),
    "seq_parallel_communication_data_type": (_DTYPES[:3], True),
    "seq_parallel_comm_data_type": (_DTYPES[:3], True),
    "gradient_allreduce_op": (("mean", "sum"), True),
    "log_level": (("debug", "info", "warning", "error", "critical"), True),
    "checkpoint.tag_validation": (("warn", "ignore", "fail"), True),
    "torch_autocast.dtype": (_DTYPES, False),
}
_TRUE_BOOLEANS = ("wall_clock_breakdown", "flops_profiler.enabled", "deterministic_mode")
# Blocks that need not be objects.
_TAKE_ANYTHING = ("quantize_training", "eigenvalue", "expert_parallel")
_TAKE_NULL = ("bf16", "bfloat16", "aio", "checkpoint.writer")
# DeepSpeed uses these as numbers, even if they are still "auto".
_NEEDS_A_NUMBER = (*BATCH_KEYS, "gradient_clipping", "steps_per_print")


def _wanted(facts: Facts, value: Any) -> str | None:
    """Return what a strict block needs instead of `value`, or None if it accepts the value."""
    kind = facts.get("type")
    if kind is None or (value is None and facts.get("nullable")):
        return None
    if kind in ("block", "dict"):
        return None if isinstance(value, Block) else "a block of keys"
    if kind == "list":
        return None if isinstance(value, list) else "a list"
    typed: Any = CONVERTERS[kind](value)
    if "choices" in facts:
        return None if typed in facts["choices"] else either(facts["choices"])
    if typed is None:
        return _KINDS[kind] + (_example(facts, value) if kind == "int" else "")
    for name, (holds, words) in _BOUNDS.items():
        if name in facts and not holds(typed, facts[name]):
            return f"{words} {facts[name]}"
    return None


def _example(facts: Facts, value: Any) -> str:
    """Suggest a whole number near a fraction. Many sizes and scales refuse 0, so avoid that."""
    number = to_float(value)
    near = max(int(number), 1) if number is not None and 0 < number < 2**63 else None
    return f", such as {near}" if near and not _wanted(facts, near) else ""


def _lax_wanted(path: str, facts: Facts, value: Any) -> str | None:
    if facts.get("type") == "block" and not isinstance(value, Block):
        legacy = path == "zero_optimization" and isinstance(value, bool)
        lenient = path.startswith(_TAKE_ANYTHING) and not facts.get("strict")
        lenient = lenient or (path == "timers" and isinstance(value, str | list))
        taken = legacy or lenient or (value is None and path in _TAKE_NULL)
        return None if taken else "a block of keys"
    if path in _CHOICES and value is not None:
        choices, any_case = _CHOICES[path]
        text = str(value).lower() if any_case else str(value).removeprefix("torch.")
        return None if text in choices else either(choices[:3] if choices is _DTYPES else choices)
    if path in _TRUE_BOOLEANS and not isinstance(value, int):
        return "true or false"
    return None


def _strict_wanted(path: str, facts: Facts, value: Any) -> str | None:
    """As `_wanted`, with the exceptions that DeepSpeed's own validators make."""
    if path.startswith("zero_optimization.leaf_module") and (
        value is None if facts.get("type") == "block" else isinstance(value, str)
    ):
        return None
    if path == "tensor_parallel.dtype":
        return "a torch.dtype, which only Python code can give"
    if path.endswith("zenflow.select_strategy"):
        facts = {**facts, "choices": ("auto", "step", "epoch")}
    elif path.endswith(("zenflow.select_interval", "zenflow.update_interval")):
        fits = is_number(value) and value % 1 == 0 and (value >= 1 or "select" in path)
        return None if fits else 'a positive whole number or "auto"'
    elif path.startswith("quantization.subchannel") and path.endswith(".block_size"):
        facts = {**facts, "choices": (0, 32, 64, 128, 256)}
    return _wanted(facts, value)


@rule(
    "deepspeed-invalid-value",
    "error",
    needs=DEEPSPEED,
    per_release=RELEASES,
    phases=(*ONCE_LOADED, ELASTIC_CALL),
)
def invalid_value(launch: Launch) -> Iterable[Finding]:
    """A value has a type or a size that DeepSpeed refuses.

    An integer setting accepts `5e8` and `"500"`. It does not accept `"5e8"`, or a fraction such as
    the result of 0.9 x hidden size x hidden size. In Hjson, a bare word such as `False,` is a
    string that runs to the end of its line.
    """
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    for path, setting in config.known_entries():
        facts = key_facts(release, path)
        if facts is None or setting.raw == "auto":
            continue
        strict = is_strict(release, path.rpartition(".")[0])
        wanted = (_strict_wanted if strict else _lax_wanted)(path, facts, setting.raw)
        if wanted:
            outcome = "a ValidationError" if strict else "an exception"
            message = f"{setting} is not {wanted}, so DeepSpeed raises {outcome}."
            report = usage.engine_fault if path == "log_level" else error  # only an engine reads it
            yield report(message, f"Make it {wanted}.", setting)


@rule("deepspeed-loss-scale", "error", needs=DEEPSPEED, per_release=RELEASES, phases=ONCE_LOADED)
def loss_scale(launch: Launch) -> Iterable[Finding]:
    """An fp16 loss-scale setting is out of range.

    An infinite `loss_scale` makes every gradient overflow. Since 0.18.8, DeepSpeed refuses an
    infinite or negative scale. Since 0.19.3, dynamic scaling needs a `loss_scale_window` and a
    `min_loss_scale` above 0.
    """
    config, release = launch[CONFIG], RELEASES.of(launch)
    block = config.children("fp16")
    scale = block.get("loss_scale")
    number = config.number("fp16.loss_scale", 0)
    if scale and not math.isfinite(number) and config.switch("fp16.enabled"):
        message = f"{scale} makes every gradient overflow. DeepSpeed 0.18.8 and later refuse it."
        yield error(message, "Use 0 for dynamic scaling, or a finite number.", scale)
    elif (
        scale
        and release.since("0.18.8")
        and (type(scale.raw) is bool or not 0 <= number < math.inf)
    ):
        message = f"{scale} is not a valid scale, so DeepSpeed raises a ValidationError."
        yield error(message, "Use 0 for dynamic scaling, or a positive number.", scale)
    for key in ("loss_scale_window", "min_loss_scale") if release.since("0.19.3") else ():
        setting = block.get(key)
        if setting is None or (whole := to_int(setting.value)) is None:
            continue
        if type(setting.raw) is bool or (
            whole <= 0 and not number and config.switch("fp16.enabled")
        ):
            message = f"{setting} is not a number above 0, so {release} raises a ValidationError."
            yield error(message, "Make it 1 or more.", setting)


@rule("deepspeed-unusable-number", "error", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def unusable_number(launch: Launch) -> Iterable[Finding]:
    """`gradient_clipping` or `steps_per_print` passes DeepSpeed's checks, but the first step fails.

    A quoted number raises a `TypeError`, and `steps_per_print: 0` a `ZeroDivisionError`.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    clipping = config.entries.get("gradient_clipping")
    if clipping and clipping.known and clipping.raw != "auto" and not is_number(clipping.raw):
        message = f"{clipping} is not a number, so the first step raises a TypeError."
        yield usage.engine_fault(message, "Write a number. 0 turns clipping off.", clipping)
    steps = config.entries.get("steps_per_print")
    if steps and steps.known and steps.raw != "auto" and (steps.raw == 0 or type(steps.raw) is str):
        outcome = "ZeroDivisionError" if steps.raw == 0 else "TypeError"
        message = f"{steps} makes the first step raise a {outcome}."
        yield usage.engine_fault(message, "Make it a positive number, or delete it.", steps)


@rule(
    "deepspeed-string-is-true",
    "warning",
    needs=DEEPSPEED,
    per_release=RELEASES,
    phases=(*ONCE_COMPLETE, ELASTIC_CALL),
)
def string_is_true(launch: Launch) -> Iterable[Finding]:
    """A switch is the string "false", which counts as true.

    Outside its pydantic models, DeepSpeed treats any string that is not empty as true. In Hjson, a
    bare `False` is also a string.
    """
    config, release = launch[CONFIG], RELEASES.of(launch)
    for path, setting in config.entries.items():
        if not isinstance(setting.raw, str) or to_bool(setting.raw.rstrip(", ")) is not False:
            continue
        switch = isinstance((key_facts(release, path) or {}).get("default"), bool)
        lax = not is_strict(release, path.rpartition(".")[0]) and path not in _TRUE_BOOLEANS
        if switch and lax:
            message = f"{setting} is a string, so DeepSpeed treats it as true."
            yield warning(message, "Write false, in lower case and without quotes.", setting)


@rule(
    "deepspeed-auto-unfilled", "error", needs=DEEPSPEED, per_release=RELEASES, phases=ONCE_COMPLETE
)
def auto_unfilled(launch: Launch) -> Iterable[Finding]:
    """A value is "auto", and nothing fills it in.

    Only the Trainer and Accelerate fill in "auto", and only for certain keys. For any other key
    they raise a `ValueError`. DeepSpeed itself fails on "auto" in the batch sizes, in
    `gradient_clipping`, and in the parameters of the optimizer and the scheduler. In blocks such
    as `zero_optimization` it silently uses the default, so `stage` is 0.
    """
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    for path, setting in config.entries.items():
        if setting.raw != "auto":
            continue
        block, facts = path.rpartition(".")[0], key_facts(release, path) or {}
        fix = f"Give {setting.name} a value."
        if usage.consumer != "deepspeed":
            who = "The Trainer" if usage.consumer == "trainer" else "The program"
            message = (
                f"{setting} is never filled in. {who} and Accelerate have no value for this key, "
                'so Accelerate raises a ValueError ("not found in kwargs").'
            )
            yield error(message, fix, setting)
        elif path in _NEEDS_A_NUMBER or (
            block in ("optimizer.params", "scheduler.params")
            and block.partition(".")[0] not in usage.overridden
        ):
            if path in BATCH_KEYS and config.value("elasticity.enabled"):
                continue
            message = (
                f"{setting} reaches deepspeed.initialize, where nothing fills it in, "
                "so DeepSpeed raises a TypeError."
            )
            yield error(message, f'{fix} Only the Trainer and Accelerate know "auto".', setting)
        elif is_strict(release, block) and "default" in facts and facts["default"] != "auto":
            default = setting.holding(facts["default"])
            message = f"Nothing fills in {setting}, so DeepSpeed silently uses {default}."
            yield warning(message, fix, setting)
        elif path in ("fp16.enabled", "bf16.enabled"):
            message = f"Nothing fills in {setting}, so {release} treats it as true."
            yield warning(message, fix, setting)
