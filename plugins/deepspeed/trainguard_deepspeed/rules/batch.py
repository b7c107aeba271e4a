"""The three batch sizes, compared with each other and with the number of ranks."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from trainguard.api import (
    Finding,
    Launch,
    Setting,
    either,
    error,
    listed,
    nearest_multiples,
    note,
    rule,
    warning,
)
from trainguard_deepspeed.coercion import is_number
from trainguard_deepspeed.config import (
    ACCUMULATION,
    BATCH,
    BATCH_KEYS,
    CONFIG,
    FILLED_LATER,
    MICRO,
    Config,
)
from trainguard_deepspeed.phases import ONCE_PARSED
from trainguard_deepspeed.releases import RELEASES, oldest_and_newest
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE


def _sizes(config: Config) -> dict[str, Setting[Any]]:
    if config.value("elasticity.enabled"):
        return {}
    return {
        key: size
        for key in BATCH_KEYS
        if (size := config.entries.get(key)) and size.raw is not None
    }


def _is_size(value: Any) -> bool:
    return is_number(value) and 0 < value < 2**63


@rule("deepspeed-batch-invalid", "error", needs=DEEPSPEED, phases=ONCE_PARSED)
def batch_invalid(launch: Launch) -> Iterable[Finding]:
    """A batch size is missing, is in quotes, or is not above 0.

    DeepSpeed needs `train_batch_size` or `train_micro_batch_size_per_gpu`. It compares all three
    batch sizes as numbers, so `"8"` raises a `TypeError`.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    sizes = _sizes(config)
    for setting in sizes.values():
        if setting.known and setting.raw != "auto" and not _is_size(setting.raw):
            outcome = "an AssertionError" if is_number(setting.raw) else "a TypeError"
            message = f"{setting} is not a number above 0, so DeepSpeed raises {outcome}."
            yield error(message, "Write a positive whole number, without quotes.", setting)
    if BATCH not in sizes and MICRO not in sizes and not config.value("elasticity.enabled"):
        message = f"The config has neither {BATCH} nor {MICRO}, so DeepSpeed refuses it."
        value = '"auto"' if usage.consumer in ("trainer", "accelerate") else "the batch of one GPU"
        finding = error if usage.consumer else note  # many programs add it themselves
        yield finding(message, f"Set {MICRO} to {value}.", config.origin)


@rule("deepspeed-batch-mismatch", "error", needs=DEEPSPEED, phases=ONCE_PARSED)
def batch_mismatch(launch: Launch) -> Iterable[Finding]:
    """`train_batch_size` is not micro batch x accumulation steps x data-parallel ranks.

    `deepspeed.initialize` raises an `AssertionError`, usually after the model has loaded. If one
    of the sizes is left out, DeepSpeed computes it, and the result must be a whole number.

    With Megatron-DeepSpeed, the ranks are divided by the tensor, pipeline and sequence sizes. If a
    program may split the ranks in another way, a batch is reported only if it fits no split.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    sizes = _sizes(config)
    total = sizes.pop(BATCH, None)
    known = [setting for setting in sizes.values() if setting.known]
    if total is None or any(each.fixed.name in BATCH_KEYS for each in usage.mismatches):
        return
    if total.raw is FILLED_LATER:
        return  # the job computes it from the other two
    if not all(_is_size(each.value) for each in (total, *known)):
        return
    # The samples of one rank in one step, as far as the config fixes them.
    per_rank = math.prod(setting.value for setting in known)
    exact = len(known) == 2

    def fits(ranks: float) -> bool:
        step = per_rank * ranks
        return bool(total.value == step if exact else total.value % step == 0)

    report = warning if usage.may_resize else error
    factors = [str(setting) for setting in known]
    if not usage.replicas.known:
        if total.value % per_rank and all(isinstance(each.raw, int) for each in (total, *known)):
            message = (
                f"{total} is not a multiple of {' x '.join(factors)}, "
                "so DeepSpeed raises an AssertionError for any number of ranks."
            )
            nearest = either(nearest_multiples(total.value, per_rank))
            yield report(message, f"Set {BATCH} to {nearest} times the number of ranks.", total)
            return
        usage.replicas.require()
    candidates = _replica_counts(launch)
    if any(map(fits, candidates)):
        for setting in sizes.values():
            setting.require()
        return
    ranks = candidates[0]
    step = per_rank * ranks
    splits = f" ({listed(usage.parallel_flags)})" if usage.parallel_flags else ""
    factors.append(f"{ranks:g} data-parallel ranks{splits}")
    missing = [key for key in (MICRO, ACCUMULATION) if key not in sizes]
    relation = "is not" if exact else "is not a multiple of"
    effect = f"cannot compute {listed(missing)}, and raises" if missing else "raises"
    message = (
        f"{total} {relation} {' x '.join(factors)} = {step:g}. "
        f"DeepSpeed {effect} an AssertionError."
    )
    yield report(message, _fix(config, total, sizes, step, exact), total)


def _replica_counts(launch: Launch) -> list[float]:
    """Return the data-parallel sizes that the batch check may use, the most likely one first."""
    config, usage = launch[CONFIG], launch[USAGE]
    world = usage.replicas.value
    if usage.replicas is not launch.topology.world_size and not usage.may_split:
        return [world]  # the program's own groups override the config
    counts: list[float] = [world]
    sequence, replicas = config.value("sequence_parallel_size"), config.value("data_parallel_size")
    if _is_size(sequence):
        RELEASES.of(launch).require_tested()
        oldest, newest = oldest_and_newest(RELEASES.of(launch))
        divided = replicas if _is_size(replicas) else world / sequence
        # DeepSpeed reads the size from a dict since 0.17.0, and surely from a file since 0.18.6.
        if oldest.since("0.18.6"):
            counts = [divided]
        elif newest.since("0.17.0") or _is_size(replicas):
            counts = [divided, world]
    if usage.may_split:
        counts += [size for size in range(1, min(world, 2**16)) if world % size == 0]
    return [count for count in counts if count > 0] or [1]


def _fix(
    config: Config, total: Setting[Any], sizes: dict[str, Setting[Any]], step: float, exact: bool
) -> str:
    accumulation = sizes.get(ACCUMULATION)
    if accumulation and not accumulation.given and ACCUMULATION not in config.written:
        return f'Add "{ACCUMULATION}": "auto". Without the key, Accelerate sets it to 1.'
    if not exact:
        return f"Set {BATCH} to {either(nearest_multiples(int(total.value), max(int(step), 1)))}."
    steps = total.value * sizes[ACCUMULATION].value / step
    other = f", or {ACCUMULATION} to {steps:g}" if steps.is_integer() else ""
    return f"Set {BATCH} to {step:g}{other}."
