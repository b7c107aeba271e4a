"""Replays the public reports. README.md describes them."""

import json

import pytest

from tests.reports import inputs
from tests.reports.sample import REPORTS, RESTATED, alarms
from tests.support.rule_cases import Missed
from trainguard.cli.main import main

RUNNABLE = [report for report in RESTATED if not report.cannot_run]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


def each(reports, expects_misses=False):
    def marks(report):
        is_missed = expects_misses and report.missed
        return (
            [pytest.mark.xfail(reason=report.missed, raises=Missed, strict=True)]
            if is_missed
            else []
        )

    parameters = [pytest.param(report, id=report.name, marks=marks(report)) for report in reports]
    return pytest.mark.parametrize("report", parameters)


@pytest.fixture
def check(capsys, tmp_path, store, monkeypatch):
    def run(report, fixed):
        report.write(tmp_path, fixed, store, skip=inputs.ONLY_FOR_REHEARSALS)
        monkeypatch.chdir(tmp_path)
        main(["check", "job.sh", "--format", "json", *report.args])
        return json.loads(capsys.readouterr().out)

    return run


def test_every_knowable_report_has_a_result():
    assert len({report.source for report in REPORTS}) == 50
    for report in (report for report in REPORTS if report.is_knowable):
        assert report.first_try, report.name
        assert [report.caught_by, report.missed, report.not_reproducible].count("") == 2


@each([r for r in RESTATED if r.caught_by == "check" or r.cannot_run], expects_misses=True)
def test_check_names_the_cause(report, check):
    if not report.is_named_by(check(report, fixed=False)):
        raise Missed(report.cause)


@each(RESTATED)
def test_check_accepts_the_twin(report, check):
    assert alarms(check(report, fixed=True)) == []


@pytest.mark.slow
@each([report for report in RUNNABLE if report.caught_by != "check"], expects_misses=True)
def test_rehearse_names_the_cause(report, tmp_path, store):
    report.write(tmp_path, False, store)
    if not report.is_named_by(report.run("rehearse", tmp_path)):
        raise Missed(report.cause)


@pytest.mark.slow
@each(RUNNABLE)
def test_rehearse_accepts_the_twin(report, tmp_path, store):
    report.write(tmp_path, True, store)
    assert alarms(report.run("rehearse", tmp_path)) == []
