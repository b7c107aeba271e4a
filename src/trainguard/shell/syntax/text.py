"""Strings that remember the line on which each of their parts was written."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from trainguard.model.files import Document
from trainguard.model.holes import HOLE, has_hole
from trainguard.model.settings import NOWHERE, Origin
from trainguard.shell.limits import MAX_LINES, LimitError, check_items, check_length

_FIRST_MASK = 0xF0000
MASK = re.compile("[\U000f0000-\U000ffffd]")


class Unsupported(Exception):
    """The reader cannot compute this result, so it is unknown."""


class Text(str):
    """The characters from `offsets[i]` on were written at `origins[i]`.

    Only `cut` and `join` keep the places. A method of `str` gives a plain string.
    """

    __slots__ = ("offsets", "origins")
    offsets: Sequence[int]
    origins: Sequence[Origin]


def _text(value: str, offsets: Sequence[int], origins: Sequence[Origin]) -> Text:
    text = Text(value)
    text.offsets = offsets
    text.origins = origins
    return text


def placed(value: str, origin: Origin) -> Text:
    """Return `value` with the place `origin`, unless it already has a place."""
    return value if isinstance(value, Text) else _text(value, (0,), (origin,))


def origin_of(value: str, position: int = 0) -> Origin:
    if not isinstance(value, Text):
        return NOWHERE
    return value.origins[bisect_right(value.offsets, position) - 1]


def cut(value: str, start: int, end: int | None = None) -> str:
    if not isinstance(value, Text):
        return value[start:end]
    offsets = value.offsets
    first = bisect_right(offsets, start)
    if first == len(offsets) or (end is not None and offsets[first] >= end):
        return _text(value[start:end], (0,), (value.origins[first - 1],))
    last = len(offsets) if end is None else bisect_left(offsets, end)
    moved = [0, *(offset - start for offset in offsets[first:last])]
    return _text(value[start:end], moved, value.origins[first - 1 : last])


def join(values: Sequence[str], separator: str = "") -> str:
    if len(values) == 1:
        return values[0]
    check_length(sum(map(len, values)) + len(separator) * len(values))
    offsets: list[int] = []
    origins: list[Origin] = []
    length = 0
    for value in values:
        if value and isinstance(value, Text):
            if not offsets and not length:
                offsets += value.offsets
                origins += value.origins
            elif len(value.offsets) > 1 or not origins or origins[-1] != value.origins[0]:
                offsets += [offset + length for offset in value.offsets]
                origins += value.origins
        length += len(value) + len(separator)
    if not offsets:
        return separator.join(values)
    offsets[0] = 0
    return _text(separator.join(values), offsets, origins)


def lines_of(value: str) -> list[str]:
    """Each line, without its newline."""
    if value.count("\n") > MAX_LINES:
        raise Unsupported
    return [
        cut(value, found.start(), found.end(1))
        for found in re.finditer(r"(.*)\n?", value)
        if found[0]
    ]


def unlines(lines: Iterable[str]) -> str:
    return join([*lines, ""], "\n")


def from_document(document: Document) -> Text:
    lines = document.text.split("\n", MAX_LINES + 1)
    if len(lines) > MAX_LINES + 1:
        raise LimitError(f"the script is longer than the limit of {MAX_LINES:,} lines")
    offsets = [0, *accumulate(len(line) + 1 for line in lines[:-1])]
    return _text(document.text, offsets, [document.at(i + 1) for i in range(len(lines))])


def embedded(value: str, start: Origin, source: Document) -> Text:
    """Return a text from a YAML file, with each part at its line, even if the lines were folded."""
    if not start.line or start.file != source.start.file or len(value.split(None, 1)) < 2:
        return placed(value, start)
    lines = source.text.split("\n")[start.line - (source.start.line or 1) :]
    offsets, origins, position = [0], [start], 0
    for index, line in enumerate(lines[: len(value)]):
        # Variables may have been expanded and quotes removed, so match the line's plain start.
        line = line.strip()
        probe = line if line in value else re.split(r"""[$"'\\]""", line)[0]
        found = value.find(probe, position) if probe else -1
        if found < 0 or not (found == 0 or value[found - 1].isspace()):
            continue
        if found > offsets[-1]:
            offsets.append(found)
            origins.append(Origin(start.file, start.line + index))
        position = found + len(probe)
        if not value[position:].strip():
            break
    return _text(value, offsets, origins)


def to_document(value: str, fallback: Origin) -> Document:
    """A written file. It has line numbers only if its lines follow those of its source."""
    body = value.rstrip("\n")
    if "\n" not in body:
        start = origin_of(value)
        return Document(str(value), start if start.file else fallback)
    first, last = origin_of(value, body.find("\n")), origin_of(value, body.rfind("\n"))
    if first.line and last == Origin(first.file, first.line + body.count("\n") - 1):
        return Document(str(value), first)
    return Document(str(value), Origin(first.file or fallback.file))


class Masks:
    """Swaps each hole for one private character, so that no pattern can match inside its label."""

    __slots__ = ("holes",)

    def __init__(self) -> None:
        self.holes: dict[str, str] = {}

    def hide(self, value: str) -> str:
        return HOLE.sub(self._mask, value) if has_hole(value) else value

    def _mask(self, found: re.Match[str]) -> str:
        check_items(len(self.holes))
        return self.holes.setdefault(found[0], chr(_FIRST_MASK + len(self.holes)))

    def reveal(self, value: str) -> str:
        if not self.holes:
            return value
        return value.translate({ord(mask): each for each, mask in self.holes.items()})


def known(*values: str) -> None:
    """Raise Unsupported if any of `values` holds a hole."""
    if any(map(has_hole, values)):
        raise Unsupported


def integer(value: str) -> int:
    if not re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", value):
        raise Unsupported
    return int(value)


_ESCAPES = dict(zip("abeEfnrtv\\", "\a\b\x1b\x1b\f\n\r\t\v\\", strict=True))


def unescape(value: str, also: str = "") -> str:
    """Decode backslash escapes, as `$'...'`, `echo -e` and `printf` do."""

    def decode(found: re.Match[str]) -> str:
        code = found[1]
        if code[0] in "01234567":
            return chr(int(code, 8) % 256)
        if len(code) > 1:
            return chr(int(code[1:], 16))
        return code if code in also else _ESCAPES.get(code, found[0])

    if "\\" not in value:
        return value
    return re.sub(r"\\(0?[0-7]{1,3}|x[0-9a-fA-F]{1,2}|.)", decode, value)
