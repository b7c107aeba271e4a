"""What each release of a framework accepts, from data that `tools/tables` extracts from them.

The file is {"releases": [oldest, ..., newest], "entries": {key: [[first, last, facts], ...]}},
where `first` and `last` index the releases and `facts` is any JSON object.
"""

from __future__ import annotations

import bisect
import json
import os
from collections.abc import Iterator
from typing import Any, ClassVar

from packaging.version import Version

from trainguard.model.versions import release

Facts = dict[str, Any]


class Table:
    # Every table that has been loaded, by its path. `check` shows only their settings' values.
    loaded: ClassVar[dict[str, Table]] = {}

    def __init__(self, path: str | os.PathLike[str]) -> None:
        with open(path, "rb") as file:
            data = json.load(file)
        self.releases: list[str] = data["releases"]
        self._spans: dict[str, list[tuple[int, int, Facts]]] = data["entries"]
        self._by_index: dict[int, dict[str, Facts]] = {}
        Table.loaded[os.fspath(path)] = self

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def _index(self, version: Version) -> int:
        """A release that the table lacks is assumed to be the same as the release before it."""
        return max(0, bisect.bisect_right(self.releases, version, key=release) - 1)

    def at(self, version: Version) -> dict[str, Facts]:
        """The entries of one release."""
        index = self._index(version)
        if index not in self._by_index:
            self._by_index[index] = {
                key: facts
                for key, spans in self._spans.items()
                for first, last, facts in spans
                if first <= index <= last
            }
        return self._by_index[index]

    def __contains__(self, key: str) -> bool:
        return key in self._spans

    def between(self, oldest: Version, newest: Version) -> dict[str, list[Facts]]:
        """Each form that each entry has in a range of releases, the oldest first."""
        low, high = self._index(oldest), self._index(newest)
        forms = {
            key: [facts for first, last, facts in spans if first <= high and last >= low]
            for key, spans in self._spans.items()
        }
        return {key: each for key, each in forms.items() if each}

    def ever(self) -> dict[str, Facts]:
        """Return the entries of all releases, each in its most recent form."""
        return {key: spans[-1][2] for key, spans in self._spans.items()}

    def history(self, key: str) -> list[Facts | None]:
        """Return each form that an entry has had. The list holds None if some release lacks it."""
        spans = self._spans.get(key, [])
        covered = sum(last - first + 1 for first, last, _ in spans)
        return [facts for _, _, facts in spans] + [None] * (covered < len(self.releases))

    def removed_in(self, key: str, version: Version) -> str | None:
        """Return the release that removed a key which `version` lacks, if an earlier one had it."""
        index = self._index(version)
        ends = [last for _, last, _ in self._spans.get(key, []) if last < index]
        return self.releases[ends[-1] + 1] if ends else None

    def added_in(self, key: str, version: Version) -> str | None:
        """Return the first later release that has a key which `version` lacks, if there is one."""
        index = self._index(version)
        starts = [first for first, _, _ in self._spans.get(key, []) if first > index]
        return self.releases[starts[0]] if starts else None
