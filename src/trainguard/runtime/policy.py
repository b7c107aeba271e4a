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
    """Apply the rules, say what they find, and return the repairs that the caller must now make.

    phase: apply only the rules that name this phase.
    only: apply only the rules with these ids.
    repairs: the rules, or their ids, whose repairs this caller can make. Another rule's repairable
        finding is left, in silence, to the guard that can.
    sole_witness: no other process of the job will say this, so it is not left to the first rank.

    Raises LaunchStopped where the mode calls for it.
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
    stoppers: list[Finding] = []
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
            stoppers.append(finding)
            announce(finding, "stopped")
        else:
            reported.append(finding.rule)
            announce(finding, "reported")
    for rule_id in reported if launch.launcher else ():
        reporter.mark_printed(rule_id)
    if stoppers:
        # Every rank carries the cause, since a launcher shows only the first one to fail.
        raise LaunchStopped(" ".join(f"{each.rule}: {each.message}" for each in stoppers))
    return due


def _stops(finding: Finding, mode: str) -> bool:
    if mode == "strict":
        return finding.severity == "error"
    return mode == "repair" and finding.fatal
