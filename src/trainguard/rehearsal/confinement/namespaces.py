"""Gives a process a private copy of the file system, and its own network and process table."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import socket
import stat
import struct
from pathlib import Path

from .landlock import HARMLESS_DEVICES
from .linux import AT_FDCWD, is_within, mounts, syscall

_NEW_MOUNTS, _NEW_IPC, _NEW_USER, _NEW_PIDS, _NEW_NETWORK = (1 << n for n in (17, 27, 28, 29, 30))
_NOSUID, _NODEV, _BIND, _RECURSIVE, _PRIVATE = (1 << n for n in (1, 2, 12, 14, 18))
_AT_RECURSIVE = 0x8000
_ATTRIBUTE_READ_ONLY, _ATTRIBUTE_NODEV = 1, 4
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
# A folder with more entries than this is not given one mount for each.
_MOST_ENTRIES = 200


def unshare_processes() -> bool:
    """Make the next child process 1 of a new namespace. Return whether this is the real root."""
    if Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]:
        with contextlib.suppress(PermissionError):
            syscall("unshare", _NEW_PIDS)
            return True
    user, group = os.geteuid(), os.getegid()
    syscall("unshare", _NEW_USER | _NEW_PIDS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return False


def enter(scratch: str, privileged: bool) -> bool:
    """Move this process into the private copy. Return whether every folder has an overlay.

    A folder without one is read-only, but the Unix sockets in it still lead to the host.
    """
    syscall("unshare", _NEW_MOUNTS | _NEW_NETWORK | _NEW_IPC)
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))

    copy = _Copy(f"{scratch}/mounts", privileged)
    copy.add("/")
    _add_devices(copy)
    _add_proc(f"{copy.root}/proc")
    if os.path.isdir("/sys"):
        _bind_read_only("/sys", f"{copy.root}/sys")
    os.makedirs(copy.root + scratch, exist_ok=True)
    _mount(scratch, copy.root + scratch, flags=_BIND)
    os.chroot(copy.root)
    os.chdir("/")
    return copy.complete


def written_bytes(pid: int) -> int:
    """Return the memory that holds what was written to the overlays of a process."""
    try:
        root = f"/proc/{pid}/root"
        if os.path.samefile(f"{root}/dev", "/dev"):  # It has not entered its copy yet.
            return 0
        usage = os.statvfs(f"{root}/dev")
    except OSError:
        return 0
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


class _Copy:
    """Rebuilds the file system below `root` from overlays, whose changes stay in memory."""

    def __init__(self, folder: str, privileged: bool) -> None:
        self._mount_points = sorted(mounts())
        self._privileged = privileged
        self._folder = folder
        self._numbers = itertools.count()
        self.complete = True
        os.makedirs(folder, exist_ok=True)
        # The watchdog enforces the memory limit. A full disk would look like the program's fault.
        _mount("tmpfs", folder, "tmpfs", options="size=16384g,mode=755")
        self.root = self.new_folder()

    def new_folder(self) -> str:
        path = f"{self._folder}/{next(self._numbers)}"
        os.mkdir(path)
        return path

    def add(self, path: str) -> None:
        target = self.root + path
        try:
            mode = os.lstat(path).st_mode
        except OSError:  # The program could not have used it either.
            return
        if stat.S_ISLNK(mode):
            os.symlink(os.readlink(path), target)
        elif stat.S_ISREG(mode):
            if not os.path.exists(target):
                Path(target).touch()
            _bind_read_only(path, target)
        elif stat.S_ISDIR(mode):
            os.makedirs(target, exist_ok=True)
            if path not in _KERNEL_FOLDERS and os.access(path, os.X_OK):
                self._add_folder(path, target)

    def _add_folder(self, path: str, target: str) -> None:
        below = [point for point in self._mount_points if point != path and is_within(point, path)]
        if self._overlay(path, target):
            # An overlay does not show the mounts below its folder.
            done = [folder for folder in _KERNEL_FOLDERS if not is_within(path, folder)]
            for point in below:
                if not any(is_within(point, folder) for folder in done):
                    done.append(point)
                    self.add(point)
            return
        # In a user namespace, the kernel refuses an overlay on a folder that has mounts below it.
        names = os.listdir(path) if below and os.access(path, os.R_OK) else []
        if path == "/" or 0 < len(names) <= _MOST_ENTRIES:
            for name in names:
                self.add(os.path.join(path, name))
        else:
            _bind_read_only(path, target)
            self.complete = False

    def _overlay(self, path: str, target: str) -> bool:
        upper, work = self.new_folder(), self.new_folder()
        os.chmod(upper, stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)
        # Only root may use redirect_dir, which lets the program rename a folder that exists.
        features = "redirect_dir=on,metacopy=on" if self._privileged else "userxattr"
        # Names go through /proc, because the options cannot hold every character.
        descriptors = [os.open(folder, os.O_PATH) for folder in (path, upper, work)]
        layers = "lowerdir={0}{1},upperdir={0}{2},workdir={0}{3}".format(
            "/proc/self/fd/", *descriptors
        )
        try:
            _mount("overlay", target, "overlay", _NOSUID | _NODEV, f"{layers},{features}")
        except OSError:
            return False
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return True


def _add_devices(copy: _Copy) -> None:
    folder = f"{copy.root}/dev"
    _mount(copy.new_folder(), folder, flags=_BIND)
    for name in HARMLESS_DEVICES:
        Path(folder, name).touch()
        _bind_read_only(f"/dev/{name}", f"{folder}/{name}", devices=True)
    os.symlink("/proc/self/fd", f"{folder}/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{number}", f"{folder}/{name}")
    copy.add("/dev/shm")


def _add_proc(folder: str) -> None:
    _mount("proc", folder, "proc", _NOSUID | _NODEV)
    # Root needs no capability to change the kernel's settings in these files.
    for entry in os.scandir(folder):
        if not entry.name.isdigit() and not entry.is_symlink():
            _bind_read_only(entry.path, entry.path)


def _bind_read_only(source: str, target: str, devices: bool = False) -> None:
    _mount(source, target, flags=_BIND | _RECURSIVE)
    wanted = _ATTRIBUTE_READ_ONLY | (0 if devices else _ATTRIBUTE_NODEV)
    attributes = struct.pack("4Q", wanted, 0, 0, 0)
    syscall("mount_setattr", AT_FDCWD, target, _AT_RECURSIVE, attributes, len(attributes))


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    syscall("mount", source, target, kind, flags, options)
