"""Reads words: quotes, escapes and everything that starts with a dollar sign."""

from __future__ import annotations

import re
from typing import NoReturn

from trainguard.model.holes import described
from trainguard.model.settings import Origin
from trainguard.shell.limits import MAX_NESTING, Budget, LimitError
from trainguard.shell.syntax.nodes import (
    Arithmetic,
    Literal,
    Node,
    Parameter,
    ParseError,
    Parts,
    Substitution,
)
from trainguard.shell.syntax.text import cut, join, origin_of, placed, unescape

# What each context takes literally.
_BARE = re.compile(r"""[^ \t\n|&;()<>\\'"$`]+""")
_DOUBLE_QUOTED = re.compile(r'[^"\\$`]+')
_DOCUMENT = re.compile(r"[^\\$`]+")
_OPERAND = r"""[^}\\'"$`%s]+"""
_QUOTED_DEFAULT = re.compile(r'[^}\\"$`]+')

_ASCII = "".join(map(chr, range(128)))
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-]")
_BRACED = re.compile(r"([#!](?=[\w@*]))?([A-Za-z_][A-Za-z0-9_]*|[0-9]+|[@*#?$!-])")
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@]|(?=\})")
# `<path to data>`: bash would choke on it, but its author means a value that is filled in later.
_PLACEHOLDER = re.compile(
    r"<(?![\s(&])[^<>\n;|]{0,200}[^\s<>;|0-9]\d*>(?![\w&>$\"'])(?: \([^()\n]*\))?"
)


class Scanner:
    def __init__(self, text: str, budget: Budget, depth: int = 0) -> None:
        self.text = text
        self.budget = budget
        self.position = 0
        self.depth = depth

    def commands_until(self, closer: str) -> Node:
        """Parse the commands of a substitution. An empty `closer` is the end of the text."""
        raise NotImplementedError

    def origin(self) -> Origin:
        return origin_of(self.text, self.position)

    def fail(self, cause: str, position: int | None = None) -> NoReturn:
        raise ParseError(
            cause, self.origin() if position is None else origin_of(self.text, position)
        )

    def take(self, token: str) -> bool:
        found = self.text.startswith(token, self.position)
        if found:
            self.position += len(token)
        return found

    def scan(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise LimitError(f"the script nests deeper than the limit of {MAX_NESTING} levels")

    def _inner(self, text: str) -> Scanner:
        inner = type(self)(text, self.budget, self.depth)
        inner.descend()
        return inner

    def at_placeholder(self) -> bool:
        return bool(_PLACEHOLDER.match(self.text, self.position))

    def word(self) -> Parts:
        """The next word, which is empty at an operator."""
        parts = self.parts(_BARE)
        while (mark := self.text[self.position : self.position + 1]) and mark in "<>(":
            start, origin = self.position, self.origin()
            if found := self.scan(_PLACEHOLDER):
                label = f"{found[0][1:].partition('>')[0]} at line {origin.line}"
                parts.append(Literal(placed(described(label), origin), True))
            elif self.take("<(") or self.take(">("):
                parts.append(Substitution(self.commands_until(")"), True, origin, as_file=True))
            elif mark == "(" and parts and self.text[start - 1] in "@+*?!":
                self.position = self.closing(start + 1, "()") + 1
                parts.append(Literal(cut(self.text, start, self.position), False))
            else:
                break
            parts += self.parts(_BARE)
        return parts

    def parts(self, literal: re.Pattern[str], escapable: str | None = None) -> Parts:
        """Read up to a character that `literal` refuses. Inside quotes, `escapable` is set."""
        text = self.text
        parts: Parts = []
        quoted = escapable is not None
        while True:
            self.budget.check_time()
            start = self.position
            if found := literal.match(text, start):
                self.position = found.end()
                parts.append(Literal(cut(text, start, self.position), quoted))
                start = self.position
            mark = text[start : start + 1]
            if mark == "$":
                parts += self._dollar(quoted, literal in (_DOUBLE_QUOTED, _DOCUMENT))
            elif mark == "\\":
                escaped = text[start + 1 : start + 2]
                self.position += 1 + len(escaped)
                if escaped != "\n":
                    dropped = bool(escaped) and (escapable is None or escaped in escapable)
                    parts.append(Literal(cut(text, start + dropped, self.position), True))
            elif mark == '"' and literal is not _DOUBLE_QUOTED:
                self.position += 1
                # In "${U:-"\x"}", bash drops the backslash before any character.
                escapes = _ASCII if literal is _QUOTED_DEFAULT else '$`"\\'
                inner = self.parts(_DOUBLE_QUOTED, escapes)
                parts += inner or [Literal(cut(text, start, start), True)]
                if not self.take('"'):
                    self.fail('this " is never closed', start)
            elif mark == "'":
                end = text.find("'", start + 1)
                if end < 0:
                    self.fail("this ' is never closed", start)
                parts.append(Literal(cut(text, start + 1, end), True))
                self.position = end + 1
            elif mark == "`":
                parts.append(self._backticks(quoted))
            else:
                return parts

    def document(self, text: str) -> Parts:
        """Read `text` as the body of a here-document."""
        return self._inner(text).parts(_DOCUMENT, "$`\\")

    def closing(self, start: int, pair: str) -> int:
        """The position of the bracket that closes the one just before `start`."""
        depth = 1
        for found in re.compile(f"[{re.escape(pair)}]").finditer(self.text, start):
            self.budget.check_time()
            depth += 1 if found[0] == pair[0] else -1
            if not depth:
                return found.start()
        raise ParseError(f"this {pair[0]} is never closed", origin_of(self.text, start - 1))

    def double_parentheses(self) -> str | None:
        """The text inside `((...))`, unless these are two subshells."""
        start = self.position + 2
        if not self.text.startswith("((", self.position):
            return None
        end = self.closing(start, "()")
        if not self.text.startswith("))", end):
            return None
        self.position = end + 2
        return cut(self.text, start, end)

    def subscript(self) -> Parts | None:
        if not self.take("["):
            return None
        start = self.position
        self.position = self.closing(start, "[]") + 1
        inner = self._inner(cut(self.text, start, self.position - 1))
        return inner.parts(re.compile(_OPERAND % ""))

    def _dollar(self, quoted: bool, in_string: bool) -> Parts:
        origin = self.origin()
        self.position += 1
        if found := self.scan(_NAME):
            return [Parameter(found[0], quoted, origin)]
        if self.take("{"):
            return [self._braced(quoted, origin)]
        if (expression := self.double_parentheses()) is not None:
            return [Arithmetic(self.document(expression), quoted, origin)]
        if self.take("("):
            return [Substitution(self.commands_until(")"), quoted, origin)]
        if (index := self.subscript()) is not None:
            return [Arithmetic(index, quoted, origin)]
        if not in_string and (found := self.scan(re.compile(r"'((?:[^'\\]|\\.)*)'", re.S))):
            return [Literal(placed(unescape(found[1], "'\"?"), origin), True)]
        if not in_string and self.text.startswith('"', self.position):
            return []
        return [Literal(placed("$", origin), quoted)]

    def _braced(self, quoted: bool, origin: Origin) -> Parameter:
        start = self.position
        self.descend()
        head = self.scan(_BRACED)
        index = self.subscript()
        found = self.scan(_OPERATOR)
        # Bash refuses a bad substitution only when it gets there.
        operator = found[0] if head and found else "bad"
        operands = []
        if quoted and operator.endswith(("-", "=", "+", "?")):
            operands.append(self.parts(_QUOTED_DEFAULT, '$`"\\}'))
        elif operator:
            divider = operator[0] if operator == ":" or operator[0] == "/" else ""
            operands.append(self.parts(re.compile(_OPERAND % divider)))
            if divider and self.take(divider):
                operands.append(self.parts(re.compile(_OPERAND % "")))
        if not self.take("}"):
            self.fail("this ${ is never closed", start)
        self.depth -= 1
        prefix, name = (head[1] or "", head[2]) if head else ("", "substitution")
        return Parameter(name, quoted, origin, prefix, index, operator, tuple(operands))

    def _backticks(self, quoted: bool) -> Substitution:
        origin = self.origin()
        found = self.scan(re.compile(r"`((?:[^`\\]|\\.)*)`", re.S))
        if not found:
            self.fail("this ` is never closed")
        pieces, start = [], found.start(1)
        escapes = re.compile(r'\\[$`\\"]' if quoted else r"\\[$`\\]")
        for escape in escapes.finditer(self.text, *found.span(1)):
            pieces.append(cut(self.text, start, escape.start()))
            start = escape.start() + 1
        inner = self._inner(join([*pieces, cut(self.text, start, found.end(1))]))
        return Substitution(inner.commands_until(""), quoted, origin)
