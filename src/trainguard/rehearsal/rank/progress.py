"""Tells the supervisor how far the program has come."""

from __future__ import annotations

from trainguard.rehearsal.rank import channel
from trainguard.rehearsal.rank.state import rank
from trainguard.rehearsal.result import Progress

_last = Progress("loading", 0)


def enter_phase(phase: str) -> None:
    """Note that the program has reached one of `result.PHASES`."""
    global _last
    if phase == "setup" and _last.phase != "loading":
        return
    if (_last.phase, _last.steps) != (phase, rank.steps):
        _last = Progress(phase, rank.steps)
        channel.tell(_last)
