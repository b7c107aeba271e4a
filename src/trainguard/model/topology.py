"""The nodes and ranks of a job."""

from __future__ import annotations

from typing import NamedTuple

from trainguard.model.command import UNKNOWN_GPU_COUNT, UNKNOWN_NODE_COUNT
from trainguard.model.settings import NotKnown, Setting, Unknown

MAX_RANKS = 2**20
_UNKNOWN_RANKS = Unknown("the number of ranks is not known", "check the script that launches it")


class Node(NamedTuple):
    """A node's global ranks, which need not be consecutive, and the GPUs that each one sees."""

    ranks: tuple[int, ...]
    visible_gpus: tuple[int, ...]


class Rendezvous(NamedTuple):
    """How the per-node launchers find each other, as torchrun will be told."""

    backend: Setting[str]
    address: Setting[str | None]
    port: Setting[int]
    node_rank: Setting[int]
    standalone: Setting[bool]
    # Whether the launcher fails if its port is taken, even alone on one node.
    needs_port: bool = False
    # Whether the launcher replaces port 0 with a free port before it starts the ranks.
    picks_port: bool = False


class Topology(NamedTuple):
    """The job as its launcher will build it."""

    nodes: Setting[int] = UNKNOWN_NODE_COUNT
    ranks_per_node: Setting[int] = Setting("ranks per node", _UNKNOWN_RANKS)
    world_size: Setting[int] = Setting("world size", _UNKNOWN_RANKS)
    gpus_per_node: Setting[int] = UNKNOWN_GPU_COUNT
    # What one rank sees, after CUDA_VISIBLE_DEVICES and the scheduler's binding.
    visible_gpus: Setting[int] = UNKNOWN_GPU_COUNT
    # Each node, where they differ or were observed. Otherwise the counts above describe them all.
    listed_nodes: tuple[Node, ...] | None = None
    rendezvous: Rendezvous | None = None

    def each_node(self) -> tuple[Node, ...]:
        if self.listed_nodes is not None:
            return self.listed_nodes
        size = self.ranks_per_node.value
        if max(size, 1) * max(self.nodes.value, 1) > MAX_RANKS:
            raise NotKnown(Unknown(f"the job has more than the limit of {MAX_RANKS:,} ranks"))
        visible = (self.visible_gpus.value,) * size
        starts = (node * size for node in range(self.nodes.value))
        return tuple(Node(tuple(range(start, start + size)), visible) for start in starts)
