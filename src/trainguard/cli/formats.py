"""A report as text, JSON or GitHub annotations. This module knows no rule."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator

from trainguard.checking.excerpts import masked_line, masked_python_line
from trainguard.checking.masking import KnownSettings, program_of
from trainguard.checking.report import Report, summary
from trainguard.checking.suppressions import Sources
from trainguard.model.findings import Finding, NotChecked
from trainguard.model.holes import shown
from trainguard.model.settings import Origin
from trainguard.util.redaction import Secrets
from trainguard.util.wording import counted

_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36", "gutter": "1;34", "bold": "1"}
_WIDEST_SOURCE = 160
_LONGEST_MESSAGE = 1000
_MOST_RULES_NAMED = 3
_MOST_MESSAGE_LINES = 40


def printable(text: str) -> str:
    """Return one line that is safe for a terminal. Invisible characters become escapes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def as_json(report: Report) -> str:
    return json.dumps(report.as_json(), indent=2)


def as_github(report: Report) -> str:
    lines = []
    for finding in report.findings:
        level = "notice" if finding.severity == "note" else finding.severity
        body = [*_message_lines(finding), f"fix: {finding.fix}", *_guard_remark(finding, report)]
        lines.append(_annotation(level, finding.rule, finding.origin, body))
    for file, causes in _causes(report.not_checked).items():
        lines.append(_annotation("notice", "not checked", Origin(file), causes))
    lines += [_annotation("error", "unusable input", Origin(), [why]) for why in report.unusable]
    return "\n".join([*lines, _tally(report)])


def _annotation(level: str, title: str, origin: Origin, body: list[str]) -> str:
    def escaped(text: str, characters: str) -> str:
        return re.sub(f"[%{characters}]", lambda found: f"%{ord(found[0]):02X}", text)

    fields = {**origin._asdict(), "title": f"trainguard ({title})"}
    listed = ",".join(f"{k}={escaped(printable(str(v)), ':,')}" for k, v in fields.items() if v)
    message = escaped("\n".join(map(_shortened, body)), "\n")
    return f"::{level} {listed}::{message}"


class TextFormat:
    def __init__(self, colour: bool) -> None:
        self._colour = colour

    def __call__(self, report: Report) -> str:
        blocks = [list(self._understood(report))]
        sources, known = report.sources or Sources(), KnownSettings(report.launches)
        for finding in report.findings:
            blocks.append(list(self._finding(finding, report, sources, known)))
        for file, causes in _causes(report.not_checked).items():
            title = self._paint("bold", f"not checked in {printable(file or 'the command')}:")
            blocks.append([title, *(f"  - {_shortened(cause)}" for cause in causes)])
        blocks.append([_tally(report)])
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _paint(self, style: str, text: str) -> str:
        return f"\x1b[{_COLOURS[style]}m{text}\x1b[0m" if self._colour else text

    def _understood(self, report: Report) -> Iterator[str]:
        lines: Counter[tuple[str, str]] = Counter()
        for launch in report.launches:
            what = shown(" ".join(filter(None, [launch.launcher, program_of(launch)])))
            what = shown(launch.tool) if launch.tool and launch.launcher else what
            origin = launch.origin if launch.launcher else Origin(launch.origin.file)
            said = ": ".join(filter(None, [what or "a config on its own", summary(launch)]))
            lines[_place(origin) or "command", report.secrets.hide(said)] += 1
        for (place, said), times in lines.items():
            repeats = f" ({times} times)" if times > 1 else ""
            yield f"{self._paint('bold', printable(place))}: {_shortened(said)}{repeats}"

    def _finding(
        self, finding: Finding, report: Report, sources: Sources, known: KnownSettings
    ) -> Iterator[str]:
        head = self._paint(finding.severity, f"{finding.severity}[{finding.rule}]")
        first, *further = _message_lines(finding)
        yield f"{head}: {self._paint('bold', _shortened(first))}"
        yield from (f"    {_shortened(each)}" for each in further)
        file, line = finding.origin
        margin = " " * len(str(line or 1))
        if file:
            yield f"{margin}{self._paint('gutter', '-->')} {printable(_place(finding.origin))}"
        lines = sources.lines(file)
        if line and line <= len(lines):
            excerpt = _excerpt(lines[line - 1], finding, known, report.secrets)
            yield self._paint("gutter", f"{margin} |")
            yield f"{self._paint('gutter', f'{line} |')} {excerpt}"
            yield self._paint("gutter", f"{margin} |")
        for remark in [f"fix: {finding.fix}", *_guard_remark(finding, report)]:
            yield f"{margin} {self._paint('gutter', '=')} {_shortened(remark)}"


def _shortened(text: str) -> str:
    """Cut out the middle of a long text. A message quotes values, which may have any length."""
    half = _LONGEST_MESSAGE // 2
    return printable(text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}...{text[-half:]}")


def _message_lines(finding: Finding) -> list[str]:
    """A line break counts only before an indented line. Any other comes from a user's value."""
    return finding.message.split("\n  ", _MOST_MESSAGE_LINES)


def _excerpt(line: str, finding: Finding, known: KnownSettings, secrets: Secrets) -> str:
    said = _shortened(f"{finding.message} {finding.fix}")
    # Masking takes time, so most of a huge line is dropped first.
    line = _window(line.removesuffix("\r").expandtabs(4), said, 20 * _WIDEST_SOURCE)
    line = secrets.hide_in_source(line)
    is_python = str(finding.origin.file).endswith(".py")
    line = masked_python_line(line, said) if is_python else masked_line(line, known, said)
    return printable(_window(line, said, _WIDEST_SOURCE))


def _window(line: str, message: str, width: int) -> str:
    """Return the part of a long line that the message names first."""
    if len(line) <= width:
        return line
    names = re.findall(r"--[\w-]+|\w+_\w+", message)
    found = next((line.find(name) for name in names if name in line), 0)
    start = max(0, min(found - width // 8, len(line) - width))
    end = start + width
    return ("..." if start else "") + line[start:end] + ("..." if end < len(line) else "")


def _place(origin: Origin) -> str:
    return ":".join(str(part) for part in origin if part)


def _guard_remark(finding: Finding, report: Report) -> list[str]:
    if not finding.repair or finding.rule not in report.guarded:
        return []
    change = shown(f"{finding.repair.old} -> {finding.repair.new}")
    return [f"guard: would repair this at launch, where trainguard is installed ({change})"]


def _causes(not_checked: list[NotChecked]) -> dict[str | None, list[str]]:
    """Return a line for each cause, by file. It names the remedy and the skipped rules."""
    held: dict[tuple[str | None, str, str | None], dict[str, None]] = {}
    for rule, reason, remedy, origin in not_checked:
        held.setdefault((origin.file, reason, remedy), {}).update({rule: None} if rule else {})
    causes: dict[str | None, list[str]] = {}
    for (file, reason, remedy), rules in held.items():
        line = reason
        if remedy:
            line += f"; pass {remedy}" if remedy.startswith("-") else f"; {remedy}"
        if rules:
            names = list(rules)
            if len(names) > _MOST_RULES_NAMED + 1:
                names[_MOST_RULES_NAMED:] = [f"{len(names) - _MOST_RULES_NAMED} more"]
            line += f" [{', '.join(names)}]"
        causes.setdefault(file, []).append(line)
    return causes


def _tally(report: Report) -> str:
    severities = Counter(finding.severity for finding in report.findings)
    counts = [counted(severities[s], s) for s in ("error", "warning", "note") if severities[s]]
    if not report.launches:
        found = f" Found {', '.join(counts)}." if counts else ""
        return f"No launch found, so no launch was checked.{found}"
    configs = sum(launch.launcher is None for launch in report.launches)
    judged = [(len(report.launches) - configs, "launch"), (configs, "config")]
    scope = " and ".join(counted(count, noun) for count, noun in judged if count)
    tally = f"Found {', '.join(counts) or 'no faults'} in {scope}"
    if report.unusable:
        tally += f"; {counted(len(report.unusable), 'file')} could not be read"
    return tally + ("; not everything could be checked." if report.not_checked else ".")
