"""Looks variables up and assigns them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from trainguard.model.holes import RANDOM_VALUE, described, has_hole, hole
from trainguard.shell.evaluate import arithmetic
from trainguard.shell.evaluate.state import UNSET, Array, Variable, as_array
from trainguard.shell.limits import check_items
from trainguard.shell.syntax.text import Unsupported, join

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_CHANGING = frozenset(
    {"RANDOM", "SRANDOM", "SECONDS", "EPOCHSECONDS", "BASHPID", "PIPESTATUS", "!"}
)


class Binding(NamedTuple):
    """An assignment, expanded. A list holds an array's items, each with its key if it has one."""

    name: str
    value: str | list[tuple[str | None, str]]
    subscript: str | None = None
    append: bool = False


def split_name(reference: str) -> tuple[str, str | None]:
    name, bracket, index = reference.partition("[")
    return name, index[:-1] if bracket else None


def _target(shell: Shell, name: str) -> tuple[str, Variable | None]:
    variable = shell.state.variables.get(name)
    if variable and "n" in variable.flags and isinstance(variable.value, str):
        return variable.value, shell.state.variables.get(variable.value)
    return name, variable


def lookup(shell: Shell, name: str) -> str | Array | None:
    """The value, which is a hole if nothing has set it, and None if it is certainly unset."""
    name, variable = _target(shell, name)
    if variable:
        return variable.value
    session, arguments = shell.session, shell.state.arguments
    if name == "0":
        return shell.name
    if name.isdecimal() and len(name) < 9:
        if int(name) <= len(arguments):
            return arguments[int(name) - 1]
        return session.absent(str(int(name) + shell.shifted)) if shell.open_arguments else None
    if name in ("@", "*", "#"):
        shell.forwarding |= name != "#"
        if shell.open_arguments and not session.presume() and not arguments:
            return (
                session.result("the number of arguments")
                if name == "#"
                else session.one_of("the arguments", ())
            )
        if name != "#":
            return dict(enumerate(arguments))
        uncounted = any(each in session.choices for each in arguments)
        return session.derived("count", *arguments) if uncounted else str(len(arguments))
    if name == "?":
        return "0" if shell.status else session.result("an exit status", session.origin)
    if name == "BASH_SOURCE":
        return shell.source
    if name == "BASH_VERSION":
        return described("the version of bash") + "-release"
    if name == "PWD":
        return shell.state.files.cwd
    if name == "HOSTNAME":
        return shell.host
    if name in ("$", "-"):
        return session.result(
            RANDOM_VALUE if name == "$" else "the set of shell options", shell.host
        )
    if name in _CHANGING:
        label = RANDOM_VALUE if name.endswith(("RANDOM", "PID")) else f"the value of {name}"
        return session.result(label, shell.host, session.budget.steps)
    return hole(name) if shell.state.any_variable_may_be_set else session.absent(name)


def key_of(shell: Shell, name: str, array: Array, index: str) -> int | str:
    if "A" in (_target(shell, name)[1] or UNSET).flags:
        if has_hole(index):
            raise Unsupported
        return str(index)
    position = arithmetic.number(shell, index)
    return position + int(max(array, default=-1)) + 1 if position < 0 else position


def element(shell: Shell, name: str, index: str | None = None) -> str | None:
    value = lookup(shell, name)
    if index is None:
        return value.get(0) if isinstance(value, dict) else value
    array = as_array(value)
    try:
        key = key_of(shell, name, array, index)
        # An unknown item may be any number of words, so those after it have no known position.
        if isinstance(key, int) and any(
            i != key and int(i) < key and is_open(shell, v) for i, v in array.items()
        ):
            raise Unsupported
    except Unsupported:
        return shell.session.derived("item", index, *array.values())
    return array.get(key)


def is_open(shell: Shell, item: str) -> bool:
    """Whether an item of a list may stand for several, or for none."""
    return has_hole(item) and item not in shell.session.single_words


def assign(shell: Shell, name: str, value: str, index: str | None = None) -> None:
    bind(shell, Binding(name, value, index))


def bind(shell: Shell, binding: Binding) -> None:
    name, old = _target(shell, binding.name)
    flags = (old or UNSET).flags
    if "x" not in flags and (shell.exports_all or (not old and name in shell.exported_early)):
        flags += "x"
    # Appending to a variable that nothing has set is a common way to start it.
    current = (
        old.value if old else lookup(shell, name) if shell.state.any_variable_may_be_set else None
    )
    value: str | Array
    if isinstance(binding.value, list):
        value = _array(shell, name, as_array(current) if binding.append else {}, binding.value)
    elif binding.subscript is None and not isinstance(current, dict):
        value = _scalar(shell, flags, current if binding.append else None, binding.value)
    else:
        value = as_array(current).copy()
        try:
            key = key_of(shell, name, value, binding.subscript or "0")
        except Unsupported:
            unknown = shell.session.derived("items", binding.subscript or "", *value.values())
            value = dict.fromkeys(value or [0], unknown)
        else:
            in_order = key in value or "A" in flags or int(key) > int(max(value, default=-1))
            value[key] = _scalar(
                shell, flags, value.get(key) if binding.append else None, binding.value
            )
            value = value if in_order else dict(sorted(value.items()))
    shell.state.variables[name] = Variable(value, flags, shell.session.origin)


def _scalar(shell: Shell, flags: str, before: str | None, value: str) -> str:
    if "i" in flags:
        return arithmetic.calculate(shell, f"{before or 0}+({value or 0})")
    if ("l" in flags or "u" in flags) and not has_hole(value):
        value = value.lower() if "l" in flags else value.upper()
    return join([before, value]) if before else value


def _array(shell: Shell, name: str, before: Array, items: list[tuple[str | None, str]]) -> Array:
    array = before.copy()
    last = next(reversed(array), -1)
    key: int | str = last if isinstance(last, int) else -1
    for index, item in items:
        try:
            if index is not None:
                key = key_of(shell, name, array, index)
            elif isinstance(key, int) and "A" not in (_target(shell, name)[1] or UNSET).flags:
                key += 1
            else:
                raise Unsupported
        except Unsupported:
            return {0: shell.session.derived("items", index or "", item)}
        array[key] = item
    check_items(len(array))
    return array
