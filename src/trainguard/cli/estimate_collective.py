"""Estimate the time of one NCCL collective."""

from __future__ import annotations

import argparse
import json
from typing import Any

from trainguard.cli.network_options import (
    add_network_options,
    assumed_options,
    network_of,
    require_counts,
)
from trainguard.cost.collectives.estimate import CollectiveTime, collective_time
from trainguard.cost.collectives.network import Network
from trainguard.cost.units import parse_bytes, show_bytes, show_seconds
from trainguard.hardware import find_gpu


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--bytes", required=True, metavar="SIZE", help="nccl-tests' size column: 32GB, 128MiB")
    add("--gpu", required=True, metavar="NAME")
    add("--nodes", type=int, default=1, metavar="N")
    add("--gpus-per-node", type=int, required=True, metavar="G")
    add_network_options(parser)


def run(options: argparse.Namespace) -> int:
    size = parse_bytes(options.bytes)
    require_counts(options, "nodes", "gpus_per_node")
    network = network_of(options, find_gpu(options.gpu), options.nodes, options.gpus_per_node)
    time = collective_time(options.what, size, network)
    assumed = assumed_options(options, network)
    if options.format == "json":
        print(json.dumps(_record(options.what, size, network, time, assumed), indent=2))
    else:
        print("\n".join(_lines(options.what, size, network, time, assumed)))
    return 0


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
