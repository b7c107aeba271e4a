"""Finds the program in a command line, behind `python` and its options."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from trainguard.model.command import Command, Word
from trainguard.model.holes import HOLE

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?|\ufdd0\w*python\w*\ufdd1", re.IGNORECASE)


class Invocation(NamedTuple):
    """What a command runs. `target` is a path, or the name of a module."""

    target: Word
    arguments: tuple[Word, ...]
    is_module: bool = False
    under_python: bool = False

    @property
    def name(self) -> str:
        return self.target.text if self.is_module else self.target.text.rpartition("/")[2]


@functools.lru_cache(maxsize=1)  # every launcher's reader asks about the same command in turn
def invocation(words: tuple[Word, ...]) -> Invocation | None:
    """Return what a command runs, or None if it names no program, as with `python -c`."""
    if not words:
        return None
    direct = Invocation(words[0], words[1:])
    # An unknown word before `-m` can only be an interpreter.
    unknown = HOLE.fullmatch(direct.name) and any(word.text == "-m" for word in words[1:3])
    if not (unknown or _PYTHON.fullmatch(direct.name)):
        return direct
    index = 1
    while index < len(words):
        word = words[index]
        index += 1
        if not word.text.startswith("-"):
            return Invocation(word, words[index:], under_python=True)
        # Options may be bundled, as in -um; c, m, W and X take a value.
        option = re.fullmatch(r"-[abd-ln-zA-VYZ]*([cmWX])(.*)", word.text, re.DOTALL)
        if word.text == "-" or (option and option[1] == "c"):
            break
        if option:
            value = word._replace(text=option[2])
            if not option[2] and index < len(words):
                value = words[index]
                index += 1
            if option[1] == "m":
                return Invocation(value, words[index:], is_module=True, under_python=True)
    return None


def launcher_arguments(command: Command, executable: str, *modules: str) -> tuple[Word, ...] | None:
    """Return the words after `executable`, or after `python -m` and one of `modules`."""
    found = invocation(command.words)
    if found is None:
        return None
    if found.is_module:
        return found.arguments if found.name in modules else None
    return found.arguments if found.name == executable else None
