"""Rules on whether the model's sizes fit each other and the tensor-parallel size."""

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
from trainguard_megatron.args import Args, first_explicit, has_upstream_flags, is_upstream
from trainguard_megatron.rules.constraints import STOPS
from trainguard_megatron.sections import (
    MEGATRON,
)


def unshardable(
    args: Args, total: Setting[Any], ranks: Setting[Any], consequence: str
) -> Iterator[Finding]:
    """The fix changes the parallel size, because the model's size is usually not a choice."""
    if ranks.value > 1 and total.value and total.value % ranks.value:
        yield error(
            f"{total} is not a multiple of {ranks}, {consequence}. {STOPS}",
            f"Set {ranks.name} to {either(sizes.nearest_valid_degrees(args, ranks, total.value))}.",
            first_explicit(ranks, total),
        )


@rule("megatron-heads-per-rank", "error", needs=MEGATRON)
def heads_per_rank(launch: Launch) -> Iterator[Finding]:
    """The attention heads do not divide among the tensor-parallel ranks.

    Each rank takes whole heads. Lower the tensor-parallel size to a divisor of the head count.
    """
    args = Args(launch)
    why = "so the heads cannot be shared among the ranks"
    yield from unshardable(args, args.num_attention_heads, args.tensor_model_parallel_size, why)


@rule("megatron-query-groups", "error", needs=MEGATRON, when=is_upstream)
def query_groups(launch: Launch) -> Iterator[Finding]:
    """The query groups do not divide the heads, or do not fit tensor parallelism.

    The groups must be a multiple of the tensor-parallel size; from 0.16 they may also be a
    divisor of it. Up to 0.19, if the groups do not divide the heads, the job fails only in the
    first forward pass, with a reshape error.
    """
    args = Args(launch)
    if args.script.from_flags and not args.group_query_attention.value:
        return
    groups, heads = args.num_query_groups, args.num_attention_heads
    tensor = args.tensor_model_parallel_size
    if not groups.value or not heads.value or groups.value == heads.value:
        return
    if heads.value % groups.value and not args.value_if_set("multi_latent_attention"):
        yield error(
            f"{heads} is not a multiple of {groups}, so the heads cannot form equal groups and the "
            "job fails.",
            f"Set {groups.name} to {either(nearest_divisors(groups.value, heads.value))}.",
            groups,
        )
    if groups.value % tensor.value and (tensor.value % groups.value or not args.since("0.16")):
        yield from unshardable(
            args, groups, tensor, "so the groups cannot be shared among the ranks"
        )


@rule("megatron-query-groups-switch", "error", needs=MEGATRON, when=has_upstream_flags)
def query_groups_switch(launch: Launch) -> Iterator[Finding]:
    """Only one of `--group-query-attention` and `--num-query-groups` is given.

    Without the switch the count is **silently dropped**, and the model has full multi-head
    attention. The switch alone gives a single group. With multi-latent attention, Megatron refuses
    the switch from 0.16.
    """
    args = Args(launch)
    switch, groups, heads = (
        args.group_query_attention,
        args.num_query_groups,
        args.num_attention_heads,
    )
    if args.value_if_set("multi_latent_attention"):
        if switch.value and args.since("0.16"):
            message = f"{args.release} refuses {switch} with {args.multi_latent_attention}."
            yield error(message, f"Remove {switch}.", switch)
    elif switch.value and groups.value == 1 and not groups.given:
        yield warning(
            f"{switch} without {groups.name} silently gives a single query group for {heads}.",
            f"Add {groups.name} with the model's number of key-value heads.",
            switch,
        )
    elif groups.given and not switch.value and groups.value != heads.value:
        yield warning(
            f"{groups} is ignored without {switch}, so the model silently has one group for each "
            f"head ({heads}).",
            f"Add {switch}.",
            groups,
        )


@rule("megatron-head-size", "error", needs=MEGATRON, when=has_upstream_flags)
def head_size(launch: Launch) -> Iterator[Finding]:
    """The hidden size is not a multiple of the heads, and no `--kv-channels` sets the head size.

    Megatron fails with an assertion that has no message.
    """
    args = Args(launch)
    hidden, heads = args.hidden_size, args.num_attention_heads
    if hidden.value and heads.value and hidden.value % heads.value and not args.kv_channels.value:
        yield error(
            f"{hidden} is not a multiple of {heads}, so Megatron fails with an empty message.",
            f"Add {args.kv_channels.name} with the head size, or set {hidden.name} to "
            f"{either(nearest_multiples(hidden.value, heads.value))}.",
            hidden,
        )


def _has_dense_layers(args: Args) -> bool:
    if not args.num_experts.value:
        return True
    period = str(args.moe_layer_freq.value)
    return period != "1" if period.isdigit() else "0" in (sizes.layer_pattern(period) or "")


@rule("megatron-ffn-per-rank", "error", needs=MEGATRON, when=is_upstream)
def ffn_per_rank(launch: Launch) -> Iterator[Finding]:
    """A feed-forward size does not divide among its tensor-parallel ranks.

    Dense layers and shared experts are split by the tensor-parallel size, and routed experts by the
    expert tensor-parallel size. Nothing checks this until the model is built.
    """
    args = Args(launch)
    tensor, why = args.tensor_model_parallel_size, "so the layer cannot be built"
    if sizes.is_hybrid(args) or args.value_if_set("heterogeneous_layers_config_path"):
        return
    if tensor.value > 1 and _has_dense_layers(args):
        yield from unshardable(args, sizes.ffn_size(args), tensor, why)
    if args.num_experts.value:
        own = args.moe_ffn_hidden_size
        size = own if own.value else sizes.ffn_size(args)
        yield from unshardable(args, size, sizes.expert_tensor_parallel(args), why)
        yield from unshardable(args, args.moe_shared_expert_intermediate_size, tensor, why)


@rule("megatron-position-embeddings", "error", needs=MEGATRON, when=has_upstream_flags)
def position_embeddings(launch: Launch) -> Iterator[Finding]:
    """The sequence is longer than `--max-position-embeddings`.

    Up to 0.20 this is refused for every kind of position embedding, and from 0.21 for learned
    positions alone.
    """
    args = Args(launch)
    length, most = args.seq_length, args.max_position_embeddings
    if not (length.value and most.value) or length.value <= most.value:
        return
    learned = args.position_embedding_type.value == "learned_absolute"
    if (learned and not args.value_if_set("use_rotary_position_embeddings")) or not args.since(
        "0.21"
    ):
        message = f"{length} exceeds {most}, so Megatron stops at argument validation."
        yield error(message, f"Set {most.holding(length.value)}.", length)


@rule("megatron-recompute", "error", needs=MEGATRON, when=is_upstream)
def recompute(launch: Launch) -> Iterator[Finding]:
    """The activation recomputation settings are incomplete, or contradict each other.

    Full recomputation needs a method and a number of layers. Selective recomputation, which
    `--recompute-activations` turns on over any other granularity, takes neither.
    """
    args = Args(launch)
    granularity = args.recompute_granularity
    method, layers = args.recompute_method, args.recompute_num_layers
    if args.value_if_set("recompute_activations") or granularity.value == "selective":
        source = (
            args.recompute_activations
            if args.value_if_set("recompute_activations")
            else granularity
        )
        refused = [method, layers] if args.script.from_flags else [layers]
        if extra := listed(each for each in refused if each.value is not None):
            yield error(
                f"{source} means selective recomputation, which excludes {extra}. {STOPS}",
                f"Remove {extra}, or use only {granularity.holding('full')}.",
                source,
            )
    elif granularity.value == "full":
        usual = (method, "uniform"), (layers, 1)
        if missing := [(each, value) for each, value in usual if each.value is None]:
            yield error(
                f"{granularity} needs {listed(each.name for each, _ in missing)}. {STOPS}",
                f"Add {listed(each.holding(value) for each, value in missing)}.",
                granularity,
            )
