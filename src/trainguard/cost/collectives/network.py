"""The links that a collective runs over."""

from __future__ import annotations

import math
from typing import NamedTuple

from trainguard.hardware import Gpu

# How each fabric moves data, which sets its latency: RDMA in the NIC, a provider library in
# software over the NIC, or the kernel's TCP stack.
FABRICS = {
    "ib": "rdma",
    "roce": "rdma",
    "efa": "provider",
    "slingshot": "provider",
    "tcpxo": "provider",
    "tcpx": "kernel",
    "tcp": "kernel",
}
_MESH_PEERS = 7  # an xGMI GPU has a link of its own to each of seven others


class Network(NamedTuple):
    """Nodes of equal GPUs. A domain is what the fast link joins: a node, or a rack of them."""

    gpu: Gpu
    nodes: int
    gpus_per_node: int
    nic_gbps: float
    nics_per_node: int
    fabric: str = "ib"
    nodes_per_domain: int = 1

    @classmethod
    def usual(cls, gpu: Gpu, nodes: int, gpus_per_node: int) -> Network:
        """One InfiniBand NIC per GPU, as fast as is common for its generation."""
        gbps = 400 if (gpu.pcie_generation or 5) >= 5 else 200
        return cls(gpu, nodes, gpus_per_node, gbps, gpus_per_node, "ib", gpu.rack_hosts or 1)

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def domains(self) -> int:
        return math.ceil(self.nodes / self.nodes_per_domain)

    @property
    def domain_gpus(self) -> float:
        return self.ranks / self.domains

    @property
    def link(self) -> str:
        """Bridges are optional and join few cards, so such a host is priced as PCIe."""
        if self.gpu.link_bytes_per_second is None:
            return "PCIe"
        return "xGMI" if self.gpu.link == "xgmi" else "NVLink"

    @property
    def pcie_rate(self) -> float:
        """Sixteen lanes, one direction, in bytes per second."""
        return 2e9 * 2.0 ** (self.gpu.pcie_generation or 5)

    @property
    def link_rate(self) -> float:
        """What one GPU can send within its domain."""
        rate = self.gpu.link_bytes_per_second
        if rate is None:  # beyond a pair, two cards share a switch's uplink or a socket link
            return self.pcie_rate / (2 if self.gpus_per_node > 2 else 1)
        if self.link == "xGMI":
            return rate * min(max(self.gpus_per_node - 1, 1), _MESH_PEERS) / _MESH_PEERS
        return rate

    @property
    def nic_rate(self) -> float:
        """One GPU's share of its node's NICs."""
        return min(
            self.nic_gbps * 1e9 / 8 * self.nics_per_node / self.gpus_per_node, self.pcie_rate
        )

    def describe_nics(self) -> str:
        return f"{self.nics_per_node} x {self.nic_gbps:g} Gb/s {self.fabric} per node"
