"""The doctor's report, in the formats of `check`."""

from __future__ import annotations

import json
from collections import Counter

from trainguard.checking.masking import KnownSettings
from trainguard.checking.report import Report
from trainguard.checking.suppressions import Sources
from trainguard.cli.formats import TextFormat, printable
from trainguard.doctor import report as job_report
from trainguard.doctor.findings import judge
from trainguard.doctor.outcome import Outcome
from trainguard.doctor.process import STOPPED
from trainguard.util.wording import counted


def render(outcome: Outcome, style: str, colour: bool, strict: bool = False) -> tuple[str, int]:
    """Return the report and the exit status."""
    report = judge(outcome)
    if style == "json":
        result = report.as_json()
        record = {name: result[name] for name in ("findings", "not_checked")}
        text = json.dumps(record | job_report.as_json(outcome), indent=2)
    else:
        text = _Text(colour).of(outcome, report)
    return text + "\n", report.exit_status(strict) or (STOPPED if outcome.interrupted else 0)


class _Text(TextFormat):
    def of(self, outcome: Outcome, report: Report) -> str:
        blocks = [list(map(printable, job_report.as_lines(outcome)))]
        sources, known = Sources(), KnownSettings(())
        blocks += [list(self._finding(each, report, sources, known)) for each in report.findings]
        if outcome.survey.ranks:  # A rank that never reached the others has only its finding.
            causes = [
                f"  - {printable('; '.join(filter(None, [reason, remedy])))} [{rule}]"
                for rule, reason, remedy, _ in report.not_checked
            ]
            blocks.append([self._paint("bold", "not checked:"), *causes] if causes else [])
            severities = Counter(finding.severity for finding in report.findings)
            found = ", ".join(counted(count, name) for name, count in severities.items())
            blocks.append(
                [f"Found {found or 'no faults'} in {counted(outcome.world_size, 'rank')}."]
            )
        return "\n\n".join("\n".join(block) for block in blocks if block)
