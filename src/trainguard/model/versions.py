"""Which release of each framework a launch runs."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from trainguard.model.settings import NotKnown, Unknown
from trainguard.util import package_metadata

if TYPE_CHECKING:
    from trainguard.hookspecs import Framework

_COMMIT = r"(^|\.)(git|g)?[0-9a-f]{7,40}($|\.)|^unknown$"


@functools.cache
def installed_version(package: str) -> str | None:
    """Read the version from the package's metadata, without importing the package."""
    return package_metadata.version(package)


@functools.cache
def release(text: str) -> Version:
    """Return the release that a build is numbered for: 2.13.0a0+git1234 gives 2.13.0."""
    return Version(Version(text).base_version)


@functools.cache
def matches(version: Version, specifier: str) -> bool:
    return version in SpecifierSet(specifier)


@functools.cache
def _span(text: str) -> tuple[Version, Version]:
    """Return the oldest and the newest version that a build may behave like.

    A development build lies somewhere between the previous release and the one that it is numbered
    for. Some projects keep a release's number on later commits, so a build that only names a commit
    may also be ahead of its number. torch's `+cpu` and `+cu130` are ordinary releases.
    """
    version, numbered = Version(text), release(text)
    if not (version.is_prerelease or re.search(_COMMIT, version.local or "")):
        return numbered, numbered
    major, minor, micro = numbered.major, numbered.minor, numbered.micro
    before = f"{major}.{minor}.{micro - 1}" if micro else f"{major}.{minor - 1}.999"
    before = before if minor or micro else f"{max(major - 1, 0)}.999"
    after = numbered if version.is_prerelease else Version(f"{major}.{minor}.{micro + 1}")
    return Version(before), after


class Versions:
    """The versions that the user stated, or else those that are installed."""

    def __init__(
        self, frameworks: Iterable[Framework] = (), assumed: Mapping[str, str] | None = None
    ) -> None:
        self._frameworks = {framework.package: framework for framework in frameworks}
        self._assumed = {package_metadata.canonical(k): v for k, v in (assumed or {}).items()}

    def assuming(self, package: str, version: str) -> Versions:
        """Return these versions, with another one for `package`."""
        other = copy.copy(self)
        other._assumed = {**self._assumed, package: version}
        return other

    def text(self, package: str) -> str | None:
        return self._assumed.get(package) or installed_version(package)

    def span(self, package: str) -> tuple[Version, Version]:
        """Return the oldest and newest version that the package may behave like.

        They differ only for a development build. Raises NotKnown if the package is absent, or
        outside the range that was tested.
        """
        remedy = f"--assume {package}==VERSION"
        text = self.text(package)
        if text is None:
            raise NotKnown(Unknown(f"{package} is not installed here", remedy))
        try:
            version = release(text)
        except InvalidVersion:
            raise NotKnown(Unknown(f"{package} {text} is not a release number", remedy)) from None
        known = self._frameworks.get(package)
        if known and not release(known.oldest) <= version <= release(known.newest):
            tested = f"{known.oldest} to {known.newest}"
            raise NotKnown(Unknown(f"{package} {text} is outside the tested {tested}", remedy))
        return _span(text)

    def of(self, package: str) -> Version:
        """Return the release. Raises NotKnown as `span` does, and for a development build."""
        oldest, newest = self.span(package)
        if oldest != newest:
            raise NotKnown(self._between_releases(package))
        return newest

    def match(self, package: str, specifier: str) -> bool:
        """Return whether the package satisfies a specifier such as ">=0.19.8".

        Raises NotKnown as `span` does, and if the neighbours of a development build disagree.
        """
        oldest, newest = self.span(package)
        answer = matches(newest, specifier)
        if oldest != newest and any(
            matches(each, specifier) != answer for each in (oldest, release(self.text(package)))
        ):
            raise NotKnown(self._between_releases(package))
        return answer

    def _between_releases(self, package: str) -> Unknown:
        reason = f"{package} {self.text(package)} is a development build between two releases"
        return Unknown(reason, f"--assume {package}==VERSION")
