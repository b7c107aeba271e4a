"""A fault, the rule that must report it, and the nearest launch that does not have it.

A module named test_rules*.py lists its cases in `CASES`, and runs them like this:

    @each_case(CASES)
    def test_rule(case):
        case.verify()
"""

import importlib
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.checking import Job, alarms

_TESTS = Path(__file__).parents[1]


class Missed(AssertionError):
    """The rule did not report the fault. A known miss may fail in this way only."""


class RuleCase(NamedTuple):
    rule: str
    severity: str
    fault: Job
    near_miss: Job
    # Words, separated by spaces, that the finding's message or fix must contain.
    mentions: str = ""
    # Why the fault is not found today. The test then fails as soon as it is found.
    known_miss: str = ""

    def verify(self):
        """Assert that the fault draws this finding only, and the near miss none. Return it."""
        report = self.near_miss.check()
        assert report.launches or report.not_checked, f"no launch in {self.near_miss}"
        assert not alarms(report), f"a false alarm on {self.near_miss}\n{report.findings}"
        assert not self._findings(report), f"a false note on {self.near_miss}\n{report.findings}"

        report = self.fault.check()
        found = self._findings(report)
        details = f"{self.fault}\n{report.findings}\n{report.not_checked}"
        if not found:
            raise Missed(f"no {self.severity} of {self.rule} on {details}")
        expected = [] if self.severity == "note" else [f"{self.severity} {self.rule}"]
        assert alarms(report) == expected and len(found) == 1, f"other findings on {details}"
        text = f"{found[0].message} {found[0].fix}"
        unsaid = [word for word in self.mentions.split() if word not in text]
        assert not unsaid, f"{unsaid} not in: {text}"
        return found[0]

    def _findings(self, report):
        wanted = (self.rule, self.severity)
        return [each for each in report.findings if (each.rule, each.severity) == wanted]


def each_case(cases):
    """Return a decorator that runs a test once for each case, as its argument `case`."""

    def parameter(case):
        miss = pytest.mark.xfail(reason=case.known_miss, raises=Missed, strict=True)
        return pytest.param(case, id=case.rule, marks=[miss] if case.known_miss else [])

    return pytest.mark.parametrize("case", [parameter(case) for case in cases])


def all_rule_cases():
    """Return the cases of every area, so that one test can compare them with the registry."""
    paths = [path.relative_to(_TESTS.parent) for path in sorted(_TESTS.rglob("test_rules*.py"))]
    modules = [importlib.import_module(".".join(path.with_suffix("").parts)) for path in paths]
    cases = [case for module in modules for case in getattr(module, "CASES", ())]
    return [case for case in cases if isinstance(case, RuleCase)]
