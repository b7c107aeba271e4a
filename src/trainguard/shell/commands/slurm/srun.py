"""`srun`: where the tasks of a step run, and what each one sees."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainguard.model.command import UNKNOWN_NODE_COUNT, Placement, Scheduler
from trainguard.model.holes import HOLE, described, has_hole
from trainguard.model.settings import Setting, Unknown, derive
from trainguard.shell.commands.slurm import faults
from trainguard.shell.commands.slurm import job as slurm
from trainguard.shell.commands.slurm.layout import (
    Layout,
    counted,
    lay_out,
    requested_nodes,
    with_resources,
)
from trainguard.shell.commands.slurm.options import IMAGE_OPTIONS, Options, count, parse_options
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.tasks import run_tasks

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_GPU_OPTIONS = {"gres", "gpus", "gpus-per-node", "gpus-per-task"}


def srun(shell: Shell, words: list[str]) -> Status:
    options, command = parse_options(words[1:], "srun")
    hidden = None
    while command[1:] and HOLE.fullmatch(command[0]) and not command[1].endswith(".py"):
        # An unknown word before the command may hold any options.
        hidden = Unknown.within(command[0])
        more, command = parse_options(command[1:], "srun")
        options |= more
    if options.keys() & {"multi-prog", "het-group"} or ":" in command:
        hidden = Unknown("trainguard does not read the parts of a heterogeneous step")
    layout = _lay_out_step(shell, options)
    if hidden:
        layout = layout._replace(
            nodes=layout.nodes.holding(hidden),
            tasks=layout.tasks.holding(hidden),
            tasks_per_node=layout.tasks_per_node.holding(hidden),
        )
    placement = with_resources(_placement(shell, options, layout), options, layout)
    has_gpus = bool(layout.gpus_per_node) or "SLURM_JOB_GPUS" in shell.state.variables

    def prepare(task: Shell, last: bool) -> None:
        slurm.limit_exports(task, options.get("export"))
        _export_task(task, layout, last)
        if has_gpus:
            gpus = placement.gpus_per_node
            bound = placement.gpus_per_task
            on_node = bound if bound and not bound.known else layout.gpus_per_node or gpus
            slurm.export_gpus(task, on_node, bound or gpus)
        if "ntasks-per-node" in options:
            # Whether the task sees the step's value or the job's depends on the other options.
            task.state.export(
                "SLURM_NTASKS_PER_NODE", described("SLURM_NTASKS_PER_NODE"), given=False
            )
        if options.keys() & IMAGE_OPTIONS:
            from trainguard.shell.commands.containers import enter_pyxis

            enter_pyxis(task, options)
        elif "chdir" in options:
            from trainguard.shell.commands.paths import change_directory

            change_directory(task, str(options["chdir"].raw))

    return run_tasks(shell, command, placement, prepare)


def _inherited(shell: Shell, name: str, option: str) -> Setting[str] | None:
    """Return an option that srun reads from a variable. It is named after what set it."""
    variable = shell.state.variables.get(name)
    if not variable or "x" not in variable.flags or not variable.value:
        return None
    spelt = name if variable.given else f"#SBATCH --{option}"
    return Setting(spelt, str(variable.value), variable.origin)


def _allocated(shell: Shell) -> Setting[int]:
    nodes = shell.placement.allocated_nodes
    inherited = _inherited(shell, "SLURM_JOB_NUM_NODES", "nodes")
    return (
        count(inherited) if inherited and not nodes.known and not shell.placement.batch else nodes
    )


def _lay_out_step(shell: Shell, given: Options) -> Layout:
    """Lay out a step. The job's variables supply the options that the step does not give."""
    options: Options = {}
    for name in ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus-per-task"):
        if setting := _inherited(shell, slurm.OPTION_VARIABLES[name], name):
            options[name] = setting
    allocated = _allocated(shell)
    nodes = requested_nodes(given) or allocated
    if shell.placement.batch and "nodes" not in given and allocated.known:
        nodes = allocated
    if "nodelist" in given and "nodes" not in given:
        listed = str(given["nodelist"].raw)
        is_one = listed in shell.session.single_words or not (
            has_hole(listed) or set(listed) & set(",[/")
        )
        nodes = Setting("nodes", 1, given=False) if is_one else UNKNOWN_NODE_COUNT
    # srun lowers the nodes to the number of tasks, even one that it inherits.
    nodes = lay_out(options | given, nodes).nodes
    per_node = given.get("ntasks-per-node") or options.get("ntasks-per-node")
    if per_node and "ntasks" in options and "ntasks" not in given:
        if _agrees(options | given, nodes):
            del options["ntasks"]
        elif given.keys() & {"nodes", "ntasks-per-node"}:
            # Slurm's releases differ in which of the two they drop.
            reason = f"{per_node} in this step contradicts the job's {options['ntasks'].raw} tasks"
            options["ntasks"] = per_node.holding(Unknown(reason, "give srun --ntasks too"))
    if given.keys() & _GPU_OPTIONS:
        options.pop("gpus-per-task", None)
    return lay_out(options | given, nodes)


def _agrees(options: Options, nodes: Setting[int]) -> bool:
    """Return whether SLURM_NTASKS only repeats what the tasks per node already say."""
    tasks, per_node = counted(options, "ntasks"), counted(options, "ntasks-per-node")
    if not (tasks and per_node and tasks.known and per_node.known and nodes.known):
        return not (tasks and tasks.known)
    return tasks.value == per_node.value * nodes.value


def _placement(shell: Shell, options: Options, layout: Layout) -> Placement:
    job, nodes, allocated = shell.placement, layout.nodes, _allocated(shell)
    gpus = job.gpus_per_node
    if job.batch and "nodes" in options:
        faults.check_step(shell.session, nodes, allocated, "nodes")
    if job.batch and layout.gpus_per_node and options.keys() & {"gres", "gpus-per-node"}:
        faults.check_step(shell.session, layout.gpus_per_node, gpus, "GPUs")
    if (layout.gpus_per_node and options.keys() & (_GPU_OPTIONS - {"gpus-per-task"})) or (
        layout.gpus_per_node and not job.batch and not gpus.known
    ):
        gpus = layout.gpus_per_node
    if not job.batch and not allocated.known:
        allocated = nodes
    if shell.background and nodes.raw != allocated.raw:
        # Other steps may run beside this one on the other nodes.
        shell.session.placed_by_hand = True
        return job.anywhere()._replace(gpus_per_node=gpus, tasks_per_node=layout.tasks_per_node)
    bound = _bound_gpus(shell, options, layout)
    return job._replace(
        spawner="srun",
        scheduler=Scheduler(),
        allocated_nodes=allocated,
        nodes=nodes,
        tasks_per_node=layout.tasks_per_node,
        gpus_per_node=gpus,
        gpus_per_task=bound,
    )


def _bound_gpus(shell: Shell, options: Options, layout: Layout) -> Setting[int] | None:
    """Return how many GPUs each task sees, or None if it sees all that its node has."""
    other = "SLURM_GPUS_PER_NODE" if "gpus-per-task" in options else "SLURM_GPUS_PER_TASK"
    if options.keys() & _GPU_OPTIONS and shell.state.scalar(other):
        return Setting("GPUs", Unknown("the job and its step ask for GPUs in different ways"))
    bound = layout.gpus_per_task
    binding = (
        str(options["gpu-bind"].raw)
        if "gpu-bind" in options
        else shell.state.scalar("SLURM_GPU_BIND")
    )
    if binding:
        kind, _, number = binding.removeprefix("verbose,").partition(":")
        bound = Setting("--gpu-bind", Unknown(f"--gpu-bind={binding} depends on the node"))
        if kind == "single":
            bound = bound.holding(1)
        elif kind == "per_task":
            bound = count(bound.holding(number))
        elif kind == "none":
            bound = layout.gpus_per_task and layout.gpus_per_node
    return bound


def _export_task(task: Shell, layout: Layout, last: bool) -> None:
    counts = {
        "SLURM_PROCID": layout.tasks,
        "SLURM_NODEID": layout.nodes,
        "SLURM_LOCALID": layout.tasks_per_node,
    }
    for name, total in counts.items():
        slurm.export_count(task, rank_among(total, last), name)
    if task.placement.spawner is None:
        task.state.export("SLURM_NODEID", described("SLURM_NODEID"), given=False)
    slurm.export_count(task, layout.tasks, "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS")
    slurm.export_count(task, layout.nodes, "SLURM_NNODES", "SLURM_STEP_NUM_NODES")
    task.state.export("SLURMD_NODENAME", task.host, given=False)
    if "SLURM_JOB_ID" not in task.state.variables:
        task.state.export("SLURM_JOB_ID", described("SLURM_JOB_ID"), given=False)
        slurm.export_count(task, task.placement.allocated_nodes, "SLURM_JOB_NUM_NODES")


def rank_among(total: Setting[int], last: bool) -> Setting[int]:
    return derive("rank", lambda: total.value - 1 if last else 0)
