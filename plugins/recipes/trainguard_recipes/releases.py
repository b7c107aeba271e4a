"""The releases of each tool, and the tables of what they accept."""

from __future__ import annotations

import os

from packaging.version import InvalidVersion, Version

from trainguard.api import Launch, Releases

_DATA = os.path.join(os.path.dirname(__file__), "data")


def _releases(package: str, title: str) -> Releases:
    return Releases(package, os.path.join(_DATA, f"{package}.json"), title)


TRL_RELEASES = _releases("trl", "TRL")
LLAMAFACTORY_RELEASES = _releases("llamafactory", "LLaMA-Factory")
SWIFT_RELEASES = _releases("ms-swift", "ms-swift")
AXOLOTL_RELEASES = _releases("axolotl", "axolotl")


def behaves_since(launch: Launch, releases: Releases, first: str) -> bool:
    """Return whether the tool is read as release `first` or later. An unknown release is.

    This chooses how to read a launch. A finding that holds for some releases only must use
    `Release.since`, which does not guess.
    """
    try:
        text = launch.versions.text(releases.package)
        return text is None or Version(Version(text).base_version) >= Version(first)
    except InvalidVersion:
        return True
