"""What `rehearse` returns: the report of `check`, and how each rehearsal went."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from trainguard.checking.report import Report
from trainguard.model.findings import Finding, NotChecked
from trainguard.model.launch import Launch
from trainguard.model.settings import Origin
from trainguard.rehearsal.confinement.plan import Mode
from trainguard.rehearsal.job import Job
from trainguard.rehearsal.result import PHASES, Result

Outcome = Literal["passed", "failed", "incomplete"]
EXIT_STATUS = {"passed": 0, "failed": 1, "incomplete": 3}


@dataclass(frozen=True)
class Rehearsal:
    """The rehearsal of one launch."""

    launch: Launch
    result: Result
    # Both are None if the program was not started.
    job: Job | None = None
    confinement: Mode | None = None

    @property
    def is_complete(self) -> bool:
        return self.result.finished and self.result.incomplete is None

    def as_json(self) -> dict[str, Any]:
        result, stop = self.result, self.result.incomplete
        return {
            **self.launch.origin._asdict(),
            "steps": result.steps,
            "phases": list(result.phases),
            "tensor_bytes": result.tensor_bytes,
            "host_bytes": result.host_bytes,
            "live_ranks": list(result.live_ranks),
            "gpu": self.job and self.job.gpu.name,
            "confinement": self.confinement,
            "stopped": stop and {"reason": stop.reason, **vars(stop.place)},
            "output": result.output,
        }


@dataclass(frozen=True)
class RehearsalReport:
    """The figures are those of all rehearsals together. No text here holds a known secret."""

    # The findings of `check` and of the rehearsals.
    checked: Report
    rehearsals: list[Rehearsal]

    @property
    def findings(self) -> list[Finding]:
        return self.checked.findings

    @property
    def not_checked(self) -> list[NotChecked]:
        """This includes the place and the reason of each rehearsal that stopped early."""
        stops = (each.result.incomplete for each in self.rehearsals)
        return self.checked.not_checked + [
            NotChecked("", stop.reason, None, Origin(stop.place.file, stop.place.line))
            for stop in stops
            if stop
        ]

    @property
    def launches(self) -> list[Launch]:
        return self.checked.launches

    @property
    def outcome(self) -> Outcome:
        if any(finding.severity == "error" for finding in self.findings):
            return "failed"
        complete = self.rehearsals and all(each.is_complete for each in self.rehearsals)
        return "passed" if complete else "incomplete"

    @property
    def steps(self) -> int:
        return sum(each.result.steps for each in self.rehearsals)

    @property
    def phases(self) -> list[str]:
        return [p for p in PHASES if any(p in each.result.phases for each in self.rehearsals)]

    @property
    def tensor_bytes(self) -> int:
        return max((each.result.tensor_bytes for each in self.rehearsals), default=0)

    @property
    def host_bytes(self) -> int:
        return max((each.result.host_bytes for each in self.rehearsals), default=0)

    def exit_status(self, strict: bool = False) -> int:
        """With `strict`, a warning gives the status of a failure."""
        return self.checked.exit_status(strict) or EXIT_STATUS[self.outcome]

    def as_json(self) -> dict[str, Any]:
        return {
            **self.checked._replace(not_checked=self.not_checked).as_json(),
            "outcome": self.outcome,
            "steps": self.steps,
            "phases": self.phases,
            "tensor_bytes": self.tensor_bytes,
            "host_bytes": self.host_bytes,
            "rehearsals": [each.as_json() for each in self.rehearsals],
        }
