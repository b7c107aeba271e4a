"""Compares FSDP1's hybrid sharding with the ranks that each node really has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from trainguard.api import (
    Finding,
    Launch,
    NotKnown,
    Repair,
    Section,
    Setting,
    Unknown,
    counted,
    error,
    listed,
    rule,
    warning,
)
from trainguard.topology import Node
from trainguard_accelerate.sections import FSDP

FLAT = {"HYBRID_SHARD": "FULL_SHARD", "HYBRID_SHARD_ZERO2": "SHARD_GRAD_OP"}
_UNREAD = ">=2.17"


class LiveFacts(NamedTuple):
    """What the guard around FSDP's constructor knows."""

    # The distinct numbers of GPUs that the ranks see.
    visible_gpus: set[int]
    # Why no repair can be made, as the end of a sentence.
    obstacle: str | None = None
    # Whether separate models are a reason to stop the job.
    stops: bool = True


LIVE_FACTS = Section[LiveFacts]("fsdp.hybrid")


@rule("fsdp-hybrid-shard", "error", needs=FSDP, repairs=True, stops=True)
def fsdp_hybrid_shard(launch: Launch) -> Iterator[Finding]:
    """The number of GPUs that a rank sees does not suit FSDP1's hybrid sharding.

    With `HYBRID_SHARD` or `HYBRID_SHARD_ZERO2`, and no groups or mesh of your own, torch makes
    each shard group as large as the number of GPUs that a rank sees. It does not look at how many
    ranks a node has.

    | The number of visible GPUs | Without trainguard | With trainguard |
    |---|---|---|
    | does not divide the number of ranks | ValueError | New shard groups |
    | differs between ranks | A hang, or ValueError on some nodes | New shard groups |
    | is one | Each rank trains its own model | Gradients are averaged over all ranks |
    | is more than the ranks of a node | It trains, but shards across nodes | A warning |

    The new groups shard within each node and replicate across nodes. If there is only one node,
    only one rank per node, or nodes of unequal size, the repair shards over all ranks instead.

    With one visible GPU, nothing changes before the first backward pass in training mode, unless
    `sync_module_states` is set. So an evaluation job runs as it did. A repair needs trainguard on
    every rank. Without that, a job whose ranks would train separate models is stopped.

    The finding says what each layout costs in memory and communication. It gives bytes and seconds
    if the model and the GPU are known, and otherwise multiples of the model's size.
    """
    fsdp, facts = launch[FSDP], launch.get(LIVE_FACTS)
    # In a running job, only FSDP's constructor shows whether the user passes their own groups.
    if (launch.live and facts is None) or fsdp.value("version") != 1:
        return
    strategy = fsdp.get("sharding_strategy")
    if strategy is None or strategy.value not in FLAT:
        return
    topology = launch.topology
    if facts is None:
        if launch.versions.text("torch") and launch.versions.match("torch", _UNREAD):
            raise NotKnown(Unknown(f"FSDP may size its groups differently in torch{_UNREAD}"))
        listed_counts = {n for node in topology.listed_nodes or () for n in node.visible_gpus}
        facts = LiveFacts(listed_counts or {topology.visible_gpus.value})
    if 0 in facts.visible_gpus:
        return
    if failure := _failure(facts.visible_gpus, topology.world_size.value):
        yield _broken(launch, strategy, failure, facts)
    elif topology.listed_nodes or not launch.live:
        yield from _across_nodes(launch, strategy, max(facts.visible_gpus))


def _failure(counts: set[int], world: int) -> str | None:
    size = max(counts)
    if len(counts) > 1:
        return (
            f"The ranks see {listed(sorted(counts))} GPUs, so they build different groups and the "
            "job hangs or crashes."
        )
    if world % size:
        return (
            f"A rank sees {size} GPUs, and the job's {counted(world, 'rank')} cannot form groups "
            f"of {size}, so the job stops with a ValueError."
        )
    if size == 1 and world > 1:
        return (
            f"Each of the {world} ranks sees 1 GPU, so no gradients are exchanged and every rank "
            "silently trains a separate model."
        )
    return None


def _broken(launch: Launch, strategy: Setting[Any], failure: str, facts: LiveFacts) -> Finding:
    message = f"{_cause(strategy)} {failure}"
    topology, flat = launch.topology, FLAT[strategy.value]
    diverges = facts.visible_gpus == {1}
    nodes = None
    if topology.listed_nodes or (
        not launch.live and topology.nodes.known and topology.ranks_per_node.known
    ):
        nodes = topology.each_node()
    fix = _fix(strategy, nodes)
    if facts.obstacle:
        message += f" It is not repaired, because {facts.obstacle}."
        return error(message, fix, strategy, fatal=diverges and facts.stops)
    if diverges:
        # Sharding would make every forward pass a collective, and that can hang an evaluation.
        repair = Repair(
            strategy.value, "NO_SHARD over all ranks", {"sharding_strategy": "NO_SHARD"}
        )
    elif nodes and _suit_hybrid(nodes):
        shards = [node.ranks for node in nodes]
        repair = Repair(
            f"{strategy.value} by visible GPUs",
            f"{len(nodes)} replicas, each sharded over a node's {len(shards[0])} ranks",
            {"shard_groups": shards, "replica_groups": list(zip(*shards, strict=True))},
        )
    elif nodes or topology.world_size.value == 1:
        repair = Repair(strategy.value, flat, {"sharding_strategy": flat})
    else:
        repair = Repair(strategy.value, "groups that fit")
    if nodes:
        message += _costs(launch, strategy, nodes, {})
    return error(message, fix, strategy, repair=repair)


def _across_nodes(launch: Launch, strategy: Setting[Any], size: int) -> Iterator[Finding]:
    world = launch.topology.world_size.value
    nodes = launch.topology.each_node()
    nodes_by_group: dict[int, set[int]] = {}
    for index, node in enumerate(nodes):
        for rank in node.ranks:
            nodes_by_group.setdefault(rank // size, set()).add(index)
    spanned = max(map(len, nodes_by_group.values()))
    if spanned == 1:
        return
    replicas = "no replicas" if size == world else f"{world // size} replicas"
    yield warning(
        f"{_cause(strategy)} A rank sees {size} GPUs, so a shard group spans {spanned} nodes and "
        f"there are {replicas}. The results are right, but every all-gather crosses the network."
        + _costs(launch, strategy, nodes, {"as now": size}),
        _fix(strategy, nodes),
        strategy,
    )


def _cause(strategy: Setting[Any]) -> str:
    return f"{strategy} makes each shard group as large as the number of GPUs that a rank sees."


def _fix(strategy: Setting[Any], nodes: tuple[Node, ...] | None) -> str:
    flat = f"{strategy.name} to {FLAT[strategy.value]}"
    if nodes and _suit_hybrid(nodes):
        count = len(nodes[0].ranks)
        return f"Let every rank see exactly the {count} GPUs that its node uses, or set {flat}."
    return f"Set {flat}."


def _costs(
    launch: Launch, strategy: Setting[Any], nodes: tuple[Node, ...], layouts: dict[str, int]
) -> str:
    """Return a sentence on the cost of `layouts`, and of the layouts that the fix offers."""
    from trainguard.cost import quote_sharding

    if _suit_hybrid(nodes):
        layouts = {**layouts, "per node": len(nodes[0].ranks)}
    if (world := launch.topology.world_size.value) not in layouts.values():
        layouts = {**layouts, "over all ranks": world}
    regathers = strategy.value == "HYBRID_SHARD"
    return f" {quote_sharding(launch, layouts, len(nodes), regathers=regathers).rstrip('.')}."


def _suit_hybrid(nodes: tuple[Node, ...]) -> bool:
    """Hybrid sharding needs several nodes of equal size, with several ranks on each."""
    sizes = {len(node.ranks) for node in nodes}
    return len(nodes) > 1 and len(sizes) == 1 and sizes != {1}
