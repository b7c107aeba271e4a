"""Kubernetes' own Job, and the JobSet, which runs several of them."""

from __future__ import annotations

from collections.abc import Sequence

from trainguard.api import Setting, described
from trainguard_jobs.readers.container import Container, Pod
from trainguard_jobs.readers.spec import Count, Entry
from trainguard_jobs.readers.workload import Manifest, Role, Workload, end_indexes, variables
from trainguard_jobs.sections import PodNames

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_INDEX = "JOB_COMPLETION_INDEX"
_MOST_JOBS_NAMED = 4096
_JOB_SET = "jobset.sigs.k8s.io/"


def job(root: Entry, manifest: Manifest) -> Workload:
    spec, given_name = root["spec"], root["metadata"]["name"].text
    name = given_name or described("the name of the job")
    is_indexed = spec["completionMode"].text == "Indexed"
    running, completions = _pod_counts(spec, is_indexed, manifest)
    pods = [_pod(name, index, is_indexed, spec, {}) for index in end_indexes(completions)]
    subdomain = spec["template"]["spec"]["subdomain"].text
    services = manifest.of_kind("Service")
    names = None
    if given_name and completions.known:
        obstacle = _dns_obstacle(name, is_indexed, subdomain, services.get(subdomain))
        names = PodNames(name, {name: completions.value}, subdomain, obstacle, list(services))
    role = Role(Container.main_of(spec["template"]), running, pods)
    # A Job that names its own first pod expects to have several pods itself.
    may_join = not is_indexed and completions.raw == 1 and f"{name}-0" not in str(spec.value)
    first = f"{name}-0.{subdomain or 'SUBDOMAIN'}"
    return Workload("Job", [role], _INDEX if is_indexed else None, first, names, may_join=may_join)


def _dns_obstacle(
    name: str, is_indexed: bool, subdomain: str, service: Entry | None
) -> tuple[str, str] | None:
    if not is_indexed:
        return "the pods of this Job have random names", "Set completionMode: Indexed."
    if not subdomain:
        fix = "Set subdomain in the pod's spec to the name of a headless Service."
        return "the pods have no subdomain", fix
    if service is None:
        return None  # it may be in another file
    if service["spec"]["clusterIP"].text != "None":
        return f"the Service {subdomain} is not headless", "Give the Service clusterIP: None."
    for label in service["spec"]["selector"].children:
        if label.key in ("job-name", "batch.kubernetes.io/job-name") and label.text != name:
            cause = f"the selector of the Service {subdomain} names another Job"
            return cause, f"Set {label.key}: {name} in the Service's selector."
    return None


def _pod_counts(
    spec: Entry, is_indexed: bool, manifest: Manifest
) -> tuple[Setting[int], Setting[int]]:
    """Return how many pods of one Job run at the same time, and how many run in all."""
    parallelism = spec["parallelism"].count()
    completions = spec["completions"].count() if spec["completions"] else parallelism
    if is_indexed and spec["parallelism"] and not spec["completions"]:
        cause = "The Job is indexed, but does not set completions"
        manifest.refuse(cause, "Set completions to the number of pods.", spec["parallelism"])
    if parallelism.known and completions.known and parallelism.value < completions.value:
        return parallelism, completions
    return completions, completions


def _pod(job_name: str, index: int, is_indexed: bool, spec: Entry, fields: dict[str, str]) -> Pod:
    fields = fields | {"job-name": job_name, "batch.kubernetes.io/job-name": job_name}
    if not is_indexed:
        return Pod(f"pod {index}", None, {}, fields | {COMPLETION_INDEX: ""})
    host = f"{job_name}-{index}"
    own = variables({_INDEX: index}, spec["completions"].origin)
    return Pod(host, host, own, fields | {COMPLETION_INDEX: str(index)})


def job_set(root: Entry, manifest: Manifest) -> Workload:
    spec, given_name = root["spec"], root["metadata"]["name"].text
    name = given_name or described("the name of the job")
    subdomain = spec["network"]["subdomain"].text or name
    entries = spec["replicatedJobs"].children
    replicas = [each["replicas"].count() for each in entries]
    roles = []
    counts: dict[str, int] = {}
    for position, entry in enumerate(entries):
        job_spec, copies = entry["template"]["spec"], replicas[position]
        is_indexed = job_spec["completionMode"].text != "NonIndexed"
        running, completions = _pod_counts(job_spec, is_indexed, manifest)
        prefix, pods = f"{name}-{entry['name'].text}", []
        for copy in end_indexes(copies):
            fields = _job_set_fields(name, entry, copy, replicas, position)
            if coordinator := spec["coordinator"]:
                indexes = "-".join(coordinator[key].text or "0" for key in ("jobIndex", "podIndex"))
                address = f"{name}-{coordinator['replicatedJob'].text}-{indexes}.{subdomain}"
                fields[_JOB_SET + "coordinator"] = address
            for index in end_indexes(completions):
                pods.append(_pod(f"{prefix}-{copy}", index, is_indexed, job_spec, fields))
        if copies.known and completions.known and is_indexed and copies.value <= _MOST_JOBS_NAMED:
            counts |= {f"{prefix}-{copy}": completions.value for copy in range(copies.value)}
        roles.append(Role(Container.main_of(job_spec["template"]), _product(copies, running), pods))
    names = None
    if (
        given_name
        and all(role.replicas.known for role in roles)
        and len(counts) == sum(each.value for each in replicas if each.known)
    ):
        obstacle = None
        if spec["network"]["enableDNSHostnames"].value is False:
            obstacle = "enableDNSHostnames is false", "Remove enableDNSHostnames."
        own_subdomain = any(role.container.template["spec"]["subdomain"] for role in roles)
        if not (obstacle and own_subdomain):
            names = PodNames(name, counts, subdomain, obstacle, list(manifest.of_kind("Service")))
    first = f"{next(iter(counts), name)}-0.{subdomain}"
    # The index starts again at 0 in each Job.
    return Workload("JobSet", roles, _INDEX if len(counts) == 1 else None, first, names)


def _job_set_fields(
    name: str, entry: Entry, copy: int, replicas: Sequence[Setting[int]], position: int
) -> dict[str, str]:
    fields: dict[str, object] = {
        "jobset-name": name,
        "replicatedjob-name": entry["name"].text,
        "job-index": copy,
    }
    if all(each.known for each in replicas):
        fields["replicatedjob-replicas"] = replicas[position].value
        fields["global-replicas"] = sum(each.value for each in replicas)
        fields["job-global-index"] = copy + sum(each.value for each in replicas[:position])
    return {_JOB_SET + key: str(value) for key, value in fields.items()}


def _product(copies: Setting[int], pods: Setting[int]) -> Setting[int]:
    if copies.raw == 1 or not pods.known:
        return pods
    if pods.raw == 1 or not copies.known:
        return copies
    return Count(pods.name, copies.value * pods.value, pods.origin, f"{copies} x {pods}")
