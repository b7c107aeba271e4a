"""TRL's settings."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from trainguard.api import Finding, Launch, Setting, counted, error, rule
from trainguard_recipes.releases import TRL_RELEASES, behaves_since
from trainguard_recipes.rules.refusals import exclusive, indivisible
from trainguard_recipes.sections import TRL


@rule("trl-settings-conflict", "error", needs=TRL)
def settings_conflict(launch: Launch) -> Iterable[Finding]:
    """TRL refuses `load_in_4bit` together with `load_in_8bit`."""
    yield from exclusive("TRL", launch[TRL], [("load_in_4bit", "load_in_8bit")])


@rule("trl-generations-indivisible", "error", needs=TRL)
def generations_indivisible(launch: Launch) -> Iterable[Finding]:
    """In GRPO or RLOO, the completions of a step do not divide into groups of `num_generations`.

    A step generates the micro batch times the ranks times `steps_per_generation`, which defaults to
    the accumulation steps. TRL 0.15 and 0.16 leave out the last factor. The evaluation batch of all
    ranks must also divide into groups, and a training group needs at least two completions.

    `trl grpo` and `trl rloo` first build the config in one process, before any rank starts. Under
    those commands the settings must therefore also fit a single rank.
    """
    settings = launch[TRL]
    first = {"grpo": "0.15", "rloo": "0.22"}.get(settings.command)
    if first is None or not behaves_since(launch, TRL_RELEASES, first):
        return
    if (groups := settings.setting("num_generations")).raw == 1:
        message = f"TRL compares the completions of a prompt, so it refuses {groups} and stops."
        yield error(message, f"Set {groups.name} to 2 or more.", groups)
        return
    if launch.tool and behaves_since(launch, TRL_RELEASES, "0.18") and (fault := _fault(launch, 1)):
        world = launch.topology.world_size
        if not world.known or not _fault(launch, world.value):
            message = (
                f"{launch.tool} first tests the settings in one process, before it starts the "
                f"ranks. {fault.message}"
            )
            start = f"torchrun -m trl.scripts.{settings.command}"
            yield fault._replace(message=message, fix=f"{fault.fix} Or start it with {start}.")
            return
    if fault := _fault(launch, launch.topology.world_size.value):
        yield fault


def _fault(launch: Launch, ranks: int) -> Finding | None:
    option = launch[TRL].setting
    groups, batch = option("num_generations"), option("per_device_train_batch_size")
    total, steps = option("generation_batch_size"), option("steps_per_generation")
    if _count(total) and _count(steps):
        message = f"{total} and {steps} are both set, and TRL stops with a ValueError."
        return error(message, "Remove one of them.", total)
    if not (_count(groups) and _count(batch)):
        return None
    if _count(total):
        if total.value % (batch.value * ranks):
            message = (
                f"{total} is not a multiple of {batch.describe()} x {counted(ranks, 'rank')}, so "
                "TRL stops with a ValueError."
            )
            return error(message, f"Make it a multiple of {batch.value * ranks}.", total)
        fault = indivisible("TRL", groups, total.value, str(total))
    else:
        steps = steps if _count(steps) else option("gradient_accumulation_steps")
        factors, count = f"{batch.describe()} x {counted(ranks, 'rank')}", batch.value * ranks
        if behaves_since(launch, TRL_RELEASES, "0.17"):
            factors, count = f"{factors} x {steps.describe()}", count * _count(steps)
        fault = indivisible("TRL", groups, count, factors)
    evaluates = option("eval_strategy").value not in ("no", None)
    if fault or not (evaluates and behaves_since(launch, TRL_RELEASES, "0.22")):
        return fault
    batch, own = option("per_device_eval_batch_size"), option("num_generations_eval")
    factors = f"{batch.describe()} x {counted(ranks, 'rank')}"
    return indivisible("TRL", own if _count(own) else groups, _count(batch) * ranks, factors)


def _count(setting: Setting[Any]) -> int:
    """Return a positive whole number, or 0 for any other value."""
    return max(setting.value, 0) if isinstance(setting.value, int) else 0
