"""Estimate the time of one NCCL collective."""

from __future__ import annotations

import argparse
import json
from typing import Any

from trainguard.cost.collectives.estimate import CollectiveTime, collective_time
from trainguard.cost.collectives.network import FABRICS, Network
from trainguard.cost.units import parse_bytes, show_bytes, show_seconds
from trainguard.hardware import find_gpu
from trainguard.model.files import InputError
from trainguard.util.suggest import did_you_mean

_NO_NETWORK = ("none", "nvlink")
_FABRIC_NAMES = {"infiniband": "ib", "ethernet": "tcp"}
_MOST = 10**6


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--bytes", required=True, metavar="SIZE", help="nccl-tests' size column: 32GB, 128MiB")
    add("--gpu", required=True, metavar="NAME")
    add("--nodes", type=int, default=1, metavar="N")
    add("--gpus-per-node", type=int, required=True, metavar="G")
    add("--nic-gbps", type=float, metavar="GBPS", help="of one NIC (400; 200 before PCIe 5)")
    add("--nics-per-node", type=int, metavar="N", help="default: one per GPU")
    add("--fabric", metavar="|".join((*FABRICS, *_NO_NETWORK)), help="default: ib")
    add("--rack-nodes", type=int, metavar="N", help="nodes that share NVLink (GB200, GB300: 18)")


def run(options: argparse.Namespace) -> int:
    size = parse_bytes(options.bytes)
    network = _network(options)
    time = collective_time(options.what, size, network)
    assumed = [
        f"--{name.replace('_', '-')} {getattr(network, name)}"
        for name in ("nic_gbps", "nics_per_node", "fabric")
        if network.domains > 1 and getattr(options, name) is None
    ]
    if options.format == "json":
        print(json.dumps(_record(options.what, size, network, time, assumed), indent=2))
    else:
        print("\n".join(_lines(options.what, size, network, time, assumed)))
    return 0


def _require(options: argparse.Namespace, *names: str, least: int = 1) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not least <= value <= _MOST:
            nearest = f"at most {_MOST}" if value > _MOST else "at least 1"
            raise InputError(f"--{name.replace('_', '-')} {value} is impossible; use {nearest}")


def _network(options: argparse.Namespace) -> Network:
    _require(options, "nodes", "gpus_per_node", "rack_nodes")
    gpu = find_gpu(options.gpu)
    if gpu.mig:
        raise InputError(f"NCCL does not run between MIG slices; use --gpu {gpu.family}")
    fabric = (options.fabric or "ib").lower()
    fabric = _FABRIC_NAMES.get(fabric, fabric)
    if fabric not in (*FABRICS, *_NO_NETWORK):
        raise InputError(f"no fabric {fabric!r}{did_you_mean(fabric, (*FABRICS, *_NO_NETWORK))}")
    network = Network.usual(gpu, options.nodes, options.gpus_per_node)._replace(fabric=fabric)
    if options.rack_nodes:
        if options.rack_nodes > 1 and network.link != "NVLink":
            raise InputError(f"the {gpu} has no NVLink between nodes; use --rack-nodes 1")
        network = network._replace(nodes_per_domain=options.rack_nodes)
    if network.domains > 1 and fabric in _NO_NETWORK:
        raise InputError(
            f"--fabric {fabric} cannot join {network.nodes} nodes, since NVLink spans "
            f"{network.nodes_per_domain}; name the network (--fabric ib) or set --rack-nodes"
        )
    _require(options, "nic_gbps", "nics_per_node", least=int(network.domains > 1))
    return network._replace(
        nic_gbps=options.nic_gbps or network.nic_gbps,
        nics_per_node=options.nics_per_node or network.nics_per_node,
    )


def _record(
    collective: str, size: int, network: Network, time: CollectiveTime, assumed: list[str]
) -> dict[str, Any]:
    return {
        "collective": collective,
        "bytes": size,
        "gpu": network.gpu.name,
        "ranks": network.ranks,
        "seconds": time.seconds,
        "range_seconds": [time.low, time.high],
        "bus_bandwidth_gbs": time.bus_bandwidth / 1e9,
        "limiting_link": time.limit,
        "algorithm": time.plan.algorithm,
        "protocol": time.plan.protocol,
        "latency_seconds": time.plan.latency,
        "phases": [phase._asdict() for phase in time.plan.phases],
        "assumptions": assumed,
        "extrapolations": list(time.extrapolations),
    }


def _lines(
    collective: str, size: int, network: Network, time: CollectiveTime, assumed: list[str]
) -> list[str]:
    title = f"{collective} of {show_bytes(size)} ({size:,} bytes)"
    title += f" on {network.nodes} x {network.gpus_per_node} {network.gpu}"
    if network.ranks == 1:
        return [title, "  One GPU sends nothing."]
    limit = f"the network, {network.describe_nics()}" if time.limit == "network" else time.limit
    lines = [
        title,
        f"  time           {show_seconds(time.seconds)} "
        f"(likely {show_seconds(time.low)} to {show_seconds(time.high)})",
        f"  bus bandwidth  {time.bus_bandwidth / 1e9:.1f} GB/s",
        f"  limited by     {limit}",
        f"  algorithm      {time.plan.algorithm}, {time.plan.protocol} protocol, "
        f"{show_seconds(time.plan.latency)} of latency",
        "Phases, with the traffic on each GPU's link. Those on different links overlap.",
    ]
    lines += [
        f"  {p.name:32}{show_bytes(p.bytes):>10} over {p.link:8}{show_seconds(p.seconds):>9}"
        for p in time.plan.phases
    ]
    lines += [f"Assumed: {' '.join(assumed)}"] if assumed else []
    return lines + [f"Extrapolated: {reason}." for reason in time.extrapolations]
