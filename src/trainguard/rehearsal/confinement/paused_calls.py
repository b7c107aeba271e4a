"""Receives the system calls that seccomp has paused, and sends back their results."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import struct
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .linux import SYSCALLS

_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_NOTIFICATION = struct.Struct("=QIIiIQ6q")
_RESPONSE = struct.Struct("=QqiI")
_CONTINUE = _WAKE_ON_THIS_CPU = 1
_PATH_MAX = 4096


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def c_int(argument: int) -> int:
    """Return an argument of type int, whose upper half may hold anything."""
    return (argument + 2**31) % 2**32 - 2**31


@dataclass
class Request:
    """One paused call, and the thread that made it."""

    listener: int
    id: int
    thread: int

    def read(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        except OSError:
            raise failure(errno.EFAULT) from None
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def text(self, address: int) -> str:
        return os.fsdecode(self.read(address, _PATH_MAX).partition(b"\0")[0])

    def hand_over(self, descriptor: int, flags: int) -> int:
        """Move an open file to the caller, and return its number there."""
        try:
            message = struct.pack("=Q4I", self.id, 0, descriptor, 0, flags & os.O_CLOEXEC)
            return int(fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, bytearray(message)))
        finally:
            os.close(descriptor)


# A handler takes the request and the call's arguments. It returns the call's result, or raises its
# error, or returns None to let the kernel carry out the call.
Handler = Callable[..., int | None]


def serve(listener: int, handlers: Mapping[str, Handler]) -> None:
    """Answer calls for as long as this process lives."""
    by_number = {SYSCALLS[name]: handler for name, handler in handlers.items() if name in SYSCALLS}
    with contextlib.suppress(OSError):  # It needs Linux 6.6, and only saves time.
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CPU)
    while True:
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(listener, _RECEIVE, notification)
        except (FileNotFoundError, InterruptedError):  # The caller has been interrupted.
            continue
        id_, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        try:
            result = by_number[number](Request(listener, id_, thread), *arguments)
            response = (0, 0, _CONTINUE) if result is None else (result, 0, 0)
        except OSError as error:
            response = (0, -(error.errno or errno.EIO), 0)
        except Exception:
            traceback.print_exc()
            response = (0, -errno.EPERM, 0)
        with contextlib.suppress(FileNotFoundError):
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(id_, *response))
