"""The time of one collective: the fastest algorithm, and how far to trust the figure."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from trainguard.cost.collectives.algorithms import Constants, Plan, plans
from trainguard.cost.collectives.network import FABRICS, Network
from trainguard.cost.units import show_bytes

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "alltoall")
LARGE_BYTES = 2**27
# Measured over predicted time, from the 10th to the 90th percentile, with each site held out.
SPREAD_SMALL, SPREAD_LARGE = (0.73, 2.18), (0.87, 1.35)
# How far the published runs reach.
MEASURED_BYTES = (2**20, 2**34)
# The most nodes or racks that a network joins, by kind of fabric, in the order of COLLECTIVES.
MEASURED_DOMAINS = {
    "rdma": (10, 10, 10, 10),
    "provider": (256, 256, 1, 256),
    "kernel": (1, 2, 1, 1),
}
_MEASURED_NODE_GPUS = 8
MEASURED_FAMILIES = {"A100", "H100", "H200", "GH200", "B200", "B300", "GB200", "GB300"}
MEASURED_FAMILIES |= {"L40S", "RTX PRO 6000", "MI250X", "MI300X", "MI355X"}


class CollectiveTime(NamedTuple):
    seconds: float
    # Four published runs in five fall within this range.
    low: float
    high: float
    # As nccl-tests defines it, in bytes per second.
    bus_bandwidth: float
    # The busiest link, or "latency" if that weighs more.
    limit: str
    plan: Plan
    extrapolations: tuple[str, ...]


def collective_time(collective: str, size: float, network: Network) -> CollectiveTime:
    """`size` is that of nccl-tests: the whole buffer, gathered or not yet scattered."""
    if network.ranks == 1:
        return CollectiveTime(0.0, 0.0, 0.0, 0.0, "none", Plan("none", "none", 0.0, ()), ())
    constants = Constants()
    plan = min(plans(collective, size, network, constants), key=lambda p: p.seconds(constants))
    seconds = plan.seconds(constants)
    low, high = SPREAD_LARGE if size >= LARGE_BYTES else SPREAD_SMALL
    causes = {**plan.busy(), "latency": plan.latency}
    return CollectiveTime(
        seconds,
        seconds * low,
        seconds * high,
        bus_bytes(collective, size, network.ranks) / seconds,
        max(causes, key=causes.__getitem__),
        plan,
        tuple(_extrapolations(collective, size, network)),
    )


def bus_bytes(collective: str, size: float, ranks: int) -> float:
    return size * (ranks - 1) / ranks * (2 if collective == "all_reduce" else 1)


def _extrapolations(collective: str, size: float, network: Network) -> Iterator[str]:
    least, most = MEASURED_BYTES
    if not least <= size <= most:
        yield f"published runs cover {show_bytes(least)} to {show_bytes(most)}"
    if network.domains > 1:
        reach = MEASURED_DOMAINS[FABRICS[network.fabric]][COLLECTIVES.index(collective)]
        if network.domains > reach:
            span = f"more than {reach} nodes or racks" if reach > 1 else "nodes"
            yield f"no published {collective} spans {span} on a fabric like {network.fabric}"
    if network.gpu.family not in MEASURED_FAMILIES:
        yield f"no published run is on the {network.gpu}"
    if network.gpus_per_node > _MEASURED_NODE_GPUS:
        yield f"no published node has more than {_MEASURED_NODE_GPUS} GPUs"
    if network.link == "PCIe" and network.gpu.link == "bridge":
        yield f"the {network.gpu} is priced on PCIe, without NVLink bridges"
    elif network.link == "PCIe" and network.gpu.link != "pcie":
        yield f"the {network.gpu} is priced on PCIe, since the rate of its own link is not known"
    if network.link == "PCIe" and network.ranks > 2:
        yield "PCIe rates vary severalfold with the host's switches and sockets"
    if network.domains > 1 and network.link == "PCIe":
        yield "no published run joins PCIe hosts over a network"
    if network.domains > 1 and FABRICS[network.fabric] == "kernel":
        yield "TCP rests on one published run, with GPUDirect; plain sockets are slower"
