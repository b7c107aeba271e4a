"""Flag tables against argparse, and against releases that are known more or less exactly."""

import argparse
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainguard.api import FlagTable, Launch, NotKnown, Releases, Unknown, Word
from trainguard.hookspecs import Framework
from trainguard.model.versions import Versions

FLAGS = {
    "--max_steps": {"type": "int"},
    "--max_norm": {"type": "float"},
    "--mode": {"choices": ["a", "b"], "aliases": ["-m"]},
    "--no_cache": {"dest": "cache", "const": False},
    "--sizes": {"type": "int", "nargs": "+"},
    "--resume": {"nargs": "?"},
}
ENTRIES = {
    "--old": [[0, 0, {}]],
    "--new": [[2, 2, {}]],
    "--mode": [
        [0, 1, {"choices": ["a"], "default": "a"}],
        [2, 2, {"choices": ["b"], "default": "b"}],
    ],
    "--steps": [[0, 2, {"default": 1}]],
}
USES = ["--max_steps 1", "--max_steps=-2", "--max_s 3", "--max 1", "--max_norm 0.5", "-m a", "-mb"]
USES += [
    "--no_cache",
    "--no_cache=1",
    "--sizes 1 2",
    "--sizes",
    "--resume",
    "--resume x",
    "--other",
]


class Parser(argparse.ArgumentParser):
    def error(self, message):
        raise ValueError(message)


def parse(table, line):
    return table.parse([Word(text) for text in line.split()], abbreviations=True)


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(USES), max_size=4), st.sampled_from(["", "--mode c", "--sizes 1 x"])
)
def test_a_line_is_read_as_by_argparse(uses, last):
    parser = Parser(argument_default=argparse.SUPPRESS)
    parser.add_argument("--max_steps", type=int)
    parser.add_argument("--max_norm", type=float)
    parser.add_argument("--mode", "-m", choices=["a", "b"])
    parser.add_argument("--no_cache", dest="cache", action="store_false")
    parser.add_argument("--sizes", type=int, nargs="+")
    parser.add_argument("--resume", nargs="?", const=True)
    text = " ".join([*uses, last])
    line = parse(FlagTable(FLAGS), text)
    try:
        expected = vars(parser.parse_args(text.split()))
    except ValueError:
        assert line.problems
    else:
        assert line.problems == []
        assert {key: each.value for key, each in line.settings.entries.items()} == expected


@pytest.fixture
def release(tmp_path):
    path = tmp_path / "table.json"
    path.write_text(json.dumps({"releases": ["1.0", "2.0", "3.0"], "entries": ENTRIES}))
    releases = Releases("toy", str(path))
    tested = [Framework("toy", "1.0", "3.0")]
    return lambda version: releases.of(Launch(Versions(tested, version and {"toy": version})))


@pytest.mark.parametrize(
    ("flag", "kind", "fix"),
    [
        ("--old", "removed", "Remove --old, or install toy<2.0."),
        ("--new", "too-new", "Remove --new, or install toy>=3.0."),
        ("--stepss", "unknown", "Write --steps."),
        ("--steps", "malformed", "Correct --steps and its value."),
        ("--mode=A", "invalid-value", "Write --mode a."),
    ],
)
def test_each_problem_has_its_fix(release, flag, kind, fix):
    table = FlagTable(release("2.1"))
    (problem,) = parse(table, flag).problems
    assert (problem.kind, table.explain(problem)[1]) == (kind, fix)


def test_an_unknown_release_accepts_what_any_release_accepts(release):
    table = FlagTable(release(None))
    assert parse(table, "--old 1 --new 1 --mode a").problems == []
    assert [each.kind for each in parse(table, "--mode c").problems] == ["invalid-value"]
    assert table.defaults["steps"].value == 1
    assert isinstance(table.defaults["mode"].raw, Unknown)


def test_a_development_build_is_judged_by_both_neighbours(release):
    between = release("3.0.dev0")
    assert between.since("2.0")
    assert {"--old", "--new"} & between.entries.keys() == {"--new"}
    with pytest.raises(NotKnown):
        between.since("3.0")


def test_a_release_outside_the_table_may_accept_anything(release):
    assert parse(FlagTable(release("9.0")), "--mode c").problems == []
    with pytest.raises(NotKnown):
        release("9.0").require_tested()
