"""Turns the names that the user gave into files to read: directories and standard input."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainguard.model.files import MAX_FILE_BYTES, Document, InputError, document_of, load

_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".sbat", ".job", ".sub", ".pbs", ".qsub")
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
# A folder that holds one of these is a Python environment.
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_SKIPPED_FOLDERS = ("node_modules", "site-packages", "__pycache__", "wandb")
MAX_FILES = 10_000
MAX_ENTRIES = 200_000


class Input(NamedTuple):
    path: str
    # Whether it was only found in a directory. Such a file need not hold a launch.
    found: bool = False

    @property
    def is_script(self) -> bool:
        return not self.path.endswith(_CONFIG_SUFFIXES)

    def load(self) -> Document:
        """Raises InputError if the file cannot be used."""
        if self.path in ("-", "/dev/stdin"):
            return _read_standard_input()
        return load(self.path)


def inputs_named(paths: Iterable[str]) -> list[Input]:
    """Return each file once. Raises InputError if a directory is too large."""
    inputs: dict[str, Input] = {}
    for path in paths:
        if path != "-" and os.path.isdir(path):
            for file in _files_in(path):
                inputs.setdefault(file, Input(file, found=True))
        else:
            inputs[path] = Input(path)
    return list(inputs.values())


def _read_standard_input() -> Document:
    try:
        return document_of(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "<stdin>")
    except (AttributeError, OSError, ValueError):
        raise InputError("standard input cannot be read") from None


def _files_in(directory: str) -> list[str]:
    files = []
    for count, path in enumerate(_walk(directory)):
        if path.endswith(_SCRIPT_SUFFIXES + _CONFIG_SUFFIXES) or _is_shell_without_suffix(path):
            files.append(os.path.normpath(path))
        if len(files) > MAX_FILES or count > MAX_ENTRIES:
            limit = f"{MAX_FILES:,} scripts and configs, or {MAX_ENTRIES:,} files"
            raise InputError(f"{directory}: more than the limit of {limit}; name a part of it")
    # Scripts come first, so that a config is judged with the launch that names it.
    return sorted(files, key=lambda path: (path.endswith(_CONFIG_SUFFIXES), path))


def _walk(directory: str) -> Iterator[str]:
    for folder, folders, names in os.walk(directory):
        if _ENVIRONMENT_MARKS.intersection(folders + names):
            folders.clear()
            continue
        folders[:] = [each for each in folders if each[0] != "." and each not in _SKIPPED_FOLDERS]
        yield from (os.path.join(folder, name) for name in names)


def _is_shell_without_suffix(path: str) -> bool:
    if "." in os.path.basename(path) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            first = file.readline(200)
    except OSError:
        return False
    return first.startswith(b"#!") and b"sh" in first
