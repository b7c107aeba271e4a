"""`${name}` with its defaults, slices and string operators."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainguard.model.holes import HOLE, has_hole
from trainguard.shell.evaluate import arithmetic, expansion, variables
from trainguard.shell.evaluate.patterns import Regex, glob_tokens
from trainguard.shell.evaluate.state import as_array
from trainguard.shell.limits import check_length
from trainguard.shell.syntax.nodes import Parameter, Parts, plain
from trainguard.shell.syntax.text import MASK, Masks, Unsupported, cut, join, known

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell


def resolve(shell: Shell, part: Parameter) -> tuple[list[str], bool] | Parts:
    """The values and whether each is a word of its own, or else the operand that replaces them."""
    name, index = part.name, None
    if part.subscript is not None:
        index = plain(part.subscript) or expansion.string(shell, part.subscript)
    if part.prefix == "!" and index not in ("@", "*"):
        reference = variables.element(shell, name, index) or ""
        name, index = variables.split_name(reference)
        if not re.fullmatch(r"\w+", name):
            return [shell.session.derived("indirect", reference)], False
    spread = name if name in ("@", "*") else index if index in ("@", "*") else None
    if spread:
        array = as_array(variables.lookup(shell, name))
        keys = part.prefix == "!" and name == part.name
        values = list(map(str, array) if keys else array.values())
    else:
        value = variables.element(shell, name, index)
        values = [] if value is None else [value]
    try:
        if part.prefix == "#":
            return [_length(shell, values, bool(spread))], False
        if part.operator.endswith(("-", "=", "+", "?")):
            replaced = _default(shell, part, values)
            if replaced is not None:
                return replaced
        elif part.operator == ":" and spread:
            values = _slice(shell, part, [shell.name, *values] if name == spread else values)
        elif part.operator:
            values = [_operate(shell, part, each) for each in values]
    except Unsupported:
        operands = [
            expansion.string(shell, each) for each in part.operands if part.operator != ":="
        ]
        return [shell.session.derived("expansion", *values, *operands, part.operator)], False
    if spread == "*" and part.quoted:
        return [join(values, expansion.separators(shell)[:1])], False
    return (values, True) if spread else (values or [""], False)


def _length(shell: Shell, values: list[str], spread: bool) -> str:
    if not spread:
        known(*values)
        return str(len(values[0])) if values else "0"
    if any(variables.is_open(shell, each) for each in values):
        raise Unsupported
    return str(len(values))


def _default(shell: Shell, part: Parameter, values: list[str]) -> Parts | None:
    """The word that takes the value's place, if any does."""
    session, kind, operand = shell.session, part.operator[-1], part.operands[0]
    value = join(values, " ")
    missing: bool | None
    if kind == "?":
        return None
    if session.is_absent(value):
        # An empty default supplies no value, so the script may well require one.
        missing = True if operand and kind != "+" else session.presume() or None
    elif part.operator[0] == ":":
        missing = session.is_empty(value)
    else:
        missing = (
            None if shell.state.any_variable_may_be_set and HOLE.fullmatch(value) else not values
        )
    if kind == "+":
        if missing is None:
            raise Unsupported
        return [] if missing else operand
    if missing and kind == "=":
        values[:] = [expansion.string(shell, operand)]
        variables.assign(shell, part.name, values[0])
        return None
    return operand if missing else None


def _bounds(shell: Shell, part: Parameter, length: int) -> tuple[int, int]:
    start, *count = (arithmetic.number(shell, expansion.string(shell, w)) for w in part.operands)
    if start < 0:
        start = length + start if -start <= length else length
    if not count:
        return start, max(start, length)
    return start, max(start, length + count[0] if count[0] < 0 else start + count[0])


def _slice(shell: Shell, part: Parameter, values: list[str]) -> list[str]:
    start, end = _bounds(shell, part, len(values))
    if part.subscript is not None and any(variables.is_open(shell, each) for each in values[:end]):
        raise Unsupported
    return values[start:end]


def _operate(shell: Shell, part: Parameter, value: str) -> str:
    shell.session.budget.spend(len(value))
    operator = part.operator
    if operator[0] in "#%/":
        tokens = glob_tokens(expansion.pattern(shell, part.operands[0]))
        if operator[0] != "/":
            return _trim(value, operator, tokens)
        replacement = expansion.pattern(shell, part.operands[1]) if part.operands[1:] else []
        return _replace(value, operator, tokens, replacement)
    if operator == "@" and plain(part.operands[0]) == "Q":
        return join(["'", value.replace("'", "'\\''") if "'" in value else value, "'"])
    known(value)
    if operator == ":":
        return cut(value, *_bounds(shell, part, len(value)))
    if operator[0] not in "^," or part.operands[0]:
        raise Unsupported
    end = 1 if len(operator) == 1 else len(value)
    return (value[:end].upper() if operator[0] == "^" else value[:end].lower()) + value[end:]


def _trim(value: str, operator: str, tokens: list[str]) -> str:
    masks = Masks()
    subject = masks.hide(value)
    if operator[0] == "%":
        subject, tokens = subject[::-1], tokens[::-1]
    shortest = len(operator) == 1
    pattern = Regex(tokens).on(subject, searching=False)
    if shortest:
        pattern = re.compile("".join(".*?" if each == ".*" else each for each in tokens), re.S)
    found = pattern.match(subject)
    end = found.end() if found else 0
    # A hole could hold another match: in what was passed for the shortest, in the rest otherwise.
    decided_by = subject[:end] if found and shortest else subject[end:]
    if ".*" not in tokens:
        decided_by = subject[: len(tokens)]
    if MASK.search(decided_by):
        raise Unsupported
    return masks.reveal(subject[end:] if operator[0] == "#" else subject[end:][::-1])


def _replace(value: str, operator: str, tokens: list[str], by: list[tuple[str, bool]]) -> str:
    if not tokens and operator[-1] == "/":
        return value
    if has_hole(value) and (operator != "//" or ".*" in tokens):
        raise Unsupported
    masks = Masks()
    subject = masks.hide(value)
    anchored = {"/#": [r"\A", *tokens], "/%": [*tokens, r"\Z"]}.get(operator, tokens)
    pieces: list[str] = []
    position = length = 0
    for found in Regex(anchored).on(subject).finditer(subject):
        if pieces and (operator != "//" or not found[0]):
            break
        filled = "".join(text if quoted else text.replace("&", found[0]) for text, quoted in by)
        check_length(length := length + len(filled))
        pieces += [cut(subject, position, found.start()), filled]
        position = found.end()
    return masks.reveal(join([*pieces, cut(subject, position)]))
