"""Rules about how the launchers of a job find each other and number their nodes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from trainguard.builtin.rules.topology import (
    may_join_other_jobs,
    own_rank_example,
    several_nodes,
    stated,
)
from trainguard.builtin.torchrun import TORCHRUN
from trainguard.engine.rule import rule
from trainguard.launchers.addresses import is_loopback, is_own_host
from trainguard.model.findings import Finding, error, note
from trainguard.model.holes import RANDOM_VALUE, described, mentions
from trainguard.model.launch import Launch
from trainguard.model.settings import Setting, UnknownText
from trainguard.model.topology import Rendezvous


def _spawned_on_hosts(launch: Launch) -> bool:
    """Return whether this one command is started on several hosts."""
    return bool(launch.placement.spawner) and launch.placement.nodes.raw != 1


@rule("node-rank-repeated", "error")
def node_rank_repeated(launch: Launch) -> Iterable[Finding]:
    """Every node of a static rendezvous gets the same node rank.

    Each node then waits for the other ranks, which never come, until the rendezvous times out. The
    usual cause is `srun launcher --node_rank $SLURM_NODEID`: the batch script expands the variable
    to 0 before srun starts. Other causes are one config file for all nodes, a job spec that gives
    no node rank, and a loop over `srun` or `ssh` that never changes the rank.

    Let each node expand the variable, inside `bash -c '...'`. Or pass `--rdzv_backend c10d`, which
    numbers the nodes itself.
    """
    rendezvous = launch.topology.rendezvous
    if rendezvous is None or rendezvous.backend.raw == "c10d" or rendezvous.node_rank.varies:
        return
    rank, nodes, placement = rendezvous.node_rank, launch.topology.nodes, launch.placement
    at = rank if rank.given else nodes
    if other := _background_launcher_with_same_rank(launch, rendezvous):
        yield error(
            f"{stated(rank)} is also the rank of the launcher that line {other.origin.line} starts "
            f"in the background. The rendezvous of {nodes} never completes, so the job hangs.",
            f"Give each node its own {rank.name}, from 0 to {nodes.value - 1}.",
            at,
        )
        return
    if not placement.spawner and (rank.given or placement.batch):
        return
    if not several_nodes(launch) or rendezvous.backend.value != "static":
        return
    if not placement.spawner:
        message = f"{nodes} is given, but {rank.name} is not, so this node is rank {rank.value}."
        yield note(message, f"Give each node its own {rank.name}.", nodes)
    elif _spawned_on_hosts(launch) or placement.tasks_per_node.value > 1:
        fix = f"Give each node its own rank, as in {own_rank_example(launch)}"
        if not rank.name.isupper():  # a tool that takes variables has no such flag
            fix += ", or pass --rdzv_backend c10d on the command line"
        yield error(
            f"Every launcher that {placement.spawner} starts gets {stated(rank)}. With {nodes}, "
            f"each one acts as node {rank.value} and waits for the others, so the job hangs.",
            f"{fix}.",
            at,
        )


def _background_launcher_with_same_rank(launch: Launch, own: Rendezvous) -> Launch | None:
    nodes = launch.topology.nodes
    if not launch.alongside or not nodes.known or nodes.value < 2 or own.backend.raw != "static":
        return None
    # An address with holes is still text, and equal text is the same host.
    if not (own.node_rank.known and own.port.known and isinstance(own.address.raw, str)):
        return None
    for other in launch.alongside:
        if (theirs := other.topology.rendezvous) and _identity(theirs) == _identity(own):
            return other
    return None


def _identity(each: Rendezvous) -> tuple[object, ...]:
    return each.backend.raw, each.address.raw, each.port.raw, each.node_rank.raw


@rule("node-rank-out-of-range", "error")
def node_rank_out_of_range(launch: Launch) -> Iterable[Finding]:
    """The node rank is not between 0 and the number of nodes minus one.

    A static rendezvous numbers its nodes from 0, and node 0 hosts the store. With any other number,
    one rank is missing, and the launchers wait for it until they time out.
    """
    rendezvous, nodes = launch.topology.rendezvous, launch.topology.nodes
    if not (launch.launcher and rendezvous) or rendezvous.backend.raw != "static":
        return
    rank = rendezvous.node_rank
    # A rank that comes from the scheduler is in range, and torchrun alone on a node needs none.
    if not rank.known or rank.value == 0 or (nodes.raw == 1 and not rendezvous.port.given):
        return
    if not 0 <= rank.value < nodes.value:
        yield error(
            f"{rank} is out of range: with {stated(nodes)}, the node ranks are 0 to "
            f"{nodes.value - 1}. The rendezvous never completes, so the job hangs.",
            f"Number the nodes from 0, or raise {nodes.name}.",
            rank,
        )


@rule("rendezvous-port-zero", "error")
def rendezvous_port_zero(launch: Launch) -> Iterable[Finding]:
    """A static rendezvous on one node is given port 0.

    The store then listens on a free port, but the ranks are told to connect to port 0. They wait
    until they time out. Port 0 works with `--rdzv_backend c10d`, and with Accelerate 1.7 or newer.
    """
    rendezvous, topology = launch.topology.rendezvous, launch.topology
    if not (launch.launcher and rendezvous) or rendezvous.port.raw != 0 or rendezvous.picks_port:
        return
    if rendezvous.backend.raw == "static" and topology.nodes.raw == 1:
        port = rendezvous.port
        if topology.world_size.value > 1:
            yield error(
                f"Port 0 in {port.name} is passed to the ranks as it is, and not replaced by a "
                "free port. They cannot connect to it, so the job hangs.",
                f"Give {port.name} a fixed port, such as 29500.",
                port,
            )


@rule(
    "nodes-never-meet",
    "error",
    evidence="torchrun's source for an address that is local to each host, which takes two hosts",
)
def nodes_never_meet(launch: Launch) -> Iterable[Finding]:
    """The launchers of a multi-node job have no common address or port.

    All launchers must connect to one port on one node. They cannot do that with `--standalone`,
    with port 0, with no address, or with Slurm's whole node list as the address. They also cannot
    if each node computes its own address, port or `--rdzv_id`. torchrun does not read an exported
    `MASTER_ADDR`, and with `--rdzv_backend c10d` it also ignores `--master_addr`.

    A loopback address is an error only if the launchers certainly run on different hosts.
    """
    rendezvous, nodes = launch.topology.rendezvous, launch.topology.nodes
    if rendezvous is None or not several_nodes(launch):
        return
    address, port, placement = rendezvous.address, rendezvous.port, launch.placement
    hang = f"The {nodes.value} nodes of {nodes} never find each other, so the job hangs."
    use_first = (
        f"Set {address.name} to the name of the first node: {placement.scheduler.first_node}."
    )
    if rendezvous.standalone.raw is True:
        message = f"{rendezvous.standalone} gives each node a rendezvous of its own. {hang}"
        fix = f"Remove {rendezvous.standalone.name}, and give the first node's address."
        yield error(message, fix, rendezvous.standalone)
    elif address.raw is None:
        yield error(f"{address.name} is not set. {hang}", use_first, nodes)
    elif port.raw == 0:
        fix = f"Give {port.name} a fixed port, such as 29500."
        yield error(f"Port 0 in {port.name} lets each node pick its own port. {hang}", fix, port)
    elif address.raw == described("SLURM_JOB_NODELIST") and placement.allocated_nodes.value > 1:
        message = (
            f"{address.name} is set to SLURM_JOB_NODELIST, which is a list such as node[1-2] and "
            "not a host name. The launchers cannot connect, so the job fails."
        )
        yield error(message, use_first, address)
    elif re.fullmatch(r"[^:]+:\d+", str(address.raw)) and port.name != address.name:
        message = f"{address} contains a port, but all of it is used as a host name. {hang}"
        fix = f"Give {address.name} only the host, and give the port to {port.name}."
        yield error(message, fix, address)
    elif is_loopback(address.raw) and not address.varies:
        yield from _loopback(launch, rendezvous, hang, use_first)
    elif _spawned_on_hosts(launch) and placement.nodes.raw == nodes.value:
        if address.varies and is_own_host(address.raw):
            message = f"Each node puts its own name or address in {address.name}. {hang}"
            yield error(message, use_first, address)
        elif own := next(filter(_differs_by_node, [port, *_run_id(launch)]), None):
            fix = f"Give {own.name} one value for the whole job."
            yield error(f"Each node computes its own value for {own.name}. {hang}", fix, own)


def _run_id(launch: Launch) -> list[Setting[Any]]:
    parsed = launch.get(TORCHRUN)
    return [parsed.settings["rdzv_id"]] if parsed and "rdzv_id" in parsed.settings else []


def _differs_by_node(setting: Setting[Any]) -> bool:
    """Other unknown values, such as today's date, may still be equal on all nodes."""
    unknown = setting.unknown
    is_random = isinstance(unknown, UnknownText) and mentions(unknown.text, RANDOM_VALUE)
    return setting.varies and (setting.known or is_random)


def _loopback(launch: Launch, rendezvous: Rendezvous, hang: str, fix: str) -> Iterator[Finding]:
    address, placement, nodes = rendezvous.address, launch.placement, launch.topology.nodes
    is_static, rank = rendezvous.backend.raw == "static", rendezvous.node_rank
    cause = f"{address.name} is {address.raw}, so each node connects to itself."
    exported = "MASTER_ADDR" in launch.env and not is_loopback(launch.env["MASTER_ADDR"].raw)
    if not address.given:
        cause = f"{address.name} is not given, so each node connects to itself at {address.raw}."
        if not is_static:
            cause += f" {rendezvous.backend} ignores --master_addr."
        elif exported:
            cause += " The launcher ignores an exported MASTER_ADDR."
    # Node 0 may call itself localhost, and one host may play the part of several nodes.
    follower = is_static and rank.raw != 0
    hosts = placement.allocated_nodes.known and placement.allocated_nodes.value > 1
    if follower and rank.known and (may_join_other_jobs(launch) or (placement.spawner and hosts)):
        certain = True
    elif placement.spawner:
        certain = placement.nodes.value > 1
    elif placement.batch:
        certain = False
    elif address.given:
        certain = hosts and follower and rank.known
    else:
        certain = (
            not launch.live and (hosts or exported) and (exported or follower or not is_static)
        )
    at = address if address.given else nodes
    if certain:
        yield error(f"{cause} {hang}", fix, at)
    elif not placement.batch and not placement.scheduler.starts_all_nodes:
        yield note(f"{cause} The nodes of {nodes} meet only if they run on one host.", fix, at)


@rule("rendezvous-port-shared", "error")
def rendezvous_port_shared(launch: Launch) -> Iterable[Finding]:
    """Two jobs that run at the same time on one node are given the same port.

    The second job cannot listen on the port, and fails with "address already in use". Give each job
    its own port, or use `--standalone`, which finds a free one. From Accelerate 1.8,
    `accelerate launch` finds a free port by itself.
    """
    others = launch.alongside
    port = _listening_port(launch) if others else None
    for other in others:
        if port and (taken := _listening_port(other)) and taken.raw == port.raw:
            yield error(
                f"{port} is also the port of the job that line {other.origin.line} starts in the "
                "background. One of the two jobs fails with EADDRINUSE (address already in use).",
                f"Give each job its own {port.name}.",
                port,
            )
            return


def _listening_port(launch: Launch) -> Setting[int] | None:
    """Return the port that a one-node job is told to open on the script's own host."""
    rendezvous, placement = launch.topology.rendezvous, launch.placement
    if rendezvous is None or launch.topology.nodes.raw != 1:
        return None
    told = rendezvous.needs_port or (TORCHRUN in launch and rendezvous.port.given)
    fixed = told and rendezvous.backend.raw == "static" and rendezvous.port.known
    # An environment with a gap may be that of a container or another host.
    here = not placement.spawner and not launch.env.gap
    return rendezvous.port if here and fixed and rendezvous.port.raw != 0 else None
