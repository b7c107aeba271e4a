"""Optional features that need or exclude one another."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainguard.api import Finding, Launch, error, rule
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, has_upstream_flags, is_upstream
from trainguard_megatron.rules.constraints import STOPS, excludes, requires
from trainguard_megatron.sections import (
    MEGATRON,
)

_DETERMINISTIC_ALGORITHMS = ("Ring", "Tree", "CollnetDirect", "CollnetChain", "^NVLS")
# A switch, the setting that it needs in every release that has it, and the accepted values.
_PREREQUISITES = (
    ("fp16_lm_cross_entropy", "fp16"),
    ("fp4_param_gather", "fp4"),
    ("fused_residual_rmsnorm", "normalization", "RMSNorm"),
    ("mla_down_proj_fusion", "multi_latent_attention"),
    ("moe_use_upcycling", "save"),
    ("replication", "replication_jump"),
    ("ep_overlap_early_attn_memory_release", "overlap_moe_expert_parallel_comm"),
    ("overlap_param_gather_with_optimizer_step", "overlap_param_gather"),
)


@rule("megatron-expert-overlap", "error", needs=MEGATRON, when=is_upstream)
def expert_overlap(launch: Launch) -> Iterator[Finding]:
    """`--overlap-moe-expert-parallel-comm` is on in a job that cannot use it.

    It needs expert parallelism, the `alltoall` or flex dispatcher, and virtual stages in a
    pipeline. It excludes the overlap of shared experts, from 0.17 the recomputation of `moe`, and
    up to 0.20 full recomputation. `--delay-wgrad-compute` needs it.
    """
    args = Args(launch)
    if delay := args.if_enabled("delay_wgrad_compute"):
        yield from requires(delay, args.overlap_moe_expert_parallel_comm)
    if not (overlap := args.if_enabled("overlap_moe_expert_parallel_comm")):
        return
    ranks, stages = args.expert_model_parallel_size, args.pipeline_model_parallel_size
    refused = [args.moe_shared_expert_overlap]
    if ranks.value == 1:
        message = f"{overlap} needs expert parallelism, but the job has {ranks}. {STOPS}"
        yield error(message, f"Set {ranks.name} to 2 or more, or remove {overlap}.", overlap)
    if "moe" in (args.recompute_modules.value or ()) and args.since("0.17"):
        refused.append(args.recompute_modules)
    full = args.recompute_granularity.value == "full"
    if full and not args.value_if_set("recompute_activations") and not args.since("0.21"):
        refused.append(args.recompute_granularity)
    yield from excludes(overlap, *refused)
    plain = args.script.from_flags and not sizes.is_hybrid(args)
    if plain and stages.value > 1 and not sizes.virtual_stages(args):
        chunks = args.num_virtual_stages_per_pipeline_rank.holding(2)
        message = f"{overlap} with {stages} needs virtual stages. {STOPS}"
        yield error(message, f"Add {chunks}, or remove {overlap}.", overlap)
    yield from requires(overlap, args.moe_token_dispatcher_type, "alltoall", "flex")


@rule("megatron-recompute-conflict", "error", needs=MEGATRON, when=is_upstream)
def recompute_conflict(launch: Launch) -> Iterator[Finding]:
    """A module or an option of activation recomputation does not fit the model.

    `moe_act` needs grouped GEMM, and `mla_up_proj` needs multi-latent attention. `shared_experts`
    excludes the overlap of shared experts. `moe_act` and `layernorm` exclude FP8's `delayed`
    recipe.
    `--distribute-saved-activations` needs full recomputation and tensor parallelism, and excludes
    sequence parallelism.
    """
    args = Args(launch)
    granularity = args.recompute_granularity
    if spread := args.if_enabled("distribute_saved_activations"):
        tensor = args.tensor_model_parallel_size
        if args.script.from_flags:
            yield from requires(spread, granularity, "full")
            if tensor.value == 1:
                yield from excludes(spread, tensor)
        if granularity.value and sizes.sequence_parallel(args):
            yield from excludes(spread, args.sequence_parallel)
    selective = (
        args.value_if_set("recompute_activations")
        or args.value_if_set("recompute_granularity") != "full"
    )
    if (whole := args.if_enabled("moe_layer_recompute")) and not selective:
        yield from excludes(whole, granularity)
    modules = args.if_enabled("recompute_modules")
    if not (
        modules and selective and (granularity.value or args.value_if_set("recompute_activations"))
    ):
        return
    if "moe_act" in modules.value:
        yield from requires(modules, args.moe_grouped_gemm)
    if "mla_up_proj" in modules.value and not sizes.is_hybrid(args):
        yield from requires(modules, args.multi_latent_attention)
    if "shared_experts" in modules.value and args.moe_shared_expert_intermediate_size.value:
        yield from excludes(modules, args.moe_shared_expert_overlap)
    discards = {"moe_act", "layernorm"} & set(modules.value)
    if discards and args.fp8.value and args.fp8_recipe.value == "delayed":
        yield from excludes(modules, args.fp8_recipe)


@rule("megatron-context-parallel", "error", needs=MEGATRON, when=has_upstream_flags)
def context_parallel(launch: Launch) -> Iterator[Finding]:
    """Context parallelism lacks Transformer Engine, or its settings do not add up.

    The `local` attention does not support context parallelism. `a2a+p2p` needs hierarchical sizes,
    and their product must be the context-parallel size.
    """
    args = Args(launch)
    context = args.context_parallel_size
    levels = args.hierarchical_context_parallel_sizes
    if "a2a+p2p" in (args.value_if_set("cp_comm_type") or ()):
        yield from requires(args.cp_comm_type, levels)
    if levels.given and (product := math.prod(levels.value)) != context.value:
        message = f"The product of {levels} is {product}, but the job has {context}. {STOPS}"
        yield error(message, f"Set {context.holding(product)}.", levels)
    local = args.script.pretrains and args.value_if_set("transformer_impl") == "local"
    if local and context.value > 1 and not args.spec.value:
        yield from requires(context, args.transformer_impl, "transformer_engine")


@rule("megatron-feature-conflict", "error", needs=MEGATRON, when=has_upstream_flags)
def feature_conflict(launch: Launch) -> Iterator[Finding]:
    """An option lacks the setting that it depends on.

    Multi-token prediction works only with some kinds of position embedding.
    `--no-position-embedding` needs rotary embeddings, and `--fp16-lm-cross-entropy` needs fp16.
    `--first-last-layers-bf16` needs an FP8 recipe other than `delayed`. Upcycling needs `--save`.
    """
    args = Args(launch)
    for key, other, *allowed in _PREREQUISITES:
        if switch := args.if_enabled(key):
            yield from requires(switch, getattr(args, other), *allowed)
    positions = args.position_embedding_type
    if not args.value_if_set("use_rotary_position_embeddings"):
        if args.value_if_set("position_embedding_type") == "mrope":
            yield from requires(positions, args.mrope_section)
        if args.value_if_set("add_position_embedding") is False:
            yield from requires(args.add_position_embedding, positions, "rope")
        if (layers := args.if_enabled("mtp_num_layers")) and positions.value not in (
            "rope",
            "none",
        ):
            newer = ("learned_absolute", "mrope") if args.since("0.17") else ()
            yield from requires(layers, positions, "rope", "none", *newer)
    ends = args.if_enabled("first_last_layers_bf16")
    if ends and args.fp8.value and args.fp8_recipe.value == "delayed":
        yield from excludes(ends, args.fp8_recipe)
    if args.value_if_set("attention_backend") == "local":
        yield from requires(args.attention_backend, args.spec)
    if args.value_if_set("use_legacy_models") and not args.since("0.18"):
        yield from requires(args.use_legacy_models, args.ckpt_format, "torch")


@rule("megatron-deterministic-mode", "error", needs=MEGATRON, when=has_upstream_flags)
def deterministic_mode(launch: Launch) -> Iterator[Finding]:
    """`--deterministic-mode` is combined with something that is not deterministic.

    It excludes fused cross entropy. Up to 0.18 it also excludes `--use-flash-attn`, and needs
    NCCL_ALGO to be set.
    """
    args = Args(launch)
    if not (exact := args.if_enabled("deterministic_mode")):
        return
    yield from excludes(exact, args.cross_entropy_loss_fusion)
    if args.since("0.19"):
        return
    yield from excludes(exact, args.use_flash_attn)
    if args.launch.env.value("NCCL_ALGO") not in _DETERMINISTIC_ALGORITHMS:
        message = f"{exact} on {args.release} needs NCCL_ALGO to name one algorithm. {STOPS}"
        yield error(message, "Add `export NCCL_ALGO=Ring` before the launch.", exact)
