"""Optional features that need or exclude one another."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainguard.api import Finding, error
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, megatron_rule, spelt
from trainguard_megatron.rules.constraints import excludes, needs

_DETERMINISTIC_ALGORITHMS = ("Ring", "Tree", "CollnetDirect", "CollnetChain", "^NVLS")
# A switch, the setting that it needs in every release that has it, and the values that will do.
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


@megatron_rule("megatron-expert-overlap")
def expert_overlap(args: Args) -> Iterator[Finding]:
    """`--overlap-moe-expert-parallel-comm` is on in a job that cannot use it.

    It needs expert parallelism, the `alltoall` or flex dispatcher, and virtual stages in a
    pipeline. It excludes the overlap of shared experts, from 0.17 the recomputation of `moe`, and
    up to 0.20 full recomputation. `--delay-wgrad-compute` needs it.
    """
    if delay := args.seen("delay_wgrad_compute"):
        yield from needs(delay, args.overlap_moe_expert_parallel_comm)
    if not (overlap := args.seen("overlap_moe_expert_parallel_comm")):
        return
    ranks, stages = args.expert_model_parallel_size, args.pipeline_model_parallel_size
    refused = [args.moe_shared_expert_overlap] + [ranks] * (ranks.value == 1)
    if "moe" in (args.recompute_modules.value or ()) and args.since("0.17"):
        refused.append(args.recompute_modules)
    if args.recompute_granularity.value == "full" and not args.rare("recompute_activations"):
        refused += [args.recompute_granularity] * (not args.since("0.21"))
    yield from excludes(overlap, *refused)
    plain = args.program.from_flags and not sizes.is_hybrid(args)
    if plain and stages.value > 1 and not sizes.virtual_stages(args):
        chunks = spelt(args.num_virtual_stages_per_pipeline_rank, 2)
        message = f"{overlap} with {stages} needs virtual stages."
        yield error(message, f"Add {chunks}, or drop {overlap}.", overlap)
    yield from needs(overlap, args.moe_token_dispatcher_type, "alltoall", "flex")


@megatron_rule("megatron-recompute-conflict")
def recompute_conflict(args: Args) -> Iterator[Finding]:
    """A module or an option of activation recomputation does not fit the model.

    `moe_act` needs grouped GEMM, `mla_up_proj` multi-latent attention, and `shared_experts` that
    they do not overlap. `moe_act` and `layernorm` exclude FP8's `delayed` recipe.
    `--distribute-saved-activations` needs full recomputation and tensor parallelism, and excludes
    sequence parallelism.
    """
    granularity = args.recompute_granularity
    if spread := args.seen("distribute_saved_activations"):
        tensor = args.tensor_model_parallel_size
        if args.program.from_flags:
            yield from needs(spread, granularity, "full")
            yield from excludes(spread, *[tensor] * (tensor.value == 1))
        if granularity.value and sizes.sequence_parallel(args):
            yield from excludes(spread, args.sequence_parallel)
    selective = args.rare("recompute_activations") or args.rare("recompute_granularity") != "full"
    if (whole := args.seen("moe_layer_recompute")) and not selective:
        yield from excludes(whole, granularity)
    modules = args.seen("recompute_modules")
    if not (modules and selective and (granularity.value or args.rare("recompute_activations"))):
        return
    if "moe_act" in modules.value:
        yield from needs(modules, args.moe_grouped_gemm)
    if "mla_up_proj" in modules.value and not sizes.is_hybrid(args):
        yield from needs(modules, args.multi_latent_attention)
    if "shared_experts" in modules.value and args.moe_shared_expert_intermediate_size.value:
        yield from excludes(modules, args.moe_shared_expert_overlap)
    discards = {"moe_act", "layernorm"} & set(modules.value)
    if discards and args.fp8.value and args.fp8_recipe.value == "delayed":
        yield from excludes(modules, args.fp8_recipe)


@megatron_rule("megatron-context-parallel", flags_only=True)
def context_parallel(args: Args) -> Iterator[Finding]:
    """Context parallelism lacks Transformer Engine, or its settings do not add up.

    The `local` attention has none. `a2a+p2p` needs hierarchical sizes, whose product is the
    context-parallel size.
    """
    context = args.context_parallel_size
    levels = args.hierarchical_context_parallel_sizes
    if "a2a+p2p" in (args.rare("cp_comm_type") or ()):
        yield from needs(args.cp_comm_type, levels)
    if levels.given and (product := math.prod(levels.value)) != context.value:
        message = f"{levels} multiply to {product}, not to {context}."
        yield error(message, f"Set {spelt(context, product)}.", levels)
    local = args.program.pretrains and args.rare("transformer_impl") == "local"
    if local and context.value > 1 and not args.spec.value:
        yield from needs(context, args.transformer_impl, "transformer_engine")


@megatron_rule("megatron-feature-conflict", flags_only=True)
def feature_conflict(args: Args) -> Iterator[Finding]:
    """An option lacks the setting that it depends on.

    Multi-token prediction takes only some kinds of position embedding, and
    `--no-position-embedding` only rotary ones. `--fp16-lm-cross-entropy` needs fp16, and
    `--first-last-layers-bf16` an FP8 recipe other than `delayed`. Upcycling needs `--save`.
    """
    for key, other, *allowed in _PREREQUISITES:
        if switch := args.seen(key):
            yield from needs(switch, getattr(args, other), *allowed)
    positions = args.position_embedding_type
    if not args.rare("use_rotary_position_embeddings"):
        if args.rare("position_embedding_type") == "mrope":
            yield from needs(positions, args.mrope_section)
        if args.rare("add_position_embedding") is False:
            yield from needs(args.add_position_embedding, positions, "rope")
        if (layers := args.seen("mtp_num_layers")) and positions.value not in ("rope", "none"):
            newer = ("learned_absolute", "mrope") * args.since("0.17")
            yield from needs(layers, positions, "rope", "none", *newer)
    if (ends := args.seen("first_last_layers_bf16")) and args.fp8.value:
        yield from excludes(ends, *[args.fp8_recipe] * (args.fp8_recipe.value == "delayed"))
    if args.rare("attention_backend") == "local":
        yield from needs(args.attention_backend, args.spec)
    if args.rare("use_legacy_models") and not args.since("0.18"):
        yield from needs(args.use_legacy_models, args.ckpt_format, "torch")


@megatron_rule("megatron-deterministic-mode", flags_only=True)
def deterministic_mode(args: Args) -> Iterator[Finding]:
    """`--deterministic-mode` is combined with something that is not deterministic.

    It excludes fused cross entropy. Up to 0.18 it also excludes `--use-flash-attn`, and needs
    NCCL_ALGO to be set.
    """
    if not (exact := args.seen("deterministic_mode")):
        return
    yield from excludes(exact, args.cross_entropy_loss_fusion)
    if args.since("0.19"):
        return
    yield from excludes(exact, args.use_flash_attn)
    if args.launch.env.value("NCCL_ALGO") not in _DETERMINISTIC_ALGORITHMS:
        message = f"{exact} on {args.release} needs NCCL_ALGO to name one algorithm."
        yield error(message, "Add `export NCCL_ALGO=Ring` before the launch.", exact)
