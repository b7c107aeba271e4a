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
from collections.abc import Iterator

Folders = tuple[str, ...] | None


def canonical(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


@functools.cache
def _distributions(folders: Folders) -> dict[str, str]:
    """Return each distribution's metadata folder. The first one wins, as it does for imports."""
    found: dict[str, str] = {}
    for root in sys.path if folders is None else folders:
        try:
            names = os.listdir(root or ".")
        except (OSError, TypeError, ValueError):
            continue
        for name in names:
            if name.endswith((".dist-info", ".egg-info")):
                package = canonical(name.rpartition(".")[0].partition("-")[0])
                found.setdefault(package, os.path.join(os.path.abspath(root), name))
    return found


def forget() -> None:
    """Forget what was read, since packages may have been installed or removed."""
    _distributions.cache_clear()
    version.cache_clear()
    requirements.cache_clear()


def _lines(path: str) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            yield from file
    except OSError:
        return


def metadata_folder(package: str, folders: Folders = None) -> str | None:
    return _distributions(folders).get(canonical(package))


def _field(name: str, package: str, folders: Folders) -> Iterator[str]:
    """Yield the values of one field of the package's metadata."""
    folder = metadata_folder(package, folders)
    # An old egg-info is a file, not a folder.
    for path in (f"{folder}/METADATA", f"{folder}/PKG-INFO", folder) if folder else ():
        for line in itertools.takewhile("\n".__ne__, _lines(path)):
            if line.startswith(name):
                yield line.partition(":")[2].strip()


@functools.cache
def version(package: str, folders: Folders = None) -> str | None:
    if stated := next(_field("Version:", package, folders), None):
        return stated
    named = re.search(r"-(\d[^-/]*)\.dist-info$", metadata_folder(package, folders) or "")
    return named[1] if named else None


@functools.cache
def requirements(package: str, folders: Folders = None) -> list[str]:
    """Return what the package declares that it needs, such as "torch>=2.4"."""
    return list(_field("Requires-Dist:", package, folders))


def entry_points(group: str) -> dict[str, str]:
    """Return each entry point's "module" or "module:object", by its name."""
    found: dict[str, str] = {}
    for folder in _distributions(None).values():
        lines = [line.strip() for line in _lines(f"{folder}/entry_points.txt")]
        if f"[{group}]" in lines:
            section = lines[lines.index(f"[{group}]") + 1 :]
            for line in itertools.takewhile(lambda each: not each.startswith("["), section):
                if point := re.match(r"([^#=][^=]*?)\s*=\s*([\w.]+)\s*(:\s*[\w.]+)?", line):
                    found.setdefault(point[1], point[2] + (point[3] or "").replace(" ", ""))
    return found
