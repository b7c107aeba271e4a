"""Carries out a program's file operations in a copy-on-write view, so that they appear to work.

This works at the level of system calls, so it also covers compiled code and child processes. A
call that changes a real file's name, size or attributes is never passed on to the kernel, because
Landlock does not check all of those.
"""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import struct

from .copy_on_write import CopyOnWrite, Entry
from .linux import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
    STAT_BYTES,
    is_within,
    syscall,
)
from .paused_calls import Handler, Request, c_int, failure
from .processes import Descendants, status

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_STATX_BYTES, _STATFS_BYTES, _TIMES_BYTES = 256, 120, 32
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_SA_RESTART = 0x10000000


class FileCalls:
    """Each handler has the arguments of the system call that it is named after."""

    def __init__(self, scratch: str) -> None:
        self._files = CopyOnWrite(scratch)
        # The kernel cannot be made to enter a folder that exists only in the view. So this holds
        # the working folder of each process that is in one, and None where the kernel knows best.
        self._working_folders: dict[int, str | None] = {}

    def handlers(self) -> dict[str, Handler]:
        here, no_follow = AT_FDCWD, AT_SYMLINK_NOFOLLOW
        create = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
        return {
            "openat": self.openat,
            "open": lambda r, *a: self.openat(r, here, *a),
            "creat": lambda r, path, mode, *_: self.openat(r, here, path, create, mode),
            "newfstatat": self.newfstatat,
            "stat": lambda r, path, out, *_: self.newfstatat(r, here, path, out, 0),
            "lstat": lambda r, path, out, *_: self.newfstatat(r, here, path, out, no_follow),
            "statx": self.statx,
            "statfs": self.statfs,
            "faccessat2": self.faccessat2,
            "faccessat": lambda r, at, path, mode, *_: self.faccessat2(r, at, path, mode, 0),
            "access": lambda r, path, mode, *_: self.faccessat2(r, here, path, mode, 0),
            "readlinkat": self.readlinkat,
            "readlink": lambda r, *a: self.readlinkat(r, here, *a),
            "mkdirat": self.mkdirat,
            "mkdir": lambda r, *a: self.mkdirat(r, here, *a),
            "unlinkat": self.unlinkat,
            "unlink": lambda r, path, *_: self.unlinkat(r, here, path, 0),
            "rmdir": lambda r, path, *_: self.unlinkat(r, here, path, AT_REMOVEDIR),
            "renameat2": self.renameat2,
            "renameat": lambda r, *a: self.renameat2(r, a[0], a[1], a[2], a[3], 0),
            "rename": lambda r, old, new, *_: self.renameat2(r, here, old, here, new, 0),
            "linkat": self.linkat,
            "link": lambda r, old, new, *_: self.linkat(r, here, old, here, new, 0),
            "symlinkat": self.symlinkat,
            "symlink": lambda r, target, path, *_: self.symlinkat(r, target, here, path),
            "truncate": self.truncate,
            "fchmodat": self.fchmodat,
            "chmod": lambda r, *a: self.fchmodat(r, here, *a),
            "fchmod": lambda r, at, mode, *_: self.fchmodat(r, at, 0, mode),
            "utimensat": self.utimensat,
            **dict.fromkeys(("utime", "utimes"), lambda r, p, *_: self.utimensat(r, here, p, 0, 0)),
            "futimesat": lambda r, at, path, *_: self.utimensat(r, at, path, 0, 0),
            **dict.fromkeys(("chown", "lchown", "fchown", "fchownat"), lambda *_: 0),
            "chdir": self.chdir,
            "fchdir": lambda r, *_: self._set_working_folder(r, None),
            "getcwd": self.getcwd,
            "rt_sigaction": self.rt_sigaction,
        }

    def openat(self, r: Request, at: int, path: int, flags: int, mode: int, *_: int) -> int | None:
        flags = c_int(flags)
        if flags & os.O_PATH:  # The kernel cannot hand over such a descriptor.
            flags &= os.O_CLOEXEC | os.O_DIRECTORY | os.O_NOFOLLOW
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        entry = self._find(r, at, path, follow=not (flags & os.O_NOFOLLOW or exclusive))
        source = self._files.content(entry)
        if flags & (_WRITING | os.O_CREAT) and entry.folder != "/proc":
            kind = _kind(entry.source)
            if kind and exclusive:
                raise failure(errno.EEXIST)
            if flags & os.O_TMPFILE == os.O_TMPFILE:
                source = self._files.writable_folder(entry.source)
            elif (kind == stat.S_IFREG and flags & _WRITING) or (not kind and flags & os.O_CREAT):
                source = self._files.writable_file(entry, keep_content=not flags & os.O_TRUNC)
        if entry.folder == "/proc" and flags & os.O_TRUNC and not flags & os.O_ACCMODE:
            raise failure(errno.EACCES)  # Before its version 3, Landlock would allow this.
        if not entry.moved and source == entry.source:
            return None
        if not self._files.is_ours(source):
            # This process must never wait for a pipe, nor open a real device.
            if _kind(source) in (stat.S_IFIFO, stat.S_IFCHR, stat.S_IFBLK):
                if source != os.devnull:
                    raise failure(errno.EACCES)
            elif flags & _WRITING:
                raise failure(errno.EISDIR if os.path.isdir(source) else errno.ENOENT)
        return r.hand_over(os.open(source, flags, mode & 0o7777), flags)

    def newfstatat(
        self, r: Request, at: int, path: int, out: int, flags: int, *_: int
    ) -> int | None:
        if source := self._elsewhere(r, at, path, flags):
            result = ctypes.create_string_buffer(STAT_BYTES)
            syscall("newfstatat", AT_FDCWD, source, result, flags)
            r.write(out, result.raw)
            return 0
        return None

    def statx(
        self, r: Request, at: int, path: int, flags: int, mask: int, out: int, *_: int
    ) -> int | None:
        if source := self._elsewhere(r, at, path, flags):
            result = ctypes.create_string_buffer(_STATX_BYTES)
            syscall("statx", AT_FDCWD, source, flags, mask, result)
            r.write(out, result.raw)
            return 0
        return None

    def statfs(self, r: Request, path: int, out: int, *_: int) -> int | None:
        if source := self._elsewhere(r, AT_FDCWD, path, 0):
            result = ctypes.create_string_buffer(_STATFS_BYTES)
            syscall("statfs", source, result)
            r.write(out, result.raw)
            return 0
        return None

    def faccessat2(
        self, r: Request, at: int, path: int, mode: int, flags: int, *_: int
    ) -> int | None:
        entry = self._find(r, at, path, follow=not flags & AT_SYMLINK_NOFOLLOW)
        if entry.folder == "/proc" or not (entry.moved or mode & os.W_OK):
            return None
        return syscall("faccessat", AT_FDCWD, entry.source, mode & (os.R_OK | os.X_OK))

    def readlinkat(
        self, r: Request, at: int, path: int, out: int, size: int, *_: int
    ) -> int | None:
        if source := self._elsewhere(r, at, path, AT_SYMLINK_NOFOLLOW):
            target = os.fsencode(os.readlink(source))[: c_int(size)]
            r.write(out, target)
            return len(target)
        return None

    def mkdirat(self, r: Request, at: int, path: int, mode: int, *_: int) -> int:
        os.mkdir(self._free_slot(r, at, path), mode & 0o7777)
        return 0

    def symlinkat(self, r: Request, target: int, at: int, path: int, *_: int) -> int:
        os.symlink(r.text(target), self._free_slot(r, at, path))
        return 0

    def linkat(
        self, r: Request, at: int, old: int, new_at: int, new: int, flags: int, *_: int
    ) -> int:
        entry = self._existing(r, at, old, follow=bool(flags & AT_SYMLINK_FOLLOW))
        slot = self._free_slot(r, new_at, new)
        os.link(self._files.writable_file(entry, keep_content=True), slot, follow_symlinks=False)
        return 0

    def unlinkat(self, r: Request, at: int, path: int, flags: int, *_: int) -> int:
        entry = self._existing(r, at, path, follow=False)
        if flags & AT_REMOVEDIR:
            self._require_empty(entry)
        slot = self._files.slot(entry)
        inode = self._files.inode(slot)
        syscall("unlinkat", AT_FDCWD, slot, flags)
        self._files.forget(inode)
        return 0

    def renameat2(
        self, r: Request, at: int, old: int, new_at: int, new: int, flags: int, *_: int
    ) -> int:
        entry, target = self._find(r, at, old, False), self._find(r, new_at, new, False)
        old_slot, new_slot = self._files.slot(entry), self._files.slot(target)
        os.lstat(old_slot)
        if is_within(self._files.visible_name(target.folder), entry.source):
            raise failure(errno.EINVAL)
        if is_within(self._files.visible_name(entry.folder), target.source):
            raise failure(errno.ENOTEMPTY)
        replaces = entry.source != target.source and not flags & _RENAME_EXCHANGE
        if replaces and _kind(entry.source) == stat.S_IFDIR and not flags & _RENAME_NOREPLACE:
            self._require_empty(target)
        inode = self._files.inode(new_slot)
        syscall("renameat2", AT_FDCWD, old_slot, AT_FDCWD, new_slot, flags)
        if replaces:
            self._files.forget(inode)
        return 0

    def truncate(self, r: Request, path: int, size: int, *_: int) -> int:
        entry = self._existing(r, AT_FDCWD, path, follow=True)
        os.truncate(self._files.writable_file(entry, keep_content=size > 0), size)
        return 0

    def fchmodat(self, r: Request, at: int, path: int, mode: int, *_: int) -> int:
        if own := self._own_file(r, at, path, 0):
            os.chmod(own, mode & 0o7777)
        return 0

    def utimensat(self, r: Request, at: int, path: int, times: int, flags: int, *_: int) -> int:
        if own := self._own_file(r, at, path, flags):
            given = r.read(times, _TIMES_BYTES) if times else None
            syscall("utimensat", AT_FDCWD, own, given, AT_SYMLINK_NOFOLLOW)
        return 0

    def chdir(self, r: Request, path: int, *_: int) -> int | None:
        entry = self._find(r, AT_FDCWD, path, follow=True)
        if entry.folder != "/proc" and not stat.S_ISDIR(os.stat(entry.source).st_mode):
            raise failure(errno.ENOTDIR)
        self._set_working_folder(r, entry.source if entry.moved else None)
        return 0 if entry.moved else None

    def getcwd(self, r: Request, out: int, size: int, *_: int) -> int:
        folder = self._working_folder(r.thread) or os.readlink(f"/proc/{r.thread}/cwd")
        name = os.fsencode(self._files.visible_name(folder)) + b"\0"
        if len(name) > size:
            raise failure(errno.ERANGE)
        r.write(out, name)
        return len(name)

    def rt_sigaction(self, r: Request, _signal: int, action: int, *_: int) -> None:
        """Make calls restart after SIGCHLD, for which torch's DataLoader sets a handler.

        A signal can interrupt a call that waits for this process, and no program expects that of
        `stat` or `mkdir`.
        """
        if action:
            (flags,) = struct.unpack("Q", r.read(action + 8, 8))
            r.write(action + 8, struct.pack("Q", flags | _SA_RESTART))

    def _find(self, r: Request, at: int, address: int, follow: bool) -> Entry:
        path = r.text(address)
        if not path:
            raise failure(errno.ENOENT)
        if path.startswith("/"):
            return self._files.find("/", path, follow)
        if c_int(at) != AT_FDCWD:
            return self._files.find(_open_file(r, at), path, follow)
        if folder := self._working_folder(r.thread):
            entry = self._files.find(folder, path, follow)
            return entry._replace(moved=entry.folder != "/proc")
        return self._files.find(os.readlink(f"/proc/{r.thread}/cwd"), path, follow)

    def _existing(self, r: Request, at: int, path: int, follow: bool) -> Entry:
        entry = self._find(r, at, path, follow)
        if entry.folder != "/proc":
            os.lstat(entry.source)
        return entry

    def _elsewhere(self, r: Request, at: int, path: int, flags: int) -> str | None:
        """Return what a path leads to, unless the kernel would find the same."""
        entry = self._find(r, at, path, follow=not flags & AT_SYMLINK_NOFOLLOW)
        source = self._files.content(entry)
        return source if entry.moved or source != entry.source else None

    def _free_slot(self, r: Request, at: int, path: int) -> str:
        entry = self._find(r, at, path, follow=False)
        if _kind(entry.source):
            raise failure(errno.EEXIST)
        return self._files.slot(entry)

    def _own_file(self, r: Request, at: int, path: int, flags: int) -> str | None:
        """Return the file whose attributes are to change, unless it is a real one."""
        if path and not (flags & AT_EMPTY_PATH and not r.text(path)):
            source = self._existing(r, at, path, follow=not flags & AT_SYMLINK_NOFOLLOW).source
        else:
            source = _open_file(r, at)
        return source if self._files.is_ours(source) and _kind(source) else None

    def _require_empty(self, entry: Entry) -> None:
        if _kind(entry.source) == stat.S_IFDIR and os.listdir(self._files.content(entry)):
            raise failure(errno.ENOTEMPTY)

    def _working_folder(self, pid: int) -> str | None:
        """Look a process up, or else its nearest known ancestor, from which it has inherited."""
        while self._working_folders and (process := status(pid)):
            if process["Tgid"] in self._working_folders:
                return self._working_folders[process["Tgid"]]
            pid = process["PPid"]
        return None

    def _set_working_folder(self, r: Request, folder: str | None) -> None:
        if folder or self._working_folders:
            # The children that exist already must not follow their parent.
            known = {pid: self._working_folder(pid) for pid in Descendants().list()}
            self._working_folders = {**known, status(r.thread)["Tgid"]: folder}


def _kind(path: str) -> int:
    """Return the type of a file, or 0 if there is none."""
    try:
        return stat.S_IFMT(os.lstat(path).st_mode)
    except FileNotFoundError:
        return 0


def _open_file(r: Request, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{r.thread}/fd/{c_int(descriptor)}")
    except FileNotFoundError:
        raise failure(errno.EBADF) from None
