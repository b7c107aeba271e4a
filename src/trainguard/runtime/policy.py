"""Decides, by the mode, what a finding does to a running job."""

from __future__ import annotations

import functools
from collections.abc import Collection

from trainguard.engine.rule import Phase, Rule
from trainguard.engine.run import apply_rules
from trainguard.model.findings import Finding, Repair
from trainguard.model.launch import Launch
from trainguard.runtime import reporter, session
from trainguard.runtime.calls import LaunchStopped


def enforce(
    launch: Launch,
    *,
    phase: Phase | None = None,
    only: Collection[str] | None = None,
    repairs: Collection[Rule | str] = (),
    sole_witness: bool = False,
) -> list[Repair]:
    """Apply the rules, report what they find, and return the repairs that the caller must now make.

    phase: apply only the rules that name this phase.
    only: apply only the rules with these ids.
    repairs: the rules, or their ids, whose repairs this caller can make. If another rule
        offers a repair, its finding is not reported here. It is left to the guard that can repair.
    sole_witness: report the findings even if this is not the first rank, because no other
        process of the job will find them.

    Raises LaunchStopped if the mode requires that the job stops.
    """
    config = session.current().config
    rules = [
        rule
        for rule in session.current().registry.rules_for(launch)
        if (only is None or rule.id in only)
        and (phase is None or rule.applies_in(phase))
        and config.mode_of(rule.id) != "off"
    ]
    announce = functools.partial(reporter.announce, launch=launch, sole_witness=sole_witness)
    repairable = {each if isinstance(each, str) else each.id for each in repairs}
    due: list[Repair] = []
    fatal: list[Finding] = []
    reported: list[str] = []
    for finding in apply_rules(launch, rules)[0]:
        mode = config.mode_of(finding.rule)
        if finding.severity == "note":
            continue
        if mode == "repair" and finding.repair:
            if finding.rule in repairable:
                due.append(finding.repair)
                announce(finding, "repaired")
        elif _stops(finding, mode):
            fatal.append(reporter.without_secrets(finding))
            announce(finding, "stopped")
        else:
            reported.append(finding.rule)
            announce(finding, "reported")
    for rule_id in reported if launch.launcher else ():
        reporter.mark_printed(rule_id)
    if fatal:
        # Every rank's exception gives the cause, since a launcher shows only the first failure.
        raise LaunchStopped(" ".join(f"{each.rule}: {each.message}" for each in fatal))
    return due


def may_repair(rule: Rule | str) -> bool:
    """Return whether the user's configuration lets a guard make this rule's repairs."""
    return session.current().config.mode_of(rule if isinstance(rule, str) else rule.id) == "repair"


def _stops(finding: Finding, mode: str) -> bool:
    if mode == "strict":
        return finding.severity == "error"
    return mode == "repair" and finding.fatal
