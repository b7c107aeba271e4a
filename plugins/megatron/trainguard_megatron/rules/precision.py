"""Rules on whether the number formats fit each other and the GPU."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Launch, error, listed, note, rule, warning
from trainguard.hardware import supports
from trainguard_megatron.args import Args, first_explicit, has_upstream_flags
from trainguard_megatron.rules.constraints import STOPS
from trainguard_megatron.sections import (
    MEGATRON,
)

_RECIPES = {
    "blockwise": ("fp8-blockwise", "9.0 or later"),
    "mxfp8": ("mxfp8", "10.x"),
}


@rule("megatron-precision-conflict", "error", needs=MEGATRON)
def precision_conflict(launch: Launch) -> Iterator[Finding]:
    """Two number formats are on at once.

    `--fp16` with `--bf16` fails an assertion that has no message. FP8 excludes FP4.
    """
    args = Args(launch)
    for first, second in (("fp16", "bf16"), ("fp8", "fp4")):
        if args.value_if_set(first) and args.value_if_set(second):
            one, other = getattr(args, first), getattr(args, second)
            message = f"{one} and {other} are both set, but only one is allowed. {STOPS}"
            yield error(message, f"Remove {one} or {other}.", one)


@rule(
    "megatron-fp8-gpu",
    "error",
    needs=MEGATRON,
    evidence="Transformer Engine 2.21's own capability tests",
)
def fp8_gpu(launch: Launch) -> Iterator[Finding]:
    """The GPU lacks the FP8 or FP4 format that is asked for.

    Megatron accepts the launch, and Transformer Engine fails once the model runs. FP8 needs compute
    capability 8.9. Its `blockwise` recipe needs 9.0 (and CUDA 12.9, which is not checked), and
    `mxfp8` needs 10.x. FP4 needs 10.0, but a `custom` FP4 recipe needs only what FP8 does.
    """
    args = Args(launch)
    if args.value_if_set("fp4") and args.value_if_set("fp4_recipe") == "custom":
        asked, wanted = [args.fp4], [("fp8", "8.9 or later")]
    elif args.value_if_set("fp4"):
        asked, wanted = [args.fp4], [("fp4", "10.0 or later")]
    elif args.value_if_set("fp8"):
        recipe = _RECIPES.get(args.value_if_set("fp8_recipe"))
        asked = [args.fp8, args.fp8_recipe] if recipe else [args.fp8]
        wanted = [("fp8", "8.9 or later"), *filter(None, [recipe])]
    else:
        return
    gpu = args.launch.gpu.value
    if not all(supports(gpu, feature) for feature, _ in wanted):
        has = " ({}.{})".format(*gpu.capability) if gpu.capability else ""
        other_recipe = len(asked) == 2 and supports(gpu, "fp8")
        yield error(
            f"{' with '.join(map(str, asked))} needs compute capability {wanted[-1][1]}, which the "
            f"{gpu}{has} lacks, so Transformer Engine fails once the model runs.",
            f"Set {asked[1].holding('tensorwise')}." if other_recipe else f"Remove {asked[0]}.",
            asked[-1],
        )


@rule("megatron-bf16-gpu", "warning", needs=MEGATRON)
def bf16_gpu(launch: Launch) -> Iterator[Finding]:
    """bf16 is asked for on a GPU that has no bf16 arithmetic.

    Megatron does not check this. Before Ampere, torch emulates bf16 without tensor cores, and fused
    attention kernels refuse it.
    """
    args = Args(launch)
    if args.value_if_set("bf16") and not supports(gpu := args.launch.gpu.value, "bf16"):
        yield warning(
            f"{args.bf16} is set, but the {gpu} has no bf16 arithmetic. torch emulates it slowly, "
            "and kernels that need it fail.",
            f"Use {args.fp16.holding(True)} instead.",
            args.bf16,
        )


@rule("megatron-grouped-gemm", "error", needs=MEGATRON, when=has_upstream_flags)
def grouped_gemm(launch: Launch) -> Iterator[Finding]:
    """Grouped GEMM is on where it cannot run.

    It needs compute capability 8.0, and on 0.15 it needs `--bf16`. From 0.21 it is on by default
    for a model with experts.
    """
    args = Args(launch)
    grouped = args.moe_grouped_gemm
    if not (grouped.given or args.num_experts.value) or not grouped.value:
        return
    used = args.num_experts.value and args.transformer_impl.value != "local"
    if not used and args.since("0.21"):
        return
    if not args.bf16.value and not args.since("0.16"):
        message = f"{grouped} needs {args.bf16.name} on {args.release}. {STOPS}"
        yield error(message, f"Use {args.bf16.name}, or remove {grouped}.", grouped)
    elif ((gpu := args.launch.gpu.value).capability or (8, 0)) < (8, 0):
        default = "" if grouped.given else f", the default with {args.num_experts},"
        yield error(
            f"{grouped}{default} needs compute capability 8.0, which the {gpu} lacks. {STOPS}",
            f"Remove {grouped}." if not args.since("0.21") else "Pass --no-moe-grouped-gemm.",
            first_explicit(grouped, args.num_experts),
        )


@rule("megatron-expert-fp16", "error", needs=MEGATRON, when=has_upstream_flags)
def expert_fp16(launch: Launch) -> Iterator[Finding]:
    """Release 0.15 refuses fp16 with expert parallelism.

    Use bf16, or a later release.
    """
    args = Args(launch)
    ranks = args.expert_model_parallel_size
    if args.value_if_set("fp16") and ranks.value > 1 and not args.since("0.16"):
        yield error(f"{args.release} refuses {args.fp16} with {ranks}.", "Use --bf16.", args.fp16)


@rule("megatron-fp8-setting", "error", needs=MEGATRON, when=has_upstream_flags)
def fp8_setting(launch: Launch) -> Iterator[Finding]:
    """An FP8 setting lacks what it depends on.

    `--fp8-param-gather` needs `--fp8-format`, and the distributed optimizer or FSDP. A recipe
    without `--fp8-format` does nothing, which is a note.
    """
    args = Args(launch)
    gather, recipe = args.fp8_param_gather, args.fp8_recipe
    if gather.value:
        sharded = args.use_distributed_optimizer, args.use_torch_fsdp2, args.use_megatron_fsdp
        needed = []
        if not args.fp8.value and not args.use_torch_fsdp2.value:
            needed.append(f"{args.fp8.name} hybrid")
        if not any(each.value for each in sharded) and args.trains:
            needed.append(args.use_distributed_optimizer.name)
        if names := listed(needed):
            yield error(
                f"{gather} needs {names}. {STOPS}", f"Add {names}, or remove {gather}.", gather
            )
    elif recipe.given and not args.fp8.value:
        message = f"{recipe} does nothing without {args.fp8.name}, so the job does not use FP8."
        yield note(message, f"Add {args.fp8.name} e4m3, or remove {recipe.name}.", recipe)


@rule("megatron-cross-entropy-fusion", "error", needs=MEGATRON, when=has_upstream_flags)
def cross_entropy_fusion(launch: Launch) -> Iterator[Finding]:
    """Transformer Engine's fused cross entropy is refused.

    Releases 0.18 and 0.19 always refuse it. From 0.20 it needs Transformer Engine 2.19.
    """
    args = Args(launch)
    fusion, kind = args.cross_entropy_loss_fusion, args.cross_entropy_fusion_impl
    if (
        args.value_if_set("cross_entropy_fusion_impl") != "te"
        or not fusion.value
        or not args.since("0.18")
    ):
        return
    conditional = args.since("0.20")
    if not conditional or args.launch.versions.match("transformer-engine", "<2.19"):
        condition = " before Transformer Engine 2.19" if conditional else ""
        yield error(
            f"{args.release} does not allow {kind} with {fusion}{condition}. {STOPS}",
            f"Set {kind.holding('native')}.",
            kind,
        )
