"""The optimizer, and how it and the parameters are sharded."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Launch, either, error, listed, nearest_divisors, rule
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, has_upstream_flags
from trainguard_megatron.rules.constraints import STOPS, excludes, requires
from trainguard_megatron.sections import (
    MEGATRON,
)

_STATE_TYPES = ("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")


@rule("megatron-optimizer-conflict", "error", needs=MEGATRON, when=has_upstream_flags)
def optimizer_conflict(launch: Launch) -> Iterator[Finding]:
    """An optimizer setting lacks what it depends on, or excludes another.

    Offloading and state in any type but fp32 need `--use-precision-aware-optimizer`. That needs
    Adam and, up to 0.19, the distributed optimizer. Offloading takes FP8 parameters only under the
    `delayed` recipe. On 0.16 and 0.17, Muon excludes the distributed optimizer and FSDP.
    """
    args = Args(launch)
    if not args.trains:
        return
    aware, kind = args.use_precision_aware_optimizer, args.optimizer
    if offload := args.if_enabled("optimizer_cpu_offload"):
        yield from requires(offload, aware)
        if args.value_if_set("fp8_param_gather") and args.fp8_recipe.value != "delayed":
            yield from excludes(offload, args.fp8_param_gather)
    for key in _STATE_TYPES:
        if args.value_if_set(key) not in (None, "fp32"):
            yield from requires(getattr(args, key), aware)
    if args.value_if_set("use_precision_aware_optimizer"):
        yield from requires(aware, kind, "adam")
        if not args.use_distributed_optimizer.value and not args.since(
            "0.18" if args.use_megatron_fsdp.value else "0.20"
        ):
            yield from requires(aware, args.use_distributed_optimizer)
    if "muon" in str(args.value_if_set("optimizer")) and not args.since("0.18"):
        refused = [args.use_distributed_optimizer, args.use_torch_fsdp2, args.use_megatron_fsdp]
        if kind.value == "muon" or not args.since("0.17"):
            refused += [args.overlap_grad_reduce, args.overlap_param_gather]
        yield from excludes(kind, *refused)


@rule("megatron-optimizer-instances", "error", needs=MEGATRON, when=has_upstream_flags)
def optimizer_instances(launch: Launch) -> Iterator[Finding]:
    """The instances of the distributed optimizer do not divide the replicas of the weights.

    The attention weights have one replica on each data- and context-parallel rank. The experts
    often have fewer: the world size divided by expert tensor x expert x pipeline parallelism.
    """
    args = Args(launch)
    key = "num_distributed_optimizer_instances"
    if (args.value_if_set(key) or 1) == 1 and not args.value_if_set(f"expert_{key}"):
        return
    instances = args.num_distributed_optimizer_instances
    grids = (
        ("the model", instances, args.tensor_model_parallel_size.value),
        (
            "each expert",
            args.if_enabled(f"expert_{key}") or instances,
            sizes.dispatch_group_size(args),
        ),
    )
    for part, count, ranks in grids:
        world = sizes.world_size(args)
        replicas, uneven = divmod(world, ranks * args.pipeline_model_parallel_size.value)
        if not uneven and replicas % count.value:
            yield error(
                f"{world} ranks hold {replicas} replicas of {part}, and {count} does not divide "
                f"that number. {STOPS}",
                f"Set {count.name} to {either(nearest_divisors(count.value, replicas))}.",
                count,
            )
            return


@rule("megatron-param-gather-overlap", "error", needs=MEGATRON, when=has_upstream_flags)
def param_gather_overlap(launch: Launch) -> Iterator[Finding]:
    """`--overlap-param-gather` lacks the distributed optimizer or `--overlap-grad-reduce`.

    Megatron-FSDP, and from 0.17 the `dist_muon` optimizer, can replace the distributed optimizer.
    """
    args = Args(launch)
    overlap = args.overlap_param_gather
    if not overlap.value or args.value_if_set("freeze_all_layers"):
        return
    needed = [args.use_distributed_optimizer, args.overlap_grad_reduce]
    if args.use_megatron_fsdp.value or args.optimizer.value == "dist_muon":
        needed = [args.overlap_grad_reduce]
    if missing := listed(each.name for each in needed if not each.value):
        yield error(
            f"{overlap} needs {missing}. {STOPS}", f"Add {missing}, or remove {overlap}.", overlap
        )


@rule("megatron-fsdp-conflict", "error", needs=MEGATRON, when=has_upstream_flags)
def fsdp_conflict(launch: Launch) -> Iterator[Finding]:
    """FSDP is combined with something that it excludes.

    Megatron-FSDP and `--ckpt-format fsdp_dtensor` need each other. Torch FSDP2 excludes pipeline
    and expert parallelism, fp16, the distributed optimizer, tied embeddings and gradient
    accumulation fusion; the last two are on by default. From 0.21, Megatron-FSDP with bf16 needs
    `--megatron-fsdp-main-grads-dtype fp32` or `--grad-reduce-in-bf16`.
    """
    args = Args(launch)
    own, torch, saved = args.use_megatron_fsdp, args.use_torch_fsdp2, args.ckpt_format
    if own.value:
        yield from requires(own, saved, "fsdp_dtensor")
    for switch, form in ((own, "fsdp_dtensor"), (torch, "torch_dcp")):
        if saved.value == form and not switch.value:
            yield error(
                f"{saved} needs {switch}. {STOPS}", f"Set {saved.holding('torch_dist')}.", saved
            )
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
            f"With {args.bf16}, gradients are reduced in fp32. On {args.release}, "
            f"{args.use_megatron_fsdp} does not allow that with {kept}. {STOPS}",
            f"Set {kept.holding('fp32')}, or add {args.grad_reduce_in_bf16}.",
            args.use_megatron_fsdp,
        )


def _fsdp2_conflicts(args: Args) -> Iterator[Finding]:
    torch, saved = args.use_torch_fsdp2, args.ckpt_format
    ranks = args.pipeline_model_parallel_size, args.expert_model_parallel_size
    excluded = [each for each in ranks if each.value > 1]
    excluded += [each for each in (args.fp16, args.use_distributed_optimizer) if each.value]
    if saved.value not in ("torch_dist", "torch_dcp"):
        excluded.append(saved)
    if saved.value == "torch_dcp" and args.tensor_model_parallel_size.value > 1:
        excluded.append(args.tensor_model_parallel_size)
    yield from excludes(torch, *excluded)
    fusion, untie = args.gradient_accumulation_fusion, args.untie_embeddings_and_output_weights
    wrong = [
        each.name for each, needed in ((fusion, False), (untie, True)) if bool(each.value) != needed
    ]
    if names := listed(wrong):
        yield error(f"{torch} needs {names}. {STOPS}", f"Add {names}.", torch)
