"""Works out which of the host's variables and files a command in a container sees."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from trainguard.model.holes import HOLE, described
from trainguard.model.settings import Setting, Unknown
from trainguard.shell.commands.options import byte_size, leading_options, names
from trainguard.shell.commands.slurm.options import Options
from trainguard.shell.evaluate import python_environment
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.simple_command import execute
from trainguard.shell.syntax.text import Unsupported, origin_of

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_APPTAINER_VALUED = names(
    "-B --bind --env --env-file -H --home --pwd --cwd -W --workdir -o --overlay --mount -S "
    "--scratch --no-mount --network --security --app --hostname --dns"
)
_DOCKER_SWITCHES = names(
    "-i -t -d -P --rm --interactive --tty --detach --privileged --init --read-only"
)
_ENROOT_VALUED = names("-e --env -m --mount -c --conf --rc --image --volume --workdir")


def enter_container(shell: Shell, mounts: Iterable[str], directory: str | None) -> None:
    """Without a `directory`, the command starts wherever the image says."""
    state = shell.state
    state.allow_unseen_files("the command runs in a container, which has files of its own")
    state.gap = state.gap or Unknown("the container's image may set environment variables")
    state.elsewhere = True
    python_environment.select(shell, python_environment.unseen(shell, "a container"))
    for mount in mounts:
        host, _, inside = mount.partition(":")
        inside = inside.partition(":")[0].rstrip("/")
        if directory and inside and (directory + "/").startswith(inside + "/"):
            directory = host + directory[len(inside) :]
            break
    cwd = (
        state.files.resolve(directory)
        if directory
        else described("the working directory in the container")
    )
    state.variables.pop("PWD", None)
    state.files = state.files._replace(cwd=cwd)


def _run(shell: Shell, command: list[str]) -> Status:
    # An image's entry point may hand the command to a shell, which takes assignments before it.
    return execute(shell, ["env", "--", *command])


def enter_pyxis(shell: Shell, options: Options) -> None:
    def text(name: str) -> str:
        return str(options[name].raw) if name in options else ""

    enter_container(shell, text("container-mounts").split(","), text("container-workdir") or None)


def _values(options: list[tuple[str, str]], *wanted: str) -> list[str]:
    return [value for name, value in options if name in wanted]


def _export(shell: Shell, pairs: Iterable[str]) -> None:
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if equals:
            shell.state.export(name, value, origin_of(pair))


def _after_image(
    words: list[str], **grammar: frozenset[str]
) -> tuple[list[tuple[str, str]], list[str]]:
    """The options, and the command after the image. Unknown words before it may be more options."""
    options, rest = leading_options(words, **grammar)
    while rest[1:] and HOLE.fullmatch(rest[0]) and rest[1].startswith("-"):
        more, rest = leading_options(rest[1:], **grammar)
        options += more
    return options, rest[1:]


def apptainer(shell: Shell, words: list[str]) -> Status:
    _, rest = leading_options(words[1:], valued=())
    if not rest or rest[0] not in ("exec", "run"):
        raise Unsupported
    options, command = _after_image(rest[1:], valued=_APPTAINER_VALUED)
    with shell.subshell() as inner:
        exported = inner.state.exported()
        if _values(options, "-e", "--cleanenv", "-C", "--containall"):
            inner.state.variables = {}
        for name, variable in exported.items():
            if name.startswith(("APPTAINERENV_", "SINGULARITYENV_")):
                inner.state.variables[name.partition("_")[2]] = variable
        _export(inner, _values(options, "--env"))
        mounts = ",".join(_values(options, "-B", "--bind")).split(",")
        enter_container(
            inner, mounts, [shell.state.files.cwd, *_values(options, "--pwd", "--cwd")][-1]
        )
        inner.status = _run(inner, command)
    return shell.status


def docker(shell: Shell, words: list[str]) -> Status:
    if words[1:2] not in (["run"], ["exec"]):
        raise Unsupported
    options, command = _after_image(words[2:], switches=_DOCKER_SWITCHES)
    with shell.subshell() as inner:
        passed = _values(options, "-e", "--env")
        inner.state.variables = {k: v for k, v in shell.state.exported().items() if k in passed}
        inner.state.any_variable_may_be_set |= bool(_values(options, "--env-file"))
        _export(inner, passed)
        if _values(options, "--gpus") not in ([], ["all"]):
            gpus: Setting[int] = Setting("GPUs per node", Unknown("docker --gpus chooses the GPUs"))
            inner.placement = inner.placement._replace(gpus_per_node=gpus)
        for size in _values(options, "-m", "--memory"):
            inner.placement = inner.placement._replace(memory_per_node=byte_size(size, unit=1))
        directory = [None, *_values(options, "-w", "--workdir")][-1]
        enter_container(inner, _values(options, "-v", "--volume"), directory)
        inner.status = _run(inner, _values(options, "--entrypoint")[-1:] + command)
    return shell.status


def enroot(shell: Shell, words: list[str]) -> Status:
    """Follow Enroot, and Shifter, which names its image in an option and keeps the directory."""
    is_shifter = words[0].endswith("shifter")
    if is_shifter:
        options, command = leading_options(words[1:], valued=_ENROOT_VALUED)
    elif words[1:2] == ["start"]:
        options, command = _after_image(words[2:], valued=_ENROOT_VALUED)
    else:
        raise Unsupported
    with shell.subshell() as inner:
        _export(inner, _values(options, "-e", "--env"))
        enter_container(inner, (), shell.state.files.cwd if is_shifter else None)
        inner.status = _run(inner, command)
    return shell.status
