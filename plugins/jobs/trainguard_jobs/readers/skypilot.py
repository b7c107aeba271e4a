"""A SkyPilot task, as of SkyPilot 0.14: `run` is a bash script that runs on every node."""

from __future__ import annotations

import math
import os
import re

from trainguard.api import (
    Document,
    Files,
    InputContext,
    Job,
    NodeCommand,
    NotKnown,
    Placement,
    Scheduler,
    Setting,
    Unknown,
    described,
    error,
    hole,
    nearest_name,
)
from trainguard_jobs import diagnostics
from trainguard_jobs.readers.launching import (
    NEVER_PRESET,
    RANK_VARIABLES,
    Group,
    add_launches,
    add_unread_launch,
)
from trainguard_jobs.readers.spec import Count, Entry, NotYaml, read_documents
from trainguard_jobs.readers.workload import end_indexes, variables
from trainguard_jobs.sections import JobFacts

_TASK_KEYS = (
    *("name", "workdir", "event_callback", "num_nodes", "job", "resources", "file_mounts"),
    *("service", "pool", "setup", "run", "envs", "secrets", "managed_secrets", "inputs", "outputs"),
    *("file_mounts_mapping", "config", "volumes", "volume_mounts", "api_server_access"),
)
_RESOURCE_KEYS = ("accelerators", "accelerator_args", "gpus", "cpus", "memory", "instance_type")
_OTHER_TOOLS_KEYS = {"nodes": "num_nodes", "nnodes": "num_nodes", "env": "envs", "env_vars": "envs"}
_TELLING_KEYS = ("resources", "num_nodes", "setup", "envs", "workdir", "file_mounts")
# SkyPilot's names without a size are the smaller models.
_MODELS = {"a100": "A100-40GB", "v100": "V100-16GB"}
_STARTUP_FILE = r"(?m)(>|tee ).*(bashrc|[/._]profile|/etc/environment|activate\.d)|env config vars"
_MOST_HOSTS_LISTED = 4096
_SCHEDULER = Scheduler(
    node_rank="$SKYPILOT_NODE_RANK",
    first_node='$(echo "$SKYPILOT_NODE_IPS" | head -n 1)',
    on_each_node="{}",
    task_rank_variable="SKYPILOT_NODE_RANK",
    task_count_variable="SKYPILOT_NUM_NODES",
    starts_all_nodes=True,
    jobs_may_join=False,
    variable_advice="set {} under envs",
)


def read(document: Document, context: InputContext) -> bool:
    try:
        roots = read_documents(document)
    except NotYaml:
        if re.search(r"(?m)^(resources|num_nodes):", document.text):
            raise
        return False
    tasks = [each for each in roots if isinstance(each["run"].value, str)]
    tasks = [each for each in tasks if any(each[key] for key in _TELLING_KEYS)]
    for task in tasks:
        _check_keys(task, context)
        _read_task(task, context)
    return bool(tasks)


def _check_keys(task: Entry, context: InputContext) -> None:
    """A key that is unlike all known ones may belong to another release of SkyPilot."""
    for entries, known in (
        (task.children, _TASK_KEYS),
        (task["resources"].children, _RESOURCE_KEYS),
    ):
        for entry in entries:
            if entry.key in known or isinstance(entry.path[-1], int):
                continue
            meant = nearest_name(entry.key, known, cutoff=0.85)
            if known is _TASK_KEYS and entry.key in _RESOURCE_KEYS:
                fix = "Move it under resources."
            elif known is _RESOURCE_KEYS and entry.key == "num_nodes":
                fix = "Move it to the top level."
            elif meant := meant or _OTHER_TOOLS_KEYS.get(entry.key):
                fix = f"Write {meant} in its place."
            else:
                continue
            message = f"SkyPilot has no key {entry.key} in this place, so it refuses the task."
            context.report(diagnostics.SPEC_REFUSED, error(message, fix, entry.origin))


def _read_task(task: Entry, context: InputContext) -> None:
    # `sky launch --num-nodes` overrides the file, and so does trainguard's --nodes.
    nodes = context.nodes if context.nodes.known else task["num_nodes"].count()
    if nodes.raw == 0:
        nodes = nodes.holding(Unknown("num_nodes is 0"))
    gpus, model = _accelerators(task["resources"], context)
    placement = Placement(
        spawner=None if nodes.raw == 1 else "SkyPilot",
        allocated_nodes=nodes,
        nodes=nodes,
        gpus_per_node=gpus,
        gpu_model=model,
        scheduler=_SCHEDULER,
    )
    listed = nodes.known and nodes.value <= _MOST_HOSTS_LISTED
    hosts = [described(f"the address of node {i}") for i in range(nodes.value if listed else 0)]
    shared = {
        "SKYPILOT_NUM_NODES": nodes.raw if nodes.known else described("the number of nodes"),
        "SKYPILOT_NUM_GPUS_PER_NODE": gpus.raw if gpus.known else described("the number of GPUs"),
        "SKYPILOT_NODE_IPS": "\n".join(hosts) or described("the list of nodes"),
    }
    env = {
        each.key: Setting(each.key, each.text if each else hole(each.key), each.origin)
        for each in task["envs"].children
    }
    env |= variables({each.key: hole(each.key) for each in task["secrets"].children}, task.origin)
    samples = []
    for rank in end_indexes(nodes):
        own = variables({**shared, "SKYPILOT_NODE_RANK": rank}, nodes.origin)
        samples.append((f"node {rank}", NodeCommand(task["run"].document, env | own)))
    job = Job(
        samples[0][1],
        placement,
        samples[-1][1] if len(samples) > 1 else None,
        directory=os.path.expanduser(task["workdir"].text.replace("\0", "")) or None,
        files=_mounted_files(task["file_mounts"]),
        hosts=hosts,
        never_preset=NEVER_PRESET,
        # `setup` may put variables in a file that the node's shell reads when it starts.
        has_unseen_env=bool(re.search(_STARTUP_FILE, task["setup"].text)),
    )
    facts = JobFacts("the SkyPilot task", RANK_VARIABLES, hosts)
    if not add_launches(context, [Group(job, facts, samples)]) and gpus.origin.file:
        reason = Unknown("no launch was found in the task's run script")
        add_unread_launch(context, "SkyPilot task", placement, reason)


def _accelerators(
    resources: Entry, context: InputContext
) -> tuple[Setting[int], Setting[str] | None]:
    """Return the count and the model, each only if all alternatives agree on it."""

    def request_in(entry: Entry) -> Entry:
        return entry["accelerators"] or entry["gpus"]

    alternatives = [*resources["any_of"].children, *resources["ordered"].children] or [resources]
    requests = [request_in(each) or request_in(resources) for each in alternatives]
    if not all(requests):
        return context.gpus_per_node, None
    texts = []
    for request in requests:
        if isinstance(request.value, dict):
            texts += [f"{each.key}:{each.text}" if each else each.key for each in request.children]
        else:
            texts += [each.text for each in request.children or [request]]
    found = [
        re.fullmatch(r"(?!tpu)([A-Za-z][\w-]*)(?::(\d{1,4}(?:\.\d{1,9})?))?", text)
        for text in texts
    ]
    counts = {math.ceil(float(each[2] or 1)) if each else 0 for each in found}
    names = {each[1] if each else "" for each in found}
    first = requests[0]
    if len(counts) != 1 or 0 in counts:
        unknown = Unknown("the accelerators do not have one GPU count", "--gpus-per-node")
        stated = context.gpus_per_node
        return stated if stated.known else Setting(first.key, unknown, first.origin), None
    count = Count(first.key, counts.pop(), first.origin, f"{first.key}: {' or '.join(texts)}")
    name = names.pop()
    return count, None if names else Setting(
        first.key, _MODELS.get(name.lower(), name), first.origin
    )


def _mounted_files(mounts: Entry) -> dict[str, Document]:
    """Return the small local files that SkyPilot copies to the nodes."""
    files = {}
    for mount in mounts.children:
        if mount.text.endswith((".json", ".yaml", ".yml", ".sh")):
            try:
                document = Files(os.getcwd()).read(mount.text)
            except NotKnown:
                continue
            if document:
                files[re.sub("^~", hole("HOME"), mount.key)] = document
    return files
