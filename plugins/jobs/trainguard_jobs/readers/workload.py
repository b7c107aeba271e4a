"""What all Kubernetes kinds have in common: roles of pods, which each run a container."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainguard.api import (
    InputContext,
    Job,
    Origin,
    Placement,
    Scheduler,
    Setting,
    Unknown,
    error,
)
from trainguard_jobs import diagnostics
from trainguard_jobs.readers import resources
from trainguard_jobs.readers.container import Container, ContainerReader, Pod
from trainguard_jobs.readers.launching import (
    NEVER_PRESET,
    RANK_VARIABLES,
    Group,
    add_launches,
    add_unread_launch,
)
from trainguard_jobs.readers.spec import Entry, total
from trainguard_jobs.sections import JobFacts, PodNames


class Manifest(NamedTuple):
    context: InputContext
    # Every object in the file.
    objects: Sequence[Entry]

    def of_kind(self, *kinds: str) -> dict[str, Entry]:
        """Return the objects of these kinds, by name."""
        wanted = (each for each in self.objects if each["kind"].text in kinds)
        return {each["metadata"]["name"].text: each for each in wanted}

    def distributed_jobs(self) -> int:
        """Return how many Jobs seem to take part in a rendezvous."""
        texts = (str(each.value) for each in self.of_kind("Job").values())
        return sum(bool(re.search("(?i)nodes|machines|master.addr", text)) for text in texts)

    def refuse(self, cause: str, fix: str, at: Entry) -> None:
        finding = error(f"{cause}, so the cluster refuses the job.", fix, at.origin)
        self.context.report(diagnostics.SPEC_REFUSED, finding)


class Role(NamedTuple):
    container: Container
    # How many of its pods run at the same time.
    replicas: Setting[int]
    # A few of its pods. They include the first and the last.
    pods: Sequence[Pod]


class Workload(NamedTuple):
    kind: str
    roles: Sequence[Role]
    # The variable that numbers all the pods, if there is one, and the address of the first pod.
    rank_variable: str | None
    first_node: str
    names: PodNames | None = None
    # Whether the kind exists for training, so that a command that is not found is a gap.
    always_trains: bool = False
    # Whether the operator's variables are unknown, as when the runtime is in another file.
    has_unseen_variables: bool = False
    # Whether one pod starts the processes on the others.
    uses_mpi: bool = False
    processes_per_node: Setting[str] | None = None
    # Whether it may be one part of a training whose other parts are separate objects.
    may_join: bool = False


def variables(values: Mapping[str, object], origin: Origin) -> dict[str, Setting[str]]:
    """Return the variables that an operator sets because of the line at `origin`."""
    return {name: Setting(name, str(value), origin) for name, value in values.items()}


def end_indexes(count: Setting[int]) -> list[int]:
    """Return the first and the last index. An unknown count is sampled as if it were two."""
    return sorted({0, max(count.value - 1, 0)}) if count.known else [0, 1]


def read_workload(workload: Workload, manifest: Manifest) -> None:
    roles = _merged([role for role in workload.roles if role.replicas.raw != 0])
    if not roles:
        manifest.context.not_checked(f"the {workload.kind} has no pods")
        return
    pods = total("replicas", [role.replicas for role in roles])
    commands = " ".join(each.text for role in roles for each in role.container.items)
    uses_mpi = workload.uses_mpi or (pods.raw != 1 and re.search(r"\b(sshd|mpirun)\b", commands))
    # Kubernetes expands the second form itself, so it works without a shell.
    form = "${}" if any(role.container.has_shell for role in roles) else "$({})"
    rank = workload.rank_variable
    scheduler = Scheduler(
        node_rank=form.format(rank) if rank else "<a different number in each pod>",
        first_node=workload.first_node,
        on_each_node="{}",
        task_rank_variable=rank or "POD_INDEX",
        task_count_variable="WORLD_SIZE",
        starts_all_nodes=True,
        jobs_may_join=workload.may_join,
        variable_advice="set {} under the container's env",
    )
    groups, readers = [], []
    for role in roles:
        placement = resources.placement(role.container, manifest)._replace(scheduler=scheduler)
        if not uses_mpi:
            placement = placement._replace(
                spawner=None if pods.raw == 1 else "Kubernetes",
                allocated_nodes=pods,
                nodes=role.replicas,
                accompanied=len(roles) > 1,
            )
        if workload.kind == "Job" and manifest.distributed_jobs() > 1:
            unknown = Unknown("the Jobs in this file may train together")
            placement = placement._replace(allocated_nodes=pods.holding(unknown), accompanied=True)
        readers.append(ContainerReader(role.container, manifest))
        groups.append(_group(workload, role, placement, readers[-1]))
    launches = add_launches(manifest.context, groups)
    trains = workload.always_trains or groups[0].job.placement.gpus_per_node.origin.file
    for reader in readers:
        if launches:
            reader.report_unsplit_items()
        if launches or trains:
            reader.report_ignored_items()
    if trains and not launches:
        placement = groups[0].job.placement._replace(allocated_nodes=pods)
        reason = (
            f"no launch was found in the command of the {workload.kind}; it may be in the image"
        )
        add_unread_launch(manifest.context, workload.kind, placement, Unknown(reason))


def _merged(roles: list[Role]) -> list[Role]:
    """Roles that differ only in their name and count, as Master and Worker often do, are one."""
    if len(roles) < 2 or any(
        each.container.identity != roles[0].container.identity for each in roles
    ):
        return roles
    pods = [pod for role in roles for pod in role.pods]
    return [Role(roles[0].container, total("replicas", [role.replicas for role in roles]), pods)]


def _group(workload: Workload, role: Role, placement: Placement, reader: ContainerReader) -> Group:
    samples = [(pod.title, reader.command_on(pod)) for pod in role.pods]
    unseen = workload.has_unseen_variables or reader.has_unseen_env
    job = Job(
        samples[0][1],
        placement,
        samples[-1][1] if len(samples) > 1 and placement.spawner else None,
        has_unseen_env=unseen,
        never_preset=NEVER_PRESET,
        directory=role.container.entry["workingDir"].text or None,
        files=reader.mounted_files(),
    )
    facts = JobFacts(
        f"the {workload.kind}",
        foreign_variables=RANK_VARIABLES,
        unexpanded={} if workload.has_unseen_variables else reader.unexpanded,
        pod_names=None if role.container.has_own_dns else workload.names,
        lacks_shared_memory=resources.lacks_shared_memory(role.container),
        lacks_efa=resources.lacks_efa(role.container),
        processes_per_node=workload.processes_per_node,
    )
    return Group(job, facts, samples)
