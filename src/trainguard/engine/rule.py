"""Rules, and the engine that applies them to a launch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import NamedTuple

from trainguard.model.findings import Finding, NotChecked, Severity
from trainguard.model.holes import shown
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown
from trainguard.util.internal_errors import describe, raise_if_debugging

Judge = Callable[[Launch], Iterable[Finding]]


class Rule(NamedTuple):
    id: str
    judge: Judge
    severity: Severity
    needs: tuple[str, ...]
    versions: Mapping[str, str]
    repairs: bool
    stops: bool
    evidence: str | None

    @property
    def manual(self) -> str:
        """Markdown. Its first line is the summary."""
        return inspect.getdoc(self.judge) or ""


def rule(
    id: str,
    severity: Severity,
    *,
    needs: str | tuple[str, ...] = (),
    versions: Mapping[str, str] | None = None,
    repairs: bool = False,
    stops: bool = False,
    evidence: str | None = None,
) -> Callable[[Judge], Rule]:
    """Make a rule of a pure function that yields findings. Its docstring is its manual page.

    severity: the gravest that it yields.
    needs: the sections without which it does not apply.
    versions: the releases that it holds for, as {"deepspeed": ">=0.19.8"}.
    repairs: a guard applies its repairs.
    stops: a fatal finding with no repair stops a running job.
    evidence: what its errors rest on, if no run on a CPU can show them.
    """
    sections = (needs,) if isinstance(needs, str) else needs
    return lambda judge: Rule(
        id, judge, severity, sections, versions or {}, repairs, stops, evidence
    )


def rules_in(*modules: ModuleType) -> list[Rule]:
    """Every rule that the modules define."""
    return [item for module in modules for item in vars(module).values() if isinstance(item, Rule)]


def apply_rules(launch: Launch, rules: Iterable[Rule]) -> tuple[list[Finding], list[NotChecked]]:
    """Findings that a rule yields before it touches an unknown value are kept."""
    findings: list[Finding] = []
    not_checked: list[NotChecked] = []
    sections = set(launch.sections)
    for each in rules:
        if not sections.issuperset(each.needs):
            continue
        try:
            if all(launch.versions.match(*wanted) for wanted in each.versions.items()):
                for finding in each.judge(launch):
                    findings.append(_completed(finding, each, launch))
        except NotKnown as stop:
            reason, remedy = stop.unknown
            not_checked.append(NotChecked(each.id, shown(reason), remedy, launch.origin))
        except Exception as failure:
            raise_if_debugging(failure)
            reason = f"the rule failed with {describe(failure)}"
            not_checked.append(NotChecked(each.id, reason, None, launch.origin))
    return findings, not_checked


def _completed(finding: Finding, source: Rule, launch: Launch) -> Finding:
    return finding._replace(
        rule=source.id,
        message=shown(finding.message),
        fix=shown(finding.fix),
        origin=finding.origin if finding.origin.file else launch.origin,
        fatal=finding.fatal and source.stops,
    )
