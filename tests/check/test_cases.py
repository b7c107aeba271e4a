"""Runs every case in tests/cases. Its README describes the fields."""

import json
import re
from pathlib import Path

import pytest

from tests.support.rule_cases import Missed

FOLDERS = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").rglob("case.json"))


def case_in(folder):
    return json.loads((folder / "case.json").read_text())


def parameter(folder):
    why = case_in(folder).get("missed")
    marks = [pytest.mark.xfail(reason=why, raises=Missed, strict=True)] if why else []
    return pytest.param(folder, id=folder.name, marks=marks)


def squashed(text):
    return re.sub(r"[-_]", "", text.lower())


def test_the_cases_are_there():
    assert len(FOLDERS) >= 137


@pytest.mark.parametrize("folder", list(map(parameter, FOLDERS)))
def test_case(folder, cli, monkeypatch):
    case = case_in(folder)
    monkeypatch.chdir(folder)
    ran = cli("check", "--format", "json", *case["args"])
    alarms = [each for each in json.loads(ran.out)["findings"] if each["severity"] != "note"]
    severities = {each["severity"] for each in alarms}
    worst = next((each for each in ("error", "warning") if each in severities), "clean")

    assert ran.status == (worst == "error")
    if worst == "clean" != case["expect"]:
        raise Missed(case["cause"])
    assert sorted({each["rule"] for each in alarms}) == sorted(case.get("rules", [])), alarms
    assert case["expect"] in (worst, "alarm")
    said = " ".join(f"{f['message']} {f['fix']}" for f in alarms if f["severity"] == worst)
    assert [name for name in case["mentions"] if squashed(name) not in squashed(said)] == []
