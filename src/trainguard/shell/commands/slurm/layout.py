"""Computes the nodes, tasks and GPUs that a request to Slurm asks for."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from trainguard.model.command import UNKNOWN_NODE_COUNT, Placement
from trainguard.model.settings import NotKnown, Setting, Unknown, derive
from trainguard.shell.commands.options import byte_size
from trainguard.shell.commands.slurm.options import Options, count, gres_gpus


class Layout(NamedTuple):
    nodes: Setting[int]
    tasks: Setting[int]
    tasks_per_node: Setting[int]
    # None if the request names no GPUs.
    gpus_per_node: Setting[int] | None
    gpus_per_task: Setting[int] | None


def counted(options: Options, name: str) -> Setting[int] | None:
    setting = count(options[name]) if name in options else None
    return setting if setting and setting.raw != 0 else None


def _evenly(total: Setting[int], nodes: Setting[int]) -> int:
    share, left = divmod(total.value, nodes.value)
    if left:
        raise NotKnown(Unknown(f"{total} does not spread evenly over {nodes.value} nodes"))
    return share


def requested_nodes(options: Options) -> Setting[int] | None:
    tasks, per_node = counted(options, "ntasks"), counted(options, "ntasks-per-node")
    if "nodes" in options:
        return counted(options, "nodes") or UNKNOWN_NODE_COUNT
    if tasks and per_node:
        return derive("nodes", lambda: -(-tasks.value // per_node.value), tasks.origin)
    return Setting("nodes", 1, tasks.origin, given=False) if tasks and tasks.raw == 1 else None


def with_resources(placement: Placement, options: Options, layout: Layout) -> Placement:
    """Return the placement with the host memory and the GPU type that the options ask for."""
    memory = placement.memory_per_node
    cpus = counted(options, "cpus-per-task")
    factors: dict[str, list[object]] = {
        "mem": [1],
        "mem-per-gpu": [placement.gpus_per_node.raw],
        "mem-per-cpu": [cpus and cpus.raw, layout.tasks_per_node.raw],
    }
    for name in factors.keys() & options.keys():
        numbers = [byte_size(str(options[name].raw), unit=2**20), *factors[name]]
        known = [each for each in numbers if isinstance(each, int)]
        memory = math.prod(known) if known == numbers else None
    model = placement.gpu_model
    for name in ("gres", "gpus", "gpus-per-node", "gpus-per-task"):
        prefix = "(?:gres[/:])?gpu:" if name == "gres" else ""
        text = str(options[name].raw) if name in options else ""
        types = re.findall(rf"(?:^|,){prefix}([A-Za-z][\w.-]*)(?::[^,]*)?(?=,|$)", text)
        if len(types) == 1:
            model = options[name].holding(types[0])
    return placement._replace(memory_per_node=memory, gpu_model=model)


def lay_out(options: Options, nodes: Setting[int]) -> Layout:
    """One task runs on each node unless the options say otherwise."""
    asked, limit = counted(options, "ntasks"), counted(options, "ntasks-per-node")
    per_task, gpus = counted(options, "gpus-per-task"), counted(options, "gpus")
    if not asked and not limit and per_task and gpus:
        asked = derive("tasks", lambda: _evenly(gpus, per_task), gpus.origin)
    if asked and asked.known and (asked.value == 1 or (nodes.known and asked.value < nodes.value)):
        nodes = asked
    per_node = limit or Setting("tasks per node", 1, nodes.origin, given=False)
    if asked:
        even = derive("tasks per node", lambda: _evenly(asked, nodes), asked.origin)
        # With --ntasks, --ntasks-per-node is only an upper bound.
        per_node = limit if limit and limit.raw == even.raw else even
    elif not limit and options.keys() & {"ntasks-per-gpu", "ntasks-per-socket"}:
        per_node = per_node.holding(Unknown("the tasks per node depend on the node's hardware"))
    tasks = asked or derive("tasks", lambda: nodes.value * per_node.value, per_node.origin)
    on_node = counted(options, "gpus-per-node")
    if not on_node and "gres" in options:
        on_node = gres_gpus(options["gres"])
    if not on_node and per_task:
        on_node = derive("GPUs per node", lambda: per_task.value * per_node.value, per_task.origin)
    if not on_node and gpus:
        on_node = derive("GPUs per node", lambda: _evenly(gpus, nodes), gpus.origin)
    return Layout(nodes, tasks, per_node, on_node, per_task)
