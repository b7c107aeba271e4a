"""The results of rules: findings, their repairs, and what could not be checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from trainguard.model.edits import Edit
from trainguard.model.settings import NOWHERE, Origin, Setting

Severity = Literal["error", "warning", "note"]


class Repair(NamedTuple):
    """A change that a guard may make. Users see `old` and `new`. The guard reads `changes`."""

    old: str
    new: str
    changes: Mapping[str, Any] = {}


class Finding(NamedTuple):
    """One fault. `message` says what is set and what will happen, and `fix` says what to change."""

    severity: Severity
    message: str
    fix: str
    origin: Origin = NOWHERE
    repair: Repair | None = None
    # Without a repair, the job hangs or computes wrong results. Only a rule with `stops` sets it.
    fatal: bool = False
    ranks: tuple[int, ...] = ()
    # The engine fills this in.
    rule: str = ""
    # The changes that `fix` describes, for `reread`. They are printed, so they hold no secret.
    edits: tuple[Edit, ...] = ()

    def masked(self, hide: Callable[[str], str]) -> Finding:
        """Return the finding with `hide` applied to each of its texts."""
        repair = self.repair
        if repair:
            repair = repair._replace(old=hide(repair.old), new=hide(repair.new))
        return self._replace(message=hide(self.message), fix=hide(self.fix), repair=repair)

    def as_json(self) -> dict[str, Any]:
        record: dict[str, Any] = {
            "rule": self.rule,
            "severity": self.severity,
            "message": self.message,
            "fix": self.fix,
            "file": self.origin.file,
            "line": self.origin.line,
        }
        if self.repair:
            record["repair"] = {"old": self.repair.old, "new": self.repair.new}
        if self.ranks:
            record["ranks"] = list(self.ranks)
        if self.edits:
            record["edits"] = [edit.as_json() for edit in self.edits]
        return record


class NotChecked(NamedTuple):
    """A rule that could not be applied, with the reason and with what the user can do about it."""

    rule: str
    reason: str
    remedy: str | None = None
    origin: Origin = NOWHERE


def _origin(at: Setting[Any] | Origin) -> Origin:
    return at.origin if isinstance(at, Setting) else at


def error(
    message: str,
    fix: str,
    at: Setting[Any] | Origin = NOWHERE,
    *,
    repair: Repair | None = None,
    fatal: bool = False,
) -> Finding:
    """Return a finding for a job that will crash, hang or compute wrong results."""
    return Finding("error", message, fix, _origin(at), repair, fatal)


def warning(
    message: str, fix: str, at: Setting[Any] | Origin = NOWHERE, *, repair: Repair | None = None
) -> Finding:
    """Return a finding for a job that runs, but not in the way that the user asked for."""
    return Finding("warning", message, fix, _origin(at), repair)


def note(message: str, fix: str, at: Setting[Any] | Origin = NOWHERE) -> Finding:
    """Return a finding with advice or a deprecation. A running job does not print it."""
    return Finding("note", message, fix, _origin(at))
