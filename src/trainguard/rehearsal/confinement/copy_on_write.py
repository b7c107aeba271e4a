"""A copy-on-write view of the whole file system, kept in a scratch folder.

Before a real folder is first changed, it is copied with an empty placeholder for each entry. From
then on the copy decides which names exist. A placeholder can be listed, renamed and deleted like
any file, and opening it leads to the real entry. A real file is copied only when it is written.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tempfile
from typing import NamedTuple

from .linux import is_within
from .paused_calls import failure

_MOST_LINKS = 40


class Entry(NamedTuple):
    folder: str
    # Empty if the path names a folder by way of "/", "." or "..".
    name: str
    # Where the entry really is. It need not exist.
    source: str
    # True if the kernel, given the same path, would arrive somewhere else.
    moved: bool


class CopyOnWrite:
    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._store = tempfile.mkdtemp(dir=scratch)
        self._copy_of: dict[str, str] = {}
        self._original_of: dict[str, str] = {}
        # The real entry behind each placeholder. The key is the inode, which survives a rename.
        self._placeholders: dict[int, str] = {}
        # The target of each real path that is a symbolic link, and "" for every other real path.
        self._links: dict[str, str] = {}

    def is_ours(self, path: str) -> bool:
        return is_within(path, self._scratch)

    def find(self, start: str, path: str, follow: bool) -> Entry:
        """Resolve a path as the kernel would, if the program's changes were real."""
        source = self._original_of.get(start, start)
        folder, name, moved, links = source, "", source != start, 0
        pending = path.split("/")[::-1]
        while pending:
            part = pending.pop()
            if not part:
                continue
            if part in (".", ".."):
                if not os.path.isdir(source):
                    return Entry(source, part, f"{source}/{part}", moved)
                parent = os.path.dirname(source) if part == ".." else source
                folder = source = self._original_of.get(parent, parent)
                name = ""
                continue
            folder, name = source, part
            plain = f"{folder.rstrip('/')}/{name}"
            if is_within(plain, "/proc"):  # Its links mean something else in each process.
                return Entry("/proc", "", "/".join([plain, *pending[::-1]]), False)
            source = self._source(folder, name, plain)
            moved = moved or source != plain
            if (pending or follow) and (target := self._link(source)):
                links += 1
                if links > _MOST_LINKS:
                    raise failure(errno.ELOOP)
                pending += target.split("/")[::-1]
                source, name = "/" if target.startswith("/") else folder, ""
        return Entry(folder, name, source, moved)

    def content(self, entry: Entry) -> str:
        """Return the path to read, which for a changed folder is its copy."""
        return self._copy_of.get(entry.source, entry.source)

    def visible_name(self, path: str) -> str:
        """Return the path by which the program knows a folder."""
        if not is_within(path, self._store):
            return path
        number, _, rest = path[len(self._store) + 1 :].partition("/")
        return os.path.normpath(os.path.join(self._original_of[f"{self._store}/{number}"], rest))

    def slot(self, entry: Entry) -> str:
        """Return the path at which an entry can be created, renamed or deleted."""
        if not entry.name:
            raise failure(errno.EBUSY)
        return os.path.join(self.writable_folder(entry.folder), entry.name)

    def writable_folder(self, folder: str) -> str:
        if self.is_ours(folder):
            os.stat(f"{folder}/.")  # It fails unless this is a folder.
            return folder
        if is_within(folder, "/proc") or is_within(folder, "/sys"):
            raise failure(errno.EACCES)
        if folder not in self._copy_of:
            entries = list(os.scandir(folder))
            copy = tempfile.mkdtemp(dir=self._store)
            os.chmod(copy, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)
            for entry in entries:
                placeholder = f"{copy}/{entry.name}"
                if entry.is_symlink():
                    os.symlink(os.readlink(entry), placeholder)
                elif entry.is_dir():
                    os.mkdir(placeholder)
                else:
                    os.close(os.open(placeholder, os.O_CREAT | os.O_WRONLY))
                self._placeholders[os.lstat(placeholder).st_ino] = entry.path
            self._copy_of[folder], self._original_of[copy] = copy, folder
        return self._copy_of[folder]

    def writable_file(self, entry: Entry, keep_content: bool) -> str:
        """Return the path at which a file can be written, after copying it if it is real."""
        if self.is_ours(entry.source):
            return entry.source
        if os.path.isdir(entry.source) and not os.path.islink(entry.source):
            raise failure(errno.EISDIR)
        slot = self.slot(entry)
        if (inode := self.inode(slot)) in self._placeholders:
            if not os.path.islink(slot):
                if keep_content and os.path.isfile(entry.source):
                    shutil.copyfile(entry.source, slot)
                os.chmod(slot, os.stat(entry.source).st_mode & 0o777 | stat.S_IRUSR | stat.S_IWUSR)
            self.forget(inode)
        return slot

    @staticmethod
    def inode(slot: str) -> int:
        try:
            return os.lstat(slot).st_ino
        except OSError:
            return 0

    def forget(self, inode: int) -> None:
        """Record that a file is no placeholder any more. The kernel reuses its inode."""
        self._placeholders.pop(inode, None)

    def _source(self, folder: str, name: str, plain: str) -> str:
        if folder in self._copy_of:
            slot = f"{self._copy_of[folder]}/{name}"
        elif self.is_ours(folder):
            slot = plain
        else:
            return plain
        return self._original_of.get(slot) or self._placeholders.get(self.inode(slot), slot)

    def _link(self, path: str) -> str:
        if (target := self._links.get(path)) is None:
            try:
                target = os.readlink(path)
            except OSError:
                target = ""
            if not self.is_ours(path):
                self._links[path] = target
        return target
