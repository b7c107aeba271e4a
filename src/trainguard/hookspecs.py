"""Every hook that a plugin may implement. These docstrings are the plugin manual.

A plugin is a module named by an entry point in the group `trainguard`. It is imported along with
the first framework in every process, so it should import only this module at its top and the rest
inside each hook. It may list in `BUILDS_ON` the names of the plugins that it cannot work without;
it is then switched off together with them.

Plugins are called by name from z to a, and the core last. pluggy's `tryfirst`, `trylast` and
`wrapper` work as usual. An exception in a hook costs only that plugin's answer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import pluggy

if TYPE_CHECKING:
    from trainguard.cost import Workload
    from trainguard.engine.rule import Rule
    from trainguard.model.command import Command
    from trainguard.model.files import Document, Files
    from trainguard.model.launch import Launch
    from trainguard.planning import SearchSpace
    from trainguard.reading.context import InputContext
    from trainguard.runtime.calls import Call

hookspec = pluggy.HookspecMarker("trainguard")
hookimpl = pluggy.HookimplMarker("trainguard")


class Framework(NamedTuple):
    """A distribution, and the first and last releases that the plugin was checked against."""

    package: str
    oldest: str
    newest: str


class Launcher(NamedTuple):
    """The names by which the shell reader recognises a launch, before any plugin has read it.

    It then looks for typos in that command, and finds it behind a wrapper that it does not know.
    """

    # A program with any subcommand, such as "accelerate launch".
    commands: tuple[str, ...] = ()
    # The start of each module name that `python -m` may run in its place.
    modules: tuple[str, ...] = ()
    # Flags that name a config file which a program only reads, and never changes.
    config_flags: tuple[str, ...] = ()


class Guard(NamedTuple):
    """A patch around one function or method of a framework, applied when its module is imported.

    `target` is "module:function" or "module:Class.method". A handler takes a `Call`; name it as
    "module:function" to put off its import until the target is called. `before` may change the
    arguments or answer in the target's place, `after` sees the result, and `failed` the exception.
    The guard attaches only if the installed `package` satisfies `versions`, and not if every one
    of its `rules` is switched off.
    """

    name: str
    target: str
    before: str | Callable[[Call], None] | None = None
    after: str | Callable[[Call], None] | None = None
    failed: str | Callable[[Call], None] | None = None
    package: str | None = None
    versions: str = ""
    rules: tuple[str, ...] = ()


class WorkerStart(NamedTuple):
    """What a launcher gives each worker, beyond `launch.env` and `launch.program`."""

    # Variables to set. The value None removes a variable.
    environment: Mapping[str, str | None] = {}
    # A flag that comes first among the arguments, with the local rank as its value.
    local_rank_flag: str | None = None


@hookspec
def trainguard_frameworks() -> Iterable[Framework]:
    """Return the frameworks that the plugin knows.

    On a release outside a framework's range, rules that ask for its version are not checked.
    """
    raise NotImplementedError


@hookspec
def trainguard_rules(launch: Launch | None) -> Iterable[Rule]:
    """Return the plugin's rules. They judge launch scripts and running jobs alike.

    To save the time of importing them, a plugin may leave out the rules that cannot apply to
    `launch`. If `launch` is None, it returns them all.
    """
    raise NotImplementedError


@hookspec
def trainguard_guards() -> Iterable[Guard]:
    """Return the plugin's guards. Each gathers facts, calls `enforce` and applies the answer."""
    raise NotImplementedError


@hookspec
def trainguard_launchers() -> Iterable[Launcher]:
    """Return the names of the launchers and training tools that the plugin reads."""
    raise NotImplementedError


@hookspec(firstresult=True)
def trainguard_read_input(document: Document, context: InputContext) -> bool | None:
    """Read a file that the user gave to `check`, such as a job spec or a recipe.

    If its content shows that it is of the plugin's kind, add its launches with `context.read_job`,
    `context.read_command` or `context.add_launch`, and return True. Otherwise return None. The core
    comes last: it tries `trainguard_read_config`, and then reads the file as a shell script.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def trainguard_read_config(document: Document, launch: Launch) -> bool | None:
    """Read a config file that was given on its own into `launch`.

    Return True if its content shows that it is of the plugin's kind, and otherwise None.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def trainguard_expand_command(command: Command, launch: Launch) -> Command | None:
    """Return the command that a training tool starts, such as the torchrun line of `trl sft`.

    Set `launch.tool`, and give each generated flag the `spelling` and origin of what the user
    wrote. Return None for any other command. The result is offered to this hook again.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def trainguard_read_launcher(command: Command, launch: Launch) -> bool | None:
    """Read a launcher's command line. This is called for every command of a script.

    If the command is the plugin's launcher, set `launcher`, `topology`, `env` and `program` on
    `launch`, add the launcher's section, and return True. Otherwise return None.
    """
    raise NotImplementedError


@hookspec
def trainguard_read_program(launch: Launch) -> None:
    """Add the sections that follow from the training program's arguments and environment."""
    raise NotImplementedError


@hookspec
def trainguard_resolve(launch: Launch) -> None:
    """Finish the sections that depend on other plugins' sections, which all exist by now."""
    raise NotImplementedError


@hookspec
def trainguard_workload(launch: Launch) -> Workload | None:
    """Describe what a finished launch trains and how it holds it, for estimates of memory.

    Leave out what the plugin does not know. An answer with a `state` or `build_state` comes first,
    and the others fill its gaps. Raise NotKnown if the plugin holds the state but cannot tell how.
    """
    raise NotImplementedError


@hookspec
def trainguard_layouts(launch: Launch, workload: Workload) -> SearchSpace | None:
    """Offer other layouts for `trainguard plan`, with the edits that select them.

    Offer only what keeps the precision and the mathematics. `workload` is what the launch trains
    now. It has more GPUs than the launch when the planner asks how many nodes would be enough.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def trainguard_model(launch: Launch, name: str, files: Files, download: bool) -> Workload | None:
    """Look up the model that a workload's `model_name` or the option `--model` names.

    Return a Workload with its `model`, or None for a name that is not the plugin's. Raise NotKnown
    if the model cannot be read. Use the network only if `download` is true, and only for metadata.
    """
    raise NotImplementedError


@hookspec
def trainguard_worker_start(launch: Launch) -> WorkerStart | None:
    """Say exactly how the plugin's launcher starts a worker, so that `rehearse` can do the same.

    Return None for another launcher. Raise NotKnown if a value that decides the run is unknown.
    Leave out the variables that give the rank and the world size.
    """
    raise NotImplementedError


@hookspec
def trainguard_stand_ins() -> Mapping[str, str]:
    """Name the patches that let the plugin's framework run in a rehearsal, with no GPU.

    Each key is a module of the framework. Its value, as "module:function", is called with that
    module as soon as it has been imported. See `trainguard.rehearsal.stand_ins`.
    """
    raise NotImplementedError
