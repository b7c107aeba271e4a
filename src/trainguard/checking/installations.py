"""Finds the packages of the Python environment that a command runs in. Nothing is imported."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence

from trainguard.model.command import Command
from trainguard.model.files import Files, short_path
from trainguard.model.holes import shown
from trainguard.model.settings import Settings
from trainguard.model.versions import OWN_INSTALLATION, Installation
from trainguard.util import package_metadata


def installation_of(command: Command, packages: Sequence[str]) -> Installation:
    python = command.python
    if python.unknown:
        return Installation.unseen(python.unknown.reason)
    prefix = python.prefix or _activated_by_caller(command.env)
    path = _python_path(command)
    added = [each for each in path if any(name.endswith(".dist-info") for name in _names_in(each))]
    checkouts = tuple(
        (package, shown(folder))
        for folder in path
        for package in packages
        if folder not in added and _holds_source_of(package, folder)
    )
    if prefix is None:
        if not added:
            return Installation(checkouts=checkouts) if checkouts else OWN_INSTALLATION
        place = "here or on the script's PYTHONPATH"
        return Installation(place, (*added, *sys.path), checkouts=checkouts)
    interpreters = (os.path.join(prefix, "bin", name) for name in ("python", "python3"))
    return Installation(
        f"in {short_path(prefix)}" + (" or on the script's PYTHONPATH" if added else ""),
        (*added, *_package_folders(prefix)),
        next(filter(os.path.exists, interpreters), None),
        checkouts=checkouts,
    )


def _activated_by_caller(env: Settings) -> str | None:
    """Return the environment that the job inherits, if trainguard is installed in another one.

    That is the case after `pipx install`, or with one copy for all the users of a cluster.
    """
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        prefix = env.setting(name).raw
        if isinstance(prefix, str) and os.path.isdir(prefix):
            is_own = os.path.realpath(prefix) == os.path.realpath(sys.prefix)
            # conda activates its base environment in every shell, whatever the job will use.
            trains = not is_own and package_metadata.version("torch", _package_folders(prefix))
            return prefix if trains else None
    return None


def _python_path(command: Command) -> list[str]:
    """Return the folders that the script itself puts on PYTHONPATH."""
    setting = command.env.setting("PYTHONPATH")
    if not (setting.origin.file and isinstance(setting.raw, str)):
        return []
    return [command.files.resolve(each) for each in setting.raw.split(":")[:100] if each]


def _holds_source_of(package: str, folder: str) -> bool:
    words = package.split("-")
    if os.path.isdir(folder):
        return os.path.isfile(os.path.join(folder, *words, "__init__.py"))
    # Of a folder that is not on this machine, only the name is known.
    name = os.path.basename(folder.removesuffix("/src")).lower()
    return re.split(r"[-_.]", name)[0] == words[0]


def _package_folders(prefix: str) -> tuple[str, ...]:
    folders = _site_packages(prefix)
    config = Files(prefix).text_at_hand("pyvenv.cfg") or ""
    inherits = "true" in config and re.search(r"include-system-site-packages\s*=\s*true", config)
    if inherits and (home := re.search(r"(?m)^home\s*=\s*(.*\S)", config)):
        folders += _site_packages(os.path.dirname(home[1]))
    return folders


def _site_packages(prefix: str) -> tuple[str, ...]:
    libraries = [os.path.join(prefix, each) for each in ("lib", "lib64", "local/lib")]
    folders = (
        os.path.join(library, python, name)
        for library in libraries
        for python in _names_in(library)
        if python.startswith("python3")
        for name in ("site-packages", "dist-packages")
    )
    return tuple(filter(os.path.isdir, folders))


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder), reverse=True)
    except (OSError, ValueError):
        return []
