"""The options that describe the network between the nodes of a job."""

from __future__ import annotations

import argparse

from trainguard.cost.collectives.network import FABRICS, Network
from trainguard.model.files import InputError
from trainguard.model.gpu import Gpu
from trainguard.util.suggest import did_you_mean

_NO_NETWORK = ("none", "nvlink")
_FABRIC_NAMES = {"infiniband": "ib", "ethernet": "tcp"}
_MOST = 10**6


def add_network_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nic-gbps", type=float, metavar="GBPS", help="of one NIC (400; 200 before PCIe 5)")
    add("--nics-per-node", type=int, metavar="N", help="default: one per GPU")
    add("--fabric", metavar="|".join((*FABRICS, *_NO_NETWORK)), help="default: ib")
    add("--rack-nodes", type=int, metavar="N", help="nodes that share NVLink (GB200, GB300: 18)")


def require_counts(options: argparse.Namespace, *names: str, least: int = 1) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not least <= value <= _MOST:
            nearest = f"at most {_MOST}" if value > _MOST else "at least 1"
            raise InputError(f"--{name.replace('_', '-')} {value} is impossible; use {nearest}")


def network_of(options: argparse.Namespace, gpu: Gpu, nodes: int, gpus_per_node: int) -> Network:
    """Raises InputError if the options cannot describe a network of these GPUs."""
    require_counts(options, "rack_nodes")
    if gpu.mig:
        raise InputError(f"NCCL does not run between MIG slices; use --gpu {gpu.family}")
    fabric = (options.fabric or "ib").lower()
    fabric = _FABRIC_NAMES.get(fabric, fabric)
    if fabric not in (*FABRICS, *_NO_NETWORK):
        raise InputError(f"no fabric {fabric!r}{did_you_mean(fabric, (*FABRICS, *_NO_NETWORK))}")
    network = Network.usual(gpu, nodes, gpus_per_node)._replace(fabric=fabric)
    if options.rack_nodes:
        if options.rack_nodes > 1 and network.link != "NVLink":
            raise InputError(f"the {gpu} has no NVLink between nodes; use --rack-nodes 1")
        network = network._replace(nodes_per_domain=options.rack_nodes)
    if network.domains > 1 and fabric in _NO_NETWORK:
        raise InputError(
            f"--fabric {fabric} cannot join {network.nodes} nodes, since NVLink spans "
            f"{network.nodes_per_domain}; name the network (--fabric ib) or set --rack-nodes"
        )
    require_counts(options, "nic_gbps", "nics_per_node", least=int(network.domains > 1))
    return network._replace(
        nic_gbps=options.nic_gbps or network.nic_gbps,
        nics_per_node=options.nics_per_node or network.nics_per_node,
    )


def assumed_options(options: argparse.Namespace, network: Network) -> list[str]:
    """Return the defaults that matter and that the user has not confirmed, as options."""
    return [
        f"--{name.replace('_', '-')} {getattr(network, name)}"
        for name in ("nic_gbps", "nics_per_node", "fabric")
        if network.domains > 1 and getattr(options, name) is None
    ]
