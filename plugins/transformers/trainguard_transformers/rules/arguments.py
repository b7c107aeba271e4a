"""What TrainingArguments refuses before any model is involved."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from trainguard.api import Finding, Launch, Setting, either, error, nearest_multiples, rule
from trainguard.hardware import supports
from trainguard_accelerate.sections import TRAINING_ARGUMENTS_SET
from trainguard_transformers.readers.trainer import TRAINER_INPUT
from trainguard_transformers.sections import TRAINER

_SCHEDULERS_WITH_A_METRIC = ("reduce_lr_on_plateau", "greedy")
_FAILS = "so the Trainer raises ValueError"


@rule("trainer-conflict", "error", needs=TRAINER, phases=[TRAINING_ARGUMENTS_SET])
def conflict(launch: Launch) -> Iterator[Finding]:
    """The Trainer does not accept a combination of settings.

    `fp16` and `bf16` cannot both be on. `dataloader_prefetch_factor` needs at least one worker in
    `dataloader_num_workers`. A scheduler that follows a metric, such as `reduce_lr_on_plateau`,
    needs evaluation to be on.
    """
    trainer = launch[TRAINER]
    for first, second in (("fp16", "bf16"), ("fp16_full_eval", "bf16_full_eval")):
        if trainer.is_on(first) and trainer.is_on(second):
            both = f"{trainer[first].describe()} and {trainer[second].describe()}"
            at = trainer[second] if trainer[second].given else trainer[first]
            fix = f"Write {either(trainer[each].written_as('false') for each in (first, second))}."
            yield error(f"{both} cannot both be on, {_FAILS}.", fix, at)
    factor = trainer.setting("dataloader_prefetch_factor")
    workers = trainer["dataloader_num_workers"]
    if factor.given and factor.raw is not None and _certain(launch, workers) and workers.value == 0:
        message = (
            f"{factor} needs worker processes, but the job has {workers.describe()}, {_FAILS}."
        )
        yield error(message, f"Write {workers.written_as(2)}, or remove {factor.name}.", factor)
    scheduler, evaluate = trainer["lr_scheduler_type"], _strategy(launch, "eval")
    follows_metric = scheduler.raw in _SCHEDULERS_WITH_A_METRIC
    if follows_metric and _certain(launch, evaluate) and evaluate.value == "no":
        message = f"{scheduler} needs evaluation, but the job has {evaluate.describe()}, {_FAILS}."
        yield error(message, f"Write {evaluate.written_as('epoch')}.", scheduler)


@rule("trainer-intervals", "error", needs=TRAINER, phases=[TRAINING_ARGUMENTS_SET])
def intervals(launch: Launch) -> Iterator[Finding]:
    """The Trainer does not accept the intervals of logging, evaluation or saving.

    An interval is a whole number of steps, or a fraction of the run below 1. If `eval_steps` is not
    set, the Trainer uses `logging_steps`. `load_best_model_at_end` needs the same strategy for
    saving and for evaluation, and `save_steps` must then be a multiple of `eval_steps`.
    """
    trainer = launch[TRAINER]
    for action in ("logging", "eval", "save"):
        steps, strategy = _steps(launch, action), _strategy(launch, action)
        if not isinstance(steps.raw, int | float) or not _certain(launch, strategy):
            continue
        refused = steps.raw % 1 if steps.raw > 1 else (action, steps.raw) == ("logging", 0)
        if refused and strategy.value == "steps":
            message = f"{steps} is not a valid interval for {strategy.describe()}, {_FAILS}."
            yield error(message, "Give a whole number of steps, or a fraction below 1.", steps)
    if trainer.is_on("load_best_model_at_end"):
        yield from _best_model(launch)


def _best_model(launch: Launch) -> Iterator[Finding]:
    trainer = launch[TRAINER]
    best, save = trainer["load_best_model_at_end"], trainer["save_strategy"]
    evaluate = _strategy(launch, "eval")
    if not _certain(launch, save, evaluate) or save.value == "best":
        return
    if save.value != evaluate.value:
        message = (
            f"{best} needs the same strategy for evaluation and saving. The job has"
            f" {evaluate.describe()} and {save.describe()}, {_FAILS}."
        )
        # The fix changes the setting that the user left at its default.
        keeps_evaluation = evaluate.given and not save.given and evaluate.value != "no"
        wrong, right = (save, evaluate) if keeps_evaluation else (evaluate, save)
        yield error(message, f"Write {wrong.written_as(right.value)}.", best)
        return
    saves, asked = _steps(launch, "save"), _steps(launch, "eval")
    if save.value != "steps" or not _certain(launch, saves, asked):
        return
    period = asked if asked.value else _steps(launch, "logging")
    if period.value > 0 and not _is_multiple(saves.value, period.value):
        message = f"{saves.describe()} is not a multiple of {period.describe()}"
        if period is not asked:
            message += f", which is used because {asked.name} is not set"
        fits = period.value
        if all(1 <= each.value < math.inf for each in (saves, period)):
            fits = nearest_multiples(int(saves.value), int(period.value))[-1]
        yield error(
            f"{message}. {best} requires a multiple, {_FAILS}.",
            f"Write {saves.written_as(fits)}.",
            saves if saves.given else best,
        )


def _is_multiple(saves: float, period: float) -> bool:
    """The Trainer allows for rounding if both are fractions, and so does this."""
    fractions = max(saves, period) < 1
    return saves % period == 0 or (fractions and (saves * 10**6) % (period * 10**6) == 0)


def _steps(launch: Launch, action: str) -> Setting[Any]:
    """The parser makes a float of every interval, but a message should show 300 and not 300.0."""
    steps = launch[TRAINER][f"{action}_steps"]
    is_whole = isinstance(steps.raw, float) and steps.raw.is_integer()
    return steps.convert(int) if is_whole else steps


def _strategy(launch: Launch, action: str) -> Setting[Any]:
    trainer = launch[TRAINER]
    old = trainer.setting("evaluation_strategy")
    return old if action == "eval" and old.given else trainer.setting(f"{action}_strategy")


def _certain(launch: Launch, *settings: Setting[Any]) -> bool:
    """A script that has flags of its own may also have other defaults."""
    standard = TRAINER_INPUT in launch and launch[TRAINER_INPUT].standard
    return launch.in_worker or standard or all(each.given for each in settings)


@rule(
    "trainer-tf32-unsupported",
    "error",
    needs=TRAINER,
    phases=[TRAINING_ARGUMENTS_SET],
    evidence="transformers' is_torch_tf32_available, which needs CUDA and compute capability 8",
)
def tf32_unsupported(launch: Launch) -> Iterator[Finding]:
    """The Trainer's `tf32` setting needs an NVIDIA GPU of the Ampere generation or later.

    The Trainer raises ValueError on any other GPU, including those of AMD.
    """
    tf32 = launch[TRAINER].setting("tf32")
    if tf32.is_known_true():
        gpu = launch.gpu.value
        if gpu.vendor != "nvidia" or not supports(gpu, "tf32"):
            message = f"{tf32.name} is on, but the {gpu} does not support TF32, {_FAILS}."
            yield error(message, f"Remove {tf32.name}.", tf32)
