"""Finds values and their lines in a YAML job spec, whatever shape the file has."""

from __future__ import annotations

import re
from typing import Any

from trainguard.api import (
    ConfigFile,
    ConfigSyntaxError,
    Document,
    InputError,
    Origin,
    Setting,
    Unknown,
    load_yaml_documents,
)

MAX_NODES = 100_000


class Entry:
    """A place in a YAML document. A missing entry has the value None and no children."""

    def __init__(self, config: ConfigFile, source: Document, *path: str | int) -> None:
        self._config, self._source, self.path = config, source, path
        self.value: Any = config.get(*path)

    def __getitem__(self, key: str | int) -> Entry:
        return Entry(self._config, self._source, *self.path, key)

    def __bool__(self) -> bool:
        return self.value is not None

    @property
    def key(self) -> str:
        return str(self.path[-1]) if self.path else ""

    @property
    def origin(self) -> Origin:
        return self._config.origin(*self.path)

    @property
    def children(self) -> list[Entry]:
        if isinstance(self.value, list):
            return [self[index] for index in range(len(self.value))]
        return [self[key] for key in self.value] if isinstance(self.value, dict) else []

    def descendants(self) -> list[Entry]:
        return [each for child in self.children for each in (child, *child.descendants())]

    def named(self, name: str) -> Entry:
        """Return the item of this list that has the given `name` key."""
        return next((each for each in self.children if each["name"].value == name), self[name])

    @property
    def text(self) -> str:
        """The value as text, which is empty for a missing entry, a list or a mapping."""
        if self.value is None or isinstance(self.value, list | dict):
            return ""
        return self._range() or str(self.value)

    @property
    def is_number_or_boolean(self) -> bool:
        return isinstance(self.value, int | float) and not self._range()

    def _range(self) -> str | None:
        """PyYAML reads `1:4` and `12:30:00` as numbers in base 60, but Kubernetes reads text."""
        if isinstance(self.value, int) and self.value >= 60:
            for text in re.findall(r"\b[1-9]\d{0,5}(?::[0-5]?\d){1,2}\b", self._source.text):
                if self.value == sum(int(n) * 60**i for i, n in enumerate(text.split(":")[::-1])):
                    return str(text)
        return None

    @property
    def document(self) -> Document:
        return Document(self.text, self._config.document(*self.path).start)

    def count(self, default: int = 1) -> Setting[int]:
        if not self:
            return Count(self.key, default, self.origin, f"{self.key}: {default} (the default)")
        if re.fullmatch("[0-9]{1,6}", self.text) and int(self.text) <= MAX_NODES:
            return Count(self.key, int(self.text), self.origin, f"{self.key}: {self.text}")
        reason = f"{self.key} is not a count from 0 to {MAX_NODES:,}"
        return Setting(self.key, Unknown(reason), self.origin)


class NotYaml(InputError):
    """The file has a syntax error, so it may be a template or another kind of file."""


def read_documents(document: Document) -> list[Entry]:
    try:
        return [Entry(config, document) for config in load_yaml_documents(document)]
    except ConfigSyntaxError as fault:
        file, line = fault.origin
        raise NotYaml(f"{file}:{line}: not valid YAML: {fault}") from None


class Count(Setting[int]):
    """A count that messages show as the spec writes it, such as `accelerators: H100:8`."""

    def __init__(self, name: str, count: int, origin: Origin, written: str) -> None:
        super().__init__(name, count, origin)
        self._written = written

    def __str__(self) -> str:
        return self._written


def total(name: str, counts: list[Setting[int]]) -> Setting[int]:
    """Return the sum of the counts of a job's roles."""
    if len(counts) == 1:
        return counts[0]
    if unknown := next((each for each in counts if not each.known), None):
        return unknown
    values = [each.value for each in counts]
    return Count(name, sum(values), counts[-1].origin, f"{name}: {' + '.join(map(str, values))}")
