"""The seccomp filter: which system calls are refused, and which are passed to the init process."""

from __future__ import annotations

import ctypes
import errno
import signal
import socket
import struct
from collections.abc import Iterable

from .linux import AT_EMPTY_PATH, AUDIT_ARCH, SYSCALLS, syscall

# Each item is one instruction of classic BPF.
Code = list[bytes]

_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x06
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
# The last call of Linux 6.5. Later ones, such as fchmodat2, can change files in ways that are not
# handled here. Every library falls back to an older call when it gets ENOSYS.
_NEWEST_KNOWN_CALL = 451
_SOCKET_TYPE_MASK = 0xF
_TERMINAL_REQUESTS, _SOCKET_REQUESTS = 0x5400, 0x8900


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)


def _refuse(code: int) -> Code:
    return [_instruction(_RETURN, 0x00050000 | code)]


_ALLOW = [_instruction(_RETURN, 0x7FFF0000)]
_ASK = [_instruction(_RETURN, 0x7FC00000)]


def _when(argument: int, value: int, then: Code, mask: int = 0xFFFFFFFF) -> Code:
    """Run `then` if the low half of an argument has this value under the mask."""
    return [
        _instruction(_LOAD, 16 + 8 * argument),
        _instruction(_AND, mask),
        _instruction(_IF_EQUAL, value, 0, len(then)),
        *then,
    ]


def _rules(asked: Iterable[str], shares_host: bool) -> dict[str, Code]:
    rules = dict.fromkeys(asked, _ASK)
    if "openat" in rules:
        # This is how glibc makes fstat calls, and an open file needs no redirection.
        rules["newfstatat"] = _when(3, AT_EMPTY_PATH, _ALLOW, AT_EMPTY_PATH) + _ASK
        rules["statx"] = _when(2, AT_EMPTY_PATH, _ALLOW, AT_EMPTY_PATH) + _ASK
        rules["rt_sigaction"] = _when(0, signal.SIGCHLD, _ASK) + _ALLOW
        rules["openat2"] = _refuse(errno.ENOSYS)
        rules |= {name: _refuse(errno.ENOTSUP) for name in SYSCALLS if name.endswith("xattr")}
    for name in ("io_uring_setup", "add_key", "request_key", "keyctl"):
        rules[name] = _refuse(errno.ENOSYS)
    # Other requests drive a GPU, or change the attributes of a file that is open for reading.
    rules["ioctl"] = (
        _when(1, _TERMINAL_REQUESTS, _ALLOW, 0xFFFFFF00)
        + _when(1, _SOCKET_REQUESTS, _ALLOW, 0xFFFFFF00)
        + _refuse(errno.ENOTTY)
    )

    unix = internet = _ALLOW
    if shares_host:
        # A datagram can be sent to any address, with no `connect` call that could be checked.
        stream = _when(1, socket.SOCK_STREAM, _ALLOW, _SOCKET_TYPE_MASK) + _refuse(errno.EACCES)
        unix = _when(1, socket.SOCK_SEQPACKET, _ALLOW, _SOCKET_TYPE_MASK) + stream
        internet = _when(2, 0, stream) + _when(2, socket.IPPROTO_TCP, stream)
        # TCP Fast Open also connects without that call.
        for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
            fast_open = socket.MSG_FASTOPEN
            rules[name] = _when(flags, fast_open, _refuse(errno.EACCES), fast_open) + _ALLOW
        for name in SYSCALLS:
            if name.startswith(("shm", "sem", "msg", "mq_", "pidfd_send_signal", "ioprio_set")):
                rules[name] = _refuse(errno.ENOSYS)
    # Some families, such as AF_VSOCK, lead out of a network namespace.
    rules["socket"] = rules["socketpair"] = (
        _when(0, socket.AF_UNIX, unix)
        + _when(0, socket.AF_INET, internet)
        + _when(0, socket.AF_INET6, internet)
        + _when(0, socket.AF_NETLINK, _when(2, socket.NETLINK_ROUTE, _ALLOW))
        + _refuse(errno.EACCES)
    )
    return rules


def install(asked: Iterable[str], shares_host: bool) -> int | None:
    """Filter this process's calls. Return the descriptor on which the `asked` calls arrive.

    `shares_host` says that the host's sockets, processes or IPC objects are within reach.
    """
    asked = list(asked)
    code = [
        _instruction(_LOAD, 4),
        _instruction(_IF_EQUAL, AUDIT_ARCH, 1, 0),
        *_refuse(errno.ENOSYS),
        _instruction(_LOAD, 0),
        _instruction(_IF_ABOVE, _NEWEST_KNOWN_CALL, 0, 1),
        *_refuse(errno.ENOSYS),
    ]
    for name, rule in _rules(asked, shares_host).items():
        if name in SYSCALLS:
            code += [_instruction(_IF_EQUAL, SYSCALLS[name], 0, len(rule)), *rule]
    code += _ALLOW
    instructions = ctypes.create_string_buffer(b"".join(code))
    program = struct.pack("HP", len(code), ctypes.addressof(instructions))
    if not asked:
        syscall("seccomp", _SET_MODE_FILTER, 0, program)
        return None
    try:
        return syscall("seccomp", _SET_MODE_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, program)
    except OSError:  # The second flag needs Linux 5.19.
        return syscall("seccomp", _SET_MODE_FILTER, _NEW_LISTENER, program)
