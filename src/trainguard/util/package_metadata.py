"""Reads the versions, requirements and entry points of installed distributions.

importlib.metadata gives the same answers, but it would add a quarter to the time of a cold `check`.
Every function takes the folders to search. None stands for this process's own `sys.path`.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys

Folders = tuple[str, ...] | None


def canonical(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


class Distribution:
    """An installed package. `path` is its metadata folder or, for an old egg, its metadata file."""

    def __init__(self, path: str) -> None:
        self.path = path

    @functools.cached_property
    def version(self) -> str | None:
        if stated := self._field("Version"):
            return stated[0]
        named = re.search(r"-(\d[^-/]*)\.dist-info$", self.path)
        return named[1] if named else None

    @functools.cached_property
    def requirements(self) -> list[str]:
        """What the package declares that it needs, such as "torch>=2.4"."""
        return self._field("Requires-Dist")

    @functools.cached_property
    def _header(self) -> str:
        paths = (f"{self.path}/METADATA", f"{self.path}/PKG-INFO", self.path)
        return "\n" + next(filter(None, map(_text, paths)), "").partition("\n\n")[0]

    def _field(self, name: str) -> list[str]:
        return [each.partition("\n")[0].strip() for each in self._header.split(f"\n{name}:")[1:]]


_caches: dict[Folders, dict[str, Distribution]] = {}


def _distributions(folders: Folders) -> dict[str, Distribution]:
    """Return each distribution by its name. The first one wins, as it does for imports."""
    if folders in _caches:
        return _caches[folders]
    found: dict[str, Distribution] = {}
    for root in sys.path if folders is None else folders:
        try:
            root = os.path.abspath(root)
            names = os.listdir(root)
        except (OSError, TypeError, ValueError):
            continue
        for name in names:
            if name.endswith((".dist-info", ".egg-info")):
                package = canonical(name.rpartition(".")[0].partition("-")[0])
                found.setdefault(package, Distribution(os.path.join(root, name)))
    _caches[folders] = found
    return found


def forget(folders: Folders = None) -> None:
    """Forget what was read in these folders, since packages may have been installed or removed."""
    _caches.pop(folders, None)


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").replace("\r\n", "\n")
    except OSError:
        return ""


def find(package: str, folders: Folders = None) -> Distribution | None:
    return _distributions(folders).get(canonical(package))


def version(package: str, folders: Folders = None) -> str | None:
    found = find(package, folders)
    return found.version if found else None


def entry_points(group: str) -> dict[str, str]:
    """Return each entry point's "module" or "module:object", by its name."""
    found: dict[str, str] = {}
    for each in _distributions(None).values():
        text = _text(f"{each.path}/entry_points.txt")
        lines = [line.strip() for line in text.split("\n")] if group in text else []
        if f"[{group}]" in lines:
            section = lines[lines.index(f"[{group}]") + 1 :]
            for line in itertools.takewhile(lambda line: not line.startswith("["), section):
                if point := re.match(r"([^#=][^=]*?)\s*=\s*([\w.]+)\s*(:\s*[\w.]+)?", line):
                    found.setdefault(point[1], point[2] + (point[3] or "").replace(" ", ""))
    return found
