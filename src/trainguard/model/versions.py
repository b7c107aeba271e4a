"""Which release of each framework a launch runs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from trainguard.hookspecs import Framework
from trainguard.model.settings import NotKnown, Unknown
from trainguard.util import package_metadata


@functools.cache
def installed_version(package: str) -> str | None:
    """Read from the package's metadata, without importing it."""
    return package_metadata.version(package)


@functools.cache
def release(text: str) -> Version:
    """The release that a build belongs to: 2.13.0a0+git1234 is 2.13.0."""
    return Version(Version(text).base_version)


@functools.cache
def matches(version: Version, specifier: str) -> bool:
    return version in SpecifierSet(specifier)


class Versions:
    """Versions that were assumed, or else installed."""

    def __init__(
        self, frameworks: Iterable[Framework] = (), assumed: Mapping[str, str] | None = None
    ) -> None:
        self._frameworks = {framework.package: framework for framework in frameworks}
        self._assumed = {package_metadata.canonical(k): v for k, v in (assumed or {}).items()}

    def text(self, package: str) -> str | None:
        return self._assumed.get(package) or installed_version(package)

    def of(self, package: str) -> Version:
        """The release. Raises NotKnown if it is absent or outside the range that was tested."""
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
        return version

    def match(self, package: str, specifier: str) -> bool:
        """Whether the release satisfies a specifier such as ">=0.19.8". Raises as `of` does."""
        return matches(self.of(package), specifier)
