"""Turns one run into a Result, and says how far that Result can be trusted."""

from __future__ import annotations

from dataclasses import dataclass, replace

from trainguard.rehearsal.protocol import Departures, Failure
from trainguard.rehearsal.result import PHASES, Fault, Incomplete, Place, Result
from trainguard.rehearsal.supervisor import silent_faults
from trainguard.rehearsal.supervisor.run import Run


@dataclass
class Verdict:
    result: Result
    # The exception or hang that ended the run, and the exception's details.
    crash: Fault | None
    failure: Failure | None
    departures: Departures
    full_size: bool

    @property
    def needs_confirming(self) -> bool:
        """Whether a departure from the real job may be the cause of a fault."""
        if self.crash:
            independent = self.crash.kind == "same-gpu" or (
                self.failure and self.failure.independent
            )
            return bool(self.departures) and not independent
        # A longer run may average the weights, or begin to train other parameters.
        kinds = {fault.kind for fault in self.result.faults if not fault.certain}
        can_run_longer = bool(self.departures.loop_cut) and not self.full_size
        return can_run_longer and bool(kinds & {"replicas-drift", "never-updated"})

    def in_doubt(self, reason: str) -> Result:
        """Return the result with its crash as something that the rehearsal may have caused."""
        assert self.crash
        faults = tuple(fault for fault in self.result.faults if fault is not self.crash)
        stopped = Incomplete(
            f"{self.crash.message}\nThis may not happen in the real job, because {reason}.",
            self.crash.place,
        )
        return replace(self.result, faults=faults, incomplete=stopped)

    def describe_departures(self) -> str:
        departures = self.departures
        reasons = {
            "the program read a value that was not computed": departures.value_invented,
            "a loop was cut short": departures.loop_cut,
            "only some ranks wrote their part of a checkpoint": departures.files_missing,
        }
        return " and ".join(f"{text} (at {place})" for text, place in reasons.items() if place)


def judge(run: Run) -> Verdict:
    reports, matcher = run.reports, run.matcher
    all_live = len(reports) >= matcher.world_size
    full_size = any(report.full_size_since for report in reports)
    failure = run.failed[0].failure if run.failed else None
    crash = _exception(run, failure) if failure else run.fault
    if not (crash or run.interruption or run.needs) and (unmatched := matcher.unmatched()):
        headline = "Some ranks start a collective that the others never join, so the job hangs."
        crash = matcher.hang(headline, unmatched)
    ended = not (crash or run.interruption or run.needs)

    faults = [crash] if crash else []
    not_checked: dict[str, str] = {}
    if ended:
        found, not_checked = silent_faults.find(reports, not (full_size or run.plan.patient))
        faults += found + silent_faults.hollow_checkpoints(reports, all_live)
    for report in reports:
        not_checked.update(report.not_checked)
    own = [replace(fault, ranks=(report.rank,)) for report in reports for fault in report.faults]
    faults += {fault.kind: fault for fault in sorted(own, key=_weight)}.values()
    faults += _host_memory(run)

    result = Result(
        steps=run.steps,
        phases=tuple(phase for phase in PHASES if phase in run.phases),
        tensor_bytes=max((report.gpu_peak for report in reports), default=0),
        host_bytes=matcher.host_bytes,
        faults=tuple(faults),
        finished=ended and run.steps > 0,
        incomplete=None if crash else _incomplete(run),
        not_checked=not_checked,
        live_ranks=matcher.live or run.plan.live,
        output=run.output,
    )
    departures = Departures()
    for report in (*run.failed, *reports):
        for name, place in vars(report.departures).items():
            setattr(departures, name, getattr(departures, name) or place)
    verdict = Verdict(result, crash, failure, departures, full_size)
    doubt = failure.doubt if failure else None
    if crash and departures.unsupported and not doubt:
        doubt = "the program had caught an error that only the rehearsal raised"
    if doubt:
        return replace(verdict, result=verdict.in_doubt(doubt), crash=None)
    return verdict


def _weight(fault: Fault) -> tuple[bool, int]:
    return fault.certain, -fault.ranks[0]


def _exception(run: Run, failure: Failure) -> Fault:
    same = (each for each in run.failed if each.failure and each.failure.place == failure.place)
    ranks = tuple(sorted({report.rank for report in same}))
    name = failure.classes[0]
    text = failure.text if len(failure.text) < 1500 else f"{failure.text[:1500]}..."
    if name == "SystemExit":
        last_line = run.output.partition("Traceback (most recent")[0].strip().rpartition("\n")[2]
        message = f"{text} Its last output was: {last_line}" if last_line else text
    else:
        message = f"The program raises {name}{': ' if text else '.'}{text}"
    kind = "gpu-memory" if name == "OutOfMemoryError" else "exception"
    return Fault(kind, message, failure.place, ranks, exception=failure.classes)


def _incomplete(run: Run) -> Incomplete | None:
    if run.needs:
        reason = "It needs the true data of more ranks than a rehearsal runs at one time."
        return Incomplete(reason, run.needs.place)
    if run.interruption:
        places = (report.place for report in run.reports if report.place.file)
        return Incomplete(run.interruption, next(places, Place()))
    if not run.steps:
        return Incomplete("The program ended without taking an optimizer step.")
    return None


def _host_memory(run: Run) -> list[Fault]:
    limit, needed = run.job.host_memory_bytes, run.matcher.host_bytes
    if not limit or needed <= limit:
        return []
    message = (
        f"The {run.matcher.ranks_per_node} ranks of one node hold {needed / 2**30:,.1f} GiB of "
        f"tensors in host memory at the same time, and the job's limit is "
        f"{limit / 2**30:,.1f} GiB. The job will be killed."
    )
    largest = max(run.reports, key=lambda report: report.host_peak, default=None)
    return [Fault("host-memory", message, largest.host_peak_place if largest else Place())]
