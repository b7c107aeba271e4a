"""`pbsdsh`, which starts a command once for each line of a PBS job's node file."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainguard.model.holes import described
from trainguard.model.settings import Setting, Unknown
from trainguard.shell.commands.mpirun import scheduler_hosts
from trainguard.shell.commands.options import leading_options
from trainguard.shell.commands.slurm.job import export_count
from trainguard.shell.commands.slurm.srun import rank_among
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.tasks import run_tasks

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell


def pbsdsh(shell: Shell, words: list[str]) -> Status:
    pairs, command = leading_options(words[1:], valued=("-c", "-n", "-h"))
    options, job, slots = {name for name, _ in pairs}, shell.placement, scheduler_hosts(shell)
    nodes = job.allocated_nodes
    if not slots or not nodes.known or options & {"-c", "-n", "-h", "-s"}:
        shell.session.placed_by_hand = True
        placement = job.anywhere()
    else:
        # Torque's -u starts one task on each host.
        count = 1 if "-u" in options else len(slots) // nodes.value
        placement = job._replace(
            spawner="pbsdsh",
            nodes=nodes,
            tasks_per_node=Setting("mpiprocs", count, nodes.origin),
            scheduler=job.scheduler._replace(
                node_rank="$PBS_NODENUM",
                on_each_node="pbsdsh -- {}",
                one_task_per_node="Ask for one task on each node, with mpiprocs=1",
            ),
        )

    def prepare(task: Shell, last: bool) -> None:
        # A task gets the job's own variables, but not those that the script has exported.
        state = task.state
        state.variables = {k: v for k, v in state.variables.items() if k.startswith("PBS_")}
        state.gap = state.gap or Unknown("the environment of pbsdsh's tasks is not known")
        state.any_variable_may_be_set = True
        state.files = state.files._replace(cwd=described("the directory of pbsdsh's tasks"))
        export_count(task, rank_among(placement.nodes, last), "PBS_NODENUM")

    return run_tasks(shell, command, placement, prepare)
