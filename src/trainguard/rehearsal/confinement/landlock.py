"""Lets a process write only in one folder, and open no device but the harmless ones."""

from __future__ import annotations

import contextlib
import os
import struct

from .linux import syscall

HARMLESS_DEVICES = ("null", "zero", "full", "random", "urandom")

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = (1 << bit for bit in range(4))
_MAKE_DEVICES = 1 << 6 | 1 << 11
# Version 2 added moving a file to another folder, and version 3 added truncation.
_RIGHTS_IN_VERSION = {1: 13, 2: 14}
_SCOPE_SOCKETS_AND_SIGNALS = 0b11


def version() -> int:
    """Return the kernel's Landlock ABI version. Raise OSError if it has no Landlock."""
    return syscall("landlock_create_ruleset", None, 0, 1)


def restrict(writable: str, answers_calls: bool = False) -> None:
    """Restrict this process. One that answers calls writes their results through /proc."""
    abi = version()
    handled = ((1 << _RIGHTS_IN_VERSION.get(abi, 15)) - 1) & ~(_EXECUTE | _READ_DIR)
    attributes = struct.pack("3Q", handled, 0, _SCOPE_SOCKETS_AND_SIGNALS if abi >= 6 else 0)
    ruleset = syscall("landlock_create_ruleset", attributes, len(attributes), 0)

    def allow(path: str, rights: int) -> None:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        syscall("landlock_add_rule", ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)

    allow(writable, handled & ~_MAKE_DEVICES)
    rights = {f"/{name}": _READ_FILE for name in os.listdir("/") if name != "dev"}
    rights |= {f"/dev/{name}": _READ_FILE | _WRITE_FILE for name in HARMLESS_DEVICES}
    rights[os.path.realpath("/dev/shm")] = _READ_FILE
    if answers_calls:
        rights["/proc"] |= _WRITE_FILE
    for path, allowed in rights.items():
        with contextlib.suppress(OSError):  # What cannot be opened stays forbidden.
            allow(path, allowed)
    syscall("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)
