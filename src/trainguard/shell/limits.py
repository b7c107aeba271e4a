"""Limits on the work that a script may cause."""

from __future__ import annotations

import time

MAX_LINES = 50_000
MAX_NESTING = 40
MAX_CALL_DEPTH = 32
MAX_STEPS = 100_000
MAX_ITERATIONS = 10_000
MAX_ITEMS = 10_000
MAX_COMMANDS = 2_000
MAX_VALUE_LENGTH = 2**20
MAX_TOTAL_LENGTH = 2**25
MAX_SECONDS = 3


class LimitError(Exception):
    """A limit was exceeded. The message names it, and the reader adds the place."""


def check_length(length: int) -> None:
    if length > MAX_VALUE_LENGTH:
        raise LimitError(f"a value is longer than the limit of {MAX_VALUE_LENGTH:,} characters")


def check_items(count: int) -> None:
    if count > MAX_ITEMS:
        raise LimitError(f"a list is longer than the limit of {MAX_ITEMS:,} words")


class Budget:
    """The work that one script may cause, with everything that it calls."""

    __slots__ = ("deadline", "earliest", "length", "steps")

    def __init__(self) -> None:
        self.steps = 0
        self.length = 0
        self.deadline = time.thread_time() + MAX_SECONDS
        # The wall clock is cheaper to read, and never runs behind the CPU's.
        self.earliest = time.monotonic() + MAX_SECONDS

    def step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise LimitError(f"the script runs for more than the limit of {MAX_STEPS:,} steps")
        self.check_time()

    def check_time(self) -> None:
        if time.monotonic() > self.earliest and time.thread_time() > self.deadline:
            raise LimitError(f"the script takes more than the limit of {MAX_SECONDS} s to read")

    def spend(self, length: int) -> None:
        self.length += length
        if self.length > MAX_TOTAL_LENGTH:
            limit = f"{MAX_TOTAL_LENGTH:,} characters"
            raise LimitError(f"the script expands to more than the limit of {limit}")
        self.check_time()
