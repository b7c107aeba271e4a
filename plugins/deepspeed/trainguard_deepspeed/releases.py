"""What each DeepSpeed release accepts.

An entry of the table is a config key by dotted path, a launcher flag, or one of "removed:KEY",
"optimizer:TYPE", "class:OPTIMIZER" and "scheduler:TYPE".
"""

from __future__ import annotations

import functools
import os

from trainguard.api import Facts, Release, Releases

_TABLE = os.path.join(os.path.dirname(__file__), "data", "deepspeed.json")
RELEASES = Releases("deepspeed", _TABLE, "DeepSpeed")


def oldest_and_newest(release: Release) -> tuple[Release, Release]:
    """Return the two ends of the range of releases that the job may run."""
    return RELEASES.exactly(release.candidates[0]), RELEASES.exactly(release.candidates[-1])


def canonical_key(release: Release, path: str) -> str:
    """Return the main spelling of a key that has two."""
    if path.startswith("bfloat16"):
        path = "bf16" + path.removeprefix("bfloat16")
    alias = release.entries.get(path, {}).get("alias_of")
    return f"{path.rpartition('.')[0]}.{alias}" if alias else path


def key_facts(release: Release, path: str) -> Facts | None:
    return release.entries.get(canonical_key(release, path))


def is_strict(release: Release, block: str) -> bool:
    """Return whether a block is a pydantic model, which refuses unknown keys and checks values."""
    return bool((key_facts(release, block) or {}).get("strict"))


def entry_names(release: Release, prefix: str) -> list[str]:
    """Return the names of the entries of one kind, such as "scheduler:"."""
    return [key.removeprefix(prefix) for key in release.entries if key.startswith(prefix)]


@functools.cache
def keys_of_all_releases() -> frozenset[str]:
    return frozenset(key for key in RELEASES.table.ever() if ":" not in key and key[0] != "-")
