"""Experts, their router and their dispatcher."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Launch, either, error, nearest_divisors, rule, warning
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, first_explicit, has_upstream_flags, is_upstream
from trainguard_megatron.rules.constraints import STOPS, requires
from trainguard_megatron.rules.model import unshardable
from trainguard_megatron.sections import (
    MEGATRON,
)


@rule("megatron-experts-per-rank", "error", needs=MEGATRON, when=is_upstream)
def experts_per_rank(launch: Launch) -> Iterator[Finding]:
    """The experts do not divide among the expert-parallel ranks, or there are none.

    Expert parallelism and an expert size both need `--num-experts`.
    """
    args = Args(launch)
    experts, ranks, size = (
        args.num_experts,
        args.expert_model_parallel_size,
        args.moe_ffn_hidden_size,
    )
    if experts.value:
        yield from unshardable(
            args, experts, ranks, "so the experts cannot be shared among the ranks"
        )
        return
    sized = size.value and (str(args.moe_layer_freq.value) == "1" or not args.since("0.18"))
    if ranks.value > 1 or sized:
        setting = ranks if ranks.value > 1 else size
        yield error(
            f"{setting} needs {experts.name}, but the model has no experts. {STOPS}",
            f"Add {experts.name}, or remove {setting.name}.",
            setting,
        )


@rule("megatron-moe-layer-pattern", "error", needs=MEGATRON, when=is_upstream)
def moe_layer_pattern(launch: Launch) -> Iterator[Finding]:
    """A `--moe-layer-freq` pattern does not have one entry for each layer.

    This happens when a published model's layer count is cut and its pattern is kept.
    """
    args = Args(launch)
    frequency, layers = args.moe_layer_freq, args.num_layers
    pattern = sizes.layer_pattern(args.value_if_set("moe_layer_freq"))
    if pattern is None or sizes.is_hybrid(args) or not (args.num_experts.value and layers.value):
        return
    if len(pattern) != layers.value and args.trains:
        yield error(
            f"{frequency} describes {len(pattern)} layers, not {layers}, so the model cannot be "
            "built.",
            f"Give the pattern {layers.value} entries.",
            frequency,
        )


@rule("megatron-moe-sequence-parallel", "error", needs=MEGATRON, when=is_upstream)
def moe_sequence_parallel(launch: Launch) -> Iterator[Finding]:
    """A model with experts trains with tensor parallelism and without sequence parallelism.

    The first forward pass raises a ValueError, although its text is only about performance.
    """
    args = Args(launch)
    tensor, switch = args.tensor_model_parallel_size, args.sequence_parallel
    if args.num_experts.value and tensor.value > 1 and not switch.value and args.trains:
        yield error(
            f"{args.num_experts} with {tensor} needs {switch.holding(True)}: without it the first "
            "forward pass of an expert layer fails.",
            f"Add {switch.holding(True)}.",
            tensor,
        )


@rule("megatron-moe-bias", "error", needs=MEGATRON, when=is_upstream)
def moe_bias(launch: Launch) -> Iterator[Finding]:
    """Experts that are split by tensor parallelism have biases.

    Biases are on by default, and the expert tensor-parallel size defaults to the tensor-parallel
    size.
    """
    args = Args(launch)
    if not args.num_experts.value or not args.add_bias_linear.value:
        return
    if (tensor := sizes.expert_tensor_parallel(args)).value > 1:
        off = args.add_bias_linear.holding(False)
        yield error(
            f"Experts ({args.num_experts}) that are split by {tensor} cannot have biases, but "
            f"{off} is missing. That size is {args.tensor_model_parallel_size} by default. {STOPS}",
            f"Add {off}, or set {tensor.holding(1)}.",
            first_explicit(tensor, args.tensor_model_parallel_size),
        )


@rule("megatron-moe-router", "error", needs=MEGATRON, when=is_upstream)
def moe_router(launch: Launch) -> Iterator[Finding]:
    """The router's settings do not fit each other or the experts.

    A softmax taken after choosing one expert is always 1, so top-1 routing needs
    `--moe-router-pre-softmax`. Group-limited routing needs groups that divide the experts, and a
    bias for each expert needs sigmoid scores.
    """
    args = Args(launch)
    topk, experts = args.moe_router_topk, args.num_experts
    scores = args.moe_router_score_function
    if (bias := args.if_enabled("moe_router_enable_expert_bias")) and scores.value == "softmax":
        yield from requires(bias, scores, "sigmoid")
    if (
        topk.value == 1
        and scores.value == "softmax"
        and not args.moe_router_pre_softmax.value
        and args.moe_router_load_balancing_type.value not in ("sinkhorn", ["sinkhorn"])
    ):
        needed = args.moe_router_pre_softmax.holding(True)
        message = f"{topk} with a softmax router needs {needed}. {STOPS}"
        yield error(message, f"Add {needed}.", topk)
    if experts.value and topk.value > experts.value:
        message = f"{topk} exceeds {experts}, so the first forward pass fails."
        yield error(message, f"Lower {topk.name}.", first_explicit(topk, experts))
    chosen, groups = args.moe_router_group_topk, args.moe_router_num_groups
    if not chosen.value:
        return
    if not experts.value:
        yield error(f"{chosen} needs {experts.name}. {STOPS}", f"Remove {chosen.name}.", chosen)
    elif not groups.value or chosen.value > groups.value:
        message = f"{chosen} needs {groups.name} of at least {chosen.value}. {STOPS}"
        yield error(message, f"Set {groups.name}, or remove {chosen.name}.", chosen)
    elif experts.value % groups.value:
        yield error(
            f"{experts} is not a multiple of {groups}, which {chosen} requires. {STOPS}",
            f"Set {groups.name} to {either(nearest_divisors(groups.value, experts.value))}.",
            groups,
        )


@rule("megatron-dispatcher-conflict", "error", needs=MEGATRON, when=is_upstream)
def dispatcher_conflict(launch: Launch) -> Iterator[Finding]:
    """A setting does not go with the token dispatcher.

    `--moe-enable-deepep` needs the flex dispatcher, and on 0.15 the flex dispatcher needs that
    flag. DeepEP needs more than one rank in expert tensor x expert parallelism, and cannot pad to
    capacity. The overlap of shared experts needs `alltoall`, or from 0.18 either that or flex.
    """
    args = Args(launch)
    dispatcher, enable = args.moe_token_dispatcher_type, args.moe_enable_deepep
    alltoall = dispatcher.holding("alltoall")
    backend = args.value_if_set("moe_flex_dispatcher_backend")
    if enable.value and dispatcher.value != "flex":
        yield from requires(enable, dispatcher, "flex")
    elif (
        enable.value
        and backend not in (None, "deepep")
        and (backend == "hybridep" or args.since("0.20"))
    ):
        message = f"{enable} contradicts {args.moe_flex_dispatcher_backend}. {STOPS}"
        yield error(message, f"Remove {enable}.", enable)
    pad, factor = args.moe_pad_expert_input_to_capacity, args.moe_expert_capacity_factor
    if pad.value and factor.value is None:
        yield error(f"{pad} needs {factor.name}. {STOPS}", f"Add {factor.name}.", pad)
    overlap = args.moe_shared_expert_overlap
    shared = overlap.value and args.moe_shared_expert_intermediate_size.value
    if (
        shared
        and dispatcher.value != "alltoall"
        and not (dispatcher.value == "flex" and args.since("0.18"))
    ):
        message = f"{overlap} does not work with {dispatcher}. {STOPS}"
        yield error(message, f"Remove {overlap}, or set {alltoall}.", overlap)
    if sizes.asks_for_flex(args):
        yield from _flex_conflicts(args)


def _flex_conflicts(args: Args) -> Iterator[Finding]:
    dispatcher, enable = args.moe_token_dispatcher_type, args.moe_enable_deepep
    backend = args.value_if_set("moe_flex_dispatcher_backend") or "deepep"
    pad, alltoall = args.moe_pad_expert_input_to_capacity, dispatcher.holding("alltoall")
    if pad.value and backend in ("deepep", "deepepv2"):
        message = f"{pad} does not work with {dispatcher} and the backend {backend}. {STOPS}"
        yield error(message, f"Remove {pad}, or set {alltoall}.", pad)
    if not sizes.flex_backend(args):
        return
    # A config built in Python may get its parallel sizes later.
    alone = args.script.from_flags and sizes.dispatch_group_size(args) == 1
    if alone and (backend != "hybridep" or not args.since("0.17.1")):
        chosen = enable if enable.value else args.moe_flex_dispatcher_backend.holding(backend)
        yield error(
            f"{dispatcher} with {chosen} needs more than one rank in "
            f"{args.expert_model_parallel_size} x {sizes.expert_tensor_parallel(args)}. {STOPS}",
            f"Set {alltoall} and remove {enable}." if enable.value else f"Set {alltoall}.",
            dispatcher,
        )
    if not enable.value and args.script.release.version and not args.since("0.16"):
        needed = enable.holding(True)
        message = f"{dispatcher} needs {needed} on {args.release}. {STOPS}"
        yield error(message, f"Add {needed}.", dispatcher)


@rule("megatron-flex-backend-ignored", "error", needs=MEGATRON, when=has_upstream_flags)
def flex_backend_ignored(launch: Launch) -> Iterator[Finding]:
    """`--moe-flex-dispatcher-backend` is given without the flex dispatcher.

    Only the flex dispatcher reads it, so the job silently runs without DeepEP or HybridEP.
    That is a warning. Megatron refuses `ncclep` in this state.
    """
    args = Args(launch)
    backend, dispatcher = args.moe_flex_dispatcher_backend, args.moe_token_dispatcher_type
    if backend.given and dispatcher.value != "flex" and not args.moe_enable_deepep.value:
        refused = backend.value == "ncclep"
        outcome = "so Megatron refuses it" if refused else f"so {backend.value} is silently unused"
        yield (error if refused else warning)(
            f"{backend} is read only by the flex dispatcher, but the job has {dispatcher}, "
            f"{outcome}.",
            f"Set {dispatcher.holding('flex')}, or remove {backend.name}.",
            backend,
        )
