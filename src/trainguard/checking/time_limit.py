"""The CPU time that reading and judging one input may take."""

from __future__ import annotations

import time

from trainguard.model.files import InputError

MAX_SECONDS = 5


class TimeLimit:
    def __init__(self) -> None:
        self.restart("")

    def restart(self, name: str) -> None:
        self.name = name
        self._end = time.thread_time() + MAX_SECONDS
        # The wall clock is cheaper to read, and a thread cannot use CPU time faster than it runs.
        self._earliest = time.monotonic() + MAX_SECONDS

    def enforce(self) -> None:
        """Raise InputError if the time is used up."""
        if time.monotonic() > self._earliest and time.thread_time() > self._end:
            raise InputError(f"{self.name}: takes more than the limit of {MAX_SECONDS} s to check")
