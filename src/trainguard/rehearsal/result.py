"""What the supervisor reports: any number of Progress messages, and then one Result."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

# In the order in which a program usually reaches them.
PHASES = ("loading", "setup", "training", "evaluation", "save")


@dataclass(frozen=True)
class Place:
    """A line of source code. It is in the user's own file whenever one was on the stack."""

    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "an unknown line"


@dataclass(frozen=True)
class Fault:
    """Something that the real job would do wrong. `rules.findings` turns it into a Finding."""

    kind: str
    # Full sentences. Further lines hold details, such as the line that each rank is at.
    message: str
    place: Place = Place()
    ranks: tuple[int, ...] = ()
    # False if the job probably has this fault, but may be meant to work this way.
    certain: bool = True
    # For an exception, the names of its class and of that class's bases.
    exception: tuple[str, ...] = ()


@dataclass(frozen=True)
class Incomplete:
    """Why the rehearsal could not judge the program, and where it stopped."""

    reason: str
    place: Place = Place()


@dataclass(frozen=True)
class Progress:
    phase: str
    steps: int


@dataclass(frozen=True)
class Result:
    """With no certain fault and no `incomplete`, the program trained and has passed."""

    steps: int = 0
    phases: tuple[str, ...] = ()
    # The peak of the tensors on one GPU, and of the tensors in the host memory of one node.
    tensor_bytes: int = 0
    host_bytes: int = 0
    faults: tuple[Fault, ...] = ()
    # True if the program trained until it ended, or until its loop was cut short.
    finished: bool = False
    incomplete: Incomplete | None = None
    # The kinds of fault that could not be looked for, each with the reason.
    not_checked: dict[str, str] = field(default_factory=dict)
    live_ranks: tuple[int, ...] = ()
    # The end of what the program printed, from the rank that failed or else from the first one.
    # It may hold secrets.
    output: str = ""


def write_message(message: Progress | Result) -> str:
    """Return the message as one line of JSON."""
    return json.dumps({type(message).__name__: asdict(message)})


def read_message(line: str) -> Progress | Result:
    """Read one line of the supervisor's output. Raise ValueError if it is not a message."""
    try:
        ((kind, fields),) = json.loads(line).items()
        return Progress(**fields) if kind == "Progress" else _read_result(fields)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"not a message of the supervisor: {line[:80]!r}") from error


def _read_result(fields: dict[str, Any]) -> Result:
    for fault in fields["faults"]:
        fault["place"] = Place(**fault["place"])
        fault["ranks"], fault["exception"] = tuple(fault["ranks"]), tuple(fault["exception"])
    fields["faults"] = tuple(Fault(**fault) for fault in fields["faults"])
    if stopped := fields["incomplete"]:
        fields["incomplete"] = Incomplete(stopped["reason"], Place(**stopped["place"]))
    fields["phases"] = tuple(fields["phases"])
    fields["live_ranks"] = tuple(fields["live_ranks"])
    return Result(**fields)
