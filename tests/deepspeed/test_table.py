import json

import pytest
from packaging.version import Version

from tools.releases import unpacked
from tools.tables.deepspeed import extract
from trainguard_deepspeed.hooks import trainguard_frameworks
from trainguard_deepspeed.releases import RELEASES


def test_the_table_spans_the_tested_releases():
    ((_, oldest, newest),) = trainguard_frameworks()
    assert (RELEASES.table.releases[0], RELEASES.table.releases[-1]) == (oldest, newest)


@pytest.mark.frameworks
def test_the_table_is_what_the_extractor_makes():
    extracted = extract(unpacked("deepspeed", "0.19.3"), "0.19.3")
    assert json.loads(json.dumps(extracted)) == RELEASES.table.at(Version("0.19.3"))
