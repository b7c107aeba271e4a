"""Applies the rules to what was read, and makes the report."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from trainguard.checking.report import Report
from trainguard.checking.suppressions import Sources
from trainguard.engine.config import UserConfig
from trainguard.engine.registry import Registry, load_registry
from trainguard.engine.rule import Rule
from trainguard.engine.run import apply_rules
from trainguard.model.findings import Finding, NotChecked
from trainguard.model.holes import shown
from trainguard.model.launch import Launch
from trainguard.model.settings import Origin
from trainguard.reading.pipeline import Reading
from trainguard.util.redaction import Secrets
from trainguard.util.suggest import did_you_mean

# A suggestion takes milliseconds, so a file of nothing but comments is not gone through.
_MOST_COMMENTS_CHECKED = 50


class FindingCollector:
    """Gathers what the rules say, each thing once, less what the user has silenced."""

    def __init__(self, registry: Registry, toggles: UserConfig) -> None:
        self._toggles = toggles
        self._registry = registry
        self._guarded: set[str] = set()
        self._sources = Sources()
        self._findings: dict[tuple[str, str, Origin], Finding] = {}
        self._not_checked: dict[NotChecked, None] = {}
        self._launches: list[Launch] = []
        self._problems = [*toggles.problems, *toggles.misspelt_names()]

    def add(self, reading: Reading) -> None:
        whole = reading.whole
        self._check_comments(whole.origin.file)
        self._apply(whole, list(whole.reader_findings), set())
        if not reading.launches:
            self._not_checked[NotChecked("", reading.lack, None, whole.origin)] = None
        for launch, places in reading.launches:
            self._launches.append(launch)
            self._apply(launch, self._registry.rules_for(launch), places | {whole.origin})

    def _apply(self, launch: Launch, rules: list[Rule], places: set[Origin]) -> None:
        # The global mode governs running jobs. Someone who asks for a check wants its findings.
        config = self._toggles
        rules = [
            rule
            for rule in rules
            if rule.id not in config.disabled and config.rule_modes.get(rule.id) != "off"
        ]
        self._guarded.update(r.id for r in rules if r.repairs and config.mode_of(r.id) == "repair")
        findings, not_checked = apply_rules(launch, rules)
        places = {launch.origin, *places}
        commented = {place for place in places if self._sources.directives(place.file)}
        for finding in sorted(findings, key=lambda each: _position(each, launch)):
            if not self._sources.silence(finding.rule, {finding.origin, *commented}):
                self._findings.setdefault((finding.rule, finding.message, finding.origin), finding)
        for reason, remedy in launch.unread:
            self._not_checked[NotChecked("", shown(reason), remedy, launch.origin)] = None
        for each in not_checked:
            if not self._sources.silence(each.rule, commented):
                self._not_checked[each] = None

    def _check_comments(self, file: str | None) -> None:
        for rules, (_, line), _ in self._sources.directives(file)[:_MOST_COMMENTS_CHECKED]:
            if not rules:
                self._problems.append(f"{file}:{line}: name a rule, as in ignore[config-not-found]")
            for name in rules:
                if name not in load_registry().rules:
                    hint = did_you_mean(name, load_registry().rules)
                    self._problems.append(f"{file}:{line}: no rule is named {name!r}{hint}")

    def report(self, unusable: list[str], env: Mapping[str, str], args: Sequence[str]) -> Report:
        for problem in self._registry.problems:
            self._not_checked[NotChecked("", problem)] = None
        # A sourced file may be in no finding, and still give a value to one.
        exported = {
            name: setting.raw
            for launch in self._launches
            for name, setting in launch.env.entries.items()
            if isinstance(setting.raw, str) and setting.origin.file
        }
        secrets = Secrets([*self._sources.texts(), " ".join(args)], {**exported, **env})
        hide = functools.cache(secrets.hide)
        return Report(
            [f._replace(message=hide(f.message), fix=hide(f.fix)) for f in self._findings.values()],
            [each._replace(reason=hide(each.reason)) for each in self._not_checked],
            self._launches,
            list(map(hide, unusable)),
            self._problems,
            frozenset(self._guarded),
            secrets,
        )


def _position(finding: Finding, launch: Launch) -> tuple[bool, str, int]:
    """The script's own lines first, then each config's."""
    file, line = finding.origin
    return file != launch.origin.file, file or "", line or 0
