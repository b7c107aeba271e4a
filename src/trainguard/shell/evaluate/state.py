"""What a shell knows at one point of a script, and what is left of it after an unknown branch."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from trainguard.model.command import PythonEnvironment
from trainguard.model.files import Document, Files
from trainguard.model.settings import NOWHERE, Origin, Setting, Settings, Unknown
from trainguard.shell.syntax.text import cut, join

Array: TypeAlias = "dict[int | str, str]"
# Makes the hole that stands for a named thing, given the texts that it may be.
MakeHole: TypeAlias = Callable[[str, Sequence[str]], str]


class Variable:
    """A shell variable, which is never changed. A value of None means certainly unset.

    `flags` are those of `declare`: x, i, A, n, l and u. `given` is false for the scheduler's.
    """

    __slots__ = ("flags", "given", "origin", "setting", "value")

    def __init__(
        self,
        value: str | Array | None,
        flags: str = "",
        origin: Origin = NOWHERE,
        given: bool = True,
    ) -> None:
        self.value = value
        self.flags = flags
        self.origin = origin
        self.given = given
        self.setting: Setting[str] | None = None


UNSET = Variable(None)


class State:
    """Only `variables` changes in place. The other containers are replaced, so copies share them.

    `gap` says why the environment may hold more. With `any_variable_may_be_set`, the script may
    also have variables that were not seen.
    """

    def __init__(self, variables: dict[str, Variable], files: Files) -> None:
        self.variables = variables
        self.files = files
        self.arguments: Sequence[str] = ()
        self.directories: tuple[str, ...] = ()
        self.gap: Unknown | None = None
        self.any_variable_may_be_set = False
        # The variables that are certainly unset unless the script sets them, even with a gap.
        self.never_preset: frozenset[str] = frozenset()
        # The active Python environment, and what PATH held when it was selected.
        self.python = PythonEnvironment()
        self.search_path = self.scalar("PATH") or ""
        self.conda_root = ""
        # Whether paths refer to a container or to another machine.
        self.elsewhere = False

    def copy(self) -> State:
        other = State.__new__(State)
        vars(other).update(vars(self), variables=self.variables.copy())
        return other

    def scalar(self, name: str) -> str | None:
        value = self.variables.get(name, UNSET).value
        return value.get(0) if isinstance(value, dict) else value

    def export(self, name: str, value: str, origin: Origin = NOWHERE, given: bool = True) -> None:
        self.variables[name] = Variable(value, "x", origin, given)

    def exported(self) -> dict[str, Variable]:
        return {
            name: variable
            for name, variable in self.variables.items()
            if "x" in variable.flags and isinstance(variable.value, str)
        }

    def environment(self) -> Settings:
        absent = frozenset() if self.any_variable_may_be_set else self.never_preset
        env = Settings(gap=self.gap, absent=absent)
        for name, each in self.exported().items():
            if each.setting is None:
                each.setting = Setting(name, str(each.value), each.origin, given=each.given)
            env.entries[name] = each.setting
        return env

    def write(self, path: str, content: Document | Unknown) -> None:
        written = {**self.files.written, self.files.resolve(path): content}
        self.files = self.files._replace(written=written)

    def allow_unseen_files(self, reason: str) -> None:
        """From here on, a file that is absent may exist for the job."""
        if not self.files.doubt:
            self.files = self.files._replace(doubt=Unknown(reason))

    def merge(self, other: State, make_hole: MakeHole) -> None:
        """Keep only what is true in both states."""
        mine, theirs = self.variables, other.variables
        changed = [name for name, each in mine.items() if theirs.get(name) is not each]
        for name in changed + [name for name in theirs if name not in mine]:
            mine[name] = _merge_variables(name, mine.get(name), theirs.get(name), make_hole)
        if self.arguments != other.arguments:
            self.arguments = _merge_lists(
                "the arguments", self.arguments, other.arguments, make_hole
            )
        if self.files is not other.files:
            self.files = _merge_files(self.files, other.files, make_hole)
        self.gap = self.gap or other.gap
        self.any_variable_may_be_set |= other.any_variable_may_be_set
        if self.python.prefix != other.python.prefix or other.python.unknown:
            reason = "the job's Python environment depends on a condition that is not known"
            unknown = self.python.unknown or other.python.unknown or Unknown(reason)
            self.python = PythonEnvironment(None, unknown, self.python.origin)


def merge_texts(name: str, one: str, other: str, make_hole: MakeHole) -> str:
    """Keep the words that both start and end with, so that one optional flag hides no others."""
    if one == other:
        return one
    ones, others = (re.findall(r"\s+|\S+", each) for each in (one, other))
    head, tail = (sum(map(len, each)) for each in _shared_ends(ones, others))
    middles = [cut(each, head, len(each) - tail) for each in (one, other)]
    # `A` against `A --flag`: the blank belongs to the hole's surroundings.
    before = " " if head and any(each[:1].isspace() for each in middles) else ""
    after = " " if tail and any(each[-1:].isspace() for each in middles) else ""
    return join(
        [cut(one, 0, head), before, make_hole(name, middles), after, cut(one, len(one) - tail)]
    )


def _shared_ends(one: Sequence[str], other: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    most = min(len(one), len(other))
    head = next((i for i in range(most) if one[i] != other[i]), most)
    tail = next((i for i in range(most - head) if one[-1 - i] != other[-1 - i]), most - head)
    return one[:head], one[len(one) - tail :]


def _merge_lists(
    name: str, one: Sequence[str], other: Sequence[str], make_hole: MakeHole
) -> list[str]:
    head, tail = _shared_ends(one, other)
    middles = [join(each[len(head) : len(each) - len(tail)], " ") for each in (one, other)]
    return [*head, make_hole(name, middles), *tail]


def _merge_variables(
    name: str, one: Variable | None, other: Variable | None, make_hole: MakeHole
) -> Variable:
    some = one or other or UNSET
    one, other = one or UNSET, other or UNSET
    flags = "".join(sorted({*one.flags, *other.flags}))
    first, second = one.value, other.value
    value: str | Array | None
    if first == second and ("x" in one.flags) == ("x" in other.flags):
        value = first
    elif "A" in flags:
        left, right = as_array(first), as_array(second)
        value = {
            key: merge_texts(name, left.get(key, ""), right.get(key, ""), make_hole)
            for key in {**left, **right}
        }
    elif isinstance(first, dict) or isinstance(second, dict):
        lists = (list(as_array(each).values()) for each in (first, second))
        value = dict(enumerate(_merge_lists(name, next(lists), next(lists), make_hole)))
    elif first is None or second is None or first == second:
        value = make_hole(name, [first or "", second or ""])
    else:
        value = merge_texts(name, first, second, make_hole)
    return Variable(value, flags, some.origin, some.given)


def as_array(value: str | Array | None) -> Array:
    if isinstance(value, dict):
        return value
    return {} if value is None else {0: value}


def _merge_files(one: Files, other: Files, make_hole: MakeHole) -> Files:
    written: Mapping[str, Document | Unknown] = one.written
    if written is not other.written:
        written = {
            path: content
            if one.written.get(path) == other.written.get(path)
            else Unknown(f"the text of {path} depends on a condition that is not known")
            for path, content in {**one.written, **other.written}.items()
        }
    cwd = one.cwd if one.cwd == other.cwd else make_hole("PWD", ())
    return Files(cwd, written, one.doubt or other.doubt, one.tree, one.folders | other.folders)
