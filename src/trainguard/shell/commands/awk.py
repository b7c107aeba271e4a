"""One-line awk programs that print fields, counts or a calculation."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainguard.shell.commands.calculators import evaluate
from trainguard.shell.commands.filters import countable, text_of
from trainguard.shell.commands.options import short_options
from trainguard.shell.commands.printing import formatted
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.syntax.text import Unsupported, join, known, lines_of

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_PROGRAM = r"(BEGIN|END|NR ?== ?\d{1,6})? ?\{ ?(printf?) ?([^;{}]*?) ?;? ?\}"


def awk(shell: Shell, words: list[str]) -> Status:
    options, operands = short_options(words, "", "F")
    source = " ".join(operands[0].split()) if operands else ""
    program = re.fullmatch(_PROGRAM, source) if len(source) < 500 else None
    divider = options.get("F", " ")
    if not program or len(divider) != 1:
        raise Unsupported
    when, verb, expressions = program[1] or "", program[2], program[3] or "$0"
    lines = [""] if when == "BEGIN" else lines_of(countable(shell, text_of(shell, operands[1:])))
    if divider not in " ,":
        known(*lines)
    for number, line in enumerate(lines, 1):
        shell.session.budget.step()
        if when.startswith("NR") and int(when.rpartition("=")[2]) != number:
            continue
        if when == "END" and number != len(lines):
            continue
        fields = [line, *(line.split(None if divider == " " else divider) if line else [])]
        arguments = re.findall(r'(?:"[^"]*"|[^,])+', expressions)
        values = [_value(each.strip(), fields, number) for each in arguments]
        if verb == "printf" and values:
            shell.print(formatted(shell, values[0], values[1:]))
        else:
            shell.print(join(values, " "), "\n")
    return True


def _value(expression: str, fields: list[str], number: int) -> str:
    def field(found: re.Match[str]) -> str:
        if found[0][0] == '"':
            return found[0][1:-1]
        if found[0] in ("NF", "NR"):
            return str(number if found[0] == "NR" else len(fields) - 1)
        index = len(fields) - 1 if found[0] == "$NF" else int(found[0][1:])
        return fields[index] if index < len(fields) else ""

    term = r'"[^"]*"|\$NF|\$\d{1,4}|N[FR]'
    if not re.sub(term, "", expression).strip():
        return join([field(each) for each in re.finditer(term, expression)])
    if '"' in expression:
        raise Unsupported
    value = evaluate(re.sub(term, field, expression))
    return str(int(value)) if value == int(value) else f"{value:.6g}"
