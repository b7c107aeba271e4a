"""The tables against the parsers that the frameworks really build."""

import json

import pytest
from packaging.version import Version

from tests.accelerate.oracle.differential import versions_of
from tests.support.processes import environment, python
from trainguard.api import FlagTable
from trainguard_accelerate.sections import ACCELERATE_RELEASES
from trainguard_transformers.sections import TRANSFORMERS_RELEASES

PARSERS = """
import json
from accelerate.commands.launch import launch_command_parser
from transformers import HfArgumentParser, TrainingArguments

parsers = launch_command_parser(), HfArgumentParser(TrainingArguments)
print(json.dumps([
    {name: [action.dest, 1 if action.nargs is None else action.nargs]
     for name, action in parser._option_string_actions.items() if action.dest != "help"}
    for parser in parsers
]))
"""


@pytest.mark.frameworks
@pytest.mark.parametrize("stack", ["accelerate-old", "current"])
def test_every_flag_is_spelt_and_counted_as_in_the_real_parser(stack):
    done = python("-c", PARSERS, env=environment(stack, TRAINGUARD="off"))
    tables = ACCELERATE_RELEASES, TRANSFORMERS_RELEASES
    for real, releases, version in zip(
        json.loads(done.stdout), tables, versions_of(stack).values(), strict=True
    ):
        flags = FlagTable(releases.exactly(Version(version)), dashes=True).flags
        ours = {name: [flag.key, flag.nargs] for name, flag in flags.items() if flag.key != "help"}
        assert ours == real
