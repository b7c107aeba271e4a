"""Which release of each framework a launch runs."""

from __future__ import annotations

import copy
import functools
import operator
import re
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from packaging.version import InvalidVersion, Version

from trainguard.model.settings import NotKnown, Unknown
from trainguard.util import package_metadata

if TYPE_CHECKING:
    from trainguard.hookspecs import Framework

_FROM_OPTION = "given with --assume"
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_COMMIT = r"(^|\.)(git|g)?[0-9a-f]{7,40}($|\.)|^unknown$"


def installed_version(package: str) -> str | None:
    """Read the version from the package's metadata, without importing the package."""
    return package_metadata.version(package)


@functools.cache
def release(text: str) -> Version:
    """Return the release that a build is numbered for: 2.13.0a0+git1234 gives 2.13.0."""
    return Version(Version(text).base_version)


@functools.cache
def matches(version: Version, specifier: str) -> bool:
    """Return whether a version satisfies a specifier. Raises ValueError if that is not valid."""
    # Importing packaging.specifiers would add 4% to a cold `check`, so plain numbers avoid it.
    clauses = [re.fullmatch(r"([<>=!]=?)(\d[\d.]*)", each) for each in specifier.split(",")]
    tests = [(_COMPARISONS[c[1]], c[2]) for c in clauses if c and c[1] in _COMPARISONS]
    if len(tests) == len(clauses) and str(version) == version.base_version:
        return all(compare(version, Version(other)) for compare, other in tests)
    from packaging.specifiers import SpecifierSet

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


class Installation(NamedTuple):
    """The Python environment that a job runs in."""

    # Where it is, to follow "installed" in a sentence.
    place: str = "here"
    # The folders that hold its packages. None stands for this process's own `sys.path`.
    folders: tuple[str, ...] | None = None
    # The path of its `python`, if that is known.
    interpreter: str | None = sys.executable
    # Why nothing is known about it, such as "the job runs in a container".
    hidden: str | None = None
    # Each package whose source code the script puts on PYTHONPATH, with that folder.
    checkouts: tuple[tuple[str, str], ...] = ()

    @classmethod
    def unseen(cls, reason: str) -> Installation:
        return cls("", (), None, reason)

    def checkout_of(self, package: str) -> str | None:
        return next((folder for name, folder in self.checkouts if name == package), None)

    def version(self, package: str) -> str | None:
        if self.checkouts and self.checkout_of(package):
            return None
        if self.folders is None:
            return installed_version(package)
        return package_metadata.version(package, self.folders)


OWN_INSTALLATION = Installation()


class Versions:
    """The versions that the user stated, or else those of the job's Python environment."""

    def __init__(
        self,
        frameworks: Iterable[Framework] = (),
        assumed: Mapping[str, str] | None = None,
        installation: Installation = OWN_INSTALLATION,
    ) -> None:
        self._frameworks = {framework.package: framework for framework in frameworks}
        self._assumed = {
            package_metadata.canonical(package): (version, _FROM_OPTION)
            for package, version in (assumed or {}).items()
        }
        self.installation = installation
        # The packages whose version has been asked for. The engine clears and reads this.
        self.consulted: set[str] = set()

    def assuming(self, package: str, version: str, source: str = _FROM_OPTION) -> Versions:
        """Return these versions, with another one for `package`.

        `source` follows the version in a sentence, as in "read from the checkout /opt/Megatron-LM".
        """
        other = copy.copy(self)
        other._assumed = {**self._assumed, package: (version, source)}
        return other

    def within(self, installation: Installation) -> Versions:
        """Return the same assumptions, over another Python environment."""
        other = copy.copy(self)
        other.installation = installation
        return other

    @property
    def packages(self) -> list[str]:
        """The packages that the plugins know, and those that were assumed."""
        return sorted({"torch", *self._frameworks, *self._assumed})

    def is_assumed(self, package: str) -> bool:
        return package in self._assumed

    def text(self, package: str) -> str | None:
        """Return the version as it is written, or None if it is not known."""
        if package in self._assumed:
            return self._assumed[package][0]
        return self.installation.version(package)

    def source(self, package: str) -> str:
        """Return where the version came from, such as "installed in /opt/env"."""
        if package in self._assumed:
            return self._assumed[package][1]
        if self.installation.folders is None:
            return f"installed in trainguard's own environment, {sys.prefix}"
        return f"installed {self.installation.place}"

    def span(self, package: str) -> tuple[Version, Version]:
        """Return the oldest and newest version that the package may behave like.

        They differ only for a development build. Raises NotKnown if the package is absent, or
        outside the range that was tested.
        """
        remedy = f"--assume {package}==VERSION"
        text = self.text(package)
        if text is None:
            reason = f"{package} is not installed {self.installation.place}"
            if hidden := self.installation.hidden:
                reason = f"the version of {package} is not known, because {hidden}"
            elif checkout := self.installation.checkout_of(package):
                reason = f"the job may import {package} from {checkout} through PYTHONPATH"
            raise NotKnown(Unknown(reason, remedy))
        try:
            version = release(text)
        except InvalidVersion:
            raise NotKnown(Unknown(f"{package} {text} is not a release number", remedy)) from None
        known = self._frameworks.get(package)
        if known and not release(known.oldest) <= version <= release(known.newest):
            tested = f"{known.oldest} to {known.newest}"
            raise NotKnown(Unknown(f"{package} {text} is outside the tested {tested}", remedy))
        self.consulted.add(package)
        return _span(text)

    def of(self, package: str) -> Version:
        """Return the release. Raises NotKnown as `span` does, and for a development build."""
        oldest, newest = self.span(package)
        if oldest != newest:
            raise NotKnown(self.between_releases(package))
        return newest

    def match(self, package: str, specifier: str) -> bool:
        """Return whether the package satisfies a specifier such as ">=0.19.8".

        Raises NotKnown as `span` does, and if the neighbours of a development build disagree.
        """
        oldest, newest = self.span(package)
        answer = matches(newest, specifier)
        numbered = release(self.text(package))
        if any(matches(each, specifier) != answer for each in (oldest, numbered)):
            raise NotKnown(self.between_releases(package))
        return answer

    def between_releases(self, package: str) -> Unknown:
        """Return why the release of a development build is not known."""
        reason = f"{package} {self.text(package)} is a development build between two releases"
        return Unknown(reason, f"--assume {package}==VERSION")
