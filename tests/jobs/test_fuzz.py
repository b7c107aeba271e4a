"""Damaged job specs give a report or a clear refusal, and never an internal error."""

import copy
import os
from pathlib import Path

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jobs.test_rules import CASES
from tests.support.checking import check_script
from trainguard.api import InputError

SPECS = [
    list(yaml.safe_load_all(text))
    for case in CASES
    for name, text in case.fault.files.items()
    if name.endswith(".yaml")
]
PBS = [path.read_text() for path in sorted((Path(__file__).parents[1] / "cases").rglob("*.pbs"))]
ODD_VALUES = st.sampled_from(
    [
        *(None, True, 0, -1, 2.5, 61, 99_999, 10**30, "", " ", "two", "8", "\0", "\u0663"),
        *("$(A)", "${RANK}", "H100:0", "a b", [], [None], [[]], {}, {None: 1}, {1.5: []}),
    ]
)
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "150"))


def places(block):
    keys = block if isinstance(block, dict) else range(len(block))
    for key in keys:
        yield block, key
        if isinstance(block[key], dict | list):
            yield from places(block[key])


def is_read(name, text):
    try:
        report = check_script(None, {name: text})
    except InputError as refusal:
        assert name in str(refusal)
        return False
    assert not [each for each in report.not_checked if "failed" in each.reason]
    return bool(report.launches)


def test_damaged_manifests_and_tasks():
    outcomes = []

    @settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
    @given(
        st.sampled_from(SPECS),
        st.lists(st.tuples(st.integers(0, 200), ODD_VALUES), min_size=1, max_size=3),
    )
    def damage(spec, changes):
        documents = copy.deepcopy(spec)
        for position, value in changes:
            found = list(places(documents))
            block, key = found[position % len(found)]
            block[key] = copy.deepcopy(value)
        outcomes.append(is_read("job.yaml", yaml.safe_dump_all(documents, sort_keys=False)))

    damage()
    assert sum(outcomes) > len(outcomes) / 4


@settings(max_examples=EXAMPLES // 2, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(PBS),
    st.lists(
        st.sampled_from(
            [*"012:+=,", "99999", "ngpus=", ":mpiprocs=", ":mem=4gb", " -v A", " -l nodes="]
        ),
        max_size=8,
    ),
)
def test_damaged_pbs_requests(script, pieces):
    assert is_read("job.pbs", script.replace("2:ncpus=32:ngpus=4:mpiprocs=4", "".join(pieces)))
