import json

import pytest

from tests.support.processes import environment, python

PROGRAM = """
import os, sys
from trainguard.api import rule, warning
from trainguard.live import enforce, live_launch, send_findings_to
from trainguard.runtime import session

@rule("site-echo", "warning")
def echo(launch):
    yield warning(f"--report_to {sys.argv[2]} is odd", f"drop {os.environ['HUB_TOKEN']}")

session.current().registry.rules_for = lambda launch: [echo]
if "SINK" in os.environ:
    send_findings_to(lambda finding, action: print(action, finding.rule, finding.message))
for _ in range(2):
    enforce(live_launch(), only=[echo.id], sole_witness="ALONE" in os.environ)
"""
STRICT = {"TRAINGUARD": "strict", "HUB_TOKEN": "open-sesame"}


def say(**variables):
    env = environment(HUB_TOKEN="open-sesame", **variables)
    return python("-c", PROGRAM, "--api_key", "abracadabra", env=env)


def test_secrets_are_starred_on_the_screen_and_in_the_log(tmp_path):
    done = say(TRAINGUARD_LOG=tmp_path / "log")
    assert (
        done.output == "trainguard: warning[site-echo]: --report_to *** is odd\n  fix: drop ***\n"
    )
    record = json.loads((tmp_path / "log").read_text())
    assert (record["message"], record["fix"]) == ("--report_to *** is odd", "drop ***")


def test_the_exception_that_stops_a_job_holds_no_secret():
    program = PROGRAM.replace("warning", "error")
    done = python("-c", program, "--api_key", "abracadabra", env=environment(**STRICT))
    assert "LaunchStopped: site-echo: --report_to *** is odd" in done.stderr
    assert "abracadabra" not in done.stderr


def test_the_log_names_the_user_the_script_and_the_versions(tmp_path):
    say(TRAINGUARD_LOG=f"{tmp_path}/$USER/%u-%j.jsonl", LOGNAME="ada", SLURM_JOB_ID=42)
    record = json.loads((tmp_path / "ada/ada-42.jsonl").read_text())
    assert (record["user"], record["job"], record["script"]) == ("ada", "42", "-c")
    assert {"trainguard", "Python"} <= record["versions"].keys()


def test_a_sink_gets_each_finding_once_on_any_rank_instead_of_standard_error():
    assert say(SINK=1, RANK=3).output == "reported site-echo --report_to *** is odd\n"
    assert say(SINK=1).stderr == ""


@pytest.mark.parametrize(("variables", "lines"), [({}, 0), ({"ALONE": 1}, 1)])
def test_a_later_rank_prints_only_as_the_sole_witness(variables, lines):
    assert len(say(SLURM_PROCID=1, **variables).said) == lines
