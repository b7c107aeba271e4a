"""Commands that make text: `echo`, `printf`, `seq`, `printenv` and `envsubst`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainguard.model.holes import has_hole
from trainguard.shell.commands.options import short_options
from trainguard.shell.evaluate import variables
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.limits import MAX_ITEMS
from trainguard.shell.syntax.text import Unsupported, cut, integer, join, unescape

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell


def echo(shell: Shell, words: list[str]) -> Status:
    if shell.output is not None:
        start = 1
        while start < len(words) and re.fullmatch("-[neE]+", words[start]):
            start += 1
        options, text = "".join(words[1:start]), join(words[start:], " ")
        shell.print(unescape(text) if "e" in options else text, "" if "n" in options else "\n")
    return True


def printf(shell: Shell, words: list[str]) -> Status:
    options, operands = short_options(words, "", "v")
    if not operands:
        return False
    try:
        text = formatted(shell, operands[0], operands[1:])
    except Unsupported:
        text = shell.session.derived("printf", *operands)
    if "v" in options:
        variables.assign(shell, options["v"], text)
    else:
        shell.print(text)
    return True


def formatted(shell: Shell, template: str, arguments: list[str]) -> str:
    pieces, waiting = [], arguments[::-1]
    while True:
        position, left = 0, len(waiting)
        for found in re.finditer(r"%([-+ 0#]{0,5}\d{0,3}(?:\.\d{0,3})?)(.?)", template):
            pieces.append(unescape(cut(template, position, found.start()), "\"'"))
            value = waiting.pop() if waiting and found[2] != "%" else ""
            pieces.append(_convert(shell, found[1], found[2], value))
            shell.session.budget.spend(len(pieces[-1]) + len(pieces[-2]) + 10)
            position = found.end()
        pieces.append(unescape(cut(template, position), "\"'"))
        shell.session.budget.spend(len(pieces[-1]))
        if not waiting or len(waiting) == left:
            return join(pieces)


def _convert(shell: Shell, layout: str, kind: str, value: str) -> str:
    if kind == "%":
        return "%"
    if kind == "q":
        return re.sub(r"[ \t!\"#$&'()*,;<>?[\\\]^`{|}]", r"\\\g<0>", value) or "''"
    if kind == "s" and not layout:
        return value
    if has_hole(value):
        return shell.session.derived("printf", value, layout)
    try:
        if kind in ("s", "b"):
            return f"%{layout}s" % (unescape(value) if kind == "b" else value)
        if kind and kind in "diuxXo" and not re.match(r"-?0\d", value):
            return f"%{layout}{kind}" % integer(value or "0")
        if kind and kind in "feEgG":
            return f"%{layout}{kind}" % float(value or 0)
    except ValueError:
        pass
    raise Unsupported


def seq(shell: Shell, words: list[str]) -> Status:
    options, operands = short_options(words, "", "s")
    if not 1 <= len(operands) <= 3:
        raise Unsupported
    *others, last = map(integer, operands)
    first, step = (*others, 1, 1)[:2]
    if not step:
        raise Unsupported
    values = range(first, last + (1 if step > 0 else -1), step)
    if len(values) > MAX_ITEMS:
        raise Unsupported  # such as every port, to pick a free one
    if values:
        shell.print(join([str(each) for each in values], options.get("s", "\n")), "\n")
    return True


def _exported(shell: Shell, name: str) -> str:
    variable = shell.state.variables.get(name)
    return "" if variable and "x" not in variable.flags else variables.element(shell, name) or ""


def printenv(shell: Shell, words: list[str]) -> Status:
    if len(words) != 2 or not words[1].isidentifier():
        raise Unsupported
    shell.print(_exported(shell, words[1]), "\n")
    return None


def envsubst(shell: Shell, words: list[str]) -> Status:
    reference = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})")
    wanted = {found[1] or found[2] for found in reference.finditer(" ".join(words[1:]))}
    text, pieces, position = shell.input.rest(), [], 0
    for found in reference.finditer(text):
        if (found[1] or found[2]) in wanted or len(words) == 1:
            pieces += [cut(text, position, found.start()), _exported(shell, found[1] or found[2])]
            position = found.end()
    shell.print(*pieces, cut(text, position))
    return True
