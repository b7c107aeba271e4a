import json

import pytest

from tests.support.processes import environment, python

PROGRAM = """
import os, sys
from trainguard.api import rule, warning
from trainguard.live import enforce, live_launch
from trainguard.runtime import session

@rule("site-echo", "warning")
def echo(launch):
    yield warning(f"--report_to {sys.argv[2]} is odd", f"drop {os.environ['HUB_TOKEN']}")

session.current().registry.rules_for = lambda launch: [echo]
for _ in range(2):
    enforce(live_launch(), only=[echo.id], sole_witness="ALONE" in os.environ)
"""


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


@pytest.mark.parametrize(("variables", "lines"), [({}, 0), ({"ALONE": 1}, 1)])
def test_a_later_rank_speaks_only_as_the_sole_witness(variables, lines):
    assert len(say(SLURM_PROCID=1, **variables).said) == lines
