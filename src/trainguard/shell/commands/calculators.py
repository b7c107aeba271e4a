"""`expr`, `bc`, and the arithmetic that scripts give to awk or Python."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainguard.model.holes import has_hole
from trainguard.shell.evaluate.arithmetic import calculate, divide
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.syntax.text import Unsupported

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"int": int, "max": max, "min": min, "round": round}


def evaluate(expression: str, division: Callable[..., Any] = operator.truediv) -> float:
    """Compute plain arithmetic in Python's syntax from its syntax tree, without running it."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float()):
                return node.value
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](value(node.operand))
            case ast.BinOp():
                apply = division if isinstance(node.op, ast.Div) else _OPERATORS[type(node.op)]
                return apply(value(node.left), value(node.right))
            case ast.Call(func=ast.Name(id=name)) if name != "round" or len(node.args) == 1:
                return _FUNCTIONS[name](*map(value, node.args))
        raise Unsupported

    numbers_only = re.sub(r"int|max|min|round|(?<=\d)e", "", expression)
    if len(expression) > 200 or not re.fullmatch(r"[-+*/%()., 0-9]+", numbers_only):
        raise Unsupported
    try:
        result: float = value(ast.parse(expression.strip(), mode="eval").body)
        if math.isfinite(result):
            return result
    except (ArithmeticError, KeyError, SyntaxError, TypeError, ValueError):
        pass
    raise Unsupported


def expr(shell: Shell, words: list[str]) -> Status:
    for word in words[1:]:
        if not has_hole(word) and not re.fullmatch(r"-?[1-9][0-9]*|[-+*/%()0]", word):
            raise Unsupported
    value = calculate(shell, " ".join(words[1:]))
    shell.print(value, "\n")
    return None if has_hole(value) else value != "0"


def bc(shell: Shell, words: list[str]) -> Status:
    """Compute only whole numbers, since the digits of a fraction depend on bc's `scale`."""
    expression = shell.input.rest().strip().removeprefix("scale=0;")
    if len(words) > 1 or "." in expression or "e" in expression or "//" in expression:
        raise Unsupported
    shell.print(f"{evaluate(expression, divide)}\n")
    return True
