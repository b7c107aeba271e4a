"""A DeepSpeed config, compared with the Trainer's arguments."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from trainguard.api import Finding, Launch, Setting, counted, error, listed, note, rule, source_of
from trainguard_deepspeed.coercion import is_number
from trainguard_deepspeed.config import BATCH, BATCH_KEYS, CONFIG
from trainguard_deepspeed.phases import ONCE_COMPLETE
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE, Mismatch, has_flag


def _contrast(launch: Launch, mismatch: Mismatch) -> str:
    usage = launch[USAGE]
    flags = [flag for flag in mismatch.flags if flag.given] or mismatch.flags[:1]
    if mismatch.fixed.name in (BATCH, "optimizer.params.betas"):
        flags = mismatch.flags
    causes = [f"{flag.name} {flag.raw}" + ("" if flag.given else " by default") for flag in flags]
    if mismatch.fixed.name == BATCH:
        causes.append(counted(launch.topology.world_size.value, "rank"))
    other = {"fp16.enabled": "bf16", "bf16.enabled": "fp16"}.get(mismatch.fixed.name)
    if other and not mismatch.expected and usage.trainer.setting(other).is_known_true():
        causes = [f"{usage.trainer[other]} is given, not {flags[0].name}"]
    value = json.dumps(mismatch.expected)
    return f"{mismatch.fixed} differs from the Trainer's {value} ({', '.join(causes)})"


@rule("deepspeed-trainer-mismatch", "error", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def trainer_mismatch(launch: Launch) -> Iterable[Finding]:
    """A fixed value in the DeepSpeed config differs from the Trainer's flag or its default.

    The Trainer compares the batch sizes, clipping, precision, and the parameters of the optimizer
    and the scheduler. It raises a `ValueError` in `train()`, after the model has loaded. Set the
    value to `"auto"`. A default is not compared if the script may change it, as TRL does.
    """
    usage = launch[USAGE]
    batch = [each for each in usage.mismatches if each.fixed.name in BATCH_KEYS]
    groups = [batch, *([each] for each in usage.mismatches if each not in batch)]
    for group in filter(None, groups):
        contrasts = "; ".join(_contrast(launch, each) for each in group)
        keys = listed(each.fixed.name for each in group)
        in_file = group[0].fixed.source is None and group[0].fixed.given
        fix = f'Set {keys} to "auto" in the DeepSpeed config.' if in_file else "Make the two agree."
        yield error(f"{contrasts}, so train() raises a ValueError.", fix, group[0].fixed)
    yield from _total_steps(launch)


def _total_steps(launch: Launch) -> Iterable[Finding]:
    """Without `--max_steps`, the Trainer counts the steps from its data set."""
    config, usage = launch[CONFIG], launch[USAGE]
    total = config.written.get("scheduler.params.total_num_steps")
    limit = usage.trainer.entries.get("max_steps")
    if not (total and limit and is_number(total.raw) and is_number(limit.raw)):
        return
    if limit.value <= 0 and not _evaluation(launch):
        fix = f'Set {total.name} to "auto" in the DeepSpeed config.'
        if total.value <= 0:
            message = f"{total} differs from the steps that the Trainer counts"
            yield error(f"{message}, so train() raises a ValueError.", fix, total)
        else:
            message = f"{total} must equal the steps that the Trainer counts from its data set."
            yield note(message, fix, total)


def _evaluation(launch: Launch) -> Setting[Any] | None:
    """Return the flag that asks the Trainer to evaluate, if none asks it to train."""
    usage = launch[USAGE]
    train, *flags = (
        usage.trainer.entries.get(name) for name in ("do_train", "do_eval", "do_predict")
    )
    asked = (flag for flag in flags if flag and flag.given and flag.is_known_true())
    return next(asked, None) if train and train.raw is False else None


@rule("deepspeed-inference-stage", "error", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def inference_stage(launch: Launch) -> Iterable[Finding]:
    """The Trainer evaluates without training, and with DeepSpeed that works only at stage 3.

    It raises a `ValueError` after the model has loaded. This is an error if the script visibly
    trains only with `--do_train`. If the script cannot be read, it is a note.
    """
    config = launch[CONFIG]
    flag, source = _evaluation(launch), source_of(launch)
    if flag is None or not has_flag(launch, "^do_(eval|predict)$") or config.stage == 3:
        return
    obeys = source.mentions(r"if \w*args\.do_train:") and not source.mentions(r"do_train\s*=")
    if obeys or not source:
        message = (
            f"{flag} is given without --do_train, so the Trainer only runs inference. "
            f"That needs ZeRO stage 3, and with {config.stage_setting} it raises a ValueError."
        )
        fix = "Evaluate without DeepSpeed, or at stage 3."
        yield (error if obeys and source.mentions(flag.name[2:]) else note)(message, fix, flag)


@rule("deepspeed-offload-optimizer", "error", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def offload_optimizer(launch: Launch) -> Iterable[Finding]:
    """The Trainer builds the optimizer, and Accelerate does not understand the offload setting.

    DeepSpeed offloads only its own CPU optimizers. Accelerate switches to one of them if it finds a
    device under `offload_optimizer`. It does not look at `cpu_offload`, and fails on a null block.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    builds_optimizer = usage.consumer == "trainer" and not config.get("optimizer")
    if not builds_optimizer or source_of(launch).mentions("CPUAdam"):
        return
    block, legacy = config.get("zero_optimization.offload_optimizer"), config.offload("optimizer")
    fix = 'Write "offload_optimizer": {"device": "cpu"}, or delete it.'
    if block and block.value is None:
        yield error(f"{block} makes Accelerate raise an AttributeError.", fix, block)
    elif legacy and not block and config.value("zero_force_ds_cpu_optimizer", True):
        message = (
            f"Accelerate does not notice {legacy}, and keeps the Trainer's optimizer. "
            "DeepSpeed cannot offload that one, and raises a ZeRORuntimeException."
        )
        yield error(message, fix, legacy)
