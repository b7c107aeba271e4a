"""`# trainguard: ignore[RULE, ...]` comments."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainguard.model.files import Document, InputError, load
from trainguard.model.settings import Origin

_DIRECTIVE = r"(?:#|//)\s*trainguard:\s*ignore\b\s*(?:\[([^\]]{0,2000})\])?"


class Directive(NamedTuple):
    rules: tuple[str, ...]
    origin: Origin
    # The lines that it covers, or None for the whole file.
    lines: range | None


class Sources:
    """The lines of the files that findings refer to. Each file is read once."""

    def __init__(self) -> None:
        self._lines: dict[str | None, list[str]] = {None: []}
        self._directives: dict[str | None, list[Directive]] = {}

    def remember(self, document: Document) -> None:
        """Keep a file that has been read already, or that cannot be read again."""
        self._lines[document.start.file] = document.text.removeprefix("\ufeff").split("\n")

    def lines(self, file: str | None) -> list[str]:
        if file is not None and file not in self._lines:
            try:
                self._lines[file] = load(file).text.removeprefix("\ufeff").split("\n")
            except InputError:
                self._lines[file] = []
        return self._lines[file]

    def texts(self) -> Iterator[str]:
        """Return the text of each file that has been read so far."""
        return ("\n".join(lines) for lines in self._lines.values())

    def directives(self, file: str | None) -> list[Directive]:
        if file not in self._directives:
            self._directives[file] = _directives(file, self.lines(file))
        return self._directives[file]

    def silence(self, rule_id: str, places: Iterable[Origin]) -> bool:
        """Return whether a comment for the rule covers any of the places."""
        return any(
            rule_id in each.rules and (each.lines is None or line in each.lines)
            for file, line in places
            for each in self.directives(file)
        )


def _directives(file: str | None, lines: list[str]) -> list[Directive]:
    """A comment covers the command on its line or below it. Otherwise it covers the whole file."""
    if not any("trainguard:" in line for line in lines):
        return []
    found: list[Directive] = []
    waiting: list[Directive] = []
    first, in_header = 1, True
    for number, line in enumerate([*lines, ""], 1):
        code = line.strip()
        is_comment = code.startswith(("#", "//"))
        if in_header and code and not is_comment:
            found, waiting, in_header = found + waiting, [], False
        if "trainguard:" in line and (match := re.search(_DIRECTIVE, line)):
            rules = tuple((match[1] or "").lower().replace(",", " ").split())
            waiting.append(Directive(rules, Origin(file, number), None))
        if not is_comment and not code.endswith("\\"):
            covered = range(first, number + 1) if code else None
            found += [each._replace(lines=covered) for each in waiting]
            waiting, first = [], number + 1
    return found
