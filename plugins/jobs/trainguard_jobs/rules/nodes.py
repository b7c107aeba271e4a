"""Rules about how the pods or nodes of a job find each other."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import combinations

from trainguard.api import Finding, Launch, error, rule, warning
from trainguard.launchers import is_loopback, is_own_host
from trainguard_jobs.sections import JOB, Peer, PodNames


@rule(
    "job-nodes-disagree",
    "error",
    needs=JOB,
    evidence="torchrun's rendezvous, with the variables that each operator's source sets",
)
def job_nodes_disagree(launch: Launch) -> Iterable[Finding]:
    """The pods or nodes of one job start their launchers with settings that do not fit together.

    All launchers need the same node count, address and port. In a static rendezvous, each one also
    needs its own node rank, counted from 0. Typical causes are a Master and a Worker that were
    edited separately, and an index that starts again at 0 in each role or in each Job of a JobSet.
    The launchers then wait for each other until they time out.
    """
    facts = launch[JOB]
    if facts.idle_node and (nodes := launch.topology.nodes).value > 1:
        message = f"{nodes} makes the launcher wait for other nodes, but {facts.idle_node} never "
        yield error(f"{message}starts it. The job hangs.", "Start it on every node.", nodes)
    # Launchers that expect fewer nodes may form several independent trainings.
    is_one_training = any(p.launch.topology.nodes.raw == facts.launching_nodes for p in facts.peers)
    for one, other in combinations(facts.peers, 2):
        compare = is_one_training or _share_address(one, other)
        if compare and (finding := next(_conflicts(launch, one, other), None)):
            yield finding
            return


def _share_address(one: Peer, other: Peer) -> bool:
    mine, theirs = one.launch.topology.rendezvous, other.launch.topology.rendezvous
    if not (mine and theirs and mine.port.known and isinstance(mine.address.raw, str)):
        return False
    is_same = (mine.address.raw, mine.port.raw) == (theirs.address.raw, theirs.port.raw)
    return is_same and not is_loopback(mine.address.raw) and not is_own_host(mine.address.raw)


def _conflicts(launch: Launch, one: Peer, other: Peer) -> Iterator[Finding]:
    first, second = one.launch.topology, other.launch.topology
    mine, theirs, main = first.rendezvous, second.rendezvous, other.reported.topology.rendezvous
    if not (mine and theirs and main):
        return
    hang = "The rendezvous never completes, so the job hangs."
    pairs = (first.nodes, second.nodes), (mine.backend, theirs.backend), (mine.port, theirs.port)
    for left, right in pairs:
        if left.known and right.known and left.value != right.value and not main.port.varies:
            message = f"{one.name} gets {left}, but {other.name} gets {right}. {hang}"
            yield error(message, f"Give {right.name} the same value on every node.", right)
    is_own_name = str(theirs.address.raw).partition(".")[0] == other.host
    if is_own_name and mine.address.raw != theirs.address.raw:
        message = f"{other.name} puts its own name in {theirs.address.name}. {hang}"
        fix = f"Set {theirs.address.name} to {launch.placement.scheduler.first_node}."
        yield error(message, fix, theirs.address)
    rank, nodes = theirs.node_rank, second.nodes
    # If all the nodes that run one command have the same rank, node-rank-repeated reports it.
    is_reported = other.reported.placement.nodes.raw != 1 and not main.node_rank.varies
    if theirs.backend.raw != "static" or not (rank.known and nodes.known) or is_reported:
        return
    fix = f"Number the nodes from 0 to {nodes.value - 1} in {rank.name}."
    if rank.raw == mine.node_rank.raw and nodes.value > 1:
        yield error(f"{one.name} and {other.name} both get {rank}. {hang}", fix, rank)
    elif rank.value >= nodes.value:
        if nodes.value < (count := launch[JOB].launching_nodes or 0):
            fix = f"Set {nodes.name} to {count}, the number of nodes that run it."
        yield error(f"{other.name} gets {rank}, which is too high for {nodes}. {hang}", fix, rank)


@rule(
    "job-address-not-found",
    "error",
    needs=JOB,
    evidence="Kubernetes' DNS specification, and the pod names in each operator's source",
)
def job_address_not_found(launch: Launch) -> Iterable[Finding]:
    """The rendezvous address looks like the name of one of the job's pods, but does not resolve.

    The first pod is `NAME-master-0` in a PyTorchJob, `NAME-JOB-0-0.NAME` in a JobSet,
    `NAME-TASK-0.NAME` in a Volcano Job, and `NAME-0.SUBDOMAIN` in an indexed Job. The last one also
    needs `subdomain` in the pod's spec, and a headless Service of that name. The address often goes
    wrong when a job is renamed. Other names are not judged, since a Service may be in another file.
    """
    names, rendezvous = launch[JOB].pod_names, launch.topology.rendezvous
    address = rendezvous.address if rendezvous else launch.env.entries.get("MASTER_ADDR")
    if not (names and address and address.known) or launch.placement.allocated_nodes.raw == 1:
        return
    if launch.topology.nodes.raw == 1 or launch.launcher == "python":
        return
    host, _, domain = str(address.value).partition(".")
    if host in names.services or not (fault := _name_fault(host, domain.partition(".")[0], names)):
        return
    # The first pod can always reach itself by its own host name.
    only_first = launch.placement.nodes.raw == 1 or address.varies
    is_first = not domain and host == f"{next(iter(names.counts))}-0"
    if only_first and is_first and (not rendezvous or rendezvous.node_rank.raw == 0):
        return
    cause, fix = fault
    yield error(
        f"{address.name} names the host {address.value}, but {cause}. The pods cannot find each "
        "other, so the job fails or hangs.",
        fix or f"Set the host to {launch.placement.scheduler.first_node}.",
        address,
    )


def _name_fault(host: str, subdomain: str, names: PodNames) -> tuple[str, str] | None:
    """Return why a name does not resolve, and the fix if that is not simply the right name."""
    found = re.fullmatch(r"(.+)-([0-9]{1,6})", host)
    if found and int(found[2]) < names.counts.get(found[1], 0):
        if names.obstacle:
            return names.obstacle
        if names.subdomain and subdomain != names.subdomain:
            return f"a pod's name resolves only with the subdomain {names.subdomain}", ""
        return None
    roles = {prefix.removeprefix(names.job) for prefix in names.counts} - {""}
    has_role = found and any(found[1].endswith(role) for role in roles)
    in_subdomain = subdomain and subdomain == names.subdomain and (found or names.job in host)
    lacks_index = host in names.counts and host != names.job
    if has_role or in_subdomain or lacks_index or (found and found[1].startswith(names.job)):
        # An etcd server may be the first pod of a StatefulSet.
        return None if "etcd" in host else ("the job has no pod of that name", "")
    return None


@rule("job-without-launcher", "warning", needs=JOB)
def job_without_launcher(launch: Launch) -> Iterable[Finding]:
    """A job of several processes runs its training program with plain `python`.

    A TrainJob, a JobSet and SkyPilot do not set `RANK` and `WORLD_SIZE`, so without a launcher each
    node trains alone. A PyTorchJob with `nprocPerNode` sets `WORLD_SIZE` for that many processes in
    each pod, and one process then waits for the others. Start the program with `torchrun`. This is
    reported only for a program that a plugin knows, since another may start its own processes.
    """
    program, placement = launch.program, launch.placement
    if not (program and launch.frameworks) or launch.tool or launch.topology.rendezvous:
        return
    if not placement.scheduler.starts_all_nodes or launch.launcher not in (
        "python",
        placement.spawner,
    ):
        return
    script, processes = program.words[0], launch[JOB].processes_per_node
    fix = f"Start {script.text} with torchrun."
    if processes and processes.convert(int).known and int(processes.value) > 1:
        message = (
            f"{processes} makes WORLD_SIZE count {processes.value} processes in each pod, but "
            "python starts only one. The job waits for the others."
        )
        yield warning(message, fix, processes)
    elif placement.spawner and "WORLD_SIZE" not in launch.env and placement.nodes.value > 1:
        is_sweep = any(word.varies for word in program.words)
        if not is_sweep:
            message = (
                f"{placement.nodes} runs {script.text} on {placement.nodes.value} nodes with plain "
                f"python. Since {launch[JOB].title} sets no RANK or WORLD_SIZE, each trains alone."
            )
            yield warning(message, fix, script.origin)
