"""A parsed config file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainguard.model.files import Document
from trainguard.model.settings import Origin, Setting, Settings

MAX_DEPTH = 32

# The keys and list indexes that lead to a value.
KeyPath = tuple[str | int, ...]


def name_of(document: Document) -> str:
    return document.start.file or "the inline config"


class ConfigSyntaxError(Exception):
    """The text is not valid. The message is a clause, such as "it is not UTF-8"."""

    def __init__(self, cause: str, origin: Origin) -> None:
        super().__init__(cause)
        self.origin = origin


class ConfigFile(NamedTuple):
    data: Any
    start: Origin
    origins: Mapping[KeyPath, Origin]
    # Keys that occur twice in one block. `data` holds the last value.
    duplicates: Sequence[KeyPath] = ()
    # For Hjson: why the text is not also strict JSON.
    not_json: ConfigSyntaxError | None = None
    # For YAML: the first line of each text that does not start on the line of its key.
    text_starts: Mapping[KeyPath, Origin] = {}

    def origin(self, *path: str | int) -> Origin:
        """Return the line of a key, or else of the nearest block around it."""
        while path and path not in self.origins:
            path = path[:-1]
        return self.origins.get(path, self.start)

    def get(self, *path: str | int) -> Any:
        """Return the value at a path, or None."""
        value = self.data
        for step in path:
            if isinstance(value, list) and isinstance(step, int) and step < len(value):
                value = value[step]
            elif isinstance(value, dict):
                value = value.get(step)
            else:
                return None
        return value

    def document(self, *path: str | int) -> Document:
        """Return a text value, such as an embedded script, with the line on which it starts."""
        return Document(str(self.get(*path)), self.text_starts.get(path) or self.origin(*path))

    def settings(self) -> Settings:
        """Return every key by its dotted path, blocks included. Each is named by its own key."""
        entries = {
            ".".join(path): Setting(path[-1], value, self.origin(*path))
            for path, value in _keys(self.data, ())
        }
        return Settings(entries, self.start)


def _keys(block: Any, prefix: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in block.items() if isinstance(block, dict) else ():
        yield (*prefix, str(key)), value
        yield from _keys(value, (*prefix, str(key)))
