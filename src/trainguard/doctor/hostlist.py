"""Expands Slurm's host lists."""

from __future__ import annotations

import itertools
import math
import re

from trainguard.model.files import InputError

MAX_HOSTS = 1 << 17


def expand_hosts(text: str) -> list[str]:
    """Expand "gpu[08-10],login" to gpu08, gpu09, gpu10 and login."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[\s]|\[[^\]]*\]?)+", text):
        # Literal text alternates with what brackets hold.
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(p, text) if i % 2 else [p] for i, p in enumerate(pieces)]
        if "[" in pieces[-1] or len(hosts) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise _refusal(text)
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for each in ranges.split(","):
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", each)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not found or not span or len(numbers) + len(span) > MAX_HOSTS:
            raise _refusal(text)
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers


def _refusal(text: str) -> InputError:
    return InputError(f"Slurm's node list {text[:80]!r} is not a list of up to {MAX_HOSTS} hosts")
