"""The results of rules: findings, their repairs, and what could not be checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from trainguard.model.edits import Edit
from trainguard.model.settings import NOWHERE, Origin, Setting

Severity = Literal["error", "warning", "note"]


class Repair(NamedTuple):
    """What a guard may change. `old` and `new` are for people; `changes` is for the guard."""

    old: str
    new: str
    changes: Mapping[str, Any] = {}


class Finding(NamedTuple):
    """`message` names the settings, their values and the consequence; `fix` is the edit."""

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
    """A rule that could not decide, why, and what would settle it."""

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
    """Unguarded, the job crashes, hangs or computes wrong results."""
    return Finding("error", message, fix, _origin(at), repair, fatal)


def warning(
    message: str, fix: str, at: Setting[Any] | Origin = NOWHERE, *, repair: Repair | None = None
) -> Finding:
    """The job runs, but not as asked."""
    return Finding("warning", message, fix, _origin(at), repair)


def note(message: str, fix: str, at: Setting[Any] | Origin = NOWHERE) -> Finding:
    """Advice or a deprecation. A running job does not print it."""
    return Finding("note", message, fix, _origin(at))
