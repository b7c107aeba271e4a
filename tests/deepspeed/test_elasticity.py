"""The guard on compute_elastic_config, against the real function."""

import itertools
import json
import re
from pathlib import Path

import pytest

from tests.support.processes import ROOT, environment, python

pytestmark = pytest.mark.frameworks

PROGRAM = Path(__file__).with_name("programs") / "elastic_calls.py"
EXAMPLE = ROOT / "examples/faults/deepspeed_elasticity.py"
CAP, MICROS = "max_train_batch_size", "micro_batch_sizes"
BASE = {"enabled": True, CAP: 2000, MICROS: [2, 4, 6]}
DIVISORS = [size for size in range(1, 841) if 840 % size == 0]
CLEAR = "ElasticityConfigError"


def call(version, variable=None, block=None, **arguments):
    return {**BASE, "version": version, **(block or {})}, variable, arguments


def asking(version, variable=None, block=None, **arguments):
    return call(version, variable, block, return_microbatch=True, **arguments)


HEADLINE = asking(0.1, "4")
REFUSED = [
    *(asking(0.1, text) for text in (None, "", "abc", "0", "-4", "4.0")),
    *(asking(0.2, text) for text in (None, "0", "\N{SUPERSCRIPT TWO}")),
    *(asking(version, world_size=size) for version in (0.1, 0.2) for size in (-4, None, "4")),
    call(0.2, world_size=1500),
]
WARNED = {
    "1980 instead of 1680": call(0.2, world_size=11),
    "max_gpus=2": call(0.2, block={"max_gpus": 2}, world_size=4),
    "micro batch 2": asking(0.2, "4", {"prefer_larger_batch": False}),
    "micro batch None": asking(0.2, "112", {"num_gpus_per_node": 8, "model_parallel_size": 2}),
    "treats it as true": call(0.1, block={"enabled": "false"}),
    "elasticity.max_gpu,": call(0.1, block={"max_gpu": 2}),
}
ABOVE_THE_CAP = call(0.1, block={CAP: 100, MICROS: [7, 8, 9]})
UNTOUCHED = [
    *(asking(version, "4") for version in (0.3, 0.15)),
    asking(0.3),
    call(0.1, "junk"),
    call(0.1, world_size=-1),
    asking(0.1, "junk", world_size=4.0),
    call(0.1, world_size=11),
    call(0.2, block={MICROS: []}, world_size=4),
]
AXES = {
    CAP: (32, 100, 512),
    MICROS: ([1], [2, 4, 6], [7, 8, 9]),
    "min_gpus": (1, 8),
    "max_gpus": (16, 64),
    "num_gpus_per_node": (1, 8),
    "prefer_larger_batch": (True, False),
}
GRID = [
    call(version, None, dict(zip(AXES, block, strict=True)), world_size=size)
    for version, size, *block in itertools.product((0.1, 0.2), (4, 8, 24, 56), *AXES.values())
]
CALLS = [*[HEADLINE] * 3, *REFUSED, *WARNED.values(), ABOVE_THE_CAP, *UNTOUCHED, *GRID]


class Answers:
    def __init__(self, folder, version, calls=CALLS, **variables):
        (folder / "calls.json").write_text(json.dumps(calls))
        env = environment(f"deepspeed=={version}", **variables)
        done = python(PROGRAM, folder / "calls.json", env=env)
        assert done.returncode == 0, done.output
        self.calls = calls
        self.results = json.loads(done.stdout.splitlines()[-1])
        self.output = re.split(r"(?m)^call \d+$", done.stderr)[1:]

    def to(self, asked):
        return self.results[self.calls.index(asked)]

    def said(self, asked):
        return self.output[self.calls.index(asked)].strip()


@pytest.fixture(scope="module", params=["0.19.3", "0.19.7"])
def runs(request, tmp_path_factory):
    folder, version = tmp_path_factory.mktemp("elastic"), request.param
    return version, Answers(folder, version, TRAINGUARD="off"), Answers(folder, version)


def test_the_size_comes_from_world_size_by_every_name(runs):
    version, stock, guarded = runs
    assert guarded.results[:3] == [[1680, DIVISORS, 6]] * 3
    broken = version == "0.19.3"
    assert str(stock.to(HEADLINE)).startswith("ZeroDivisionError") == broken
    assert "".join(guarded.output[:3]).count("trainguard:") == broken


def test_an_invalid_size_or_a_batch_of_0_gets_a_clear_error(runs):
    _, stock, guarded = runs
    assert {guarded.to(each).partition(":")[0] for each in REFUSED} == {CLEAR}
    assert all("WORLD_SIZE" in guarded.to(each) for each in REFUSED[:-1])
    assert stock.to(REFUSED[-1])[0] == 0
    assert stock.to(asking(0.2, "0")).startswith("ZeroDivisionError")


def test_a_silent_change_gets_a_warning_and_keeps_its_result(runs):
    version, stock, guarded = runs
    for words, asked in WARNED.items():
        assert guarded.to(asked) == stock.to(asked)
        assert words in guarded.said(asked), stock.to(asked)
    assert ("504" in guarded.said(ABOVE_THE_CAP)) == (version == "0.19.3")
    assert guarded.to(ABOVE_THE_CAP) == stock.to(ABOVE_THE_CAP)


def test_other_calls_keep_their_results_and_errors(runs):
    _, stock, guarded = runs
    for asked in [*UNTOUCHED, *GRID]:
        if stock.to(asked)[0] == 0:
            assert guarded.to(asked).startswith(CLEAR)
        else:
            assert guarded.to(asked) == stock.to(asked), asked


def test_a_quoted_batch_is_the_one_that_deepspeed_returns(runs):
    _, stock, guarded = runs
    quoted = {
        index: int(found[1])
        for index, text in enumerate(guarded.output)
        if (found := re.search(r"global batch of (\d+) instead", text))
    }
    assert len(quoted) > 20
    assert [index for index, batch in quoted.items() if stock.results[index][0] != batch] == []


@pytest.mark.parametrize(
    ("variables", "outcome", "speaks"),
    [
        ({"TRAINGUARD": "report"}, "ZeroDivisionError", True),
        ({"TRAINGUARD": "strict"}, "LaunchStopped", True),
        ({"TRAINGUARD_DISABLE": "deepspeed-elastic-world-size"}, "ZeroDivisionError", False),
    ],
)
def test_the_modes(tmp_path, variables, outcome, speaks):
    answers = Answers(tmp_path, "0.19.3", [HEADLINE], **variables)
    assert answers.to(HEADLINE).startswith(outcome)
    assert bool(answers.said(HEADLINE)) is speaks


def test_the_example():
    done = python(EXAMPLE, env=environment("deepspeed-old", WORLD_SIZE=4))
    assert "global batch 1680, micro batch 6, valid on 1 to 840 GPUs" in done.stdout
