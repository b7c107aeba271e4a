"""Builtins that control the script's flow and options."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainguard.model.holes import has_hole
from trainguard.shell.evaluate import arithmetic
from trainguard.shell.evaluate.branches import Jump, Status
from trainguard.shell.evaluate.simple_command import execute
from trainguard.shell.syntax.text import Unsupported, integer

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell


def succeed(shell: Shell, words: list[str]) -> Status:
    if words[0] in ("wait", "sleep"):
        shell.session.running.clear()
    return True


def fail(shell: Shell, words: list[str]) -> Status:
    return False


def jump(shell: Shell, words: list[str]) -> Status:
    kind = str(words[0])
    try:
        number = integer(words[1]) if words[1:] else None
    except Unsupported:
        raise Jump(kind, None) from None
    if kind in ("break", "continue"):
        if not shell.loops:
            return True
        raise Jump(kind, levels=max(1, min(number or 1, shell.loops)))
    if kind == "return" and not shell.session.calls:
        return False
    raise Jump(kind, shell.status if number is None else number % 256 == 0)


def shift(shell: Shell, words: list[str]) -> Status:
    count = integer(words[1]) if words[1:] else 1
    if count < 0 or (count > len(shell.state.arguments) and not shell.open_arguments):
        return False
    shell.shifted += count
    shell.state.arguments = shell.state.arguments[count:]
    return True


def set_options(shell: Shell, words: list[str]) -> Status:
    """`set -e` and `set -u` are ignored, since it is rarely known whether a command fails."""
    rest = words[1:]
    while rest and rest[0][:1] in ("-", "+") and rest[0] != "--":
        option, *rest = rest
        name = rest.pop(0) if option.endswith("o") and rest else ""
        if "a" in option or name == "allexport":
            shell.exports_all = option[0] == "-"
    if rest:
        shell.state.arguments = rest[1:] if rest[0] == "--" else rest
        shell.open_arguments = False
    return True


def let(shell: Shell, words: list[str]) -> Status:
    value = "0"
    for expression in words[1:]:
        value = arithmetic.calculate(shell, expression)
    return None if has_hole(value) else value != "0"


def command(shell: Shell, words: list[str]) -> Status:
    if words[1:] == ["-v", "nvidia-smi"] and shell.placement.gpus_per_node.known:
        shell.print("/usr/bin/nvidia-smi\n")
        return True
    if words[1:] and words[1].startswith("-"):
        raise Unsupported
    return execute(shell, words[1:])


def replace_shell(shell: Shell, words: list[str]) -> Status:
    if len(words) == 1:
        return True
    raise Jump("exit", execute(shell, words[3:] if words[1] == "-a" else words[1:]))
