"""ms-swift's settings."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.api import Finding, Launch, counted, error, rule
from trainguard_recipes.readers.swift import gpus_and_ranks
from trainguard_recipes.releases import SWIFT_RELEASES, behaves_since
from trainguard_recipes.rules.refusals import exclusive, indivisible, is_set, missing
from trainguard_recipes.sections import SWIFT
from trainguard_transformers.sections import RECIPE


def _uses_trainer(launch: Launch) -> bool:
    return not launch[SWIFT].command.startswith("megatron")


@rule("swift-gpus-per-rank", "error", needs=SWIFT, when=_uses_trainer)
def gpus_per_rank(launch: Launch) -> Iterable[Finding]:
    """The ranks of an ms-swift job do not match the GPUs that it sees.

    If each rank has two or more GPUs, ms-swift spreads the model over them with `device_map`. It
    refuses that together with DeepSpeed or FSDP. It also stops if the ranks do not divide the GPUs.

    `swift` starts one process unless `NPROC_PER_NODE` or `NNODES` is exported. A blank line after
    `NPROC_PER_NODE=8 \\` is a common reason why the variable does not arrive.
    """
    if (counts := gpus_and_ranks(launch)) is None:
        return
    gpus, ranks = counts
    option = launch[SWIFT].setting
    keys = ["deepspeed", "fsdp"] if behaves_since(launch, SWIFT_RELEASES, "3.12") else ["deepspeed"]
    sharding = next(filter(is_set, map(option, keys)), None)
    if (ranks.value == 1 and not sharding) or not 0 < ranks.value < gpus.value:
        return
    if not sharding and gpus.value % ranks.value == 0:
        return
    launch.env.get("CUDA_VISIBLE_DEVICES")  # a file that was not read may hide GPUs
    cause = f"{ranks} starts {counted(ranks.value, 'rank')}"
    if not ranks.given and launch.tool:
        cause = f"NPROC_PER_NODE is not exported, so {launch.tool} starts one rank"
    name = ranks.name if ranks.given else "torchrun's --nproc_per_node"
    fewer = f"list {counted(ranks.value, 'GPU')} in CUDA_VISIBLE_DEVICES"
    fix = f"Set {name} to {gpus.value}, or {fewer}."
    if not ranks.given and launch.tool:
        fix = f"Write `export NPROC_PER_NODE={gpus.value}` before the command, or {fewer}."
    if gpus.value % ranks.value:
        message = (
            f"{cause} on {gpus.value} visible GPUs. ms-swift needs the same number of GPUs for "
            "each rank, so it stops with an AssertionError."
        )
        yield error(message, fix, ranks)
    elif sharding is not None:
        message = (
            f"{cause} on {gpus.value} visible GPUs. ms-swift then spreads the model over the GPUs "
            f"with device_map, and refuses {sharding} with a ValueError."
        )
        yield error(message, fix, sharding)


@rule("swift-generations-indivisible", "error", needs=SWIFT, when=_uses_trainer)
def generations_indivisible(launch: Launch) -> Iterable[Finding]:
    """In GRPO, the completions of a step do not divide into groups of `num_generations`.

    A step generates the micro batch times the ranks times the accumulation steps. This is checked
    from ms-swift 4.2, unless the job sets the size of a generation batch itself.
    """
    option = launch[SWIFT].setting
    if option("rlhf_type").raw != "grpo" or not SWIFT_RELEASES.of(launch).since("4.2"):
        return
    own_size = option("generation_batch_size").value or option("steps_per_generation").value
    groups, batch = option("num_generations"), option("per_device_train_batch_size")
    if own_size or option("sequence_parallel_size").value != 1 or not groups.value:
        return
    steps = launch[RECIPE].trainer.setting("gradient_accumulation_steps")
    ranks = launch.topology.world_size.value
    factors = f"{batch.describe()} x {counted(ranks, 'rank')} x {steps.describe()}"
    if fault := indivisible("ms-swift", groups, batch.value * ranks * steps.value, factors):
        yield fault


@rule("swift-missing-setting", "error", needs=SWIFT)
def missing_setting(launch: Launch) -> Iterable[Finding]:
    """An ms-swift job has no dataset.

    A common cause is a line that lacks its final backslash, which cuts off the flags after it.
    """
    settings = launch[SWIFT]
    # Saved arguments of a checkpoint may name the dataset.
    if not launch.is_lone_config and not settings.setting("load_data_args").value:
        SWIFT_RELEASES.of(launch).require_tested()
        keys = [key for key in ("dataset", "cached_dataset") if key in settings or settings.gap]
        yield from missing("ms-swift", settings, *keys)


@rule("swift-settings-conflict", "error", needs=SWIFT, when=_uses_trainer)
def settings_conflict(launch: Launch) -> Iterable[Finding]:
    """ms-swift refuses two settings together.

    `packing` and `padding_free` need an `attn_impl` that names flash attention, from 3.5 on.
    DeepSpeed excludes FSDP.
    """
    settings, release = launch[SWIFT], SWIFT_RELEASES.of(launch)
    option = settings.setting
    if behaves_since(launch, SWIFT_RELEASES, "3.12"):
        yield from exclusive("ms-swift", settings, [("deepspeed", "fsdp")])
    packing = next(filter(is_set, map(option, ("packing", "padding_free"))), None)
    attention = option("attn_impl")
    if packing and "flash" not in str(attention.value) and release.since("3.5"):
        state = f"{attention} is set" if attention.given else f"{attention.name} is not set"
        message = f"{packing.name} needs flash attention, but {state}, so ms-swift stops."
        fix = f"Set {attention.written_as('flash_attn')}, or remove {packing.name}."
        yield error(message, fix, packing)
