"""Keeps the deadlines. Any call that can block runs in a thread that may be abandoned."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from time import monotonic, sleep
from typing import Generic, TypeVar

T = TypeVar("T")

# Every step gets at least this long, so that a short --timeout does not blame a busy host.
SHORTEST_STEP = 3.0
# If the next step is this much overdue, the leader is assumed to be dead.
GRACE = 3.0
# torchrun and Slurm follow SIGTERM with SIGKILL after 30 seconds.
_SECONDS_AFTER_SIGTERM = 26.0
# Ranks that are still starting get this much of that time to arrive.
_ARRIVAL_AFTER_SIGTERM = 15.0


class Background(Generic[T]):
    """Runs one call in a daemon thread."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.failure: Exception | None = None
        self._done = threading.Event()
        threading.Thread(target=self._run, args=(function,), daemon=True).start()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._value = function()
        except Exception as failure:
            self.failure = failure
        finally:
            self._done.set()

    def finished(self, seconds: float = 0) -> bool:
        return self._done.wait(max(0, seconds))

    def result(self, deadline: float = 0) -> T:
        """Return the call's result. Raise what the call raised, or TimeoutError."""
        if not self.finished(deadline - monotonic()):
            raise TimeoutError("no answer in time")
        if self.failure:
            raise self.failure
        return self._value


def poll(ready: Callable[[], bool], deadline: float) -> bool:
    """Ask at growing intervals, so that a long wait costs few calls."""
    pause = 0.01
    while not ready():
        if monotonic() >= deadline:
            return False
        sleep(max(0, min(pause, deadline - monotonic())))
        pause = min(pause * 1.5, 0.5)
    return True


class Clock:
    """Tracks the time left in the run, and when the process should give up on its work thread."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.hurried_at = math.inf
        self._terminated_at = math.inf
        self.restart(timeout)

    def restart(self, seconds: float) -> None:
        self._ends = monotonic() + seconds
        self.renew(seconds)

    def renew(self, seconds: float) -> None:
        self._lease = monotonic() + seconds + 2 * GRACE

    @property
    def left(self) -> float:
        return max(0, self._ends - monotonic())

    @property
    def lease_expired(self) -> bool:
        return monotonic() > min(self._lease, self._terminated_at + _SECONDS_AFTER_SIGTERM)

    @property
    def hurried(self) -> bool:
        return self.hurried_at < math.inf

    @property
    def terminated(self) -> bool:
        return self._terminated_at < math.inf

    @property
    def arrival_seconds_left(self) -> float:
        """Return how long to wait, after a SIGTERM, for ranks that are still importing torch."""
        return max(SHORTEST_STEP, _ARRIVAL_AFTER_SIGTERM - max(0, monotonic() - self.hurried_at))

    def hurry(self) -> None:
        """Shorten all waits, because some rank is about to be killed."""
        self.hurried_at = min(self.hurried_at, monotonic())

    def terminate(self) -> None:
        self._terminated_at = min(self._terminated_at, monotonic())
        self.hurry()

    def step(self, seconds: float) -> float:
        """Return the time to allow for a step that asks for `seconds`."""
        return SHORTEST_STEP if self.hurried else max(SHORTEST_STEP, min(seconds, self.left))

    def wait(self, ready: Callable[[float], bool], seconds: float, hurried: float) -> bool:
        """Call `ready` until it returns True or `seconds` have passed.

        `ready` gets the most seconds that it may block. After `hurry`, the limit is `hurried`.
        """
        self.renew(seconds)
        start = monotonic()
        while True:
            deadline = min(start + seconds, max(start, self.hurried_at) + hurried)
            if ready(max(0.01, min(1.0, deadline - monotonic()))):
                return True
            if monotonic() >= deadline:
                return False
