"""Rules on how the layers are divided among the pipeline stages."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainguard.api import (
    Finding,
    Launch,
    Setting,
    either,
    error,
    listed,
    nearest_divisors,
    nearest_multiples,
    rule,
    warning,
)
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, has_upstream_flags, is_upstream
from trainguard_megatron.rules.constraints import STOPS
from trainguard_megatron.sections import (
    MEGATRON,
)


def _end_stages(args: Args) -> list[Setting[Any]]:
    both = args.decoder_first_pipeline_num_layers, args.decoder_last_pipeline_num_layers
    return [each for each in both if each.value]


def _has_own_split(args: Args) -> bool:
    if args.pipeline_model_parallel_layout.value or not args.num_layers.value:
        return True
    return sizes.is_hybrid(args) and (not args.script.from_flags or args.since("0.17"))


@rule("megatron-layers-per-stage", "error", needs=MEGATRON, when=is_upstream)
def layers_per_stage(launch: Launch) -> Iterator[Finding]:
    """The layers do not divide among the pipeline stages, or among a stage's virtual chunks.

    Each `--account-for-*-in-pipeline-split` counts as one more layer. For an uneven split, give the
    first and last stages their own counts, or write a `--pipeline-model-parallel-layout`.
    """
    args = Args(launch)
    layers, stages = args.num_layers, args.pipeline_model_parallel_size
    if _has_own_split(args) or _end_stages(args):
        return
    counted = sizes.counted_layers(args)
    total = layers.value + len(counted)
    subject = f"{layers} plus {listed(counted)}, {total} in all," if counted else str(layers)
    share, left = divmod(total, stages.value)
    if left:
        fix = f"Set {stages.name} to {either(sizes.nearest_valid_degrees(args, stages, total))}"
        if share and not counted:
            fix += f", or add {args.decoder_last_pipeline_num_layers.holding(share + left)}"
        yield error(f"{subject} is not a multiple of {stages}. {STOPS}", fix + ".", layers)
        return
    divisors = [args.num_virtual_stages_per_pipeline_rank] if stages.value > 1 else []
    if args.script.from_flags:
        divisors.append(args.num_layers_per_virtual_pipeline_stage)
    for divisor in divisors:
        if divisor.value and share % divisor.value:
            yield error(
                f"{subject} with {stages} gives each stage {share} layers, which is not a multiple "
                f"of {divisor}. {STOPS}",
                f"Set {divisor.name} to {either(nearest_divisors(divisor.value, share))}.",
                divisor,
            )


@rule("megatron-end-stages", "error", needs=MEGATRON, when=is_upstream)
def end_stages(launch: Launch) -> Iterator[Finding]:
    """The layer counts of the first and last stages do not fit the rest of the pipeline.

    The remaining layers must divide evenly among the middle stages, and each stage's layers among
    its virtual chunks. Megatron accepts some counts that cannot add up, on 0.15 even with a single
    stage. It then **silently builds another number of layers**, which is a warning.
    """
    args = Args(launch)
    if not (ends := _end_stages(args)) or _has_own_split(args):
        return
    layers, stages = args.num_layers, args.pipeline_model_parallel_size
    left = layers.value - sum(each.value for each in ends)
    middle = stages.value - len(ends)
    subject = f"{layers} minus {listed(ends)} leaves {left} layers for"
    subject += f" the {max(middle, 0)} other stages of {stages}"
    fix = _balanced(layers, ends, left, middle)
    share, uneven = divmod(left, middle) if middle else (0, 0)
    if uneven or (bool(left) != bool(middle) and args.since("0.16")):
        yield error(f"{subject}, which cannot share them evenly. {STOPS}", fix, ends[0])
        return
    chunks = args.num_virtual_stages_per_pipeline_rank
    counts = [each.value for each in ends] + [share]
    if chunks.value and any(count % chunks.value for count in counts):
        yield error(
            f"{subject}, and {chunks} does not divide the layers of every stage. {STOPS}",
            f"Give every stage a multiple of {chunks.value} layers, or remove {chunks.name}.",
            chunks,
        )
        return
    built = sum(each.value for each in ends[-stages.value :]) + max(share, 0) * max(middle, 0)
    if built != layers.value:
        yield warning(f"{subject}, so Megatron silently builds {built} layers.", fix, ends[0])


def _balanced(layers: Setting[Any], ends: list[Setting[Any]], left: int, middle: int) -> str:
    last = ends[-1]
    pool = left + last.value
    shares = [0] if middle == 0 else nearest_multiples(left, middle) if middle > 0 else []
    counts = sorted(pool - share for share in shares if share < pool)
    if counts and not (middle == 0 and len(ends) == 1):
        return f"Set {last.name} to {either(counts)}."
    return f"Remove {listed(ends)}, or make the stages add up to {layers}."


@rule("megatron-pipeline-conflict", "error", needs=MEGATRON, when=is_upstream)
def pipeline_conflict(launch: Launch) -> Iterator[Finding]:
    """Two settings each say how to split the pipeline.

    A layout excludes every other way. The first and last stage counts exclude
    `--account-for-*-in-pipeline-split` and `--num-layers-per-virtual-pipeline-stage`.
    """
    args = Args(launch)
    layout, ends = args.pipeline_model_parallel_layout, _end_stages(args)
    pairs = [(layout, other) for other in ends + sizes.counted_layers(args)]
    pairs += [(end, other) for end in ends for other in sizes.counted_layers(args)]
    if args.script.from_flags:
        size = args.num_layers_per_virtual_pipeline_stage
        count = args.num_virtual_stages_per_pipeline_rank
        pairs += [(layout, size), (layout, count), (size, count), *((size, end) for end in ends)]
    for first, second in [pair for pair in pairs if pair[0].value and pair[1].value][:1]:
        yield error(
            f"{first.name} and {second.name} both say how to split the pipeline, but only one is "
            f"allowed. {STOPS}",
            f"Remove {first.name} or {second.name}.",
            second,
        )


@rule("megatron-virtual-stages", "error", needs=MEGATRON, when=has_upstream_flags)
def virtual_stages(launch: Launch) -> Iterator[Finding]:
    """Virtual pipeline stages are asked for with too few real ones.

    Interleaving needs two stages, and three with `--no-overlap-p2p-communication`.
    """
    args = Args(launch)
    if not (virtual := sizes.virtual_stages(args)):
        return
    stages, overlap = args.pipeline_model_parallel_size, args.overlap_p2p_comm
    least = 2 if overlap.value else 3
    if stages.value < least:
        source = virtual[1]
        these = "These" if overlap.value else f"With {overlap}, these"
        yield error(
            f"{source} makes {virtual[0]} virtual stages. {these} need at least {least} pipeline "
            f"stages, but the job has {stages}. {STOPS}",
            f"Remove {source.name if stages.value == 1 else overlap}, or raise {stages.name}.",
            source,
        )


@rule("megatron-pipeline-layout", "error", needs=MEGATRON, when=is_upstream)
def pipeline_layout(launch: Launch) -> Iterator[Finding]:
    """A `--pipeline-model-parallel-layout` does not describe this model and pipeline.

    It starts with the embedding `E`, ends with the loss `L`, holds one `t` for each layer and one
    `m` for each multi-token-prediction layer, and `|` cuts it into a multiple of the pipeline size.
    """
    args = Args(launch)
    layout, stages = args.pipeline_model_parallel_layout, args.pipeline_model_parallel_size
    if not isinstance(layout.value, str) or not layout.value:
        return
    cut = sizes.layout_stages(layout.value)
    letters = "".join(cut)
    if set(letters[1:-1]) - {"t", "m"} or letters[:1] + letters[-1:] != "EL":
        fault = "must start with E, end with L, and have only t and m between them"
    elif len(cut) % stages.value:
        fault = f"has {len(cut)} stages, which is not a multiple of {stages.value}"
    elif args.num_layers.value and letters.count("t") != args.num_layers.value:
        fault = f"has {letters.count('t')} layers, not {args.num_layers}"
    elif letters.count("m") != (args.mtp_num_layers.value or 0):
        fault = f"has {letters.count('m')} m, which differs from {args.mtp_num_layers.name}"
    else:
        return
    yield error(
        f"{layout} for {stages} {fault}. {STOPS}",
        'Correct the layout. For example, 6 layers on 2 stages are "Et*3|t*3L".',
        layout,
    )
