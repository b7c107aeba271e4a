"""A command that a script runs, after the shell and the scheduler have done their part."""

from __future__ import annotations

from typing import NamedTuple

from trainguard.model.files import Files
from trainguard.model.settings import NOWHERE, Origin, Setting, Settings, Unknown

UNKNOWN_GPU_COUNT: Setting[int] = Setting(
    "GPUs per node", Unknown("the number of GPUs per node is not known", "--gpus-per-node")
)
UNKNOWN_NODE_COUNT: Setting[int] = Setting(
    "nodes", Unknown("the number of nodes is not known", "--nodes")
)


class Word(NamedTuple):
    """One argument. `text` may hold holes; `varies` is true if it differs between tasks."""

    text: str
    origin: Origin = NOWHERE
    varies: bool = False
    # For a flag that a tool generates: the variable or key that the user wrote in its place.
    spelling: str | None = None

    @property
    def flag_name(self) -> str:
        """The text before any equals sign."""
        return self.text.partition("=")[0]

    def setting(self, name: str) -> Setting[str]:
        return Setting(name, self.text, self.origin, varies=self.varies)


class Scheduler(NamedTuple):
    """How the nodes of a job are started and numbered. The defaults describe Slurm and srun."""

    # A shell expression for the index of the node that expands it.
    node_rank: str = "$SLURM_NODEID"
    # A shell expression or a name for the first node.
    first_node: str = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
    # The command that starts `{}` once on each node.
    on_each_node: str = "srun {}"
    # The advice for a job that starts too many tasks on a node, without its full stop.
    one_task_per_node: str = "Give srun --ntasks-per-node=1"
    # The variables that hold a task's index and the number of tasks.
    task_rank_variable: str = "SLURM_PROCID"
    task_count_variable: str = "SLURM_STEP_NUM_TASKS"
    # Whether each task may be shown other GPUs than its neighbours on the node.
    assigns_gpus: bool = True
    # Whether tasks can learn the first node's address without MASTER_ADDR, as they can from MPI.
    shares_address: bool = False
    # Whether the scheduler itself runs the command on every node, as Kubernetes does.
    starts_all_nodes: bool = False
    # Whether a job of one node may be meant to join jobs that are submitted separately.
    jobs_may_join: bool = True
    # The path of the file that names a host for each slot. mpirun uses it by default.
    hostfile: str | None = None
    # How to give the job the variable `{}`, if it does not get those of the shell that submits it.
    variable_advice: str | None = None


class Placement(NamedTuple):
    """Where the copies of a command run."""

    # What starts several copies, such as "srun" or "Kubernetes". Only messages use the name.
    spawner: str | None = None
    # Whether the script is a batch script, which runs once, on the first node.
    batch: bool = False
    allocated_nodes: Setting[int] = UNKNOWN_NODE_COUNT
    # The nodes that run this command. Unknown for a plain script, which its user may start on each.
    nodes: Setting[int] = UNKNOWN_NODE_COUNT
    tasks_per_node: Setting[int] = Setting("tasks per node", 1, given=False)
    # What the job has on each node, before CUDA_VISIBLE_DEVICES.
    gpus_per_node: Setting[int] = UNKNOWN_GPU_COUNT
    # Set only if the scheduler binds GPUs to tasks.
    gpus_per_task: Setting[int] | None = None
    # Whether other commands of the script may start processes on the job's nodes.
    accompanied: bool = False
    # The job's limit on each node's host memory, in bytes.
    memory_per_node: int | None = None
    # The GPU type that the job asks for, as the user wrote it.
    gpu_model: Setting[str] | None = None
    # "nvidia" or "amd", if the GPU model is known.
    gpu_vendor: str | None = None
    scheduler: Scheduler = Scheduler()

    def anywhere(self) -> Placement:
        """Return the placement of a command that runs on such nodes, but on an unknown number."""
        return Placement(
            gpus_per_node=self.gpus_per_node,
            memory_per_node=self.memory_per_node,
            gpu_model=self.gpu_model,
            scheduler=self.scheduler,
        )


class PythonEnvironment(NamedTuple):
    """The installed packages that a command uses. By default they are the checker's own."""

    # The absolute path of another environment that exists on this machine.
    prefix: str | None = None
    # Why the environment cannot be inspected, as with a container.
    unknown: Unknown | None = None
    # The line that selects the environment.
    origin: Origin = NOWHERE


class Command(NamedTuple):
    """One command. `env` holds the exported variables as the first task sees them."""

    words: tuple[Word, ...]
    env: Settings
    files: Files
    placement: Placement = Placement()
    # The statements that led to it, from the inside out, such as `eval $CMD` or a function call.
    callers: tuple[Origin, ...] = ()
    # The numbers of the commands that were just put in the background, and so run at the same time.
    alongside: tuple[int, ...] = ()
    # Identifies the command within its script.
    number: int = 0
    # The holes of the variables that the script has used so far, and that nothing has set.
    unset_variables: frozenset[str] = frozenset()
    python: PythonEnvironment = PythonEnvironment()
    # What the script read from other files. It may hold secrets, so it must not be printed.
    file_texts: tuple[str, ...] = ()

    @property
    def origin(self) -> Origin:
        return self.words[0].origin if self.words else NOWHERE

    def skip(self, count: int) -> Command:
        """The command that starts `count` words later."""
        return self._replace(words=self.words[count:])
