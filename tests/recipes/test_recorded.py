"""Replays the real tools' verdicts. tests/recipes/oracles/record.py records them."""

import pytest

from tests.recipes.oracles.jobs import TOOLS
from tests.recipes.oracles.record import pins
from tests.recipes.oracles.replay import compare, recorded
from trainguard.api import Launch
from trainguard.model.versions import Versions
from trainguard_recipes import releases
from trainguard_recipes.hooks import trainguard_frameworks
from trainguard_recipes.readers.schema import Schema

RELEASES = {
    each.package: each for each in vars(releases).values() if isinstance(each, releases.Releases)
}


@pytest.mark.parametrize("tool", TOOLS)
def test_verdicts_and_settings_agree_with_the_real_tool(tool):
    result = compare(tool, recorded(tool)[1])
    assert min(result.accepted, result.refused) > 50
    assert result.false_errors == []
    assert result.misreadings == []
    assert result.misses == []


@pytest.mark.parametrize("tool", TOOLS)
def test_the_table_has_the_keys_of_the_real_parser(tool):
    launch = Launch(Versions(assumed=dict(pin.split("==") for pin in pins(tool))))
    for command, real in recorded(tool)[0].items():
        script = RELEASES[tool].of(launch).entries.get(f"script {command}")
        ours = set(Schema(launch, RELEASES[tool], script["groups"] if script else [command]).facts)
        assert {key for key in real if key[0] != "_"} <= ours
        # axolotl's validators also look at some keys that are not fields.
        assert ours <= set(real) or tool == "axolotl"


@pytest.mark.parametrize("framework", trainguard_frameworks(), ids=lambda each: each.package)
def test_the_tested_range_is_that_of_the_table(framework):
    listed = RELEASES[framework.package].table.releases
    assert (framework.oldest, framework.newest) == (listed[0], listed[-1])
