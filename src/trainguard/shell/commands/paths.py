"""Commands about directories and file names."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from trainguard.model.holes import HOLE, has_hole
from trainguard.model.settings import NotKnown
from trainguard.shell.commands.options import short_options
from trainguard.shell.evaluate import programs, variables
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.streams import write_file
from trainguard.shell.limits import check_length
from trainguard.shell.syntax.text import Unsupported

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell


def _absolute(shell: Shell, path: str) -> str:
    # `..` cannot be taken from a hole, which may be several directories.
    if ".." in path and has_hole(os.path.join(shell.state.files.cwd, path)):
        return shell.session.derived("directory", path, shell.state.files.cwd)
    return shell.state.files.resolve(path)


def change_directory(shell: Shell, path: str) -> None:
    state, target = shell.state, _absolute(shell, path)
    check_length(len(target))
    variables.assign(shell, "OLDPWD", state.files.cwd)
    state.variables.pop("PWD", None)
    state.files = state.files._replace(cwd=target)
    if not has_hole(target) and not os.path.isdir(target):
        state.allow_unseen_files(f"the directory {target} is not here either")


def cd(shell: Shell, words: list[str]) -> Status:
    _, operands = short_options(words, "LPe")
    if words[0] == "pushd":
        shell.state.directories += (shell.state.files.cwd,)
    if operands and operands[0] != "-":
        change_directory(shell, operands[0])
    else:
        change_directory(shell, variables.element(shell, "OLDPWD" if operands else "HOME") or "")
    return True


def popd(shell: Shell, words: list[str]) -> Status:
    stack = shell.state.directories
    if stack:
        change_directory(shell, stack[-1])
        shell.state.directories = stack[:-1]
    return bool(stack)


def pwd(shell: Shell, words: list[str]) -> Status:
    shell.print(shell.state.files.cwd, "\n")
    return True


def _split(words: list[str]) -> tuple[str, str, list[str]]:
    _, operands = short_options(words, "")
    if not operands:
        raise Unsupported
    folder, name = os.path.split(operands[0].rstrip("/") or operands[0])
    return folder, name, operands


def dirname(shell: Shell, words: list[str]) -> Status:
    folder, name, operands = _split(words)
    unknown = HOLE.match(name)
    shell.print(shell.session.derived("dirname", *operands) if unknown else folder or ".", "\n")
    return True


def basename(shell: Shell, words: list[str]) -> Status:
    folder, name, operands = _split(words)
    if has_hole(name):
        name = shell.session.derived("basename", *operands)
    elif operands[1:]:
        name = name.removesuffix(operands[1]) or name
    shell.print(name or folder, "\n")
    return True


def realpath(shell: Shell, words: list[str]) -> Status:
    options, operands = short_options(words, "fems")
    if len(operands) != 1 or (words[0] == "readlink" and not options):
        raise Unsupported
    path = _absolute(shell, operands[0])
    literal = has_hole(path) or "s" in options or "\0" in path or len(path) > 4096
    shell.print(path if literal else os.path.realpath(path), "\n")
    return True


def copy(shell: Shell, words: list[str]) -> Status:
    """`cp`, `mv` and `ln`: the target holds what the source does."""
    options = "".join(word for word in words[1:] if word.startswith("-"))
    paths = [word for word in words[1:] if not word.startswith("-")]
    files = shell.state.files
    try:
        document = files.read(paths[0]) if len(paths) == 2 else None
    except NotKnown:
        document = None
    if document is None or set(options) & set("nitus"):
        programs.may_write(shell, words)
        return True
    source, target = paths
    if target.endswith("/") or os.path.isdir(files.resolve(target)):
        target = os.path.join(target, os.path.basename(source))
    elif "." not in os.path.basename(target):
        shell.state.allow_unseen_files(f"{target} may be a directory that {words[0]} puts it in")
    shell.state.write(target, document)
    return True


def remove(shell: Shell, words: list[str]) -> Status:
    """Treat a removed file as empty, so that a later `>>` starts from nothing."""
    for path in words[1:]:
        files = shell.state.files
        if files.resolve(path) in files.written or os.path.isfile(files.locate(path)):
            write_file(shell, path, "")
    return True


def mkdir(shell: Shell, words: list[str]) -> Status:
    files = shell.state.files
    shell.session.budget.spend(len(files.folders))
    made = map(files.resolve, short_options(words, "pv", "m", anywhere=True)[1])
    shell.state.files = files._replace(folders=files.folders.union(made))
    return True


def touch(shell: Shell, words: list[str]) -> Status:
    shell.state.allow_unseen_files("touch may make it")
    return True
