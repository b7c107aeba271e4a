"""Describes, for `--dry-run`, the tree of a job of a given size and the load on each rank."""

from __future__ import annotations

from collections import Counter
from typing import Any

from trainguard.doctor import pairs
from trainguard.topology.fanout import FanoutTree
from trainguard.topology.outliers import name_ranks

# The size of a healthy rank's merged facts, rounded up. benchmarks/doctor.py measures it.
FACTS_BYTES = 2000
_SHOWN_RANKS = 32


def plan(nodes: int, gpus_per_node: int, fanout: int) -> dict[str, Any]:
    tree = FanoutTree([nodes, gpus_per_node], fanout)
    parents: list[int | None] = [None] * tree.size
    depths, links = [0] * tree.size, [0] * tree.size
    for parent, child in tree.edges():
        parents[child], depths[child] = parent, depths[parent] + 1
        links[parent] += 1
        links[child] += 1
    return {
        "tree": {
            "nodes": nodes,
            "gpus_per_node": gpus_per_node,
            "ranks": tree.size,
            "fanout": fanout,
            "depth": max(depths),
            "parents": parents,
        },
        "load": {
            "busiest_rank": links.index(max(links)),
            "links": max(links),
            "bytes": max(links) * FACTS_BYTES,
            "ranks_by_links": {str(n): count for n, count in sorted(Counter(links).items())},
            "pair_links": min(nodes - 1, pairs.TRIALS["gloo"].rounds),
            "store_connections": tree.size,
        },
    }


def describe(planned: dict[str, Any]) -> str:
    shape, load = planned["tree"], planned["load"]
    per_node, size = shape["gpus_per_node"], shape["ranks"]
    families: dict[int, list[int]] = {}
    for rank, parent in enumerate(shape["parents"]):
        families.setdefault(parent, []).append(rank)
    lines = [
        f"nodes: {shape['nodes']}, GPUs per node: {per_node}, ranks: {size}",
        f"fan-out: {shape['fanout'] or 'off'}, depth: {shape['depth']}",
        "",
    ]

    def draw(rank: int, indent: str, expand: bool) -> None:
        last = rank
        while last in families:
            last = families[last][-1]
        merged = f" merges {name_ranks(range(rank + 1, last + 1))}" if last > rank else ""
        lines.append(f"{indent}rank {rank} (node {rank // per_node}){merged}")
        children = families.get(rank, []) if expand else []
        for child in children[:_SHOWN_RANKS]:
            # In a large tree the other branches are like the first.
            draw(child, indent + "  ", size <= _SHOWN_RANKS or child == children[0])
        if len(children) > _SHOWN_RANKS:
            lines.append(f"{indent}  and {len(children) - _SHOWN_RANKS} more")

    draw(0, "", True)
    lines += ["", "tree links   ranks  kB a merge"]
    for links, count in load["ranks_by_links"].items():
        lines.append(f"{links:>10}  {count:>6}  {int(links) * FACTS_BYTES // 1000:>10}")
    lines += [
        "",
        f"Busiest: rank {load['busiest_rank']}. Partners timed by each node: {load['pair_links']}.",
        f"Connections to the store: {load['store_connections']}.",
    ]
    return "\n".join(lines)
