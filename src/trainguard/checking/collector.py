"""Applies the rules to what was read, and makes the report."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence

from trainguard.checking.masking import secrets_of
from trainguard.checking.report import Report
from trainguard.checking.suppressions import Sources
from trainguard.checking.time_limit import TimeLimit
from trainguard.engine.config import UserConfig
from trainguard.engine.registry import Registry, load_registry
from trainguard.engine.rule import Rule
from trainguard.engine.run import apply_rules
from trainguard.model.files import InputError
from trainguard.model.findings import Finding, NotChecked
from trainguard.model.holes import shown
from trainguard.model.launch import Launch
from trainguard.model.settings import Origin
from trainguard.reading.pipeline import Reading
from trainguard.util.suggest import did_you_mean

# Each suggestion takes milliseconds, so only the first comments of a file are validated.
_MOST_COMMENTS_CHECKED = 50
_LONGEST_PART = 5000


class FindingCollector:
    """Collects each finding once, and leaves out those that the user has silenced."""

    def __init__(
        self, registry: Registry, config: UserConfig, sources: Sources, limit: TimeLimit
    ) -> None:
        self.readings: list[Reading] = []
        # Why each input that could not be used was refused.
        self.unusable: list[str] = []
        self._config = config
        self._registry = registry
        self._sources = sources
        self._limit = limit
        self._guarded: set[str] = set()
        self._findings: dict[tuple[str, str, Origin], Finding] = {}
        self._not_checked: dict[NotChecked, None] = {}
        self._launches: list[Launch] = []
        self._problems = [*config.problems, *config.misspelt_names()]

    def add(self, reading: Reading) -> None:
        self.readings.append(reading)
        whole = reading.whole
        self._check_comments(whole.origin.file)
        if not reading.launches:
            self.add_not_checked(reading.lack, whole.origin.file)
        try:
            self._apply(whole, list(whole.reader_findings), set())
            for launch, places in reading.launches:
                self._apply(launch, self._registry.rules_for(launch), places | {whole.origin})
                self._launches.append(launch)
        except InputError as late:
            self.unusable.append(str(late))
            self.add_not_checked("the time limit was reached before the end", whole.origin.file)

    def add_not_checked(self, reason: str, file: str | None) -> None:
        self._not_checked[NotChecked("", reason, None, Origin(file))] = None

    def _apply(self, launch: Launch, rules: list[Rule], places: set[Origin]) -> None:
        # The global mode is for running jobs. Someone who asks for a check wants its findings.
        config = self._config
        rules = [rule for rule in rules if not self._is_off(rule.id)]
        related = {rule.id: rule.silenced_with for rule in rules if rule.silenced_with}
        self._guarded.update(r.id for r in rules if r.repairs and config.mode_of(r.id) == "repair")
        findings, not_checked = apply_rules(launch, rules, self._limit.enforce)
        places = {launch.origin, *places}
        commented = {place for place in places if self._sources.directives(place.file)}
        for finding in sorted(findings, key=lambda each: _position(each, launch)):
            if not self._is_silenced(finding, related.get(finding.rule), commented):
                self._findings.setdefault((finding.rule, finding.message, finding.origin), finding)
        for reason, remedy in launch.unread:
            self._not_checked[
                NotChecked("", shown(reason), _remedy(remedy, launch), launch.origin)
            ] = None
        for each in not_checked:
            if not self._sources.silence(each.rule, commented):
                self._not_checked[each._replace(remedy=_remedy(each.remedy, launch))] = None
        if not any(str(each.remedy).startswith("--assume") for each in not_checked):
            self._note_unknown_versions(launch)

    def _is_off(self, rule_id: str) -> bool:
        return rule_id in self._config.disabled or self._config.rule_modes.get(rule_id) == "off"

    def _is_silenced(self, finding: Finding, related: str | None, commented: set[Origin]) -> bool:
        places = {finding.origin, *commented}
        if related and (self._is_off(related) or self._sources.silence(related, places)):
            return True
        # The plugin that has the related rule may be disabled.
        if related and self._config.disabled and related not in self._registry.rules:
            return True
        return self._sources.silence(finding.rule, places)

    def _note_unknown_versions(self, launch: Launch) -> None:
        """Readers accept what any release accepts, so a pass says little if none is known."""
        versions = launch.versions
        hidden = versions.installation.hidden
        if hidden and launch.frameworks and not any(map(versions.is_assumed, versions.packages)):
            reason = f"the job's versions are not known, because {shown(hidden)}"
            each = NotChecked("", reason, "--assume PKG==VERSION", launch.origin)
            self._not_checked[each] = None

    def _check_comments(self, file: str | None) -> None:
        for rules, (_, line), _ in self._sources.directives(file)[:_MOST_COMMENTS_CHECKED]:
            if not rules:
                self._problems.append(f"{file}:{line}: name a rule, as in ignore[config-not-found]")
            for name in rules:
                if name not in load_registry().rules:
                    hint = did_you_mean(name, load_registry().rules)
                    self._problems.append(f"{file}:{line}: no rule is named {name!r}{hint}")

    def report(self, env: Mapping[str, str], args: Sequence[str]) -> Report:
        for problem in self._registry.problems:
            self.add_not_checked(problem, None)
        secrets = secrets_of(
            self._launches,
            texts=[*self._sources.texts(), " ".join(args)],
            env=env,
            file_texts=[text for reading in self.readings for text in reading.file_texts],
        )
        hide = functools.cache(lambda text: secrets.hide(_bounded(text)))
        return Report(
            [each.masked(hide) for each in self._findings.values()],
            [
                each._replace(reason=hide(each.reason), remedy=each.remedy and hide(each.remedy))
                for each in self._not_checked
            ],
            self._launches,
            list(map(hide, self.unusable)),
            list(map(hide, self._problems)),
            frozenset(self._guarded),
            secrets,
            self._sources,
        )


def _bounded(text: str) -> str:
    """Drop the middle of a message that quotes a huge value, since masking it would be slow."""
    if len(text) <= 2 * _LONGEST_PART:
        return text
    # A secret that is cut in two would not be recognised, so the words at the cuts are dropped.
    head = re.sub(r"\S{0,200}$", "", text[:_LONGEST_PART])
    tail = re.sub(r"^\S{0,200}", "", text[-_LONGEST_PART:])
    return f"{head} ... {tail}"


def _remedy(remedy: str | None, launch: Launch) -> str | None:
    """Exporting a variable does not help a job that has an environment of its own."""
    advice = launch.placement.scheduler.variable_advice
    found = re.fullmatch(r"export (\w+) before checking", remedy or "")
    return advice.format(found[1]) if advice and found else remedy


def _position(finding: Finding, launch: Launch) -> tuple[bool, str, int]:
    """Sort the script's own lines first, and then those of each config."""
    file, line = finding.origin
    return file != launch.origin.file, file or "", line or 0
