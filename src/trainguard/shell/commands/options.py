"""Splits a utility's arguments into options and operands, as getopt does."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

from trainguard.shell.syntax.text import Unsupported, cut


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def byte_size(text: str, unit: int) -> int | None:
    """Return the bytes in a size such as `64G`, or None for no limit. A bare number has `unit`."""
    found = re.fullmatch(r"([0-9]{1,15})(?:([KMGT])B?)?", text.upper())
    if not found:
        return None
    return int(found[1]) * (1024 ** ("KMGT".index(found[2]) + 1) if found[2] else unit) or None


def short_options(
    words: Sequence[str], switches: str, valued: str = "", anywhere: bool = False
) -> tuple[dict[str, str], list[str]]:
    """The options by letter, and the operands. Raises Unsupported at any other option."""
    options: dict[str, str] = {}
    operands: list[str] = []
    rest = iter(words[1:])
    for word in rest:
        if word == "--" or word == "-" or not word.startswith("-"):
            operands += [word] if word != "--" else []
            if word == "--" or not anywhere:
                operands += rest
            continue
        for position, letter in enumerate(word[1:], 2):
            if letter in valued:
                options[letter] = cut(word, position) or next(rest, "")
                break
            if letter not in switches:
                raise Unsupported
            options[letter] = ""
    return options, operands


def leading_options(
    words: Sequence[str], *, valued: Container[str] | None = None, switches: Container[str] = ()
) -> tuple[list[tuple[str, str]], list[str]]:
    """A wrapper's options, each with its value, and the command that follows them.

    Give either the options that take a value, or the `switches` that take none.
    """
    options: list[tuple[str, str]] = []
    position = 0

    def takes_value(name: str) -> bool:
        return name not in switches if valued is None else name in valued

    while position < len(words) and words[position].startswith("-"):
        word = words[position]
        position += 1
        if word == "--":
            break
        name, equals, _ = word.partition("=")
        if word.startswith("--") or (takes_value(word) and valued is not None):
            end = len(name)
        else:
            letters = (i + 1 for i in range(1, len(word)) if takes_value("-" + word[i]))
            end = next(letters, len(word))
            equals = word[end : end + 1] if word[end : end + 1] == "=" else ""
            name = "-" + word[end - 1]
        if end < len(word):
            options.append((name, cut(word, end + len(equals))))
        elif takes_value(name) and position < len(words):
            options.append((name, words[position]))
            position += 1
        else:
            options.append((name, cut(word, end)))
    return options, list(words[position:])
