"""What the caller asks of the watchdog, and what it is told in return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Mode = Literal["namespaces", "landlock", "unconfined"]
Cause = Literal["exit", "time", "memory", "not started", "unavailable"]


@dataclass(frozen=True)
class Plan:
    command: list[str]
    # It is created inside the confinement if it does not exist, and so are `folders`.
    directory: str
    environment: dict[str, str]
    # The only folder in which writes are real.
    scratch: str
    seconds: float
    memory_bytes: int
    folders: tuple[str, ...] = ()
    # The symbolic links to create there, each with its target.
    links: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Ending:
    """How a run ended. "unavailable" means that the mode cannot be used on this machine."""

    cause: Cause
    # The command's exit status, which is negative if a signal ended it.
    status: int | None = None
    detail: str = ""
