"""A batch script for OpenPBS, PBS Professional or Torque. It runs once, on the first node."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainguard.api import (
    FIRST_HOST,
    Document,
    InputContext,
    Job,
    NodeCommand,
    Origin,
    Placement,
    Scheduler,
    Setting,
    Unknown,
    described,
    error,
    warning,
)
from trainguard_jobs import diagnostics
from trainguard_jobs.readers.launching import Group, add_launches
from trainguard_jobs.readers.spec import Count
from trainguard_jobs.sections import JobFacts

_NODE_FILE = described("PBS_NODEFILE")
_MOST_SLOTS_LISTED = 10_000
_SCHEDULER = Scheduler(
    node_rank="$OMPI_COMM_WORLD_RANK",
    first_node='$(head -n 1 "$PBS_NODEFILE")',
    on_each_node="mpirun -npernode 1 {}",
    hostfile=_NODE_FILE,
    variable_advice="set {} in the script",
)
_UNKNOWN_IN_EVERY_JOB = ("PBS_JOBID", "PBS_JOBNAME", "PBS_QUEUE", "PBS_O_HOST", "PBS_ARRAY_INDEX")


class _Request(NamedTuple):
    """A request for chunks of one size. PBS may put several chunks on one host."""

    setting: Setting[str]
    chunks: int
    gpus: int | None
    tasks: int
    memory: int | None


def read(document: Document, context: InputContext) -> bool:
    directives = list(_directives(document))
    if not any(is_read for *_, is_read in directives):
        return False
    resources = _resources(directives, context)
    options = {flag: value for flag, value, _, is_read in directives if is_read}
    request = _request(resources, context)
    env = {name: described(name) for name in _UNKNOWN_IN_EVERY_JOB}
    env |= {"PBS_NODEFILE": _NODE_FILE, "PBS_O_WORKDIR": os.getcwd(), "PBS_NODENUM": "0"}
    for pair in filter(None, options.get("-v", "").split(",")):
        name, equals, value = pair.partition("=")
        env[name] = value if equals else context.env.get(name, described(f"the value of {name}"))

    def job_on(hosts: int | None) -> Job:
        return _job(document, context, request, hosts, env)._replace(inherits_env="-V" in options)

    hosts = _certain_hosts(request, resources.get("place"), context)
    if hosts is None and request:
        # A script that tells its launcher of one node per chunk shows what the site does.
        launches = context.read_job(job_on(request.chunks), add=False)
        if any(each.topology.nodes.raw == request.chunks for each in launches):
            hosts = request.chunks
    job = job_on(hosts)
    # Only Torque, which has no `select`, sets the counts.
    torque_only = "|PBS_(NUM_NODES|NUM_PPN|NP|NNODES)" if "select" in resources else ""
    foreign = rf"(SLURM|OMPI_COMM_WORLD)_\w+|PMI_RANK{torque_only}"
    facts = JobFacts("a PBS batch script", foreign, job.hosts)
    add_launches(context, [Group(job, facts)])
    return True


def _directives(document: Document) -> Iterator[tuple[str, str, Origin, bool]]:
    """Yield each option of a `#PBS` line, with its value, line, and whether qsub reads it."""
    is_read = True
    for number, line in enumerate(document.text.removeprefix("\ufeff").split("\n"), 1):
        if found := re.match(r"[ \t]*#PBS[ \t]([^#]*)", line[:4096]):
            for flag, value in re.findall(r"(?<!\S)(-[A-Za-z])[ \t]*([^\s-]\S*)?", found[1]):
                yield flag, re.sub("[\"']", "", value), document.at(number), is_read
        elif line.strip() and not line.lstrip().startswith(("#", ":")):
            if "<<" in line:
                return  # what follows may be another script, which this one writes
            is_read = False


def _resources(
    directives: list[tuple[str, str, Origin, bool]], context: InputContext
) -> dict[str, Setting[str]]:
    resources: dict[str, Setting[str]] = {}
    for flag, value, origin, is_read in directives:
        for pair in value.split(",") if flag == "-l" else ():
            name, _, text = pair.partition("=")
            if is_read:
                resources[name] = Setting(f"#PBS -l {name}", text, origin)
            elif name in ("select", "nodes") and not resources.keys() & {"select", "nodes"}:
                message = f"#PBS -l {pair} comes after the first command, so qsub ignores it."
                finding = warning(message, "Move it above the first command.", origin)
                context.report(diagnostics.DIRECTIVE_IGNORED, finding)
    return resources


def _request(resources: dict[str, Setting[str]], context: InputContext) -> _Request | None:
    setting = resources.get("select") or resources.get("nodes")
    if setting is None:
        return None
    if "$" in setting.value:
        message = f"qsub does not expand variables in {setting}, so it refuses the job."
        fix = "Write the number, or give -l on qsub's command line."
        context.report(diagnostics.SPEC_REFUSED, error(message, fix, setting))
        return None
    sizes, chunks = set(), 0
    for part in setting.value.split("+"):
        first = part.partition(":")[0]
        values = dict(re.findall(r"(\w+)=([^:]*)", part))
        gpus = values.get("ngpus") or values.get("gpus") or "0"
        tasks = values.get("mpiprocs") or values.get("ppn") or "1"
        count = "1" if "=" in first else first
        if not all(re.fullmatch("[0-9]{1,5}", each) for each in (count, gpus, tasks)):
            return None
        chunks += int(count)
        sizes.add((int(gpus) or None, int(tasks), _bytes(values.get("mem", ""))))
    return _Request(setting, chunks, *sizes.pop()) if len(sizes) == 1 and chunks else None


def _bytes(size: str) -> int | None:
    found = re.fullmatch("([0-9]{1,15})([kmgt]?)b?", size.lower())
    return int(found[1]) * 1024 ** " kmgt".index(found[2] or " ") or None if found else None


def _certain_hosts(
    request: _Request | None, place: Setting[str] | None, context: InputContext
) -> int | None:
    if context.nodes.known:
        return context.nodes.value
    if request is None:
        return None
    arrangement = place.value.split(":") if place else []
    if request.chunks == 1 or "pack" in arrangement:
        return 1
    gpus = context.gpus_per_node
    fills_host = gpus.known and request.gpus and 2 * request.gpus > gpus.value
    return request.chunks if "scatter" in arrangement or fills_host else None


def _job(
    script: Document,
    context: InputContext,
    request: _Request | None,
    hosts: int | None,
    env: dict[str, str],
) -> Job:
    reason = "PBS may put several chunks on one host" if request else "the node count is not known"
    nodes: Setting[int] = Setting("nodes", Unknown(reason, "--nodes"))
    if context.nodes.known:
        nodes = context.nodes
    gpus, memory, slots = context.gpus_per_node, None, []
    names = [FIRST_HOST]
    if request and hosts:
        name, written, origin = request.setting.name, str(request.setting), request.setting.origin
        nodes = nodes if nodes.known else Count(name, hosts, origin, written)
        packed = request.chunks if hosts == 1 and not context.nodes.known else 1
        gpus = Count(name, request.gpus * packed, origin, written) if request.gpus else gpus
        memory = request.memory and request.memory * packed
        if hosts * max(request.tasks, 1) * packed <= _MOST_SLOTS_LISTED:
            names += [described(f"the name of node {index}") for index in range(1, hosts)]
            slots = [host for host in names for _ in range(request.tasks * packed)]
        if name.endswith("nodes"):
            counts = {"NUM_NODES": hosts, "NUM_PPN": request.tasks, "NP": hosts * request.tasks}
            env = env | {f"PBS_{key}": str(count) for key, count in counts.items()}
    placement = Placement(
        batch=True,
        allocated_nodes=nodes,
        nodes=Setting("nodes", 1, nodes.origin, given=False),
        gpus_per_node=gpus,
        memory_per_node=memory,
        scheduler=_SCHEDULER,
    )
    node_file = Document("".join(f"{host}\n" for host in slots), Origin())
    settings = {name: Setting(name, value, given=False) for name, value in env.items()}
    files = {_NODE_FILE: node_file} if slots else {}
    return Job(
        NodeCommand(script, settings), placement, shares_files=True, files=files, hosts=names
    )
