"""`export`, `declare`, `local`, `readonly` and `unset`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainguard.model.holes import has_hole
from trainguard.model.settings import Unknown
from trainguard.shell.evaluate import variables
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.session import place
from trainguard.shell.evaluate.state import UNSET, Variable
from trainguard.shell.syntax.text import cut

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell


def declare(shell: Shell, words: list[str], bindings: Sequence[variables.Binding] = ()) -> Status:
    added = "".join(word[1:] for word in words[1:] if word.startswith("-"))
    removed = "".join(word[1:] for word in words[1:] if word.startswith("+"))
    if set(added) & set("fFp"):
        return None
    if words[0] == "export":
        added, removed = ("", "x") if "n" in added else ("x", "")
    names, bindings = [], list(bindings)
    for word in words[1:]:
        name, equals, _ = word.partition("=")
        if has_hole(name):
            allow_any_variable(
                shell, f"{words[0]} at {place(shell.session.origin)} may set any variable"
            )
        elif name.isidentifier() and equals:
            bindings.append(variables.Binding(name, cut(word, len(name) + 1)))
        elif name.isidentifier():
            names.append(name)
    is_local = words[0] not in ("export", "readonly") and "g" not in added
    known = shell.state.variables
    for name in names + [each.name for each in bindings]:
        if is_local and shell.hidden is not None and name not in shell.hidden:
            shell.hidden[name] = known.get(name)
            known[name] = Variable(None, "x" if "x" in known.get(name, UNSET).flags else "")
        if name not in known and words[0] == "export" and name in names:
            if shell.state.any_variable_may_be_set:
                variables.assign(shell, name, variables.element(shell, name) or "")
            else:
                # It stays unknown to the script, and is exported once it is assigned.
                shell.exported_early |= {name}
                continue
        set_flags(shell, name, added, removed)
    for binding in bindings:
        variables.bind(shell, binding)
    return True


def set_flags(shell: Shell, name: str, added: str, removed: str = "") -> None:
    old = shell.state.variables.get(name, UNSET)
    flags = "".join(each for each in "xiAnlu" if each in old.flags + added and each not in removed)
    if flags != old.flags or old is UNSET:
        shell.state.variables[name] = Variable(old.value, flags, old.origin, old.given)


def allow_any_variable(shell: Shell, reason: str, remedy: str | None = None) -> None:
    """Record that something which could not be read may have set any variable."""
    shell.state.gap = shell.state.gap or Unknown(reason, remedy)
    shell.state.any_variable_may_be_set = True


def unset(shell: Shell, words: list[str]) -> Status:
    for word in words[1:]:
        name, index = variables.split_name(word)
        old = shell.state.variables.get(name, UNSET)
        if "-f" in words:
            shell.functions.pop(name, None)
        elif index is not None and isinstance(old.value, dict):
            key = variables.key_of(shell, name, old.value, index)
            kept = {each: item for each, item in old.value.items() if each != key}
            shell.state.variables[name] = Variable(kept, old.flags, old.origin)
        elif re.fullmatch(r"\w+", name):
            shell.state.variables[name] = UNSET
    return True
