"""Proposes changes to the text of a shell script that may carry out an edit.

The proposals come from simple patterns, with the one that a person would prefer first. None of
them is trusted: `patch.py` reads the changed script again, and keeps only one that works.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainguard.frameworks.config_files.editing import spliced
from trainguard.model.command import Word
from trainguard.model.edits import Edit
from trainguard.model.files import Document
from trainguard.model.launch import Launch
from trainguard.reading.edits import arguments_of, config_at, new_words, program_start, uses_of

_EXPANSION = r"\$\(\(.*?\)\)|\$\([^()\n]*\)|\$\{[^}\n]*\}"
_VALUE = rf"""("[^"\n]*"|'[^'\n]*'|(?:{_EXPANSION}|[^\s"'\\;&|(),}}])+)"""
# What stands between a flag and its value.
_GAP = r"""(?:=|["']?(?:[ \t]|\\?\r?\n)+)"""
_VARIABLE = r"\$\{?([A-Za-z_]\w*)(?::?[-=][^}]*)?\}?"
_DEFAULT = r"""\$\{\w+:?[-=]["']?([^${}"']*)["']?\}"""
# The most assignments of one variable that are tried, and the longest chain such as A=$B.
_MOST_ASSIGNMENTS, _MOST_INDIRECTIONS = 16, 3
_MOST_NEIGHBOURS = 4


class Proposal(NamedTuple):
    text: str
    # The shell variables that it assigns other values to.
    variables: tuple[str, ...] = ()


def proposals(script: Document, launch: Launch, edit: Edit) -> Iterator[Proposal]:
    assert launch.command is not None
    words = launch.command.words
    if edit.kind == "key":
        yield from _in_here_document(script, config_at(launch, edit.at)[1], edit)
    elif edit.kind == "variable":
        yield from _for_variable(script, launch, edit)
    elif uses := uses_of(launch, words, edit):
        yield from _for_argument(script, words[uses[-1].start : uses[-1].end], edit)
    elif edit.value is not None:
        yield from _with_new_argument(script, launch, edit)


def _line_start(text: str, line: int) -> int:
    return sum(len(each) + 1 for each in text.split("\n")[: line - 1])


def _occurrences(script: Document, word: Word, name: str, rest: str = "") -> list[re.Match[str]]:
    """Find `name`, followed by the pattern `rest`, on the line where `word` was written."""
    if word.origin.file != script.start.file or not word.origin.line:
        return []
    start, end = (_line_start(script.text, word.origin.line + each) for each in (0, 1))
    pattern = re.compile(rf"(?<![\w-]){re.escape(name)}(?![\w-]){rest}")
    return [found for found in pattern.finditer(script.text, start) if found.start() < end][::-1]


def _replaced(text: str, span: tuple[int, int], new: str) -> str:
    return text[: span[0]] + new + text[span[1] :]


def _quotings(value: str) -> list[str]:
    """Inside a quoted string, only the other kind of quotes works, or escaped ones."""
    if shlex.quote(value) == value:
        return [value]
    escaped = re.sub(r'(["$`\\])', r"\\\1", value)
    forms = [f'"{escaped}"', shlex.quote(value), f'\\"{escaped}\\"', f"'{escaped}'"]
    return forms if escaped == value else [forms[1], forms[0], forms[3]]


def _with_value(
    text: str, span: tuple[int, int], value: str, variables: tuple[str, ...] = ()
) -> Iterator[Proposal]:
    """Change the value at `span`: first where its variable is assigned, and then in place."""
    start, end = span
    is_quoted = text[start] in "\"'"
    if is_quoted:
        start, end = start + 1, end - 1
    old = text[start:end]
    reference = re.fullmatch(_VARIABLE, old)
    if reference and reference[1] not in variables and len(variables) < _MOST_INDIRECTIONS:
        yield from _with_assignment(text, reference[1], value, variables)
    if default := re.fullmatch(_DEFAULT, old):
        inner = start + default.start(1), start + default.end(1)
        yield Proposal(_replaced(text, inner, value), variables)
    if is_quoted:
        yield Proposal(_replaced(text, (start, end), value), variables)
    for form in _quotings(value):
        yield Proposal(_replaced(text, span, form), variables)


def _with_assignment(
    text: str, name: str, value: str, variables: tuple[str, ...] = ()
) -> Iterator[Proposal]:
    pattern = rf"(?m)^[^#\n]*?(?<![\w$-]){re.escape(name)}:?={_VALUE}"
    for found in list(re.finditer(pattern, text))[::-1][:_MOST_ASSIGNMENTS]:
        if not re.search(r"\$\(|`", found[1]):  # a calculation is left for the user to reuse
            yield from _with_value(text, found.span(1), value, (*variables, name))


def _for_argument(script: Document, words: Sequence[Word], edit: Edit) -> Iterator[Proposal]:
    text, first = script.text, words[0]
    values = len(words) - 1 + ("=" in first.text)
    if edit.value is None:
        for found in _occurrences(script, first, first.flag_name, (_GAP + _VALUE) * values):
            yield from _without(text, *found.span())
    elif values:
        for found in _occurrences(script, first, first.flag_name, _GAP + _VALUE):
            yield from _with_value(text, found.span(1), edit.text)
    else:
        for found in _occurrences(script, first, first.text):
            for form in _quotings(edit.text):
                yield Proposal(_replaced(text, (found.end(), found.end()), f" {form}"))


def _without(text: str, start: int, end: int) -> Iterator[Proposal]:
    before, after = text[:start], text[end:]
    if before[-1:] in ("'", '"') and (after[:1] == before[-1] or before[-1] in text[start:end]):
        before, after = before[:-1], after.removeprefix(before[-1])  # an item of an array
    head = before.rstrip(" \t")
    rest_of_line = re.match(r"[ \t]*(\\?)(?:#[^\n]*)?(\r?\n|\Z)", after)
    if head.endswith("\n") and rest_of_line:
        continued = re.search(r"[ \t]*\\\r?\n\Z", head)
        if continued and not rest_of_line[1]:  # the line before it now ends the command
            yield Proposal(head[: continued.start()] + after[rest_of_line.start(2) :])
        yield Proposal(head + after[rest_of_line.end() :])
    if head.endswith("\n"):
        yield Proposal(before + after.lstrip(" \t"))
    yield Proposal(head + after)
    yield Proposal(text[:start] + text[end:])


def _with_new_argument(script: Document, launch: Launch, edit: Edit) -> Iterator[Proposal]:
    """Put it before the flag with the most similar name, in the style of that flag's line."""
    assert launch.command is not None
    text, words = script.text, launch.command.words
    *name, last = new_words(edit)
    forms = [" ".join([*name, form]) for form in _quotings(last)]
    flags = [
        words[each.start]
        for each in reversed(arguments_of(launch, words))
        if each.kind == edit.kind and each.key.startswith("-") and edit.name.startswith("-")
    ]
    flags.sort(key=lambda word: _likeness(word.flag_name, edit.name), reverse=True)
    neighbours = flags[:_MOST_NEIGHBOURS]
    if edit.kind == "launcher":
        neighbours.append(words[program_start(launch, words)])
    for word in neighbours:
        for found in _occurrences(script, word, word.flag_name):
            for form in forms:
                yield from _inserted_before(text, found.start(), form)
    for found in _occurrences(script, words[-1], words[-1].text, "[\"']?"):
        yield from (Proposal(_replaced(text, (found.end(),) * 2, f" {form}")) for form in forms)


def _likeness(flag: str, new_flag: str) -> tuple[int, bool]:
    """Return the length of the longest word in both names. Then prefer a flag of the layout."""
    shared = set(re.split("[-_]+", flag)).intersection(re.split("[-_]+", new_flag))
    return max(map(len, shared), default=0), "parallel" in flag or "batch" in flag


def _inserted_before(text: str, position: int, new: str) -> Iterator[Proposal]:
    start = text.rfind("\n", 0, position) + 1
    indent, earlier = text[start:position].rstrip("\"'"), text[:start]
    if not indent.strip():
        newline = "\r\n" if earlier.endswith("\r\n") else "\n"
        backslash = " \\" if earlier.endswith("\\" + newline) else ""
        yield Proposal(earlier + indent + new + backslash + newline + text[start:])
    yield Proposal(_replaced(text, (position, position), f"{new} "))
    if text[position - 1] in "\"'":
        yield Proposal(_replaced(text, (position - 1, position - 1), f"{new} "))


def _for_variable(script: Document, launch: Launch, edit: Edit) -> Iterator[Proposal]:
    text = script.text
    if edit.value is None:
        pattern = rf"(?m)(?:export +|^|(?<=\s)){re.escape(edit.name)}={_VALUE}"
        for found in re.finditer(pattern, text):
            yield from _without(text, *found.span())
        return
    yield from _with_assignment(text, edit.name, edit.text)
    newline = "\r\n" if "\r\n" in text else "\n"
    export = f"export {edit.name}={shlex.quote(edit.text)}{newline}"
    starts = [found.span(1) for found in re.finditer(r"(?m)^([ \t]*)export ", text)][:1]
    if launch.origin.file == script.start.file and launch.origin.line:
        start = _line_start(text, launch.origin.line)
        starts.append((start, len(text) - len(text[start:].lstrip(" \t"))))
    # Scheduler directives must stay above the first command.
    starts += [found.span(1) for found in re.finditer(r"(?m)^([ \t]*)[^#\s]", text)][:1]
    for start, end in starts:
        yield Proposal(text[:start] + text[start:end] + export + text[start:])


def _in_here_document(script: Document, config: Document, edit: Edit) -> Iterator[Proposal]:
    if config.start.file != script.start.file or not config.start.line:
        return
    text, lines = script.text, config.text.rstrip("\n").count("\n") + 1
    start, end = (_line_start(text, config.start.line + each) for each in (0, lines))
    name = re.escape(edit.name.rpartition(".")[2])
    if edit.value is not None:
        value = str(edit.value).lower() if isinstance(edit.value, bool) else edit.text
        for found in re.compile(rf'\b{name}"?\s*:\s*(?="?\$){_VALUE}').finditer(text, start, end):
            yield from _with_value(text, found.span(1), value)
    if body := spliced(text[start:end], edit.name, edit.value):
        yield Proposal(_replaced(text, (start, end), body))
