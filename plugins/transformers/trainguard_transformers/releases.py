"""What each release of the Trainer accepts. `tools/tables/transformers.py` generates the table."""

from __future__ import annotations

import functools
import os

from trainguard.api import FlagTable, Release, Releases

RELEASES = Releases("transformers", os.path.join(os.path.dirname(__file__), "data/trainer.json"))


@functools.cache
def trainer_flags(release: Release) -> FlagTable:
    return FlagTable(release, dashes=True)
