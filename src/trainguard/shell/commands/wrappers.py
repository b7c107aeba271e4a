"""Commands that run another command: `env`, `nohup`, `conda run`, `ssh` and similar ones."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from trainguard.model.command import PythonEnvironment
from trainguard.model.holes import described
from trainguard.model.settings import Unknown
from trainguard.shell.commands import scripts
from trainguard.shell.commands.filters import countable
from trainguard.shell.commands.options import leading_options
from trainguard.shell.evaluate import programs, python_environment
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.simple_command import execute
from trainguard.shell.evaluate.state import UNSET
from trainguard.shell.syntax.text import Unsupported, cut, join, origin_of

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

# The options of each wrapper that take a value.
_VALUED = {
    "env": "-u --unset -C --chdir",
    "time": "-f -o --format --output",
    "timeout": "-k -s --kill-after --signal",
    "nice": "-n --adjustment",
    "ionice": "-c -n",
    "stdbuf": "-i -o -e",
    "numactl": "-N -m -C -i -p --cpunodebind --membind --physcpubind --interleave --preferred",
    "sudo": "-u -g",
    "conda": "-n --name -p --prefix --cwd",
    "uv": "-p --python --with --extra --group --project --directory --env-file --package --index"
    " --with-requirements --with-editable",
    "pixi": "-e --environment --manifest-path",
    "nsys": "-o -t -s -f -c -w -x -y -d --output --trace --sample --force-overwrite --capture-range"
    " --capture-range-end --cuda-memory-usage --delay --duration --stats",
    "ssh": "-b -c -D -E -e -F -I -i -J -L -l -m -O -o -p -Q -R -S -W -w",
    "ds_ssh": "-f",
    "pdsh": "-w -x -R -f -l -t -u -g",
}
_CONDA = ("conda", "mamba", "micromamba")
_CONDA_NAMES = ("-n", "--name", "-p", "--prefix")
_VALUED |= {"mamba": _VALUED["conda"], "micromamba": _VALUED["conda"], "clush": _VALUED["pdsh"]}


def _split(program: str, words: list[str]) -> tuple[dict[str, str], list[str]]:
    valued = _VALUED.get(program.rpartition("/")[2], "").split()
    options, rest = leading_options(words, valued=valued)
    return dict(options), rest


def env(shell: Shell, words: list[str]) -> Status:
    options, rest = leading_options(words[1:], valued=_VALUED["env"].split())
    with shell.subshell() as child:
        state = child.state
        for name, value in options:
            if name in ("-u", "--unset"):
                state.variables[value] = UNSET
            elif name in ("-C", "--chdir"):
                state.files = state.files._replace(cwd=state.files.resolve(value))
            elif name in ("-i", "--ignore-environment"):
                state.variables, state.gap = {}, None
        start = next((i for i, word in enumerate(rest) if "=" not in word), len(rest))
        for pair in rest[:start]:
            name = pair.partition("=")[0]
            state.export(name, cut(pair, len(name) + 1), origin_of(pair))
        command = rest[start:]
        child.status = execute(child, command) if command else programs.unknown_result(child, words)
    return shell.status


def prefix(shell: Shell, words: list[str]) -> Status:
    _, rest = _split(words[0], words[1:])
    if words[0].endswith(("timeout", "taskset")):
        rest = rest[1:]
    return env(shell, ["env", "--", *rest])


def manager(shell: Shell, words: list[str]) -> Status:
    """Follow a tool that manages environments, such as `conda activate` or `uv run`."""
    tool = words[0].rpartition("/")[2]
    if words[1:2] not in (["run"], ["profile"]):
        _change_environment(shell, tool, words[1:])
        programs.unknown_result(shell, words)
        return True
    options, rest = _split(words[0], words[2:])
    if rest and (rest[0].endswith(".py") or "-m" in options):
        rest = ["python", "-m", *rest] if "-m" in options else ["python", *rest]
    directory = options.get("--cwd") or options.get("--directory") or "."
    if "--env-file" in options:
        shell.state.gap = shell.state.gap or Unknown("--env-file may set environment variables")
    with shell.subshell() as child:
        if tool != "nsys":
            python_environment.select(child, _environment_of_run(child, tool, options))
        child.status = env(child, ["env", "-C", directory, "--", *rest])
    return shell.status


def switch_environment(shell: Shell, words: list[str]) -> Status:
    """Follow virtualenvwrapper's `workon`, and the function that leaves a virtual environment."""
    cause = f"whichever environment `{words[0]}` selects"
    python_environment.select(shell, python_environment.unseen(shell, cause))
    return True


def _change_environment(shell: Shell, tool: str, arguments: list[str]) -> None:
    action, *operands = [each for each in arguments if not each.startswith("-")] or [""]
    if tool in _CONDA and action == "activate":
        environment = python_environment.conda_named(shell, operands[0] if operands else "base")
    elif action in ("activate", "deactivate", "shell", "load", "sync", "install", "add") or (
        action in ("pip", "env") and operands[:1] in (["install"], ["activate"])
    ):
        cause = f"an environment that `{tool} {action}` changes"
        environment = python_environment.unseen(shell, cause)
    else:
        return
    python_environment.select(shell, environment)


def _environment_of_run(shell: Shell, tool: str, options: dict[str, str]) -> PythonEnvironment:
    if tool in _CONDA:
        name = next((options[each] for each in _CONDA_NAMES if each in options), None)
        return python_environment.conda_named(shell, name) if name else shell.state.python
    if tool == "uv" and "--active" in options:
        return shell.state.python
    changes = ("--with", "--isolated", "--no-project", "--python", "-p", "--extra", "--group")
    if tool == "uv" and not any(name.startswith(changes) for name in options):
        project = options.get("--project") or options.get("--directory") or "."
        folder = shell.state.scalar("UV_PROJECT_ENVIRONMENT") or ".venv"
        return python_environment.at_prefix(shell, os.path.join(project, folder))
    return python_environment.unseen(shell, f"an environment that `{tool} run` builds")


def remote(shell: Shell, words: list[str]) -> Status:
    """Follow ssh. The remote shell gets the words as one string, and no variables."""
    _, rest = _split(words[0], words[1:])
    if words[0].rpartition("/")[2] in ("ssh", "pbs_tmrsh"):
        _, rest = _split(words[0], rest[1:])
    session, launches = shell.session, shell.session.launches
    with shell.calling("ssh"), scripts.process(shell, "", []) as far:
        far.state.variables, far.output = {}, None
        far.state.gap = Unknown(f"the environment behind {words[0]} is not known")
        far.state.files = far.state.files._replace(
            cwd=described("the working directory on the other machine")
        )
        far.state.allow_unseen_files("the command runs on another machine")
        far.host = session.result("the name of the other machine", *words)
        far.state.elsewhere = True
        python_environment.select(far, python_environment.unseen(shell, "another machine's shell"))
        programs.forget_placement(far)
        scripts.run_text(far, join(rest, " ") if rest else shell.input.rest())
    session.placed_by_hand |= session.launches > launches
    return programs.unknown_result(shell, words)


def xargs(shell: Shell, words: list[str]) -> Status:
    """Without arguments, xargs joins its input into one line."""
    text = countable(shell, shell.input.rest())
    if len(words) > 1 or set(text) & set("'\"\\"):
        raise Unsupported
    shell.print(" ".join(text.split()), "\n")
    return True
