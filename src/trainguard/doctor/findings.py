"""Applies the rules to an outcome."""

from __future__ import annotations

from typing import get_args

from trainguard.checking.report import Report
from trainguard.cost.collectives.estimate import collective_time
from trainguard.cost.collectives.network import Network
from trainguard.doctor.outcome import AllReduce, Outcome
from trainguard.doctor.probes.host_facts import MUST_AGREE, NO_GPU
from trainguard.doctor.protocol.merged_facts import Summary
from trainguard.doctor.protocol.rank_sets import RankSet
from trainguard.engine.run import apply_rules
from trainguard.hardware.catalogue import match
from trainguard.model.findings import Severity
from trainguard.model.launch import Launch
from trainguard.model.settings import Settings, Unknown
from trainguard.model.versions import Versions
from trainguard.runtime import session
from trainguard.topology.outliers import Variant


def judge(outcome: Outcome) -> Report:
    outcome.all_reduce = _with_estimate(outcome)
    tests = {name: getattr(outcome, name) for name in ("all_reduce", "pair_times", "guards")}
    hosts = {
        rank: seat.host
        for seat in outcome.seats.values()
        for rank in outcome.ranks_on[seat.node].listed()
    }
    sections = {
        "doctor": Settings.of({"outcome": outcome, **tests}),
        "ranks": Settings.of({"variants": _variants(outcome.survey), "hosts": hosts}),
    }
    config = session.current().config
    # The mode governs running jobs. Someone who runs the doctor wants its answer.
    rules = [
        rule
        for rule in session.current().registry.rules.values()
        if sections.keys() & rule.needs
        and rule.id not in config.disabled
        and config.rule_modes.get(rule.id) != "off"
    ]
    launch = Launch(Versions(), sections=sections, live=True)
    findings, not_checked = apply_rules(launch, rules)
    findings.sort(key=lambda finding: get_args(Severity).index(finding.severity))
    return Report(findings, not_checked, [launch], [], [], frozenset())


def _with_estimate(outcome: Outcome) -> AllReduce | Unknown:
    """There is one for even nodes of a single GPU model that the catalogue lists."""
    result, models = outcome.all_reduce, list(outcome.survey.values(MUST_AGREE + "GPU"))
    if not (isinstance(result, AllReduce) and outcome.nccl_works and len(models) == 1):
        return result
    per_node, odd = divmod(len(result.ranks), outcome.host_count)
    listed = match(models[0])
    if odd or not listed or len(result.ranks) < outcome.world_size:
        return result
    network = Network.usual(listed[1], outcome.host_count, per_node)
    return result._replace(estimate=collective_time("all_reduce", result.size, network).seconds)


def _variants(survey: Summary) -> list[Variant]:
    """Regroup the ranks by all their facts. Here a framework that is absent is a difference."""
    groups: list[tuple[dict[str, str], RankSet]] = [({}, survey.heard)]
    for topic, values in survey.topics.items():
        if not topic.startswith(MUST_AGREE):
            continue
        fact, lacking = topic.removeprefix(MUST_AGREE), survey.heard - survey.holders(topic)
        choices = [({fact: value}, holders) for value, holders in values.items()]
        choices.append(({fact: "absent"}, lacking))
        if fact == "GPU":  # one that fails or is missing has a finding of its own
            choices = [({} if c[fact] in (NO_GPU, "absent") else c, held) for c, held in choices]
        groups = [
            (facts | choice, ranks & holders)
            for facts, ranks in groups
            for choice, holders in choices
            if ranks & holders
        ]
    return [Variant(facts, ranks.listed()) for facts, ranks in groups]
