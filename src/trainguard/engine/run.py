"""Applies rules to a launch. A rule that reads an unknown value is reported as not checked."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from trainguard.engine.rule import Rule, RuleFunction
from trainguard.model.findings import Finding, NotChecked
from trainguard.model.holes import shown
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown
from trainguard.util.internal_errors import describe, raise_if_debugging

if TYPE_CHECKING:
    from packaging.version import Version

    from trainguard.frameworks.releases import Releases


def apply_rules(launch: Launch, rules: Iterable[Rule]) -> tuple[list[Finding], list[NotChecked]]:
    """The findings that a rule yields before it reads an unknown value are kept."""
    findings: list[Finding] = []
    not_checked: list[NotChecked] = []
    sections = set(launch.sections)
    for each in rules:
        reported = [*launch.reader_findings.get(each, ())]
        if each.judge is None:
            reported += launch.noticed.get(each.id, ())
        findings += (_completed(finding, each, launch) for finding in reported)
        if each.judge is None or not sections.issuperset(each.needs):
            continue
        try:
            for finding in _judged(each, each.judge, launch):
                findings.append(_completed(finding, each, launch))
        except NotKnown as stop:
            reason, remedy = stop.unknown
            not_checked.append(NotChecked(each.id, shown(reason), remedy, launch.origin))
        except Exception as failure:
            raise_if_debugging(failure)
            reason = f"the rule failed with {describe(failure)}"
            not_checked.append(NotChecked(each.id, reason, None, launch.origin))
    return findings, not_checked


def _judged(rule: Rule, judge: RuleFunction, launch: Launch) -> Iterable[Finding]:
    if rule.when and not rule.when(launch):
        return ()
    if not all(launch.versions.match(*wanted) for wanted in rule.versions.items()):
        return ()
    if rule.per_release:
        return _common_to_releases(judge, launch, rule.per_release)
    return judge(launch)


def _common_to_releases(
    judge: RuleFunction, launch: Launch, releases: Releases
) -> Iterator[Finding]:
    release = releases.of(launch)
    if release.version:
        yield from judge(launch)
        return
    release.require_tested()

    def findings_on(version: Version) -> list[Finding]:
        versions = launch.versions.assuming(releases.package, str(version))
        return list(judge(dataclasses.replace(launch, versions=versions)))

    oldest, newest = findings_on(release.candidates[0]), findings_on(release.candidates[-1])
    common = [finding for finding in oldest if finding in newest]
    for version in release.candidates[1:-1] if common else ():
        found = findings_on(version)
        common = [finding for finding in common if finding in found]
    yield from common
    if any(each.severity != "note" and each not in common for each in oldest + newest):
        raise NotKnown(release.not_exact)


def _completed(finding: Finding, source: Rule, launch: Launch) -> Finding:
    return finding._replace(
        rule=source.id,
        message=shown(finding.message),
        fix=shown(finding.fix),
        origin=finding.origin if finding.origin.file else launch.origin,
        fatal=finding.fatal and source.stops,
    )
