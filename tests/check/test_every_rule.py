"""Every registered rule has a test that names it."""

import json
import re
from pathlib import Path

from tests.support.rule_cases import all_rule_cases
from trainguard.engine.registry import load_registry

TESTS = Path(__file__).parents[1]


def rules_of_cases():
    stored = (json.loads(path.read_text()) for path in (TESTS / "cases").rglob("case.json"))
    in_folders = {rule for case in stored for rule in case.get("rules", ())}
    return in_folders | {case.rule for case in all_rule_cases() if not case.known_miss}


def test_every_rule_is_tested():
    # A rule that needs a running job has no case, but an ordinary test that asserts on its id.
    sources = "\n".join(path.read_text() for path in TESTS.rglob("test_*.py"))
    named = set(re.findall(r"""(?<=["'\[ ])[a-z0-9]+(?:-[a-z0-9]+)+(?=["'\]:])""", sources))
    assert sorted(load_registry().rules.keys() - rules_of_cases() - named) == []


def test_every_case_names_a_registered_rule():
    assert sorted(rules_of_cases() - load_registry().rules.keys()) == []
