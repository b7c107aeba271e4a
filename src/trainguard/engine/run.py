"""Applies rules to a launch. A rule that reads an unknown value is reported as not checked."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from trainguard.engine.rule import Rule, RuleFunction
from trainguard.model.findings import Finding, NotChecked
from trainguard.model.holes import shown
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown
from trainguard.util.internal_errors import describe, raise_if_debugging
from trainguard.util.wording import listed

if TYPE_CHECKING:
    from packaging.version import Version

    from trainguard.frameworks.releases import Releases

# A package and a release in a message, as in "DeepSpeed 0.19.8" or "transformers<5".
_NAMED_RELEASE = r"(?<![\w-])([a-z][\w-]{0,40})(?: ?[<>=]=? ?\d| (?:[a-z]+ )?\d+\.\d)"


def apply_rules(
    launch: Launch, rules: Iterable[Rule], checkpoint: Callable[[], None] = lambda: None
) -> tuple[list[Finding], list[NotChecked]]:
    """The findings that a rule yields before it reads an unknown value are kept.

    `checkpoint` is called after each rule and each finding. It may raise to end the work.
    """
    findings: list[Finding] = []
    not_checked: list[NotChecked] = []
    for outcome in _outcomes(launch, rules):
        if isinstance(outcome, Finding):
            findings.append(outcome)
        elif outcome:
            not_checked.append(outcome)
        checkpoint()
    return findings, not_checked


def _outcomes(launch: Launch, rules: Iterable[Rule]) -> Iterator[Finding | NotChecked | None]:
    """None marks the end of a rule."""
    sections = set(launch.sections)
    for each in rules:
        launch.versions.consulted.clear()
        reported = launch.reader_findings.get(each, ())
        yield from (_completed(finding, each, launch) for finding in reported)
        if each.judge is None or not sections.issuperset(each.needs):
            continue
        try:
            for finding in _judged(each, each.judge, launch):
                yield _completed(finding, each, launch)
        except NotKnown as stop:
            reason, remedy = stop.unknown
            yield NotChecked(each.id, shown(reason), remedy, launch.origin)
        except Exception as failure:
            raise_if_debugging(failure)
            reason = f"the rule failed with {describe(failure)}"
            yield NotChecked(each.id, reason, None, launch.origin)
        yield None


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
        message=shown(finding.message)
        + ("" if launch.live else _version_remark(finding, source, launch)),
        fix=shown(finding.fix),
        origin=finding.origin if finding.origin.file else launch.origin,
        fatal=finding.fatal and source.stops,
    )


def _version_remark(finding: Finding, rule: Rule, launch: Launch) -> str:
    """Say where the versions came from on which a finding may depend."""
    versions, text = launch.versions, f"{finding.message} {finding.fix}".lower()
    named = set(re.findall(_NAMED_RELEASE, text))
    if finding.severity != "note":
        named.update(versions.consulted)
    if finding.severity != "note" and rule.judge is None:
        # A framework's reader has judged the flags and keys by the table of the job's release.
        named.update(
            each for each in versions.packages if rule.id.startswith(each.split("-")[0] + "-")
        )
    by_source: dict[str, list[str]] = {}
    for package in sorted(named):
        if version := versions.text(package):
            by_source.setdefault(versions.source(package), []).append(f"{package} {version}")
    if not by_source:
        return ""
    facts = "; and ".join(f"{listed(packages)}, {source}" for source, packages in by_source.items())
    remedy = "" if "--assume" in facts else " If the job runs another version, pass --assume."
    return f" This was judged for {facts}.{remedy}"
