"""Finds the packages of the Python environment that a command runs in. Nothing is imported."""

from __future__ import annotations

import os
import re
import sys

from trainguard.model.command import Command
from trainguard.model.files import Files, short_path
from trainguard.model.holes import has_hole
from trainguard.model.settings import Settings
from trainguard.model.versions import OWN_INSTALLATION, Installation
from trainguard.util import package_metadata


def installation_of(command: Command) -> Installation:
    python = command.python
    if python.unknown:
        return Installation.unseen(python.unknown.reason)
    prefix = python.prefix or _activated_by_caller(command.env)
    added = _python_path(command)
    if prefix is None:
        if not added:
            return OWN_INSTALLATION
        return Installation("here or on the script's PYTHONPATH", (*added, *sys.path))
    interpreters = (os.path.join(prefix, "bin", name) for name in ("python", "python3"))
    return Installation(
        f"in {short_path(prefix)}" + (" or on the script's PYTHONPATH" if added else ""),
        (*added, *_package_folders(prefix)),
        next(filter(os.path.exists, interpreters), None),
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
    """Return the folders with installed packages that the script itself puts on PYTHONPATH."""
    setting = command.env.setting("PYTHONPATH")
    if not (setting.origin.file and isinstance(setting.raw, str)):
        return []
    folders = (command.files.resolve(each) for each in setting.raw.split(":")[:100] if each)
    return [
        folder
        for folder in folders
        if not has_hole(folder) and any(name.endswith(".dist-info") for name in _names_in(folder))
    ]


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
