"""Bash's 64-bit integer arithmetic, in which a value may be unknown."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainguard.model.holes import HOLE, has_hole
from trainguard.shell.evaluate import variables
from trainguard.shell.limits import MAX_NESTING
from trainguard.shell.syntax.text import Unsupported

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_TOKEN = re.compile(
    rf"(?:\w|{HOLE.pattern})+(?:#\w+|\[[^\]]{{0,200}}\])?"
    r"|\*\*|\+\+|--|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S"
)


def divide(left: int, right: int) -> int:
    if not right:
        raise Unsupported
    quotient = abs(left) // abs(right)
    return quotient if (left < 0) == (right < 0) else -quotient


def _power(left: int, right: int) -> int:
    if right < 0:
        raise Unsupported
    return pow(left, right, 2**64)


_BINARY: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "|": (6, operator.or_),
    "^": (7, operator.xor),
    "&": (8, operator.and_),
    "==": (9, operator.eq),
    "!=": (9, operator.ne),
    "<": (10, operator.lt),
    "<=": (10, operator.le),
    ">": (10, operator.gt),
    ">=": (10, operator.ge),
    "<<": (11, lambda left, right: left << (right & 63)),
    ">>": (11, lambda left, right: left >> (right & 63)),
    "+": (12, operator.add),
    "-": (12, operator.sub),
    "*": (13, operator.mul),
    "/": (13, divide),
    "%": (13, lambda left, right: left - right * divide(left, right)),
    "**": (14, _power),
}
_CONTROL = {",": 1, "?": 3, "||": 4, "&&": 5}
_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "<<=", ">>=", "&=", "|=", "^="}


def _wrap(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def calculate(shell: Shell, expression: str) -> str:
    """The value of `expression`. It is a hole if an operand is unknown or bash would refuse it."""
    calculation = _Calculation(shell, expression, [expression], 0)
    try:
        return calculation.text(calculation.run())
    except Unsupported:
        return calculation.text(None)


def number(shell: Shell, expression: str) -> int:
    """Raises Unsupported if the value is unknown."""
    value = _Calculation(shell, expression, [], 0).run()
    if value is None:
        raise Unsupported
    return value


class _Calculation:
    def __init__(self, shell: Shell, expression: str, inputs: list[str], depth: int) -> None:
        self.shell = shell
        self.tokens = ["", *reversed([m[0] for m in _TOKEN.finditer(expression.replace('"', ""))])]
        self.inputs = inputs
        self.depth = depth
        # False in an operand that is skipped, and None in one that may be.
        self.live: bool | None = True

    def text(self, value: int | None) -> str:
        return (
            self.shell.session.derived("arithmetic", *self.inputs) if value is None else str(value)
        )

    def run(self) -> int | None:
        self.shell.session.budget.step()
        value = self._expression(1) if self.tokens[-1] else 0
        self._expect("")
        return value

    def _next(self) -> str:
        return self.tokens.pop() if len(self.tokens) > 1 else ""

    def _expect(self, token: str) -> None:
        if self._next() != token:
            raise Unsupported

    def _expression(self, least: int) -> int | None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise Unsupported
        left = self._operand()
        while True:
            sign = self.tokens[-1]
            if sign in ("++", "--"):
                self.tokens[-1:] = sign
                continue
            level = _BINARY[sign][0] if sign in _BINARY else _CONTROL.get(sign, 0)
            if level < least:
                self.depth -= 1
                return left
            self._next()
            if sign in _BINARY:
                left = self._apply(sign, left, self._expression(level + (sign != "**")))
            else:
                left = self._control(sign, left, level)

    def _apply(self, sign: str, left: int | None, right: int | None) -> int | None:
        if left is None or right is None or self.live is False:
            return None
        return _wrap(_BINARY[sign][1](left, right))

    def _control(self, sign: str, left: int | None, level: int) -> int | None:
        if sign == ",":
            return self._expression(2)
        truth = None if left is None else bool(left)
        untruth = None if left is None else not left
        if sign == "?":
            chosen = self._only_if(truth, 1)
            self._expect(":")
            other = self._only_if(untruth, level)
            return None if truth is None else chosen if truth else other
        right = self._only_if(truth if sign == "&&" else untruth, level + 1)
        decisive = sign == "||"
        if truth is decisive or (right is not None and bool(right) is decisive):
            return int(decisive)
        return None if truth is None or right is None else int(not decisive)

    def _only_if(self, condition: bool | None, least: int) -> int | None:
        live = self.live
        self.live = False if condition is False else live and condition
        value = self._expression(least)
        self.live = live
        return value

    def _operand(self) -> int | None:
        token = self._next()
        if token == "(":
            value = self._expression(1)
            self._expect(")")
            return value
        if token in ("++", "--"):
            if self.tokens[-1][:1].isalpha() or self.tokens[-1][:1] == "_":
                name = self._next()
                return self._store(name, self._apply(token[0], self._load(name), 1))
            return self._expression(15)
        if token in ("+", "-", "!", "~"):
            value = self._expression(15)
            if value is None:
                return None
            return _wrap({"+": value, "-": -value, "!": not value, "~": ~value}[token])
        if has_hole(token):
            return None
        return _literal(token) if token[:1].isdigit() else self._variable(token)

    def _variable(self, name: str) -> int | None:
        if not name.partition("[")[0].isidentifier():
            raise Unsupported
        sign = self.tokens[-1]
        if sign in _ASSIGNMENTS:
            self._next()
            value = self._expression(2)
            if sign != "=":
                value = self._apply(sign[:-1], self._load(name), value)
            return self._store(name, value)
        value = self._load(name)
        if sign in ("++", "--"):
            self._store(name, self._apply(self._next()[0], value, 1))
        return value

    def _load(self, name: str) -> int | None:
        if self.live is False:
            return None
        text = variables.element(self.shell, *variables.split_name(name)) or "0"
        self.inputs.append(text)
        if has_hole(text):
            return None
        if text.isdigit():
            return _literal(text)
        return _Calculation(self.shell, text, self.inputs, self.depth + 4).run()

    def _store(self, name: str, value: int | None) -> int | None:
        if self.live is not False:
            name, index = variables.split_name(name)
            variables.assign(self.shell, name, self.text(value if self.live else None), index)
        return value


def _literal(token: str) -> int:
    base, _, digits = token[:80].rpartition("#")
    try:
        radix = (
            int(base)
            if base
            else 16
            if digits[1:2] in ("x", "X")
            else 8
            if digits[0] == "0"
            else 10
        )
        return _wrap(int(digits, radix))
    except ValueError:
        raise Unsupported from None
