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


class Placement(NamedTuple):
    """Where copies of a command run."""

    # "srun" or "mpirun" if one of them starts the copies.
    spawner: str | None = None
    # Whether the script is a Slurm batch script, which runs once, on the first node.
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


class Command(NamedTuple):
    """`env` holds the exported variables as the first task sees them."""

    words: tuple[Word, ...]
    env: Settings
    files: Files
    placement: Placement = Placement()
    # The statements that led to it, from the inside out, such as `eval $CMD` or a function call.
    callers: tuple[Origin, ...] = ()
    # The words of the commands that were just put in the background, and so run at the same time.
    alongside: tuple[tuple[Word, ...], ...] = ()

    @property
    def origin(self) -> Origin:
        return self.words[0].origin if self.words else NOWHERE

    def skip(self, count: int) -> Command:
        """The command that starts `count` words later."""
        return self._replace(words=self.words[count:])
