"""Hands a job to the shell reader, and records the job's facts on the launches in it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from trainguard.api import (
    Document,
    InputContext,
    Job,
    Launch,
    NodeCommand,
    Placement,
    Setting,
    Unknown,
)
from trainguard_jobs.sections import JOB, JobFacts, Peer

# Variables that number or locate nodes. A job that does not get one from its own scheduler is very
# unlikely to get it from its image.
_COMMON = ("RANK", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "NNODES", "MASTER_ADDR", "MASTER_PORT")
_OF_SCHEDULERS = (
    r"JOB_COMPLETION_INDEX|(PET|SLURM|PBS|OMPI_COMM_WORLD|VC|VK)_\w+|SKYPILOT_(?!.*(JOB|_ID))\w+"
)
RANK_VARIABLES = "|".join([*_COMMON, _OF_SCHEDULERS])
NEVER_PRESET = frozenset({*_COMMON, "NPROC_PER_NODE"})


class Group(NamedTuple):
    """The nodes of a job that run the same command."""

    job: Job
    facts: JobFacts
    # A few of the nodes, by name. They include the first and the last.
    samples: Sequence[tuple[str, NodeCommand]] = ()


def add_launches(context: InputContext, groups: Sequence[Group]) -> list[Launch]:
    found = [(group, context.read_job(group.job)) for group in groups]
    for group, launches in found:
        for launch in launches:
            launch[JOB] = group.facts
    launching = [(group, launches) for group, launches in found if launches]
    if launching and all(len(launches) == 1 for _, launches in launching):
        _add_peers(context, [(group, launches[0]) for group, launches in launching])
    if len({launches[0].topology.ranks_per_node.raw for _, launches in launching}) > 1:
        unknown = Unknown("the roles of the job may run different numbers of ranks")
        for launch in (each for _, launches in launching for each in launches):
            world: Setting[int] = launch.topology.world_size.holding(unknown)
            launch.topology = launch.topology._replace(world_size=world)
    return [launch for _, launches in found for launch in launches]


def _add_peers(context: InputContext, groups: Sequence[tuple[Group, Launch]]) -> None:
    counts = [group.job.placement.nodes for group, _ in groups]
    first = groups[0][1]
    if not first.topology.rendezvous or not all(each.known for each in counts):
        return
    nodes = sum(each.value for each in counts)
    if nodes < 2:
        return
    peers: list[Peer] = []
    for group, reported in groups:
        for name, node in group.samples:
            launches = context.read_job(group.job._replace(first=node, last=None), add=False)
            if not launches and len(groups) == 1 and peers and _runs_no_script(node):
                group.facts.idle_node = name
            if len(launches) != 1 or not launches[0].topology.rendezvous:
                return
            peers.append(Peer(name, node.host, launches[0], reported))
    first[JOB].peers, first[JOB].launching_nodes = peers, nodes


def _runs_no_script(node: NodeCommand) -> bool:
    """Another script, or a login from another node, may start a launcher that is not seen."""
    text = node.run.text if isinstance(node.run, Document) else " ".join(w.text for w in node.run)
    return not re.search(r"\.sh\b|ssh|\beval\b|\belse\b", text)


def add_unread_launch(
    context: InputContext, name: str, placement: Placement, reason: Unknown
) -> Launch:
    """Add a training job whose command was not found, so that it is reported as not checked."""
    launch = context.new_launch(placement.anywhere())
    launch.launcher = name
    launch.origin = placement.allocated_nodes.origin
    launch.topology = launch.topology._replace(nodes=placement.allocated_nodes)
    launch.unread.append(reason)
    context.add_launch(launch)
    return launch
