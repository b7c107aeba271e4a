"""Lets a program connect to its own sockets and signal its own processes, and to no others."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import socket
import struct
from pathlib import Path

from .linux import is_within
from .paused_calls import Handler, Request, c_int, failure
from .processes import Descendants, is_descendant

_LONGEST_ADDRESS = 128
_TCP_LISTEN = "0A"
# Where the host's address lies in a sockaddr, and the loopback address to put there.
_ADDRESS_FIELDS: dict[int, tuple[int, bytes]] = {
    socket.AF_INET: (4, ipaddress.ip_address("127.0.0.1").packed),
    socket.AF_INET6: (8, ipaddress.ip_address("::ffff:127.0.0.1").packed),
}
_CALLS_ON_A_PROCESS = (
    *("tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "prlimit64"),
    *("sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler"),
)


class HostCalls:
    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._descendants = Descendants()

    def handlers(self) -> dict[str, Handler]:
        return {
            "connect": self.connect,
            "bind": self.bind,
            "kill": self.kill,
            "setpriority": self.setpriority,
            **dict.fromkeys(_CALLS_ON_A_PROCESS, lambda _, pid, *__: _require_own_process(pid)),
        }

    def connect(self, r: Request, _socket: int, pointer: int, size: int, *_: int) -> None:
        family, address = _read_address(r, pointer, size)
        if family in _ADDRESS_FIELDS:
            if not _is_local(family, address):
                raise failure(errno.ENETUNREACH)
            self._require_own_sockets(_tcp_listeners(int.from_bytes(address[2:4], "big")))
        elif family == socket.AF_UNIX and address[2:3] == b"\0":
            self._require_own_sockets(_abstract_sockets(address[2:]))
        elif family == socket.AF_UNIX:
            path = os.fsdecode(address[2:].partition(b"\0")[0])
            path = os.path.realpath(os.path.join(f"/proc/{r.thread}/cwd", path))
            if not is_within(path, self._scratch):
                raise failure(errno.EACCES)

    def bind(self, r: Request, _socket: int, pointer: int, size: int, *_: int) -> None:
        """Keep a server on the loopback interface, so that no other machine can reach it."""
        family, address = _read_address(r, pointer, size)
        if family in _ADDRESS_FIELDS and not _host(family, address).is_loopback:
            offset, loopback = _ADDRESS_FIELDS[family]
            r.write(pointer + offset, loopback)

    def kill(self, _r: Request, pid: int, *_: int) -> None:
        # The program has its own session, so a process group is its own if one member is.
        if c_int(pid) >= 0:
            _require_own_process(pid)
        elif c_int(pid) == -1:
            raise failure(errno.EPERM)
        elif -c_int(pid) not in map(_process_group, self._descendants.list()):
            raise failure(errno.ESRCH)

    def setpriority(self, _r: Request, which: int, pid: int, *_: int) -> None:
        if c_int(which) != os.PRIO_PROCESS:
            raise failure(errno.EPERM)
        _require_own_process(pid)

    def _require_own_sockets(self, inodes: set[str]) -> None:
        others = {f"socket:[{inode}]" for inode in inodes}
        for pid in self._descendants.list():
            with contextlib.suppress(OSError):
                for descriptor in os.listdir(f"/proc/{pid}/fd"):
                    with contextlib.suppress(OSError):
                        others.discard(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
        if others or not inodes:
            raise failure(errno.ECONNREFUSED)


def _require_own_process(pid: int) -> None:
    if c_int(pid) and not is_descendant(c_int(pid)):
        raise failure(errno.EPERM if os.path.exists(f"/proc/{c_int(pid)}") else errno.ESRCH)


def _process_group(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None


def _read_address(r: Request, pointer: int, size: int) -> tuple[int, bytes]:
    if not 2 <= c_int(size) <= _LONGEST_ADDRESS:
        raise failure(errno.EINVAL)
    address = r.read(pointer, c_int(size))
    return struct.unpack_from("H", address)[0], address


def _host(family: int, address: bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    offset, loopback = _ADDRESS_FIELDS[family]
    if len(address) < offset + len(loopback):
        raise failure(errno.EINVAL)
    host = ipaddress.ip_address(address[offset : offset + len(loopback)])
    return getattr(host, "ipv4_mapped", None) or host


def _is_local(family: int, address: bytes) -> bool:
    host = _host(family, address)
    return host.is_loopback or host.is_unspecified


def _table(name: str) -> list[list[str]]:
    path = Path("/proc/net", name)
    lines = os.fsdecode(path.read_bytes()).splitlines() if path.exists() else []
    return [line.split(maxsplit=7 if name == "unix" else -1) for line in lines[1:]]


def _tcp_listeners(port: int) -> set[str]:
    rows = _table("tcp") + _table("tcp6")
    return {row[9] for row in rows if row[3] == _TCP_LISTEN and row[1].endswith(f":{port:04X}")}


def _abstract_sockets(name: bytes) -> set[str]:
    shown = os.fsdecode(name.replace(b"\0", b"@"))
    # A connection that has not been accepted yet has the same name, and the inode 0.
    return {row[6] for row in _table("unix") if row[7:] == [shown] and row[6] != "0"}
