"""Rules that compare the global batch with the micro batch, the ranks and the pipeline."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainguard.api import (
    Finding,
    Launch,
    Setting,
    either,
    error,
    nearest_divisors,
    nearest_multiples,
    rule,
    warning,
)
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, first_explicit, has_upstream_flags, is_upstream
from trainguard_megatron.rules.constraints import STOPS
from trainguard_megatron.sections import (
    MEGATRON,
)


def _uneven(args: Args, total: Setting[Any], micro: Setting[Any], ranks: int, why: str) -> Finding:
    fix = f"Set {total.name} to {either(nearest_multiples(total.value, micro.value * ranks))}"
    if total.value % ranks == 0:
        fix += f", or {micro.name} to {either(nearest_divisors(micro.value, total.value // ranks))}"
    return error(
        f"{total} is not a multiple of {micro} x {ranks} data-parallel ranks. That number is the "
        f"world size {sizes.world_size(args)} divided by {args.tensor_model_parallel_size} x "
        f"{args.pipeline_model_parallel_size} x {args.context_parallel_size}. {why}",
        fix + ".",
        total,
    )


@rule("megatron-batch-size", "error", needs=MEGATRON)
def batch_size(launch: Launch) -> Iterator[Finding]:
    """The global batch is not a multiple of the micro batch x the data-parallel size.

    From 0.18 the same holds for the evaluation batch, which is the global batch by default. So
    `--decrease-batch-size-if-needed` alone no longer helps, and Megatron's message names
    `eval_global_batch_size`.
    """
    args = Args(launch)
    total, micro = args.global_batch_size, args.micro_batch_size
    if not (total.value and micro.value) or not (ranks := sizes.data_parallel_size(args)):
        return
    shrinks = (
        args.value_if_set("decrease_batch_size_if_needed") and total.value > micro.value * ranks
    )
    if total.value % (micro.value * ranks) and not shrinks:
        yield _uneven(args, total, micro, ranks, STOPS)
    elif args.script.from_flags:
        eval_total = (
            args.eval_global_batch_size if args.value_if_set("eval_global_batch_size") else total
        )
        eval_micro = (
            args.eval_micro_batch_size if args.value_if_set("eval_micro_batch_size") else micro
        )
        if eval_total.value % (eval_micro.value * ranks) and args.since("0.18"):
            why = f"{args.release} requires this of the evaluation batch"
            if shrinks:
                why += f", even with {args.decrease_batch_size_if_needed}"
            yield _uneven(args, eval_total, eval_micro, ranks, f"{why}. {STOPS}")


@rule("megatron-batch-rampup", "error", needs=MEGATRON, when=has_upstream_flags)
def batch_rampup(launch: Launch) -> Iterator[Finding]:
    """`--rampup-batch-size` does not reach the global batch in valid steps, or it is ignored.

    The start and the increment must be multiples of the micro batch x the data-parallel size; an
    uneven increment fails only when the run gets that far. From 0.18 the flag still parses and is
    **silently ignored**, which is a warning.
    """
    args = Args(launch)
    if not (ramp := args.if_enabled("rampup_batch_size")):
        return
    total, micro = args.global_batch_size, args.micro_batch_size
    if args.since("0.18"):
        message = f"{args.release} silently ignores {ramp}, and starts at the full global batch."
        yield warning(message, "Use --step-batch-size-schedule instead.", ramp)
        return
    numbers = ramp.convert(lambda words: [int(word) for word in words]).value
    if len(numbers) != 3 or min(numbers) < 1 or not (total.value and micro.value):
        return
    start, increment, _ = numbers
    if start >= total.value or (total.value - start) % increment:
        yield error(
            f"{ramp} cannot go from {start} to {total} in whole steps of {increment}. {STOPS}",
            "Choose a start that is below the global batch by a multiple of the increment.",
            ramp,
        )
    elif args.trains and not args.value_if_set("decrease_batch_size_if_needed"):
        ranks = sizes.data_parallel_size(args)
        step = micro.value * (ranks or 0)
        # A short run may end before the first increment.
        rises = (args.train_samples.value or 0) > numbers[2] * increment / (total.value - start)
        if step and (start % step or (increment % step and rises)):
            yield error(
                f"{ramp} passes through a batch that is not a multiple of {micro} x {ranks} "
                "data-parallel ranks, so Megatron stops when it reaches that batch.",
                f"Make the start and the increment multiples of {step}.",
                ramp,
            )


@rule("megatron-interleaved-microbatches", "error", needs=MEGATRON, when=is_upstream)
def interleaved_microbatches(launch: Launch) -> Iterator[Finding]:
    """The interleaved pipeline schedule has too few microbatches, or an uneven number.

    It sends microbatches in groups. By default a group has as many as there are pipeline stages.
    There must be at least one whole group, and a smaller last group must still fill the pipeline.
    Nothing checks this before the first step. Without virtual stages, any number works.
    """
    args = Args(launch)
    stages = args.pipeline_model_parallel_size
    if stages.value == 1 or not (virtual := sizes.virtual_stages(args)) or not args.trains:
        return
    group = args.microbatch_group_size_per_vp_stage
    size = group.value or stages.value
    if size < stages.value:
        message = f"{group} is below {stages}, so the first step fails."
        yield error(message, f"Remove {group.name}.", group)
        return
    total, micro = args.global_batch_size, args.micro_batch_size
    ranks = sizes.data_parallel_size(args)
    if not (ranks and micro.value) or args.value_if_set("step_batch_size_schedule"):
        return
    step = micro.value * ranks
    total = total.holding(total.value or step)
    count, uneven = divmod(total.value, step)
    if not count or (uneven and not args.value_if_set("decrease_batch_size_if_needed")):
        return
    if count < size or 0 < count % size < stages.value:
        grouping = f"{group} and {stages}" if size != stages.value else stages
        yield error(
            f"{total} with {micro} x {ranks} data-parallel ranks gives {count} microbatches. The "
            f"interleaved schedule of {virtual[1]} needs groups of {size} for {grouping}, so the "
            "first step fails.",
            f"Set {total.name} to {either(nearest_multiples(total.value, step * size))}, "
            f"or remove {virtual[1].name}.",
            first_explicit(total, virtual[1]),
        )
