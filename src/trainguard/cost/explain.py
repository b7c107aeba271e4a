"""Sentences for findings that say what a way of sharding costs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainguard.cost.workload import Share, Workload
from trainguard.model.settings import NotKnown

if TYPE_CHECKING:
    from trainguard.cost.collectives.network import Network
    from trainguard.model.launch import Launch


def quote_sharding(launch: Launch, layouts: dict[str, int], nodes: int, *, regathers: bool) -> str:
    """Return a sentence that compares the memory and the traffic of several ways to shard.

    `layouts` maps a phrase such as "per node" to the consecutive ranks of one shard group.
    `regathers` says whether the backward pass gathers the weights again. The figures are bytes
    and seconds where the model and the GPU are known, and otherwise in proportion to the model.
    """
    world, workload = launch.topology.world_size.value, _known_workload(launch)
    quotes = []
    for phrase, shards in layouts.items():
        traffic = _traffic(launch, workload, _Groups(world, nodes, shards, 3 if regathers else 2))
        quote = f"sharding {phrase} keeps {_state(workload, shards)} on a GPU"
        quotes.append(f"{quote} and {traffic} per step" if traffic else quote)
    sentence = "; ".join(quotes)
    timed = workload and not workload.lora and launch.gpu.known and nodes > 1
    return sentence[0].upper() + sentence[1:] + (" (with one NIC per GPU)" if timed else "")


def quote_wrapping(launch: Launch) -> str:
    """Return a sentence on the cost of one FSDP unit for the whole model, if that is known."""
    workload = _known_workload(launch)
    if not (workload and workload.model and workload.state):
        return ""
    from trainguard.cost.model import elements
    from trainguard.cost.units import show_bytes

    model, element = workload.model, workload.state.compute_bytes
    layer = elements(model.layer(model.is_sparse(model.layers - 1)))
    return (
        f"That is {show_bytes(model.parameter_count() * element)} of weights on every GPU, where "
        f"a layer has {show_bytes(layer * element)}, and no computation hides the all-gather"
    )


def _known_workload(launch: Launch) -> Workload | None:
    if launch.live:
        return None
    from trainguard.cost.collect import describe

    try:
        workload = describe(launch)
    except NotKnown:
        return None
    return None if workload.doubtful or workload.doubts or workload.omissions else workload


class _Groups:
    """`passes` counts a step's all-gathers and reduce-scatters of the whole model."""

    def __init__(self, world: int, nodes: int, shards: int, passes: int) -> None:
        self.shards, self.replicas, self.per_node = shards, world // shards, max(1, world // nodes)
        self.shard_nodes = -(-shards // self.per_node)
        self.replica_nodes = min(nodes, self.replicas)
        self.passes = passes

    def crossing(self) -> float:
        """What a node sends to other nodes in a step, in sizes of the model."""
        gathers = self.passes * (self.shards - 1) / self.shards if self.shard_nodes > 1 else 0
        if self.replica_nodes == 1:
            return gathers
        rings = min(self.per_node, self.shards)
        return gathers + rings / self.shards * 2 * (self.replicas - 1) / self.replicas

    def seconds(self, network: Network, size: float, units: int) -> float:
        from trainguard.cost.collectives.estimate import collective_time

        def over(nodes: int, ranks: int) -> Network:
            gpus = max(1, ranks // nodes)
            return network._replace(nodes=nodes, gpus_per_node=gpus, nics_per_node=gpus)

        within = over(self.shard_nodes, self.shards)
        between = over(self.replica_nodes, self.replicas)
        gather = collective_time("all_gather", size / units, within).seconds
        reduce = collective_time("all_reduce", size / units / self.shards, between).seconds
        return units * (self.passes * gather + reduce)


def _state(workload: Workload | None, shards: int) -> str:
    if not (workload and workload.state):
        return f"{f'1/{shards}' if shards > 1 else 'all'} of the state"
    from trainguard.cost.memory.estimate import estimate_memory
    from trainguard.cost.units import show_bytes

    state = workload.state
    resharded = state._replace(
        weights=Share(state.weights.bytes, shards),
        gradients=Share(state.gradients.bytes, shards),
        optimizer=Share(state.optimizer.bytes, shards),
        frozen=Share(state.frozen.bytes, shards),
    )
    resident = estimate_memory(workload._replace(state=resharded)).resident_bytes
    return f"{show_bytes(resident)} of state"


def _traffic(launch: Launch, workload: Workload | None, groups: _Groups) -> str | None:
    crossing = groups.crossing()
    if not (workload and workload.model and workload.state):
        return f"sends {crossing:.2g} times the model's size from each node" if crossing else None
    if workload.lora:  # only the small adapters have gradients, so these figures do not apply
        return None
    from trainguard.cost.collectives.network import Network
    from trainguard.cost.units import show_bytes, show_seconds

    size = workload.model.parameter_count() * workload.state.compute_bytes
    if not launch.gpu.known:
        return f"sends {show_bytes(crossing * size)} from each node" if crossing else None
    seconds = groups.seconds(Network.usual(launch.gpu.value, 1, 1), size, workload.model.layers + 1)
    return f"communicates for about {show_seconds(seconds)}" if seconds else None
