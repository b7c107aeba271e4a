import json
import re

from tools import rule_reference
from trainguard.engine.registry import load_registry
from trainguard.engine.rule_docs import summary_of


def test_the_reference_is_current():
    written = rule_reference.PAGE.read_text(encoding="utf-8")
    assert written == rule_reference.reference(), "run python -m tools.rule_reference"


def test_every_rule_has_its_own_id_and_a_manual():
    rules = list(load_registry().rules.values())
    assert len({rule.id for rule in rules}) == len(rules)
    assert [r.id for r in rules if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)+", r.id)] == []
    assert [r.id for r in rules if not 0 < len(summary_of(r)) <= 120] == []


def test_rules_lists_each_rule(cli):
    ids = sorted(load_registry().rules)
    assert [line.split()[0] for line in cli("rules").out.splitlines()] == ids
    assert [each["rule"] for each in json.loads(cli("rules", "--format", "json").out)] == ids


def test_explain_prints_the_docstring_and_what_the_errors_rest_on(cli):
    ran = cli("explain", "Ranks_Exceed_GPUs")
    assert load_registry().rules["ranks-exceed-gpus"].manual in ran.out
    assert "No run on a CPU shows its errors" in ran.out


def test_explain_suggests_the_nearest_rule(cli):
    ran = cli("explain", "ranks-exceed-gpu")
    assert ran.status == 2
    assert "did you mean 'ranks-exceed-gpus'" in ran.err
