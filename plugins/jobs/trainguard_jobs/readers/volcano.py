"""Volcano's Job, with the variables of its `pytorch`, `env` and `svc` plugins."""

from __future__ import annotations

import re

from trainguard.api import described
from trainguard_jobs.readers.container import Container, Pod
from trainguard_jobs.readers.spec import Entry, total
from trainguard_jobs.readers.workload import Manifest, Role, Workload, end_indexes, variables
from trainguard_jobs.sections import PodNames

# These plugins switch `svc` on by themselves.
_WITH_SERVICE = {"svc", "pytorch", "mpi", "tensorflow", "ray"}
_MOST_HOSTS_LISTED = 1024


def job(root: Entry, manifest: Manifest) -> Workload:
    spec, given_name = root["spec"], root["metadata"]["name"].text
    name = given_name or described("the name of the job")
    plugins = {each.key for each in spec["plugins"].children}
    entries = enumerate(spec["tasks"].children)
    tasks = {each["name"].text or f"default{index}": each for index, each in entries}
    counts = {task: each["replicas"].count(0) for task, each in tasks.items()}
    flags = " ".join(each.text for each in spec["plugins"]["pytorch"].children)
    options = {"master": "master", "worker": "worker", "port": "23456"}
    options |= dict(re.findall(r"--?(master|worker|port)[= ](\S+)", flags))
    master, worker = options["master"], options["worker"]
    is_pytorch = "pytorch" in plugins and master in tasks
    shared: dict[str, object] = {}
    if is_pytorch:
        world = total("replicas", [counts[task] for task in (master, worker) if task in tasks])
        shared["MASTER_ADDR"], shared["MASTER_PORT"] = f"{name}-{master}-0.{name}", options["port"]
        shared["WORLD_SIZE"] = world.raw if world.known else described("the number of pods")
    for task, count in counts.items() if plugins & _WITH_SERVICE else ():
        prefix = f"VC_{task.replace('-', '_').upper()}"
        shared[f"{prefix}_HOSTS"] = described(f"the host list of {task}")
        shared[f"{prefix}_NUM"] = count.raw if count.known else described(f"the size of {task}")
        if count.known and count.value <= _MOST_HOSTS_LISTED:
            hosts = (f"{name}-{task}-{index}.{name}" for index in range(count.value))
            shared[f"{prefix}_HOSTS"] = ",".join(hosts)
    roles = []
    for task, entry in sorted(tasks.items(), key=lambda each: each[0] != master):
        pods = []
        for index in end_indexes(counts[task]):
            own, pod = dict(shared), f"{name}-{task}-{index}"
            if is_pytorch and task in (master, worker):
                own["RANK"] = index + 1 if task == worker else 0
            if "env" in plugins:
                own["VC_TASK_INDEX"] = own["VK_TASK_INDEX"] = index
            fields = {"metadata.name": pod, "volcano.sh/task-index": str(index)}
            pods.append(Pod(pod, pod, variables(own, spec["plugins"].origin), fields))
        roles.append(Role(Container.main_of(entry["template"]), counts[task], pods))
    names = None
    own_subdomain = any(role.container.template["spec"]["subdomain"] for role in roles)
    if given_name and all(each.known for each in counts.values()) and not own_subdomain:
        obstacle = "the Job does not use the svc plugin", "Add svc: [] to the Job's plugins."
        names = PodNames(
            name,
            {f"{name}-{task}": count.value for task, count in counts.items()},
            name,
            None if plugins & _WITH_SERVICE else obstacle,
            list(manifest.of_kind("Service")),
        )
    task_index = "VC_TASK_INDEX" if "env" in plugins and len(tasks) == 1 else None
    return Workload(
        "Volcano Job",
        roles,
        rank_variable="RANK" if is_pytorch else task_index,
        first_node=f"{roles[0].pods[0].host if roles else name}.{name}",
        names=names,
        always_trains=is_pytorch,
        has_unseen_variables=bool(plugins - {"svc", "env", "ssh", "pytorch"}),
        uses_mpi="mpi" in plugins,
    )
