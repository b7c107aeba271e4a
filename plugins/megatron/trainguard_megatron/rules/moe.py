"""Experts, their router and their dispatcher."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, either, error, nearest_divisors, warning
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, blame, megatron_rule, spelt
from trainguard_megatron.rules.constraints import needs
from trainguard_megatron.rules.model import unshardable


@megatron_rule("megatron-experts-per-rank")
def experts_per_rank(args: Args) -> Iterator[Finding]:
    """The experts do not divide among the expert-parallel ranks, or there are none.

    Expert parallelism and an expert size both need `--num-experts`.
    """
    experts, ranks, size = (
        args.num_experts,
        args.expert_model_parallel_size,
        args.moe_ffn_hidden_size,
    )
    if experts.value:
        yield from unshardable(experts, ranks, "so the experts cannot be shared among the ranks")
        return
    sized = size.value and (str(args.moe_layer_freq.value) == "1" or not args.since("0.18"))
    for setting in ([ranks] * (ranks.value > 1) + [size] * bool(sized))[:1]:
        yield error(
            f"{setting} needs {experts.name}, and the model has no experts.",
            f"Add {experts.name}, or drop {setting.name}.",
            setting,
        )


@megatron_rule("megatron-moe-layer-pattern")
def moe_layer_pattern(args: Args) -> Iterator[Finding]:
    """A `--moe-layer-freq` pattern does not have one entry for each layer.

    This happens when a published model's layer count is cut and its pattern is kept.
    """
    frequency, layers = args.moe_layer_freq, args.num_layers
    pattern = sizes.layer_pattern(args.rare("moe_layer_freq"))
    if pattern is None or sizes.is_hybrid(args) or not (args.num_experts.value and layers.value):
        return
    if len(pattern) != layers.value and args.trains:
        yield error(
            f"{frequency} describes {len(pattern)} layers, not {layers}, so the model cannot be "
            "built.",
            f"Give the pattern {layers.value} entries.",
            frequency,
        )


@megatron_rule("megatron-moe-sequence-parallel")
def moe_sequence_parallel(args: Args) -> Iterator[Finding]:
    """A model with experts trains with tensor parallelism and without sequence parallelism.

    The first forward pass raises a ValueError that speaks only of performance.
    """
    tensor, switch = args.tensor_model_parallel_size, args.sequence_parallel
    if args.num_experts.value and tensor.value > 1 and not switch.value and args.trains:
        yield error(
            f"{args.num_experts} with {tensor} needs {spelt(switch, True)}: without it the first "
            "forward pass of an expert layer fails.",
            f"Add {spelt(switch, True)}.",
            tensor,
        )


@megatron_rule("megatron-moe-bias")
def moe_bias(args: Args) -> Iterator[Finding]:
    """Experts that are split by tensor parallelism have biases.

    Biases are on by default, and the expert tensor-parallel size defaults to the tensor-parallel
    size.
    """
    if not args.num_experts.value or not args.add_bias_linear.value:
        return
    if (tensor := sizes.expert_tensor_parallel(args)).value > 1:
        off = spelt(args.add_bias_linear, False)
        yield error(
            f"{args.num_experts} with {tensor} (by default that of "
            f"{args.tensor_model_parallel_size}) cannot have biases, and {off} is missing.",
            f"Add {off}, or set {spelt(tensor, 1)}.",
            blame(tensor, args.tensor_model_parallel_size),
        )


@megatron_rule("megatron-moe-router")
def moe_router(args: Args) -> Iterator[Finding]:
    """The router's settings do not fit each other or the experts.

    A softmax taken after choosing one expert is always 1, so top-1 routing needs
    `--moe-router-pre-softmax`. Group-limited routing needs groups that divide the experts, and a
    bias for each expert needs sigmoid scores.
    """
    topk, experts = args.moe_router_topk, args.num_experts
    scores = args.moe_router_score_function
    if (bias := args.seen("moe_router_enable_expert_bias")) and scores.value == "softmax":
        yield from needs(bias, scores, "sigmoid")
    if (
        topk.value == 1
        and scores.value == "softmax"
        and not args.moe_router_pre_softmax.value
        and args.moe_router_load_balancing_type.value not in ("sinkhorn", ["sinkhorn"])
    ):
        needed = spelt(args.moe_router_pre_softmax, True)
        yield error(f"{topk} with a softmax router needs {needed}.", f"Add {needed}.", topk)
    if experts.value and topk.value > experts.value:
        message = f"{topk} exceeds {experts}, so the first forward pass fails."
        yield error(message, f"Lower {topk.name}.", blame(topk, experts))
    chosen, groups = args.moe_router_group_topk, args.moe_router_num_groups
    if not chosen.value:
        return
    if not experts.value:
        yield error(f"{chosen} needs {experts.name}.", f"Drop {chosen.name}.", chosen)
    elif not groups.value or chosen.value > groups.value:
        message = f"{chosen} needs {groups.name} of at least {chosen.value}."
        yield error(message, f"Set {groups.name}, or drop {chosen.name}.", chosen)
    elif experts.value % groups.value:
        yield error(
            f"{experts} is not a multiple of {groups}, which {chosen} requires.",
            f"Set {groups.name} to {either(nearest_divisors(groups.value, experts.value))}.",
            groups,
        )


@megatron_rule("megatron-dispatcher-conflict")
def dispatcher_conflict(args: Args) -> Iterator[Finding]:
    """A setting does not go with the token dispatcher.

    `--moe-enable-deepep` needs the flex dispatcher, and on 0.15 flex needs it. DeepEP needs more
    than one rank in expert tensor x expert parallelism, and cannot pad to capacity. Overlapping
    shared experts needs `alltoall`; from 0.18 flex will do.
    """
    dispatcher, enable = args.moe_token_dispatcher_type, args.moe_enable_deepep
    flex, alltoall = spelt(dispatcher, "flex"), spelt(dispatcher, "alltoall")
    backend = args.rare("moe_flex_dispatcher_backend")
    if enable.value and dispatcher.value != "flex":
        yield error(f"{enable} needs {flex}, not {dispatcher}.", f"Set {flex}.", enable)
    elif (
        enable.value
        and backend not in (None, "deepep")
        and (backend == "hybridep" or args.since("0.20"))
    ):
        message = f"{enable} contradicts {args.moe_flex_dispatcher_backend}."
        yield error(message, f"Drop {enable}.", enable)
    pad, factor = args.moe_pad_expert_input_to_capacity, args.moe_expert_capacity_factor
    if pad.value and factor.value is None:
        yield error(f"{pad} needs {factor.name}.", f"Add {factor.name}.", pad)
    overlap = args.moe_shared_expert_overlap
    shared = overlap.value and args.moe_shared_expert_intermediate_size.value
    if (
        shared
        and dispatcher.value != "alltoall"
        and not (dispatcher.value == "flex" and args.since("0.18"))
    ):
        message = f"{overlap} does not work with {dispatcher}."
        yield error(message, f"Drop {overlap}, or set {alltoall}.", overlap)
    if sizes.asks_for_flex(args):
        yield from _flex_conflicts(args)


def _flex_conflicts(args: Args) -> Iterator[Finding]:
    dispatcher, enable = args.moe_token_dispatcher_type, args.moe_enable_deepep
    backend = args.rare("moe_flex_dispatcher_backend") or "deepep"
    pad, alltoall = args.moe_pad_expert_input_to_capacity, spelt(dispatcher, "alltoall")
    if pad.value and backend in ("deepep", "deepepv2"):
        message = f"{pad} does not work with {dispatcher} and the backend {backend}."
        yield error(message, f"Drop {pad}, or set {alltoall}.", pad)
    if not sizes.flex_backend(args):
        return
    # A config built in Python may get its parallel sizes later.
    alone = args.program.from_flags and sizes.dispatch_group_size(args) == 1
    if alone and (backend != "hybridep" or not args.since("0.17.1")):
        chosen = enable if enable.value else args.moe_flex_dispatcher_backend.holding(backend)
        yield error(
            f"{dispatcher} with {chosen} needs more than one rank in "
            f"{args.expert_model_parallel_size} x {sizes.expert_tensor_parallel(args)}.",
            f"Set {alltoall}" + f" and drop {enable}" * enable.value + ".",
            dispatcher,
        )
    if not enable.value and args.program.release.known and not args.since("0.16"):
        needed = spelt(enable, True)
        yield error(f"{dispatcher} needs {needed} on {args.release}.", f"Add {needed}.", dispatcher)


@megatron_rule("megatron-flex-backend-ignored", flags_only=True)
def flex_backend_ignored(args: Args) -> Iterator[Finding]:
    """`--moe-flex-dispatcher-backend` is given without the flex dispatcher.

    Only the flex dispatcher reads it, so the job silently runs without DeepEP or HybridEP.
    That is a warning. Megatron refuses `ncclep` in this state.
    """
    backend, dispatcher = args.moe_flex_dispatcher_backend, args.moe_token_dispatcher_type
    if backend.given and dispatcher.value != "flex" and not args.moe_enable_deepep.value:
        refused = backend.value == "ncclep"
        outcome = "so Megatron refuses it" if refused else f"so {backend.value} is silently unused"
        yield (error if refused else warning)(
            f"{backend} is read only by the flex dispatcher, and the job has {dispatcher}, "
            f"{outcome}.",
            f"Set {spelt(dispatcher, 'flex')}, or drop {backend.name}.",
            backend,
        )
