"""Reads and writes trainguard's keys in the TCP store that torch opened for the process group.

No operation here waits for another rank. The store can disappear at any time, because rank 0
often hosts it and may exit first. That raises `StoreGone`, and prints nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import sys
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

_LOG_ONLY_ERRORS = 2


class StoreGone(Exception):
    """The store cannot be reached any more."""


def is_usable() -> bool:
    """Return whether torch itself opened a TCP store for the default process group.

    A store that the user made is theirs. A file store hangs once its folder is removed, and
    creates its file again once that is removed.
    """
    dist = sys.modules["torch.distributed"]
    store = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    url = dist.distributed_c10d._default_pg_init_method or ""
    return url.startswith(("env://", "tcp://")) and type(store) is dist.TCPStore


class JobStore:
    """One rank's view of the keys of the current default process group.

    torchrun's store outlives a process group and even a restart of the workers, so the keys are
    grouped into generations. A rank that finds its own number in a generation starts the next one.
    """

    def __init__(self) -> None:
        self._dist = sys.modules["torch.distributed"]
        self.rank: int = self._dist.get_rank()
        self.world_size: int = self._dist.get_world_size()
        # A strong reference would keep rank 0's port open after destroy_process_group.
        self._group = weakref.ref(self._dist.group.WORLD)
        store = self._dist.distributed_c10d._get_default_store()
        self.timeout: float = store.timeout.total_seconds()
        self._process = os.getpid()
        self._failed = False
        self._generation_key = f"trainguard/{self.world_size}"
        self._generation: int | None = None

    @property
    def is_current(self) -> bool:
        """This is false after the group is destroyed, and in a forked child."""
        world = self._dist.group.WORLD
        return self._process == os.getpid() and world is not None and world is self._group()

    def enter_newest_generation(self) -> bool:
        """Join the generation that the other ranks use. Return whether this rank has moved.

        A rank that died early in an earlier attempt finds its number free, so it may enter an old
        generation. It must look again before it relies on what it reads there.
        """
        newest = self._call("add", self._generation_key, 0)
        if newest == self._generation:
            return False
        self._generation = newest
        while not self.claim(f"rank/{self.rank}"):
            old, new = str(self._generation), str(int(self._generation or 0) + 1)
            self._generation = int(self._call("compare_set", self._generation_key, old, new))
        return True

    def claim(self, name: str) -> bool:
        """Return True to the first rank that asks for this name, and False to all others."""
        return bool(self._call("add", self._key(name), 1) == 1)

    def append(self, name: str, item: object) -> None:
        self._call("append", self._key(name), json.dumps(item) + ",")

    def read_list(self, name: str) -> list[Any]:
        """Return what the ranks have appended to `name`."""
        if not self._call("check", [self._key(name)]):
            return []
        return list(json.loads(b"[" + self._call("get", self._key(name))[:-1] + b"]"))

    def post(self, topic: str, value: object) -> bool:
        """Publish this rank's value. Return True if every other rank has already posted one.

        Equal values are stored once, so that reading them costs little in a large job.
        """
        if self.claim(f"{topic}/{_digest(value)}"):
            self.append(f"{topic}/values", value)
        self.append(f"{topic}/{_digest(value)}/ranks", self.rank)
        return bool(self._call("add", self._key(f"{topic}/count"), 1) == self.world_size)

    def count_posts(self, topic: str) -> int:
        return int(self._call("add", self._key(f"{topic}/count"), 0))

    def all_posted(self, topic: str) -> bool:
        return self.count_posts(topic) >= self.world_size

    def values(self, topic: str) -> list[Any]:
        """Return the distinct values that have been posted so far."""
        return self.read_list(f"{topic}/values")

    def ranks_that_posted(self, topic: str, value: object) -> list[int]:
        return self.read_list(f"{topic}/{_digest(value)}/ranks")

    def is_decided(self, topic: str) -> bool:
        return bool(self._call("check", [self._key(f"{topic}/outcome")]))

    def decide(self, topic: str, proposal: object) -> Any:
        """Store `proposal` unless another rank has stored one, and return the one that stands."""
        packed = zlib.compress(json.dumps(proposal).encode())
        stored = self._call("compare_set", self._key(f"{topic}/outcome"), b"", packed)
        return json.loads(zlib.decompress(stored))

    def _key(self, name: str) -> str:
        return f"{self._generation_key}/{self._generation}/{name}"

    def _call(self, method: str, *arguments: object) -> Any:
        if not self._failed and self.is_current:
            with _without_cpp_warnings(), contextlib.suppress(RuntimeError):
                store = self._dist.distributed_c10d._get_default_store()
                return getattr(store, method)(*arguments)
        self._failed = True
        raise StoreGone


def _digest(value: object) -> str:
    return format(zlib.crc32(json.dumps(value, sort_keys=True).encode()), "x")


@contextlib.contextmanager
def _without_cpp_warnings() -> Iterator[None]:
    """torch prints a C++ stack trace before it raises for a closed connection."""
    level = _cpp_log_level()
    before = level.value
    level.value = max(before, _LOG_ONLY_ERRORS)
    try:
        yield
    finally:
        if before < _LOG_ONLY_ERRORS:  # Otherwise another thread may be about to restore it.
            level.value = before


@functools.cache
def _cpp_log_level() -> ctypes.c_int:
    """Return the variable that TORCH_CPP_LOG_LEVEL sets. torch has no Python call for it."""
    try:
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        return ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    except (OSError, ValueError):  # This build of torch logs through another library.
        return ctypes.c_int()
