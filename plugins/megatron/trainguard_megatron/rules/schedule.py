"""The length of the run, and its learning rate and weight decay over time."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Launch, error, listed, rule
from trainguard_megatron.args import Args, has_upstream_flags, is_upstream
from trainguard_megatron.rules.constraints import STOPS, excludes, requires
from trainguard_megatron.sections import (
    MEGATRON,
)

_NO_MESSAGE = "so Megatron fails with an empty message after it has built the model"


@rule("megatron-schedule-units", "error", needs=MEGATRON, when=has_upstream_flags)
def schedule_units(launch: Launch) -> Iterator[Finding]:
    """The run mixes iterations with samples, or has two warm-up settings.

    With `--train-iters`, decay and warm-up are given in iterations, and with `--train-samples` in
    samples. `--lr-warmup-fraction` replaces either warm-up count.
    """
    args = Args(launch)
    if args.value_if_set("step_batch_size_schedule") and args.global_batch_size.value:
        message = f"{args.step_batch_size_schedule.name} excludes {args.global_batch_size}. {STOPS}"
        yield error(message, f"Remove {args.global_batch_size.name}.", args.global_batch_size)
    if not args.trains:
        return
    unit, other = ("iters", "samples") if args.train_iters.value else ("samples", "iters")
    length, warmup = getattr(args, f"train_{unit}"), getattr(args, f"lr_warmup_{unit}")
    counts = [getattr(args, f"{stem}_{other}") for stem in ("train", "lr_decay")]
    mixed = [each for each in counts if each.value is not None]
    mixed += [each for each in [getattr(args, f"lr_warmup_{other}")] if each.value]
    if unit == "iters" and args.value_if_set("rampup_batch_size") and not args.since("0.18"):
        mixed.append(args.rampup_batch_size)
    if names := listed(mixed):
        yield error(
            f"{length} gives the run in {unit}, but {names} must not be set with it. {STOPS}",
            f"Remove {names}, or give the whole schedule in {other}.",
            mixed[0],
        )
    if warmup.value and (fraction := args.lr_warmup_fraction).value is not None:
        message = f"{fraction} and {warmup} both set the warm-up, but only one is allowed. {STOPS}"
        yield error(message, f"Remove {fraction.name} or {warmup.name}.", fraction)


@rule("megatron-min-lr", "error", needs=MEGATRON, when=is_upstream)
def min_lr(launch: Launch) -> Iterator[Finding]:
    """The minimum learning rate is above the learning rate.

    Megatron fails with an assertion that has no message.
    """
    args = Args(launch)
    least, rate = args.min_lr, args.lr
    if least.value and rate.value is not None and least.value > rate.value:
        yield error(
            f"{least} is above {rate}, so Megatron fails with an empty message.",
            f"Set {least.name} to {rate.value} or less.",
            least,
        )


@rule("megatron-lr-schedule", "error", needs=MEGATRON, when=has_upstream_flags)
def lr_schedule(launch: Launch) -> Iterator[Finding]:
    """The learning-rate schedule cannot be built.

    It needs a length above 0, a learning rate, and a warm-up that ends before the decay does. The
    decay ends with the run by default, so a run that was shortened for a test often breaks this.
    Megatron finds out only after it has built the model. A weight decay that changes needs its
    start and its end.
    """
    args = Args(launch)
    if not args.script.pretrains or args.value_if_set("skip_train"):
        return
    stock = args.script.kind == "stock"  # another script may fill these in
    if not args.trains:
        if stock:
            yield error(
                f"Neither {args.train_iters.name} nor {args.train_samples.name} is above 0, so "
                "Megatron fails after it has built the model.",
                f"Set {args.train_iters.name} to 1 or more.",
                args.train_iters,
            )
        return
    if stock and args.lr.raw is None:
        message = f"{args.lr.name} has no default, so Megatron fails after it has built the model."
        yield error(message, f"Add {args.lr.name}.")
    if args.value_if_set("override_opt_param_scheduler"):
        yield from excludes(
            args.override_opt_param_scheduler, args.use_checkpoint_opt_param_scheduler
        )
    if args.value_if_set("weight_decay_incr_style") not in (None, "constant"):
        for bound in (args.start_weight_decay, args.end_weight_decay):
            if bound.value is None:
                yield from requires(args.weight_decay_incr_style, bound)
    if not args.value_if_set("max_steps"):
        yield from _phases(args, "iters" if args.train_iters.value else "samples")


def _phases(args: Args, unit: str) -> Iterator[Finding]:
    decay, warmup = getattr(args, f"lr_decay_{unit}"), getattr(args, f"lr_warmup_{unit}")
    end = getattr(args, f"train_{unit}") if decay.value is None else decay
    fraction = args.lr_warmup_fraction
    if end.value <= 0:
        yield error(
            f"{end} leaves no time for the decay, {_NO_MESSAGE}.", f"Remove {end.name}.", end
        )
    elif fraction.value is None and warmup.value >= end.value:
        yield error(
            f"{warmup} is not below {end}, where the decay ends, {_NO_MESSAGE}.",
            f"Set {warmup.name} to {end.value - 1} or less, or {decay.holding(warmup.value + 1)} "
            "or more.",
            warmup,
        )
    elif (fraction.value or 0) >= 1:
        yield error(f"{fraction} is not below 1, {_NO_MESSAGE}.", "Lower it.", fraction)
    anneal = getattr(args, f"lr_wsd_decay_{unit}")
    if args.value_if_set("lr_decay_style") == "WSD" and anneal.value is None:
        yield from requires(args.lr_decay_style, anneal)
