"""The entry points and versions of installed distributions.

importlib.metadata would answer too, but importing and asking it is a quarter of a cold `check`.
Here only the folders of `sys.path` are looked at, which is where installers put metadata.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys


def canonical(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


@functools.cache
def _folders() -> dict[str, str]:
    """Each distribution's metadata folder. The first on the path wins, as it does for imports."""
    found: dict[str, str] = {}
    for root in sys.path:
        try:
            names = os.listdir(root or ".")
        except (OSError, TypeError, ValueError):
            continue
        for name in names:
            if name.endswith((".dist-info", ".egg-info")):
                package = canonical(name.rpartition(".")[0].partition("-")[0])
                found.setdefault(package, os.path.abspath(os.path.join(root, name)))
    return found


def _lines(path: str, most: int | None = None) -> list[str]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return [line.strip() for line in itertools.islice(file, most)]
    except OSError:
        return []


def version(package: str) -> str | None:
    folder = _folders().get(canonical(package))
    # An old egg-info is a file, not a folder.
    for path in (f"{folder}/METADATA", f"{folder}/PKG-INFO", folder) if folder else ():
        for line in _lines(path, 50):
            if line.startswith("Version:"):
                return line.partition(":")[2].strip()
    return None


def entry_points(group: str) -> dict[str, str]:
    """By name, each entry point's "module" or "module:object"."""
    found: dict[str, str] = {}
    for folder in _folders().values():
        lines = _lines(f"{folder}/entry_points.txt")
        if f"[{group}]" in lines:
            section = lines[lines.index(f"[{group}]") + 1 :]
            for line in itertools.takewhile(lambda each: not each.startswith("["), section):
                if point := re.match(r"([^#=][^=]*?)\s*=\s*([\w.]+)\s*(:\s*[\w.]+)?", line):
                    found.setdefault(point[1], point[2] + (point[3] or "").replace(" ", ""))
    return found
