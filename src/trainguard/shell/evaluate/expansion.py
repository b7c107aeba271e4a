"""Turns words into arguments: expansions, field splitting and file name patterns."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from trainguard.model.holes import has_hole
from trainguard.shell.evaluate import arithmetic, parameters, variables
from trainguard.shell.evaluate.patterns import matches
from trainguard.shell.limits import MAX_ITEMS, check_items
from trainguard.shell.syntax.nodes import Arithmetic, Assignment, Literal, Parameter, Parts
from trainguard.shell.syntax.text import Masks, cut, join, origin_of, placed

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

# How a piece of a word is treated. A BREAK stands between the items of "$@".
QUOTED, BARE, SPLIT, BREAK = range(4)
_SPECIAL = re.compile(r"[{*?~]")


def separators(shell: Shell) -> str:
    value = shell.state.scalar("IFS")
    return " \t\n" if value is None or has_hole(value) else value


def _pieces(shell: Shell, word: Parts, bare: int = BARE) -> Iterator[tuple[str, int]]:
    for position, part in enumerate(word):
        if isinstance(part, Literal):
            text = part.text
            if part.quoted:
                yield text, QUOTED
            elif not position and (text.startswith("~/") or (text == "~" and len(word) == 1)):
                yield placed(variables.element(shell, "HOME") or "", origin_of(text)), QUOTED
                yield cut(text, 1), bare
            else:
                yield text, bare
            continue
        mode = QUOTED if part.quoted else SPLIT
        if isinstance(part, Parameter):
            resolved = parameters.resolve(shell, part)
            if isinstance(resolved, list):
                if part.quoted and not resolved:
                    yield "", QUOTED
                yield from _pieces(shell, resolved, mode)
                continue
            values = resolved[0]
        elif isinstance(part, Arithmetic):
            values = [arithmetic.calculate(shell, string(shell, part.expression))]
        else:
            values = [shell.substitute(part)]
        shell.session.budget.spend(sum(map(len, values)) + len(values))
        for count, value in enumerate(values):
            if count:
                yield " ", BREAK
            yield placed(value, part.origin), mode


def string(shell: Shell, word: Parts) -> str:
    """Expand a word that is not split, such as the value of an assignment."""
    return join([text for text, _ in _pieces(shell, word)])


def pattern(shell: Shell, word: Parts) -> list[tuple[str, bool]]:
    """Expand a word into its texts, each with whether it was quoted."""
    return [(text, mode == QUOTED) for text, mode in _pieces(shell, word)]


def binding(shell: Shell, assignment: Assignment) -> variables.Binding:
    index = None if assignment.subscript is None else string(shell, assignment.subscript)
    if assignment.items is None:
        value = string(shell, assignment.value)
        return variables.Binding(assignment.name, value, index, assignment.append)
    items: list[tuple[str | None, str]] = []
    for key, word in assignment.items:
        if key is None:
            items += [(None, field) for field in fields(shell, [word])]
        else:
            items.append((string(shell, key), string(shell, word)))
    return variables.Binding(assignment.name, items, index, assignment.append)


def fields(shell: Shell, words: Sequence[Parts]) -> list[str]:
    result: list[str] = []
    for word in words:
        first = word[0]
        if len(word) == 1 and isinstance(first, Literal) and not _SPECIAL.search(first.text):
            result.append(first.text)
        elif any(isinstance(p, Literal) and not p.quoted and "{" in p.text for p in word):
            from trainguard.shell.evaluate.braces import expand_braces

            for each in expand_braces(word):
                shell.session.budget.step()
                _split(shell, each, result)
        else:
            _split(shell, word, result)
        check_items(len(result))
    return result


@lru_cache(maxsize=16)
def delimiter(ifs: str) -> re.Pattern[str]:
    """Matches what ends a field. Group 1 is set if it ends even an empty one."""
    blanks = re.escape("".join(each for each in ifs if each in " \t\n"))
    others = re.escape("".join(each for each in ifs if each not in " \t\n"))
    blank, other = (f"[{each}]" if each else r"[^\s\S]" for each in (blanks, others))
    return re.compile(f"(?={blank}|{other}){blank}*(?:({other}){blank}*)?")


def _split(shell: Shell, word: Parts, result: list[str]) -> None:
    field: list[tuple[str, bool]] = []

    def finish() -> None:
        if any(not quoted and ("*" in text or "?" in text) for text, quoted in field):
            result.extend(_file_names(shell, field))
        else:
            result.append(join([text for text, _ in field]))
        check_items(len(result))
        field.clear()

    for text, mode in _pieces(shell, word):
        if mode == BREAK:
            if field:
                finish()
        elif mode == SPLIT:
            ifs, masks, position = separators(shell), Masks(), 0
            subject = masks.hide(text) if ifs.strip(" \t\n,:;") else text
            for found in delimiter(ifs).finditer(subject):
                if found.start() > position:
                    field.append((masks.reveal(cut(subject, position, found.start())), False))
                if field or found[1]:
                    finish()
                position = found.end()
            if position < len(subject):
                field.append((masks.reveal(cut(subject, position) if position else subject), False))
        elif text or mode == QUOTED:
            field.append((text, mode == QUOTED))
    if field:
        finish()


def _file_names(shell: Shell, field: list[tuple[str, bool]]) -> list[str]:
    """Only the last part of a path is matched. Files that are not here are unknown."""
    whole = join([text for text, _ in field])
    folder, slash, name = whole.rpartition("/")
    if (
        whole.startswith("-")
        or "://" in whole
        or not (slash or re.match(r"\*\.\w|\w.*\*\.\w", name))
    ):
        return [whole]
    try:
        entries = os.listdir(shell.state.files.resolve(folder + slash))[:MAX_ITEMS]
    except (OSError, ValueError):
        entries = []
    found = []
    for entry in sorted(entries):
        shell.session.budget.check_time()
        if entry[0] != "." and matches(entry, [(name, False)]):
            found.append(entry)
    names = [folder + slash + each for each in found] or [shell.session.derived("files", whole)]
    return [placed(each, origin_of(whole)) for each in names]
