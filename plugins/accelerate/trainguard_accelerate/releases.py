"""What each release of Accelerate accepts. `tools/tables/accelerate.py` generates the table."""

from __future__ import annotations

import functools
import os

from trainguard.api import FlagTable, Release, Releases

RELEASES = Releases("accelerate", os.path.join(os.path.dirname(__file__), "data/accelerate.json"))


@functools.cache
def launcher_flags(release: Release) -> FlagTable:
    return FlagTable(release, dashes=True)
