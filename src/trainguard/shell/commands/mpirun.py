"""`mpirun` and `mpiexec`, of Open MPI and of the MPICH family."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainguard.model.command import UNKNOWN_NODE_COUNT
from trainguard.model.findings import error
from trainguard.model.holes import HOLE
from trainguard.model.settings import Setting, Unknown
from trainguard.shell import diagnostics
from trainguard.shell.commands.options import names
from trainguard.shell.commands.slurm.job import export_count
from trainguard.shell.commands.slurm.layout import counted, lay_out, requested_nodes
from trainguard.shell.commands.slurm.options import Options
from trainguard.shell.commands.slurm.srun import rank_among
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.streams import read_file
from trainguard.shell.evaluate.tasks import run_tasks
from trainguard.shell.syntax.text import origin_of

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_MEANINGS = {
    **dict.fromkeys(("n", "np", "c"), "ntasks"),
    **dict.fromkeys(("N", "npernode", "ppn", "perhost"), "ntasks-per-node"),
    **dict.fromkeys(("H", "host", "hosts"), "hosts"),
    **dict.fromkeys(("hostfile", "machinefile", "f"), "hostfile"),
}
_TWO_VALUES = ("mca", "gmca", "prtemca", "pmixmca", "genv", "env")
_ONE_VALUE = names(
    "x map-by bind-to rank-by wdir wd prefix output-filename output rankfile rf cpu-bind d "
    "depth envlist genvlist iface launcher bootstrap timeout npersocket cpus-per-proc path tune"
)


def mpirun(shell: Shell, words: list[str]) -> Status:
    options, exports, command = _parse(words)
    hostfile = shell.placement.scheduler.hostfile
    if hostfile and "hosts" not in options:
        origin = shell.placement.allocated_nodes.origin
        options.setdefault("hostfile", Setting("the job's node file", hostfile, origin))
    hosts = _listed_hosts(shell, options)
    written = hosts and all(slots for _, slots in hosts) and len({slots for _, slots in hosts}) == 1
    if hosts and written and not options.keys() & {"ntasks", "ntasks-per-node", "mapped"}:
        # With no count, there is a rank for each slot.
        listed = options.get("hosts") or options["hostfile"]
        total = sum(int(slots) for _, slots in hosts)
        options["ntasks"] = Setting(f"the slots of {listed.name}", str(total), listed.origin)
    nodes = _nodes(shell, options, hosts)
    if _exceeds_job(shell, options, nodes):
        nodes = shell.placement.allocated_nodes
        del options["ntasks"]
    layout = lay_out(options, nodes)
    if not options.keys() & {"ntasks", "ntasks-per-node"} or "hidden" in options:
        unknown = Unknown("how many ranks mpirun starts depends on the slots of its hosts")
        layout = layout._replace(
            tasks=layout.tasks.holding(unknown),
            tasks_per_node=layout.tasks_per_node.holding(unknown),
        )
    job = shell.placement
    allocated = job.allocated_nodes if job.allocated_nodes.known else layout.nodes
    placement = job._replace(
        spawner="mpirun",
        scheduler=job.scheduler._replace(
            node_rank="$OMPI_COMM_WORLD_RANK",
            on_each_node="mpirun -npernode 1 {}",
            one_task_per_node="Give mpirun -npernode 1",
            task_rank_variable="OMPI_COMM_WORLD_RANK",
            task_count_variable="OMPI_COMM_WORLD_SIZE",
            assigns_gpus=False,
            shares_address=True,
            starts_all_nodes=False,
        ),
        allocated_nodes=allocated,
        nodes=layout.nodes,
        tasks_per_node=layout.tasks_per_node,
        gpus_per_task=None,
    )

    def prepare(task: Shell, last: bool) -> None:
        for name, value in exports.items():
            task.state.export(name, value, origin_of(value))
        ranks = rank_among(layout.tasks, last)
        export_count(task, ranks, "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
        local = rank_among(layout.tasks_per_node, last)
        export_count(task, local, "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
        export_count(task, layout.tasks, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
        export_count(task, layout.tasks_per_node, "OMPI_COMM_WORLD_LOCAL_SIZE")
        for name in ("SLURM_NODEID", "SLURM_PROCID", "PBS_NODENUM") if job.batch and last else ():
            # Ranks may inherit these from the daemon that the scheduler starts on their node.
            if name in task.state.variables:
                export_count(task, Setting("node", Unknown("")), name)

    return run_tasks(shell, command, placement, prepare)


def _exceeds_job(shell: Shell, options: Options, nodes: Setting[int]) -> bool:
    """Report a count of tasks that needs more nodes than the batch job has."""
    allocated, limit = shell.placement.allocated_nodes, options.get("ntasks-per-node")
    # MPICH's -ppn starts again at the first host, but Open MPI's options are a hard limit.
    if not limit or limit.name.endswith(("ppn", "perhost")) or not shell.placement.batch:
        return False
    if "ntasks" not in options or not (nodes.known and allocated.known):
        return False
    if nodes.value <= allocated.value:
        return False
    message = (
        f"{options['ntasks']} with {limit.raw} per node needs {nodes.value} nodes, but {allocated} "
        f"gives the job only {allocated.value}. mpirun fails."
    )
    fix = "Lower the count. If it comes from a node file, count only the distinct lines."
    shell.session.report(diagnostics.MPIRUN_EXCEEDS_JOB, error(message, fix, options["ntasks"]))
    return True


def _parse(words: list[str]) -> tuple[Options, dict[str, str], list[str]]:
    options: Options = {}
    exports: dict[str, str] = {}
    position = 1
    while position < len(words) - 1:
        word = words[position]
        if HOLE.fullmatch(word) and not words[position + 1].endswith(".py"):
            options["hidden"] = Setting("mpirun", word)
        elif not word.startswith("-"):
            break
        name, equals, value = word.lstrip("-").partition("=")
        size = 2 if name in _TWO_VALUES else int(name in _MEANINGS or name in _ONE_VALUE)
        values = [value] if equals else words[position + 1 : position + 1 + size]
        if name in ("genv", "env") and "=" in values[0]:
            values = values[:1]
        position += 1 if equals else 1 + len(values)
        spelt, origin = f"mpirun {word.partition('=')[0]}", origin_of(word)
        if name in _MEANINGS:
            options[_MEANINGS[name]] = Setting(spelt, values[0], origin)
        elif name == "pernode":
            options["ntasks-per-node"] = Setting(spelt, "1", origin)
        elif name == "map-by" and (found := re.match(r"ppr:([^:]+):node", values[0])):
            options["ntasks-per-node"] = Setting(spelt, found[1], origin)
        elif name in ("map-by", "npersocket", "rankfile", "rf", "cpus-per-proc"):
            options["mapped"] = Setting(spelt, values[0], origin)
        elif name in ("x", "genv", "env") and "=" in (pair := "=".join(values)):
            exports[pair.partition("=")[0]] = pair.partition("=")[2]
    return options, exports, words[position:]


def _listed_hosts(shell: Shell, options: Options) -> list[tuple[str, str]] | None:
    """Each entry's host, and its slots or "". None if there is no list that can be read."""
    if "hosts" in options:
        text = str(options["hosts"].raw).replace(",", "\n")
    elif "hostfile" in options and options["hostfile"].raw == shell.placement.scheduler.hostfile:
        return [(host, "1") for host in scheduler_hosts(shell)] or None
    elif "hostfile" in options:
        text = read_file(shell, str(options["hostfile"].raw))
    else:
        return None
    entry = r"(?m)^[ \t]*([^\s:#]+)(?::|[ \t]+slots=)?([0-9]{0,6})"
    countable = all(found[0] in shell.session.single_words for found in HOLE.finditer(text))
    return re.findall(entry, text) if countable else None


def scheduler_hosts(shell: Shell) -> list[str]:
    """Return the host of each slot in the scheduler's node file, or nothing if it is not known."""
    path = shell.placement.scheduler.hostfile
    hosts = read_file(shell, path).split() if path else []
    return hosts if shell.session.single_words.issuperset(hosts) else []


def _nodes(shell: Shell, options: Options, entries: list[tuple[str, str]] | None) -> Setting[int]:
    if implied := requested_nodes(options):
        return implied
    tasks, allocated = counted(options, "ntasks"), shell.placement.allocated_nodes
    listed = options.get("hosts") or options.get("hostfile")
    if listed is None:
        if tasks and tasks.known and allocated.known and allocated.value > 1:
            # Open MPI fills each node's slots before it moves on to the next.
            full = shell.state.scalar("SLURM_NTASKS") == str(tasks.value)
            return allocated if full or not shell.placement.batch else UNKNOWN_NODE_COUNT
        return allocated
    if entries is None:
        return UNKNOWN_NODE_COUNT if tasks else allocated
    slots = sum(int(each or 1) for _, each in entries)
    if not entries or (tasks and tasks.raw != slots and len(entries) > 1):
        return UNKNOWN_NODE_COUNT
    return Setting("hosts", len({host for host, _ in entries}), listed.origin, given=False)
