"""How the launchers of a job find and number each other."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from trainguard.builtin.rules.topology import own_rank_example, several_nodes, stated
from trainguard.builtin.torchrun import TORCHRUN
from trainguard.engine.rule import rule
from trainguard.model.findings import Finding, error, note
from trainguard.model.holes import has_hole, hole
from trainguard.model.launch import Launch
from trainguard.model.settings import Setting
from trainguard.model.topology import Rendezvous

_LOOPBACK = r"(?i)localhost|127\.[\d.]+|0\.0\.0\.0|::1"
NODE_ZERO = (
    "the first node's name, which under Slurm is "
    '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
)


def is_loopback(address: object) -> bool:
    return isinstance(address, str) and bool(re.fullmatch(_LOOPBACK, address))


def _spawned_on_hosts(launch: Launch) -> bool:
    """Whether srun or mpirun runs this one command on several hosts."""
    return bool(launch.placement.spawner) and launch.placement.nodes.raw != 1


@rule("node-rank-repeated", "error")
def node_rank_repeated(launch: Launch) -> Iterable[Finding]:
    """Every node of a static rendezvous gets the same node rank.

    Each then waits for peers that never come, until the rendezvous times out. The usual cause is
    `srun launcher --node_rank $SLURM_NODEID`: the batch shell expands the variable to 0 before srun
    starts. Others are one Accelerate YAML for all nodes, and a loop of `srun` or `ssh` that never
    changes the rank. Let each node expand the variable, inside `bash -c '...'`, or pass
    `--rdzv_backend c10d`, which numbers the nodes itself.
    """
    meeting = launch.topology.rendezvous
    if meeting is None or meeting.backend.raw == "c10d" or meeting.node_rank.varies:
        return
    rank, nodes, placement = meeting.node_rank, launch.topology.nodes, launch.placement
    if twin := _twin(launch, meeting):
        yield error(
            f"{stated(rank)} is also the rank of the launcher that line {twin.origin.line} has "
            f"put in the background, so the rendezvous of {nodes} never completes.",
            f"Give each node its own {rank.name}, from 0 to {nodes.value - 1}.",
            rank if rank.given else nodes,
        )
        return
    if not placement.spawner and (rank.given or placement.batch):
        return
    if not several_nodes(launch) or meeting.backend.value != "static":
        return
    if not placement.spawner:
        message = f"{nodes} is given, but {rank.name} is not, so this node is rank {rank.value}."
        yield note(message, f"Give each node its own {rank.name}.", nodes)
    elif _spawned_on_hosts(launch) or placement.tasks_per_node.value > 1:
        yield error(
            f"{stated(rank)} makes every launcher that {placement.spawner} starts node "
            f"{rank.value} of {nodes}, so the static rendezvous never completes and the job hangs.",
            f"Let each node expand its own rank, as in {own_rank_example(launch)}, or pass "
            "--rdzv_backend c10d on the command line.",
            rank if rank.given else nodes,
        )


def _twin(launch: Launch, meeting: Rendezvous) -> Launch | None:
    """A launcher that the script runs at the same time, for the same seat of one rendezvous."""
    others = launch.alongside
    nodes, seat = launch.topology.nodes, _seat(meeting)
    if not others or not nodes.known or nodes.value < 2 or meeting.backend.raw != "static":
        return None
    # An address with holes is still text, and equal text is the same host.
    if not (
        meeting.node_rank.known and meeting.port.known and isinstance(meeting.address.raw, str)
    ):
        return None
    met = ((each, each.topology.rendezvous) for each in others)
    return next((each for each, theirs in met if theirs and _seat(theirs) == seat), None)


def _seat(meeting: Rendezvous) -> tuple[object, ...]:
    return meeting.backend.raw, meeting.address.raw, meeting.port.raw, meeting.node_rank.raw


@rule("node-rank-out-of-range", "error")
def node_rank_out_of_range(launch: Launch) -> Iterable[Finding]:
    """The node rank is not one of 0 to N-1.

    A static rendezvous numbers its N nodes from 0, and node 0 hosts the store. With any other
    number a seat stays empty, and the launchers wait for it until they time out.
    """
    meeting, nodes = launch.topology.rendezvous, launch.topology.nodes
    if not (launch.launcher and meeting) or meeting.backend.raw != "static":
        return
    rank = meeting.node_rank
    # A rank that comes from the scheduler is in range, and torchrun alone on a node needs none.
    if not rank.known or rank.value == 0 or (nodes.raw == 1 and not meeting.port.given):
        return
    if not 0 <= rank.value < nodes.value:
        yield error(
            f"{rank} is outside 0 to {nodes.value - 1}, the ranks of {stated(nodes)}, so the "
            "rendezvous never completes and the job hangs.",
            f"Number the nodes from 0, or raise {nodes.name}.",
            rank,
        )


@rule(
    "nodes-never-meet",
    "error",
    evidence="torchrun's source for an address that is local to each host, which takes two hosts",
)
def nodes_never_meet(launch: Launch) -> Iterable[Finding]:
    """The launchers of a multi-node job have no common address or port.

    All must connect to one port on one node. They cannot with `--standalone`, with port 0, with no
    address, with Slurm's whole node list for one, or with an address, port or `--rdzv_id` that each
    node works out for itself. torchrun does not read an exported `MASTER_ADDR`, and under
    `--rdzv_backend c10d` it ignores `--master_addr` too.

    A loopback address is an error only where the launchers certainly run on different hosts.
    """
    meeting, nodes = launch.topology.rendezvous, launch.topology.nodes
    if meeting is None or not several_nodes(launch):
        return
    address, port = meeting.address, meeting.port
    hang = f"so the {nodes.value} nodes of {nodes} never meet and the job hangs"
    name_head = f"Set {address.name} to {NODE_ZERO}."
    if meeting.standalone.raw is True:
        fix = f"Remove {meeting.standalone.name}, and give the first node's address."
        message = f"{meeting.standalone} gives each node a rendezvous of its own, {hang}."
        yield error(message, fix, meeting.standalone)
    elif address.raw is None:
        yield error(f"{address.name} is not set, {hang}.", name_head, nodes)
    elif port.raw == 0:
        fix = f"Give {port.name} a fixed port, such as 29500."
        yield error(f"Port 0 in {port.name} leaves each node to pick one, {hang}.", fix, port)
    elif address.raw == hole("slurm_job_nodelist") and launch.placement.allocated_nodes.value > 1:
        message = (
            f"{address.name} is given SLURM_JOB_NODELIST, a list such as node[1-2] and no host"
        )
        yield error(f"{message}, so the launchers fail.", name_head, address)
    elif re.fullmatch(r"[^:]+:\d+", str(address.raw)) and port.name != address.name:
        fix = f"Give {address.name} the host alone, and the port to {port.name}."
        yield error(
            f"{address} holds a port, and is taken for a host's name, {hang}.", fix, address
        )
    elif is_loopback(address.raw) and not address.varies:
        yield from _loopback(launch, meeting, hang, name_head)
    elif _spawned_on_hosts(launch) and launch.placement.nodes.raw == nodes.value:
        if address.varies and has_hole(text := str(address.raw)) and "hostname" in text.lower():
            fix = f"Work it out before {launch.placement.spawner}. {name_head}"
            yield error(f"Each node puts its own name in {address.name}, {hang}.", fix, address)
        elif own := next(filter(_differs_by_node, [port, *_run_id(launch)]), None):
            fix = f"Work it out once, before {launch.placement.spawner}."
            yield error(f"Each node works out its own {own.name}, {hang}.", fix, own)


def _run_id(launch: Launch) -> list[Setting[Any]]:
    parsed = launch.get(TORCHRUN)
    return [parsed.settings["rdzv_id"]] if parsed and "rdzv_id" in parsed.settings else []


def _differs_by_node(setting: Setting[Any]) -> bool:
    chance = re.search(r"\{(random|pid|uuidgen|shuf)(_\d+)?\}", str(setting.unknown))
    return setting.varies and (setting.known or bool(chance))


def _loopback(launch: Launch, meeting: Rendezvous, hang: str, fix: str) -> Iterable[Finding]:
    address, placement, nodes = meeting.address, launch.placement, launch.topology.nodes
    cause = f"{address.name} is {address.raw}, which each node takes for itself"
    exported = "MASTER_ADDR" in launch.env and not is_loopback(launch.env["MASTER_ADDR"].raw)
    if not address.given:
        cause = f"{address.name} is not given, and its default of {address.raw} is each node itself"
        if meeting.backend.raw != "static":
            cause += f" ({meeting.backend} ignores --master_addr)"
        elif exported:
            cause += " (the launcher ignores an exported MASTER_ADDR)"
    at = address if address.given else nodes
    if placement.spawner:
        certain = placement.nodes.value > 1
    else:
        # Node 0 may well call itself localhost, and one host may stand in for several.
        hosts = placement.allocated_nodes.known and placement.allocated_nodes.value > 1
        rank = meeting.node_rank
        follower = meeting.backend.raw == "static" and rank.raw != 0 and not placement.batch
        if address.given:
            certain = hosts and follower and rank.known
        else:
            meant = exported or follower or meeting.backend.raw != "static"
            certain = not launch.live and not placement.batch and (hosts or exported) and meant
    if certain:
        yield error(f"{cause}, {hang}.", fix, at)
    elif not placement.batch:
        yield note(f"{cause}, so the nodes of {nodes} meet only if they share a host.", fix, at)


@rule("rendezvous-port-shared", "error")
def rendezvous_port_shared(launch: Launch) -> Iterable[Finding]:
    """Two jobs that run side by side on a node are given the same port.

    The second cannot listen on it, and ends with "address already in use". Give each job a port of
    its own, or `--standalone`, which finds a free one. From Accelerate 1.8, `accelerate launch`
    finds one by itself.
    """
    others = launch.alongside
    port = _listening_port(launch) if others else None
    for other in others:
        if port and (taken := _listening_port(other)) and taken.raw == port.raw:
            yield error(
                f"{port} is also the port of the job that line {other.origin.line} has just put in "
                "the background, so one of them ends with EADDRINUSE.",
                f"Give each job its own {port.name}.",
                port,
            )
            return


def _listening_port(launch: Launch) -> Setting[int] | None:
    """The port that a one-node job is told to open on the script's own host."""
    meeting, placement = launch.topology.rendezvous, launch.placement
    if meeting is None or launch.topology.nodes.raw != 1:
        return None
    told = meeting.needs_port or (TORCHRUN in launch and meeting.port.given)
    fixed = told and meeting.backend.raw == "static" and meeting.port.known
    # An environment with a gap may be that of a container or another host.
    here = not placement.spawner and not launch.env.gap
    return meeting.port if here and fixed and meeting.port.raw != 0 else None
