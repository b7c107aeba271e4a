"""The optimizer, and how it and the parameters are sharded."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, either, error, nearest_divisors
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, megatron_rule, spelt
from trainguard_megatron.rules.constraints import excludes, needs

_STATE_TYPES = ("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")


@megatron_rule("megatron-optimizer-conflict", flags_only=True)
def optimizer_conflict(args: Args) -> Iterator[Finding]:
    """An optimizer setting lacks what it depends on, or excludes another.

    Offloading and state in any type but fp32 need `--use-precision-aware-optimizer`. That needs
    Adam and, up to 0.19, the distributed optimizer. Offloading takes FP8 parameters only under the
    `delayed` recipe. On 0.16 and 0.17, Muon excludes the distributed optimizer and FSDP.
    """
    if not args.trains:
        return
    aware, kind = args.use_precision_aware_optimizer, args.optimizer
    if offload := args.seen("optimizer_cpu_offload"):
        yield from needs(offload, aware)
        if args.rare("fp8_param_gather") and args.fp8_recipe.value != "delayed":
            yield from excludes(offload, args.fp8_param_gather)
    for key in _STATE_TYPES:
        if args.rare(key) not in (None, "fp32"):
            yield from needs(getattr(args, key), aware)
    if args.rare("use_precision_aware_optimizer"):
        yield from needs(aware, kind, "adam")
        if not args.use_distributed_optimizer.value and not args.since(
            "0.18" if args.use_megatron_fsdp.value else "0.20"
        ):
            yield from needs(aware, args.use_distributed_optimizer)
    if "muon" in str(args.rare("optimizer")) and not args.since("0.18"):
        refused = [args.use_distributed_optimizer, args.use_torch_fsdp2, args.use_megatron_fsdp]
        if kind.value == "muon" or not args.since("0.17"):
            refused += [args.overlap_grad_reduce, args.overlap_param_gather]
        yield from excludes(kind, *refused)


@megatron_rule("megatron-optimizer-instances", flags_only=True)
def optimizer_instances(args: Args) -> Iterator[Finding]:
    """The instances of the distributed optimizer do not divide the replicas of the weights.

    Attention has a replica on each data- and context-parallel rank. Experts have one for each time
    that their grid fits the world, which is often fewer.
    """
    key = "num_distributed_optimizer_instances"
    if (args.rare(key) or 1) == 1 and not args.rare(f"expert_{key}"):
        return
    instances = args.num_distributed_optimizer_instances
    grids = (
        ("the model", instances, args.tensor_model_parallel_size.value),
        ("each expert", args.seen(f"expert_{key}") or instances, sizes.dispatch_group_size(args)),
    )
    for part, count, ranks in grids:
        world = sizes.world_size(args)
        replicas, uneven = divmod(world, ranks * args.pipeline_model_parallel_size.value)
        if not uneven and replicas % count.value:
            yield error(
                f"{count} does not divide the replicas of {part}, of which a world of {world} "
                f"ranks has {replicas}, so Megatron cannot form its groups.",
                f"Set {count.name} to {either(nearest_divisors(count.value, replicas))}.",
                count,
            )
            return


@megatron_rule("megatron-param-gather-overlap", flags_only=True)
def param_gather_overlap(args: Args) -> Iterator[Finding]:
    """`--overlap-param-gather` lacks the distributed optimizer or `--overlap-grad-reduce`.

    Megatron-FSDP, and from 0.17 the `dist_muon` optimizer, stand in for the distributed optimizer.
    """
    overlap = args.overlap_param_gather
    if not overlap.value or args.rare("freeze_all_layers"):
        return
    stand_in = args.use_megatron_fsdp.value or args.optimizer.value == "dist_muon"
    needed = [args.use_distributed_optimizer] * (not stand_in) + [args.overlap_grad_reduce]
    if missing := " and ".join(each.name for each in needed if not each.value):
        yield error(f"{overlap} needs {missing}.", f"Add {missing}, or drop {overlap}.", overlap)


@megatron_rule("megatron-fsdp-conflict", flags_only=True)
def fsdp_conflict(args: Args) -> Iterator[Finding]:
    """FSDP is combined with something that it excludes.

    Megatron-FSDP and `--ckpt-format fsdp_dtensor` need each other. Torch FSDP2 excludes pipeline
    and expert parallelism, fp16, the distributed optimizer, tied embeddings and gradient
    accumulation fusion; the last two are on by default. From 0.21, Megatron-FSDP with bf16 needs
    `--megatron-fsdp-main-grads-dtype fp32` or `--grad-reduce-in-bf16`.
    """
    own, torch, saved = args.use_megatron_fsdp, args.use_torch_fsdp2, args.ckpt_format
    dtensor = spelt(saved, "fsdp_dtensor")
    if own.value and saved.value != "fsdp_dtensor":
        yield error(f"{own} needs {dtensor}, not {saved}.", f"Set {dtensor}.", own)
    for switch, form in ((own, "fsdp_dtensor"), (torch, "torch_dcp")):
        if saved.value == form and not switch.value:
            yield error(f"{saved} needs {switch}.", f"Set {spelt(saved, 'torch_dist')}.", saved)
    if own.value:
        yield from _fsdp_gradients(args)
    if torch.value:
        yield from _fsdp2_conflicts(args)


def _fsdp_gradients(args: Args) -> Iterator[Finding]:
    kept = args.megatron_fsdp_main_grads_dtype
    if not args.bf16.value or args.grad_reduce_in_bf16.value or kept.value == "fp32":
        return
    if args.main_grads_dtype.value == "fp32" and args.since("0.21"):
        yield error(
            f"{args.bf16} reduces gradients in fp32, which {args.use_megatron_fsdp} on "
            f"{args.release} refuses with {kept}.",
            f"Set {spelt(kept, 'fp32')}, or add {args.grad_reduce_in_bf16}.",
            args.use_megatron_fsdp,
        )


def _fsdp2_conflicts(args: Args) -> Iterator[Finding]:
    torch, saved = args.use_torch_fsdp2, args.ckpt_format
    ranks = args.pipeline_model_parallel_size, args.expert_model_parallel_size
    excluded = [each for each in ranks if each.value > 1]
    excluded += [each for each in (args.fp16, args.use_distributed_optimizer) if each.value]
    excluded += [saved] * (saved.value not in ("torch_dist", "torch_dcp"))
    if saved.value == "torch_dcp" and args.tensor_model_parallel_size.value > 1:
        excluded.append(args.tensor_model_parallel_size)
    if names := " and ".join(map(str, excluded)):
        yield error(f"{torch} does not work with {names}.", f"Drop {names}, or {torch}.", torch)
    needed = [args.gradient_accumulation_fusion] * args.gradient_accumulation_fusion.value
    untie = args.untie_embeddings_and_output_weights
    if names := " and ".join(each.name for each in needed + [untie] * (not untie.value)):
        yield error(f"{torch} needs {names}.", f"Add {names}.", torch)
