"""Checks the sizes of `parallelism_config` against each other, the mode and the world size."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from trainguard.api import (
    Finding,
    Launch,
    Setting,
    Settings,
    error,
    listed,
    rule,
)
from trainguard_accelerate.messages import refusal
from trainguard_accelerate.phases import (
    ACCELERATOR_CREATED,
    SIZES_SET,
)
from trainguard_accelerate.readers.parallelism import SIZES
from trainguard_accelerate.sections import (
    ACCELERATE,
    FSDP,
    PARALLELISM,
    uses_deepspeed,
)


def _active(sizes: Settings) -> list[Setting[Any]]:
    return [sizes[name] for name in SIZES if sizes[name].value > 1]


def _leaves_sp_to_deepspeed(launch: Launch) -> bool:
    sp = launch[PARALLELISM].sp_size
    return bool(sp.value > 1 and launch.versions.match("accelerate", ">=1.13"))


@rule("accelerate-parallelism-conflict", "error", needs=PARALLELISM, phases=[SIZES_SET])
def conflict(launch: Launch) -> Iterator[Finding]:
    """Two parallel sizes cannot be combined.

    Context parallelism and sequence parallelism cannot both be on. Context parallelism with
    replicas needs a `dp_shard_size` above 1. Before Accelerate 1.16, so does tensor parallelism
    with replicas.
    """
    replicas, shards, cp, sp, tp = (launch[PARALLELISM][name] for name in SIZES)
    if cp.value > 1 and sp.value > 1 and launch.versions.match("accelerate", ">=1.13"):
        message = f"{cp} and {sp} cannot be combined, so every worker raises ValueError."
        yield refusal(launch, message, "Set one of them to 1.", sp)
    if replicas.value > 1 and shards.value == 1:
        refused = cp.value > 1 or (tp.value > 1 and launch.versions.match("accelerate", "<1.16"))
        if refused:
            yield refusal(
                launch,
                f"{cp if cp.value > 1 else tp} cannot be combined with {replicas} and"
                f" {shards.describe()}, so every worker raises ValueError.",
                f"Write {shards.written_as(replicas.value)} and {replicas.written_as(1)}.",
                replicas,
            )


@rule("accelerate-parallelism-world", "error", needs=PARALLELISM, phases=[ACCELERATOR_CREATED])
def world_mismatch(launch: Launch) -> Iterator[Finding]:
    """The product of the parallel sizes is not the number of processes.

    Accelerate does not infer a missing size. It raises ValueError for a smaller product, and a
    larger one fails when the device mesh is built. Since Accelerate 1.13, a config with `sp_size`
    is not checked.
    """
    sizes = launch[PARALLELISM]
    active = _active(sizes)
    if launch.is_lone_config or not active or _leaves_sp_to_deepspeed(launch):
        return
    product, world = math.prod(size.value for size in active), launch.topology.world_size.value
    if product == world:
        return
    shards, replicas = sizes.dp_shard_size, sizes.dp_replicate_size
    fixes = [
        size.written_as(world * size.value // product)
        for size in (shards, replicas)
        if world * size.value % product == 0
    ]
    processes = launch[ACCELERATE].num_processes if ACCELERATE in launch else None
    yield error(
        f"The parallel sizes ({listed(active)}) multiply to {product}, but the job has {world}"
        f" ranks{f' ({processes})' if processes else ''}, so every worker fails.",
        f"Write {' or '.join(fixes)}." if fixes else f"Make the sizes multiply to {world}.",
        active[0],
    )


@rule("accelerate-parallelism-mode", "error", needs=PARALLELISM, phases=[ACCELERATOR_CREATED])
def wrong_mode(launch: Launch) -> Iterator[Finding]:
    """The parallel sizes do not work with the distributed mode.

    FSDP1 does not accept a ParallelismConfig. FSDP2 needs a dimension to shard over, so
    `dp_shard_size` or `cp_size` must be above 1. Context parallelism needs FSDP2.
    """
    sizes = launch[PARALLELISM]
    active, shards, cp = _active(sizes), sizes.dp_shard_size, sizes.cp_size
    if not active or uses_deepspeed(launch):
        return
    fsdp = launch.get(FSDP)
    if fsdp is None:
        if cp.value > 1 and "ACCELERATE_ALLOW_CP_STANDALONE" not in launch.env:
            message = f"{cp} needs FSDP2, but FSDP is off, so every worker raises ValueError."
            yield refusal(launch, message, "Set distributed_type: FSDP and fsdp_version: 2.", cp)
    elif (version := fsdp.version).value == 1:
        message = (
            f"A parallelism_config ({listed(active)}) needs FSDP2, but the job has"
            f" {version.describe()}, so every worker fails."
        )
        yield refusal(launch, message, f"Write {version.written_as(2)}.", active[0])
    elif shards.value == cp.value == 1:
        if _leaves_sp_to_deepspeed(launch) and launch.versions.match("accelerate", "<1.15"):
            return
        yield refusal(
            launch,
            f"With {listed([*active, shards.describe()])}, FSDP2 has no dimension to shard over, so"
            " every worker fails.",
            f"Move a factor from {active[-1].name} to {shards.name}, or train without FSDP.",
            shards if shards.given else active[0],
        )


@rule(
    "accelerate-parallelism-loading",
    "error",
    needs=(PARALLELISM, FSDP),
    phases=[ACCELERATOR_CREATED],
)
def loading_over_mesh(launch: Launch) -> Iterator[Finding]:
    """Accelerate 1.10 cannot load weights RAM-efficiently over a mesh of several dimensions.

    With FSDP2 and replicas or tensor parallelism, it raises RuntimeError as it wraps the model.
    `accelerate launch` turns `fsdp_cpu_ram_efficient_loading` on by default.
    """
    fsdp = launch[FSDP]
    loading, shards = fsdp.cpu_ram_efficient_loading, fsdp["dp_shard_size"]
    others = [fsdp[name] for name in ("dp_replicate_size", "tp_size") if fsdp[name].value > 1]
    wraps = others and fsdp.version.value == 2 and shards.value * fsdp["cp_size"].value > 1
    if wraps and loading.value and launch.versions.match("accelerate", "<1.11"):
        yield refusal(
            launch,
            f"{loading.describe()} does not work with {listed(others)} in accelerate 1.10, so"
            " every worker raises RuntimeError.",
            f"Install accelerate>=1.11, or write {loading.written_as('false')}.",
            others[0],
        )
