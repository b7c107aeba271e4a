"""Releases that are known to train wrongly. `data/faulty_releases.json` lists them.

An entry applies from its `first` release up to, but not including, its `fixed` one. `at_least` and
`one_of` state conditions on settings, which are named as "SECTION:KEY".
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator
from typing import Any

from packaging.version import InvalidVersion

from trainguard.engine.rule import EVERY_PHASE, rule
from trainguard.model.findings import Finding, error
from trainguard.model.launch import Launch
from trainguard.model.settings import Setting, Settings
from trainguard.model.versions import release

_TABLE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "data", "faulty_releases.json")


@functools.cache
def entries() -> list[dict[str, Any]]:
    with open(_TABLE, encoding="utf-8") as file:
        return list(json.load(file))


@rule("release-trains-wrongly", "error", phases=[EVERY_PHASE])
def release_trains_wrongly(launch: Launch) -> Iterator[Finding]:
    """The job uses a release that is known to compute wrong gradients with these settings.

    The finding names the first release that has the fix, and links to the upstream report. Nothing
    is reported if the version is not known.
    """
    for entry in entries():
        package, fixed = entry["package"], entry["fixed"]
        if not _is_near(launch.versions.text(package), entry) or not _applies(launch, entry):
            continue
        if launch.versions.match(package, f">={entry['first']},<{fixed}"):
            yield error(
                f"{package} {launch.versions.text(package)} trains this job wrongly: "
                f"{entry['fault']}.",
                f"Install {package} {fixed} or later. See {entry['sources'][0]}",
            )


def _is_near(version: str | None, entry: dict[str, Any]) -> bool:
    """A development build of the fixed release may still have the fault, so that counts too."""
    try:
        return release(entry["first"]) <= release(version or "") <= release(entry["fixed"])
    except InvalidVersion:
        return False


def _applies(launch: Launch, entry: dict[str, Any]) -> bool:
    settings = {name: _setting(launch, name) for name in (*entry["one_of"], *entry["at_least"])}
    if None in settings.values():
        return False
    values = {name: setting.value for name, setting in settings.items() if setting}
    return all(values[name] in allowed for name, allowed in entry["one_of"].items()) and all(
        isinstance(values[name], int) and values[name] >= least
        for name, least in entry["at_least"].items()
    )


def _setting(launch: Launch, name: str) -> Setting[Any] | None:
    """Return None if the launch does not have the section at all."""
    section, _, key = name.partition(":")
    if section == "topology":
        count: Setting[int] = getattr(launch.topology, key)
        return count
    if section == "env":
        return launch.env.entries.get(key) or Setting(key, None)
    settings = launch.sections.get(section)
    return settings.setting(key) if isinstance(settings, Settings) else None
