"""What the readers record about a job spec, for the rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainguard.api import Launch, Origin, Section, Setting


class Unexpanded(NamedTuple):
    """A reference to a variable that Kubernetes leaves as it is written."""

    written: str
    cause: str
    fix: str
    # Whether it stands for a number, so that no program can use the text instead.
    is_number: bool = False


class PodNames(NamedTuple):
    """The names by which a job's pods reach each other."""

    job: str
    # Each role's pods are named with its prefix and an index. The value is the number of pods.
    counts: Mapping[str, int]
    # What must follow a pod's name. It is empty if the name alone resolves.
    subdomain: str = ""
    # Why no pod has a DNS name, and the fix for that.
    obstacle: tuple[str, str] | None = None
    # The Services in the same file.
    services: Sequence[str] = ()


class Peer(NamedTuple):
    """The launch as one node of the job sees it."""

    name: str
    host: str | None
    launch: Launch
    # The launch that is reported for all the nodes that run the same command.
    reported: Launch


@dataclass
class JobFacts:
    # How messages name the job, such as "the PyTorchJob".
    title: str
    # A pattern for the variables that other schedulers set, and that nothing else is likely to.
    foreign_variables: str = ""
    # The holes in the scheduler's list of hosts.
    hosts: Sequence[str] = ()
    # By the hole that stands for each in the command.
    unexpanded: Mapping[str, Unexpanded] = field(default_factory=dict)
    pod_names: PodNames | None = None
    # The container, if it certainly has only the runtime's small /dev/shm.
    lacks_shared_memory: Origin | None = None
    # Whether the container certainly cannot use an Elastic Fabric Adapter.
    lacks_efa: bool = False
    # The spec's own count of processes per node.
    processes_per_node: Setting[str] | None = None
    # A few nodes, the first and the last among them. Only the job's first launch has these.
    peers: Sequence[Peer] = ()
    # How many nodes run a launcher.
    launching_nodes: int | None = None
    # A node that certainly starts no launcher.
    idle_node: str | None = None


JOB = Section[JobFacts]("jobs.job")
