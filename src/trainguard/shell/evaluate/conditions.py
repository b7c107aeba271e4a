"""`test`, `[` and `[[`."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainguard.model.files import Document
from trainguard.model.holes import has_hole
from trainguard.shell.evaluate import arithmetic, expansion, variables
from trainguard.shell.evaluate.branches import Status, negate
from trainguard.shell.evaluate.patterns import Regex, equal, matches, posix_tokens
from trainguard.shell.syntax.nodes import Test
from trainguard.shell.syntax.text import Unsupported, integer, known

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {*_NUMERIC, "=", "==", "!=", "<", ">", "-nt", "-ot", "-ef"}
_FILE_TESTS: dict[str, Callable[[str], bool]] = {
    "-e": os.path.exists,
    "-r": os.path.exists,
    "-f": os.path.isfile,
    "-d": os.path.isdir,
    "-s": lambda path: os.path.getsize(path) > 0,
    "-x": lambda path: os.access(path, os.X_OK),
}
# What these hold here says nothing about a compute node.
_NODE_LOCAL = ("/dev/", "/proc/", "/sys/", "/.", "/run/", "/var/", "/etc/", "/opt/", "/usr/")


def double_brackets(shell: Shell, node: Test) -> Status:
    left = expansion.string(shell, node.operands[0])
    try:
        if len(node.operands) == 1:
            return _unary(shell, node.operator, left)
        pieces = expansion.pattern(shell, node.operands[1])
        right = "".join(text for text, _ in pieces)
        if node.operator == "=~":
            return _search(shell, left, pieces)
        if node.operator in _NUMERIC:
            left, right = (str(arithmetic.number(shell, each)) for each in (left, right))
        elif node.operator in ("=", "==", "!=") and left and right:
            matched = matches(left, pieces)
            return negate(matched) if node.operator == "!=" else matched
        elif node.operator in ("=", "==", "!=") and "*" in right and matches(left, pieces):
            return node.operator != "!="
        return _binary(shell, left, node.operator, right)
    except Unsupported:
        return None


def _search(shell: Shell, subject: str, pieces: list[tuple[str, bool]]) -> bool:
    unknown = shell.session.derived("match", subject)
    variables.bind(shell, variables.Binding("BASH_REMATCH", [(None, unknown)]))
    known(subject, *(text for text, _ in pieces))
    source = "".join(re.escape(text) if quoted else text for text, quoted in pieces)
    found = Regex(posix_tokens(source, extended=True)).on(subject).search(subject)
    groups = (found[0], *found.groups("")) if found else ()
    variables.bind(shell, variables.Binding("BASH_REMATCH", [(None, each) for each in groups]))
    return bool(found)


def test(shell: Shell, words: list[str]) -> Status:
    if words[0] == "[" and words[-1] != "]":
        return None if has_hole(words[-1]) else False
    operands = words[1:-1] if words[0] == "[" else words[1:]
    try:
        return _evaluate(shell, operands) if len(operands) < 64 else None
    except Unsupported:
        return None


def _evaluate(shell: Shell, words: list[str]) -> Status:
    if len(words) < 2:
        return bool(words) and _unary(shell, "-n", words[0])
    if len(words) == 3 and words[1] in _BINARY:
        return _binary(shell, *words)
    for joiner in ("-o", "-a"):
        if joiner in words[1:-1] and "(" not in words:
            at = words.index(joiner, 1)
            sides = [_evaluate(shell, words[:at]), _evaluate(shell, words[at + 1 :])]
            decisive = joiner == "-o"
            return decisive if decisive in sides else None if None in sides else not decisive
    if words[0] == "!":
        return negate(_evaluate(shell, words[1:]))
    if len(words) == 2 and re.fullmatch("-[a-zA-Z]", words[0]):
        return _unary(shell, *words)
    # Bash complains and takes the test as failed, as for `[ $EMPTY = x ]`.
    known(*words)
    return None if "(" in words else False


def _binary(shell: Shell, left: str, sign: str, right: str) -> Status:
    if sign in ("=", "==", "!="):
        # `[ "x$A" = x ]` is an old way to ask whether A is empty.
        shorter, longer = sorted((left, right), key=len)
        if longer.startswith(shorter) and not has_hole(shorter):
            same = shell.session.is_empty(longer[len(shorter) :])
        else:
            same = equal(left, right)
        return negate(same) if sign == "!=" else same
    if has_hole(left) or has_hole(right):
        return None
    if sign in _NUMERIC:
        try:
            return bool(_NUMERIC[sign](integer(left), integer(right)))
        except Unsupported:
            return False
    return {"<": left < right, ">": left > right}.get(sign)


def _unary(shell: Shell, sign: str, operand: str) -> Status:
    if sign in ("-z", "-n"):
        empty = shell.session.is_empty(operand)
        return empty if sign == "-z" else negate(empty)
    if sign == "-v" and not has_hole(operand):
        value = variables.element(shell, *variables.split_name(operand))
        return value is not None and (not value or negate(shell.session.is_empty(value)))
    return _file_test(shell, sign, operand) if sign in _FILE_TESTS else None


def _file_test(shell: Shell, sign: str, operand: str) -> Status:
    files = shell.state.files
    path = files.locate(operand)
    if not operand:
        return False
    if path in files.written:
        content = files.written[path]
        return sign != "-d" if isinstance(content, Document) and content.text else None
    if has_hole(path) or path.startswith(_NODE_LOCAL):
        return None
    if os.path.exists(path):
        return _FILE_TESTS[sign](path)
    return False if not files.doubt and sign != "-d" and shell.session.presume() else None
