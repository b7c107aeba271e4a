"""Reads further shell text: `source`, `eval`, `bash -c` and other scripts."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from trainguard.model.files import Document
from trainguard.model.holes import HOLE, has_hole, hole, shown
from trainguard.model.settings import NotKnown, Unknown
from trainguard.shell.commands.declarations import allow_any_variable
from trainguard.shell.evaluate import python_environment
from trainguard.shell.evaluate.branches import Status, landing
from trainguard.shell.evaluate.encoding import normalize
from trainguard.shell.evaluate.programs import may_write, unknown_result
from trainguard.shell.evaluate.session import place
from trainguard.shell.evaluate.state import UNSET
from trainguard.shell.syntax.parser import parse
from trainguard.shell.syntax.text import from_document, join, placed

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

# These set search paths, and nothing that a rule is about.
_ACTIVATION = (
    r"(?:^|/)(?:activate|deactivate|conda\.sh|mamba\.sh|modules\.sh|lmod\.sh|setup-env\.sh"
    r"|init/(?:ba)?sh|\.cargo/env|bin/env)$"
)
_TOOLCHAIN = (
    r"(?i)(?:\w+/)?(?:cuda|cudnn|gcc|python|anaconda|miniconda|miniforge|conda|mamba|cmake|git|ninja"
    r"|singularity|apptainer|slurm)[\w.-]*(?:/.*)?"
)
_NO_PYTHON = r"(?i)(?:\w+/)?(?:cuda|cudnn|nccl|gcc|cmake|git|ninja|slurm|\w*mpi)[\w.-]*(?:/.*)?"
_PROFILES = (".bashrc", ".bash_profile", ".profile", ".zshrc", "/etc/profile", "/etc/bashrc")


def run_text(shell: Shell, text: str) -> Status:
    shell.session.budget.spend(4 * len(text))
    body, error = parse(placed(text, shell.session.origin), shell.session.budget)
    status = shell.run(body)
    if error is None:
        return status
    shell.session.origin = error.origin
    allow_any_variable(shell, *shell.session.skip(f"the rest was not read as shell: {error}"))
    return None


def evaluate(shell: Shell, words: list[str]) -> Status:
    text = join(words[1:], " ")
    bare = text.strip()
    if HOLE.fullmatch(bare) and bare not in shell.session.choices:
        if not re.search("conda|mamba|pyenv", bare):
            allow_any_variable(shell, f"eval at {place(shell.session.origin)} may set any variable")
        return None
    with shell.calling("eval"):
        return run_text(shell, text)


def find_script(shell: Shell, path: str) -> Document | None:
    try:
        return shell.state.files.read(path)
    except NotKnown:
        return None


def source(shell: Shell, words: list[str]) -> Status:
    if len(words) < 2:
        return False
    path = words[1]
    if re.search(_ACTIVATION, path):
        python_environment.source_activation(shell, path, words[2:])
        return True
    if path.endswith(_PROFILES) and os.path.exists(shell.state.files.resolve(path)):
        # The caller's environment, which the script inherits, has been through it.
        return True
    document = find_script(shell, path)
    if document is None:
        reason = f"{shown(path)}, which {place(shell.session.origin)} sources, cannot be read here"
        if path.endswith(_PROFILES):
            shell.state.gap = shell.state.gap or Unknown(reason)
        else:
            allow_any_variable(shell, reason)
            cause = f"whichever environment {shown(path)} selects"
            python_environment.select(shell, python_environment.unseen(shell, cause))
            shell.state.allow_unseen_files(reason)
            shell.session.skip(f"{shown(path)} cannot be read here, and may set any variable")
        return True
    if shell.may_recurse_forever(path):
        return None
    shell.session.note_file_text(document)
    outer = shell.source, shell.state.arguments
    shell.source, shell.state.arguments = path, words[2:] or outer[1]
    try:
        with shell.calling(path), landing(shell, "return") as end:
            run_text(shell, from_document(normalize(shell.session, document, sourced=True)))
    finally:
        shell.source = outer[0]
        if words[2:]:
            shell.state.arguments = outer[1]
    return end.status(shell.status)


def module(shell: Shell, words: list[str]) -> Status:
    """A site's module may export anything, unless it is a compiler, an interpreter or the like."""
    names = [each for each in words[1:] if each not in ("load", "add") and each[:1] != "-"]
    if names and names[0] not in ("purge", "list", "unload", "rm", "use", "avail", "reset"):
        other = next((each for each in names if not re.fullmatch(_TOOLCHAIN, each)), None)
        if python := next((each for each in names if not re.fullmatch(_NO_PYTHON, each)), None):
            cause = f"whichever environment the module {shown(python)} provides"
            python_environment.select(shell, python_environment.unseen(shell, cause))
        if other and not shell.state.gap:
            shell.state.gap = Unknown(f"the module {shown(other)} may set environment variables")
    return True


@contextmanager
def process(shell: Shell, name: str, arguments: list[str]) -> Iterator[Shell]:
    """A new shell, which inherits only what is exported."""
    with shell.subshell() as child:
        child.state.variables = shell.state.exported()
        child.state.arguments, child.open_arguments = arguments, shell.passes_on(arguments)
        child.state.directories, child.hidden, child.loops = (), None, 0
        child.name = child.source = name or "bash"
        child.exports_all, child.exported_early = False, frozenset()
        yield child


def _withhold_unexported(shell: Shell, child: Shell) -> None:
    """Make the variables that are set but not exported empty in `bash -c '...'`."""
    if not shell.state.gap:
        for name in shell.state.variables.keys() - child.state.variables.keys():
            # A name that the script first looked for may come from the job's environment.
            if not shell.session.is_absent(hole(name)):
                child.state.variables[name] = UNSET


def is_script(shell: Shell, path: str) -> bool:
    if path.endswith((".sh", ".bash", ".slurm", ".sbatch")):
        return True
    if "/" not in path or path.endswith(".py") or "/bin/" in path or has_hole(path):
        return False
    document = find_script(shell, path)
    return bool(document and re.match(r"#!.{0,80}\b(?:ba)?sh\b", document.text))


def bash(shell: Shell, words: list[str]) -> Status:
    options, rest = "", words[1:]
    while rest and rest[0].startswith(("-", "+")):
        option, *rest = rest
        options += "" if option.startswith("--") else option
        rest = rest[1:] if option.endswith(("o", "O", "-rcfile")) else rest
    if "n" in options:
        return True
    if "c" in options and rest:
        name, arguments = rest[1] if rest[1:] else "", rest[2:]
        with shell.calling("bash -c"), process(shell, name, arguments) as child:
            _withhold_unexported(shell, child)
            run_text(child, rest[0])
    elif "s" in options or not rest:
        with shell.calling("bash"), process(shell, "", rest) as child:
            run_text(child, shell.input.rest())
    elif not (document := find_script(shell, rest[0])):
        shell.session.skip(f"the script {shown(rest[0])} cannot be read here")
        may_write(shell, rest)
        return unknown_result(shell, rest)
    elif shell.may_recurse_forever(rest[0]):
        return None
    else:
        with shell.calling(rest[0]), process(shell, rest[0], rest[1:]) as child:
            run_text(child, from_document(normalize(shell.session, document)))
    return shell.status
