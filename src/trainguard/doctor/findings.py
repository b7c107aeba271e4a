"""Applies the rules to an outcome."""

from __future__ import annotations

from typing import get_args

from trainguard.checking.report import Report
from trainguard.cost.collectives.estimate import collective_time
from trainguard.cost.collectives.network import Network
from trainguard.doctor.outcome import AllReduce, Outcome
from trainguard.doctor.probes.host_facts import MUST_AGREE, NO_GPU
from trainguard.doctor.protocol.merged_facts import MergedFacts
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
    outcome.may_have_racks = any(map(_may_be_in_rack, outcome.survey.values(MUST_AGREE + "GPU")))
    tests = {name: getattr(outcome, name) for name in ("all_reduce", "pair_times", "guards")}
    hosts = {
        rank: location.host
        for location in outcome.locations.values()
        for rank in outcome.ranks_on[location.node].listed()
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


def _may_be_in_rack(model: str) -> bool:
    listed = match(model)
    return listed is None or listed[1].link is None or bool(listed[1].rack_hosts)


def _with_estimate(outcome: Outcome) -> AllReduce | Unknown:
    """Add an estimate if all nodes have the same number of GPUs, of one known model."""
    result, models = outcome.all_reduce, list(outcome.survey.values(MUST_AGREE + "GPU"))
    if not (isinstance(result, AllReduce) and outcome.nccl_works and len(models) == 1):
        return result
    per_node, odd = divmod(len(result.ranks), outcome.host_count)
    listed = match(models[0])
    if odd or not listed or len(result.ranks) < outcome.world_size:
        return result
    network = Network.usual(listed[1], outcome.host_count, per_node)
    return result._replace(estimate=collective_time("all_reduce", result.size, network).seconds)


def _variants(survey: MergedFacts) -> list[Variant]:
    """Group the ranks that have the same facts. Here an absent framework is a difference too."""
    groups: list[tuple[dict[str, str], RankSet]] = [({}, survey.ranks)]
    for topic, values in survey.topics.items():
        if not topic.startswith(MUST_AGREE):
            continue
        fact, lacking = topic.removeprefix(MUST_AGREE), survey.ranks - survey.ranks_with(topic)
        choices = [({fact: value}, having) for value, having in values.items()]
        choices.append(({fact: "absent"}, lacking))
        if fact == "GPU":  # A GPU that fails or is missing has its own finding.
            choices = [({} if c[fact] in (NO_GPU, "absent") else c, held) for c, held in choices]
        groups = [
            (facts | choice, ranks & having)
            for facts, ranks in groups
            for choice, having in choices
            if ranks & having
        ]
    return [Variant(facts, ranks.listed()) for facts, ranks in groups]
