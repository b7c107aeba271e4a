"""Finds, measures and ends the processes below this one."""

from __future__ import annotations

import contextlib
import os
import signal
from pathlib import Path


def status(pid: int, table: str = "status") -> dict[str, int]:
    """Return the numbers in one of a process's tables in /proc, or none if it has ended."""
    try:
        lines = Path(f"/proc/{pid}/{table}").read_bytes().splitlines()
    except OSError:
        return {}
    rows = (line.split() for line in lines)
    return {row[0][:-1].decode(): int(row[1]) for row in rows if row[1:] and row[1].isdigit()}


def is_descendant(pid: int) -> bool:
    """Say whether a process or thread is below this process, which must be a subreaper."""
    while pid > 0:
        pid = status(pid).get("PPid", 0)
        if pid == os.getpid():
            return True
    return False


class Descendants:
    """Lists this process's descendants. It remembers the other processes, which may be many."""

    def __init__(self) -> None:
        self._others: set[int] = set()

    def list(self) -> set[int]:
        running = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        ours = set(filter(is_descendant, running - self._others))
        self._others = running - ours
        return ours


def uses_more_memory_than(pids: set[int], limit: int) -> bool:
    """Count only the pages that the kernel cannot drop, and count a shared page once."""

    def total(table: str, *keys: str) -> int:
        tables = [status(pid, table) for pid in pids]
        return 1024 * sum(values.get(key, 0) for values in tables for key in keys)

    # The first sum is quick, but it counts a page once for each forked process that shares it.
    if total("status", "RssAnon", "RssShmem") <= limit:
        return False
    exact = total("smaps_rollup", "Pss_Anon", "Pss_Shmem") or total("smaps_rollup", "Pss")
    return exact > limit or not exact


def end_descendants() -> None:
    """Kill every descendant, and wait until none is left. This process must be a subreaper."""
    while True:
        for pid in Descendants().list():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        try:
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
