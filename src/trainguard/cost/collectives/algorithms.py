"""The ways in which NCCL can run a collective: what each link carries, and the hops on the way.

Latencies and protocol limits are those of NCCL's own tuner (src/graph/tuning.cc). What share of
a link's rate is reached in practice is fitted to published runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from trainguard.cost.collectives.network import FABRICS, Network


class Constants(NamedTuple):
    """The fit that `python -m benchmarks.collectives` prints."""

    # The share of its rate that each link reaches in a ring.
    link_share: float = 0.72
    pcie_share: float = 0.748
    nic_share: float = 0.913
    # The same for a reduction in the NVSwitch, on top of NCCL's factor for the GPU generation.
    switch_share: float = 0.726
    # What is left of these in a tree's chain through a domain, and when the switch feeds a tree.
    chain_share: float = 0.853
    switch_tree_share: float = 0.97
    # The weight of filling and draining the pipeline.
    ring_fill: float = 2.72
    tree_fill: float = 1.02
    # Microseconds that a network hop takes beyond NCCL's figure, by kind of fabric.
    rdma_us: float = 2.57
    provider_us: float = 54
    kernel_us: float = 585


class Protocol(NamedTuple):
    """Latencies in microseconds: to start, and per hop on NVLink, on PCIe and on the network."""

    name: str
    payload: float  # the share of the wire that is data, not flags
    start: float
    nvlink: float
    pcie: float
    network: float


_RING = (
    Protocol("LL", 0.5, 6.6, 0.6, 1.0, 2.7),
    Protocol("LL128", 0.92, 14.0, 1.9, 2.5, 4.0),
    Protocol("Simple", 1.0, 8.4, 3.4, 5.7, 14.0),
)
_TREE = (
    Protocol("LL", 1 / 3.8, 6.8, 0.6, 1.0, 5.0),
    Protocol("LL128", 120 / 128, 14.0, 1.25, 1.9, 8.5),
    Protocol("Simple", 1.0, 8.4, 4.0, 4.0, 14.0),
)
_SWITCH_US, _SWITCH_NETWORK_US = 25.0, 20.9
_SWITCH_EFFICIENCY = {9: 0.85, 10: 0.74}  # by major compute capability
_BRANCH_SHARE = 0.8  # of a tree's rate per channel, once a domain serves three neighbours
_POST_US = 1.0  # for the proxy thread to post one network operation
# LL is bound by the GPU, at about these shares of NVLink's rate: on one node, and on several.
_LL_LIMIT_ALONE, _LL_LIMIT_ACROSS = 0.3, 0.09


class Phase(NamedTuple):
    """`bytes` is what crosses one GPU's `link`, in the busier direction."""

    name: str
    link: str
    bytes: float
    seconds: float


class Plan(NamedTuple):
    algorithm: str
    protocol: str
    latency: float
    phases: tuple[Phase, ...]

    def busy(self) -> dict[str, float]:
        """Phases on one link take turns. The links work at once, on different chunks."""
        links = {phase.link for phase in self.phases}
        return {link: sum(p.seconds for p in self.phases if p.link == link) for link in links}

    def seconds(self, constants: Constants) -> float:
        """Latency, the busiest link, and the ramp in which the pipeline fills and drains."""
        busy = self.busy()
        wire = max(busy.values())
        if self.protocol != "Simple" and "network" not in busy:
            # Flags travel with the data, so GPUs pass on each line as it arrives.
            ramp = 0.0
        elif self.algorithm in ("ring", "send and receive"):
            # Slices have a largest size, so the ramp stops growing with the message.
            ramp = constants.ring_fill * self.latency * wire / (self.latency + wire)
        else:
            # NCCL picks the chunk size from the message and the depth; the best one gives this.
            ramp = constants.tree_fill * math.sqrt(self.latency * wire)
        return self.latency + wire + ramp


def plans(collective: str, size: float, network: Network, constants: Constants) -> Iterator[Plan]:
    links = _Links(network, constants)
    if collective == "alltoall":
        yield links.exchange(size)
        return
    for protocol in links.usable(_RING):
        yield links.ring(collective, size, protocol)
    if collective == "all_reduce":
        if network.domains > 1:
            yield from (links.tree(size, protocol) for protocol in links.usable(_TREE))
        if links.switch_rate:
            yield links.switch(size)


class _Links:
    """The rates and latencies of one network, and each algorithm priced on them."""

    def __init__(self, network: Network, constants: Constants) -> None:
        self.network, self.constants = network, constants
        self.ranks, self.domains, self.gpus = network.ranks, network.domains, network.domain_gpus
        self.on_pcie = network.link == "PCIe"
        share = constants.pcie_share if self.on_pcie else constants.link_share
        self.inner_rate = network.link_rate * share
        self.outer_rate = network.nic_rate * constants.nic_share
        self.kind = FABRICS[network.fabric] if self.domains > 1 else "rdma"
        self.fabric_us: float = getattr(constants, f"{self.kind}_us")
        major = (network.gpu.capability or (0, 0))[0]
        has_switch = network.link == "NVLink" and self.gpus > 4
        efficiency = _SWITCH_EFFICIENCY.get(major, 0) * has_switch
        self.switch_rate = network.link_rate * constants.switch_share * efficiency

    def usable(self, protocols: tuple[Protocol, ...]) -> list[Protocol]:
        """LL128 needs stores of 128 bytes to arrive whole, which PCIe does not promise."""
        return [each for each in protocols if each.name != "LL128" or not self.on_pcie]

    def _inner_us(self, protocol: Protocol) -> float:
        return protocol.pcie if self.on_pcie else protocol.nvlink

    def _rates(self, protocol: Protocol) -> tuple[float, float]:
        inner = self.inner_rate * protocol.payload
        if protocol.name == "LL" and not self.on_pcie:
            limit = _LL_LIMIT_ALONE if self.domains == 1 else _LL_LIMIT_ACROSS
            inner = min(inner, self.network.link_rate * limit)
        return inner, self.outer_rate * protocol.payload

    def _phases(
        self, collective: str, inside: float, across: float, rates: tuple[float, float]
    ) -> tuple[Phase, ...]:
        """`inside` is the traffic of one pass within a domain, `across` that of all passes."""
        link, name = self.network.link, collective.replace("_", "-")
        where = "rack" if self.network.nodes > self.domains else "node"
        passes = ["reduce-scatter", "all-gather"] if collective == "all_reduce" else [name]
        phases = [
            Phase(f"{each} inside the {where}", link, inside, inside / rates[0])
            for each in passes
            if inside
        ]
        if self.domains > 1:
            outer = Phase(f"{name} across {where}s", "network", across, across / rates[1])
            phases.insert(0 if collective == "all_gather" else 1, outer)
        return tuple(phases)

    def ring(self, collective: str, size: float, protocol: Protocol) -> Plan:
        """Parallel rings, each of which leaves a domain through the NIC of a different GPU."""
        passes = 2 if collective == "all_reduce" else 1
        sent = size * (self.ranks - 1) / self.ranks
        leaving = sent / self.gpus if self.domains > 1 else 0
        inner_us = self._inner_us(protocol)
        if self.domains > 1:
            inner_us = max(inner_us, _POST_US)
        hops = (self.ranks - self.domains) * inner_us
        hops += (self.domains - 1) * (protocol.network + self.fabric_us)
        phases = self._phases(collective, sent - leaving, passes * leaving, self._rates(protocol))
        return Plan("ring", protocol.name, (protocol.start + passes * hops) * 1e-6, phases)

    def _between_trees(self, size: float) -> float:
        """Two domains swap their shards once. In a double binary tree each sends them twice."""
        return size / self.gpus * (1 if self.domains == 2 else 2)

    def _in_tree(self, rates: tuple[float, float], inner_share: float) -> tuple[float, float]:
        return rates[0] * inner_share * (_BRANCH_SHARE if self.domains > 2 else 1), rates[1]

    def tree(self, size: float, protocol: Protocol) -> Plan:
        """A chain within each domain, and a double binary tree between them."""
        hops = (self.gpus - 1) * self._inner_us(protocol)
        hops += math.log2(self.domains) * (protocol.network + self.fabric_us)
        inside = size * (self.gpus - 1) / self.gpus
        rates = self._in_tree(self._rates(protocol), self.constants.chain_share)
        phases = self._phases("all_reduce", inside, self._between_trees(size), rates)
        return Plan("tree", protocol.name, (protocol.start + 2 * hops) * 1e-6, phases)

    def switch(self, size: float) -> Plan:
        """NVLink SHARP. The switch adds the shards and copies the sums, so that the two inner
        phases use opposite directions of the link: together they take as long as one.
        """
        latency, rates = _SWITCH_US, (2 * self.switch_rate, self.outer_rate)
        if self.domains > 1:
            hop = _SWITCH_NETWORK_US + self.fabric_us
            latency += _SWITCH_US + 2 * math.log2(self.domains) * hop
            rates = self._in_tree(rates, self.constants.switch_tree_share)
        phases = self._phases("all_reduce", size, self._between_trees(size), rates)
        return Plan("NVLS tree" if self.domains > 1 else "NVLS", "Simple", latency * 1e-6, phases)

    def exchange(self, size: float) -> Plan:
        """All-to-all: each GPU sends every other its part directly."""
        protocol = _RING[-1]
        remote = self.ranks - self.gpus
        latency = protocol.start + self._inner_us(protocol)
        if remote:
            latency += protocol.network + self.fabric_us + remote * _POST_US
        inside, across = (size * peers / self.ranks for peers in (self.gpus - 1, remote))
        phases = self._phases("alltoall", inside, across, self._rates(protocol))
        return Plan("send and receive", protocol.name, latency * 1e-6, phases)
