"""Glob patterns and POSIX regular expressions, refused where matching could take too long."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from math import comb

from trainguard.shell.syntax.text import Unsupported, known

_MAX_ATTEMPTS = 2 * 10**7
_MAX_LENGTH = 1000
_CLASSES = {
    "alpha": "A-Za-z",
    "digit": "0-9",
    "alnum": "A-Za-z0-9",
    "upper": "A-Z",
    "lower": "a-z",
    "space": r" \t\n\r\f\v",
    "blank": r" \t",
    "xdigit": "0-9A-Fa-f",
}
_BRACKET = r"\[[!^]?\]?(?:\[:\w+:\]|[^\]]){0,100}\]"


class Regex:
    """`repeats` and `options` count the places at which a match may backtrack."""

    __slots__ = ("anchored", "compiled", "options", "repeats")

    def __init__(self, tokens: Sequence[str], flags: int = 0) -> None:
        repeats = [
            i for i, each in enumerate(tokens) if each in ("*", "+", ".*") or each[:1] == "{"
        ]
        self.repeats = len(repeats)
        self.anchored = tokens[:1] == ["^"] and "|" not in tokens
        self.options = sum(each in ("?", "|") for each in tokens)
        if len(tokens) > _MAX_LENGTH or any(i and tokens[i - 1] == ")" for i in repeats):
            raise Unsupported
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.compiled = re.compile("".join(tokens), flags | re.S)
        except (re.error, OverflowError):
            raise Unsupported from None

    def on(self, subject: str, searching: bool = True) -> re.Pattern[str]:
        """Return the compiled pattern. Raises Unsupported if it could be slow on `subject`."""
        places = self.repeats + (searching and not self.anchored)
        if comb(len(subject) + places, places) << self.options > _MAX_ATTEMPTS:
            raise Unsupported
        return self.compiled


def required_text(tokens: Sequence[str]) -> str:
    """Return a word that every match contains. A long line without it needs no search."""
    letters, depth = [], 0
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            return ""
        required = not depth and not following.startswith(("*", "?", "{"))
        letters.append(token if required and token.isidentifier() else " ")
    return max("".join(letters).split(), key=len, default="")


def _check(pattern: str) -> None:
    known(pattern)
    if len(pattern) > _MAX_LENGTH:
        raise Unsupported


def _bracket(token: str) -> str:
    inner = token[1:-1].replace("\\", "\\\\")
    inner = re.sub(r"\[:(\w+):\]", lambda found: _class(found[1]), inner)
    return f"[{inner}]"


def _class(name: str) -> str:
    if name not in _CLASSES:
        raise Unsupported
    return _CLASSES[name]


def glob_tokens(pieces: Sequence[tuple[str, bool]]) -> list[str]:
    """One token for each element of a pattern, given as texts that are quoted or not."""
    tokens: list[str] = []
    for text, quoted in pieces:
        _check(text)
        if quoted:
            tokens += map(re.escape, text)
            continue
        if re.search(r"[@+*?!]\(", text):
            raise Unsupported
        for token in re.findall(rf"(?s)\*+|{_BRACKET}|\\.|.", text):
            if token[0] in "*?":
                tokens.append(".*" if token[0] == "*" else ".")
            elif token[0] == "[" and len(token) > 2:
                tokens.append(_bracket("[^" + token[2:] if token[1] == "!" else token))
            else:
                tokens += map(re.escape, token.removeprefix("\\") or token)
    return tokens


def posix_tokens(pattern: str, extended: bool) -> list[str]:
    _check(pattern)
    tokens = []
    interval = r"\{[\d,]+\}" if extended else r"\\\{[\d,]+\\\}"
    for token in re.findall(rf"(?s){interval}|{_BRACKET}|\\.|.", pattern):
        mark = token[-1]
        if token[0] == "[" and len(token) > 2:
            tokens.append(_bracket(token))
        elif len(token) > 2:
            tokens.append(token.replace("\\", ""))
        elif mark in "()|+?":
            tokens.append(mark if (len(token) == 1) == extended else re.escape(mark))
        elif len(token) == 1:
            tokens.append(mark if mark in ".*^$" else re.escape(mark))
        elif mark in "sSwWbBnt":
            tokens.append(token)
        elif mark.isalnum() or mark in "<>":
            raise Unsupported
        else:
            tokens.append(re.escape(mark))
    # In a basic expression, these are anchors only at its ends.
    return [
        re.escape(each)
        if not extended and ((each == "^" and i) or (each == "$" and i < len(tokens) - 1))
        else each
        for i, each in enumerate(tokens)
    ]


def matches(subject: str, pieces: Sequence[tuple[str, bool]]) -> bool | None:
    """Whether a glob pattern matches all of `subject`."""
    if all(quoted or not re.search(r"[*?[(\\]", text) for text, quoted in pieces):
        return equal(subject, "".join(text for text, _ in pieces))
    try:
        tokens = glob_tokens(pieces)
        if tokens == [".*"]:
            return True
        known(subject)
        return bool(Regex(tokens).on(subject, searching=False).fullmatch(subject))
    except Unsupported:
        return None


def equal(one: str, other: str) -> bool | None:
    if one == other:
        return True
    try:
        known(one, other)
    except Unsupported:
        return None
    return False
