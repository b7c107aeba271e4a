"""Flags that are retired or missing."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Launch, error, listed, rule
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, has_upstream_flags
from trainguard_megatron.releases import RETIRED
from trainguard_megatron.rules.constraints import STOPS
from trainguard_megatron.sections import (
    MEGATRON,
)


@rule("megatron-retired-flag", "error", needs=MEGATRON, when=has_upstream_flags)
def retired_flag(launch: Launch) -> Iterator[Finding]:
    """A retired flag still parses, and then ends the job.

    `--batch-size`, `--warmup` and `--model-parallel-size` fail an assertion. With
    `--checkpoint-activations` every rank **exits with status 0** without training, so the
    scheduler reports success.
    """
    args = Args(launch)
    for key, successor in RETIRED.items():
        if args.value_if_set(key) is None or args.value_if_set(key) is False:
            continue
        setting = getattr(args, key)
        silent = key == "checkpoint_activations"
        outcome = "exits with status 0 without training" if silent else "fails"
        yield error(
            f"{setting} is retired: on {args.release} every rank {outcome}.",
            f"Replace {setting.name} with {successor}.",
            setting,
        )


@rule("megatron-missing-flag", "error", needs=MEGATRON, when=has_upstream_flags)
def missing_flag(launch: Launch) -> Iterator[Finding]:
    """A flag with no usable default is missing.

    The model's shape, the sequence length and the micro batch must be given. From 0.16 to 0.20,
    training without `--eval-interval` passes validation and raises TypeError once the model is
    built. Up to 0.20, `--save` needs `--save-interval` and fails with an empty message.
    """
    args = Args(launch)
    stock = args.script.kind == "stock"
    if not (stock or args.launch.live):
        return  # the script may have defaults of its own
    yield from _missing_shape(args)
    if args.save.given and not args.save_interval.value and not args.since("0.21"):
        yield error(
            f"{args.save.name} needs a positive {args.save_interval.name} on {args.release}. "
            "Without one, the job fails with an empty message.",
            f"Add {args.save_interval.name} 1000, or the interval that you want.",
            args.save,
        )
    interval = args.eval_interval
    evaluates = stock and args.trains and not args.value_if_set("full_validation")
    if evaluates and not interval.value and not args.since("0.21"):
        yield error(
            f"{interval.name} is not set or is 0. {args.release} divides by it to size the data "
            "sets, so the job fails after the model is built.",
            f"Add {interval.name} 1000. To skip evaluation, also add --eval-iters 0.",
            interval,
        )


def _missing_shape(args: Args) -> Iterator[Finding]:
    needed = [
        args.micro_batch_size,
        args.hidden_size,
        args.num_attention_heads,
        args.max_position_embeddings,
    ]
    if not args.value_if_set("encoder_seq_length"):
        needed.append(args.seq_length)
    if not args.value_if_set("encoder_num_layers") and not sizes.is_hybrid(args):
        needed.append(args.num_layers)
    names = [each.name for each in needed if each.raw is None]
    if names and not args.value_if_set("heterogeneous_layers_config_path"):
        yield error(
            f"{args.release} has no default for {listed(names)}. {STOPS}",
            f"Add {listed(names)}.",
        )
