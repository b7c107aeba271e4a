"""The files that a launch will see: those on disk, and those that its script writes."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Mapping
from typing import NamedTuple

from trainguard.model.holes import HOLE, has_hole
from trainguard.model.settings import NotKnown, Origin, Unknown
from trainguard.model.workdir import WorkdirGuess, proves_absent

MAX_FILE_BYTES = 2**20


class InputError(Exception):
    """Input that cannot be used. The message names the file, the place and the cause."""


class Document(NamedTuple):
    """A file's text, exactly as saved: byte-order mark and carriage returns included.

    Text that a script wrote may hold holes, and `start` is then its first line in that script.
    """

    text: str
    start: Origin

    def at(self, line: int) -> Origin:
        """The origin of a line of the text, counted from 1."""
        file, first = self.start
        return Origin(file, first and first + line - 1)


def short_path(path: str) -> str:
    """Return the path relative to the working directory, if it is inside that directory."""
    with contextlib.suppress(OSError):  # a running job's directory may have been deleted
        return path.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    return path


def load(path: str) -> Document:
    """Read a text file from disk. Bytes that are not UTF-8 become lone surrogates."""
    shown_path = short_path(path)
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise InputError(f"{shown_path}: a directory; name the scripts or configs in it")
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{shown_path}: not a regular file")
        with open(path, "rb") as file:
            # Asking for the limit would allocate it for every file. Those of /proc have no size.
            data = file.read(min(status.st_size or MAX_FILE_BYTES, MAX_FILE_BYTES) + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{shown_path}: {getattr(error, 'strerror', error)}") from None
    return document_of(data, shown_path)


def document_of(data: bytes, name: str) -> Document:
    """Decode the contents of a file. Raises InputError if they are too large or not text."""
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{name}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    if b"\0" in data:
        raise InputError(f"{name}: holds NUL bytes, so it is binary or UTF-16, not UTF-8")
    return Document(data.decode("utf-8", "surrogateescape"), Origin(name, 1))


class Files(NamedTuple):
    """The file system at one point of a script.

    `cwd` is absolute and may hold holes. `written` maps the absolute paths that the script has
    written so far to their contents. `doubt` says why a path that is absent here may still exist
    for the job: a container, or an earlier command that may have made it. `tree` is None in a
    running job, whose working directory is beyond doubt.
    """

    cwd: str
    written: Mapping[str, Document | Unknown] = {}
    doubt: Unknown | None = None
    tree: WorkdirGuess | None = None
    # The absolute paths that the script has made with `mkdir` so far.
    folders: frozenset[str] = frozenset()
    # Collects the absolute paths that plugins have asked `read` for.
    opened: set[str] | None = None

    def resolve(self, path: str) -> str:
        # A leading hole may itself be an absolute path.
        return os.path.normpath(path if HOLE.match(path) else os.path.join(self.cwd, path))

    def locate(self, path: str) -> str:
        """Like `resolve`, but also look for a missing file from the folders around the script."""
        full = self.resolve(path)
        if self.tree is None or full in self.written or has_hole(full) or os.path.exists(full):
            return full
        return self.tree.relocated(path, self.cwd) or full

    def read(self, path: str) -> Document | None:
        """Return the file, or None if it is certainly absent. Otherwise raise NotKnown."""
        if self.opened is not None:
            self.opened.add(self.resolve(path))
        full = self.locate(path)
        written = self.written.get(full)
        if isinstance(written, Unknown):
            raise NotKnown(written)
        if written is not None:
            return written
        if has_hole(full):
            raise NotKnown(Unknown.within(full))
        if os.path.exists(full):
            try:
                return load(full)
            except InputError as error:
                raise NotKnown(Unknown(str(error))) from None
        if self.doubt:
            raise NotKnown(Unknown(f"{path} is not here, and {self.doubt.reason}", self.doubt[1]))
        if self.tree and not proves_absent(self.tree, path, self.cwd):
            reason = f"{short_path(path)} is not here, and the job may run elsewhere"
            if os.path.isabs(short_path(path)):
                raise NotKnown(Unknown(reason, "check on a machine that has it"))
            raise NotKnown(Unknown(reason, "check from the directory that the job starts in"))
        return None

    def text_at_hand(self, path: str) -> str | None:
        """Return the text of a file that only informs a rule, or None if it cannot be read."""
        try:
            # Whether a missing file is certainly absent does not matter here, and is slow to tell.
            document = self._replace(opened=None, tree=None).read(self.locate(path))
        except NotKnown:
            return None
        return document.text if document else None

    def read_default(self, path: str) -> Document | None:
        """Read a default config. If it is absent here, assume that it is absent for the job."""
        return self._replace(doubt=None, tree=None).read(path)

    def lookalike(self, path: str) -> str | None:
        """Return the nearby file that was probably meant by a path that does not exist."""
        found = (self.tree or WorkdirGuess(self.cwd)).lookalike(path, self.cwd)
        return found and short_path(found)
