"""Looks up what the job's release of a package accepts, even if that release is not known."""

from __future__ import annotations

import functools
from typing import Any

from packaging.version import Version

from trainguard.frameworks.tables import Facts, Table
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Unknown
from trainguard.model.versions import release

# Facts that list the accepted values.
_LISTINGS = ("choices", "values")


class Releases:
    """The releases of one package, described by a generated table that is loaded on first use."""

    def __init__(self, package: str, table_path: str, title: str | None = None) -> None:
        self.package = package
        self.title = title or package
        self._table_path = table_path
        self._cache: dict[object, Release] = {}

    @functools.cached_property
    def table(self) -> Table:
        return Table(self._table_path)

    @functools.cached_property
    def versions(self) -> tuple[Version, ...]:
        return tuple(map(release, self.table.releases))

    def of(self, launch: Launch) -> Release:
        """Return the job's release. This never raises: the result says how much is known."""
        try:
            oldest, newest = launch.versions.span(self.package)
        except NotKnown as stop:
            untested = launch.versions.text(self.package) is not None
            return self._release(self.versions, stop.unknown, untested)
        if oldest == newest:
            return self.exactly(newest)
        first = max((each for each in self.versions if each <= oldest), default=self.versions[0])
        last = min((each for each in self.versions if each >= newest), default=self.versions[-1])
        doubt = launch.versions.between_releases(self.package)
        return self._release(tuple(each for each in self.versions if first <= each <= last), doubt)

    def exactly(self, version: Version) -> Release:
        return self._release((version,), None)

    def unknown(self, reason: Unknown) -> Release:
        """Return a release that may be any of the table, such as that of a fork."""
        return self._release(self.versions, reason)

    @property
    def newest(self) -> Release:
        return self.exactly(self.versions[-1])

    def _release(
        self, candidates: tuple[Version, ...], doubt: Unknown | None, untested: bool = False
    ) -> Release:
        key = (candidates[0], candidates[-1], doubt, untested)
        if key not in self._cache:
            self._cache[key] = Release(self, candidates, doubt, untested)
        return self._cache[key]


class Release:
    """The release that a job runs, or all those that it may run.

    `version` is None unless the release is known exactly. `untested` is true if it is known, but
    lies outside the table. Equal releases are one object, so it can be the key of a cache.
    """

    def __init__(
        self,
        releases: Releases,
        candidates: tuple[Version, ...],
        doubt: Unknown | None,
        untested: bool,
    ) -> None:
        self.releases = releases
        self.candidates = candidates
        self.version = None if doubt else candidates[0]
        self.untested = untested
        self._doubt = doubt or Unknown("the release is known")

    def __str__(self) -> str:
        return f"{self.releases.title} {self.version}" if self.version else self.releases.title

    @property
    def not_exact(self) -> Unknown:
        """Why a question on which the candidates disagree has no answer."""
        if self.untested:
            return self._doubt
        return self._doubt._replace(reason=f"{self._doubt.reason}, and its releases differ")

    def require_tested(self) -> None:
        """Raise NotKnown if the table does not cover the release, which may accept anything."""
        if self.untested:
            raise NotKnown(self._doubt)

    def since(self, first: str) -> bool:
        """Return whether this is `first` or later. Raises NotKnown if the candidates disagree."""
        answer = self.candidates[0] >= release(first)
        if self.untested or answer != (self.candidates[-1] >= release(first)):
            raise NotKnown(self.not_exact)
        return answer

    @functools.cached_property
    def entries(self) -> dict[str, Facts]:
        """Every entry that some candidate has, as the newest of them defines it.

        A list of accepted values holds those of all the candidates.
        """
        if self.version:
            return self.releases.table.at(self.version)
        return {key: self._merged(forms) for key, forms in self._forms.items()}

    @functools.cached_property
    def _forms(self) -> dict[str, list[Facts]]:
        return self.releases.table.between(self.candidates[0], self.candidates[-1])

    def _merged(self, forms: list[Facts]) -> Facts:
        if len(forms) == 1 and not self.untested:
            return forms[0]
        facts = dict(forms[-1])
        for listing in _LISTINGS:
            if facts.pop(listing, None) and not self.untested:
                every = (each for form in forms for each in form.get(listing, ()))
                facts[listing] = list(dict.fromkeys(every))
        return facts

    def default(self, key: str) -> Any:
        """Return an entry's default, or an Unknown if the candidates disagree on it."""
        default = self.entries[key].get("default")
        if self.version or all(form.get("default") == default for form in self._forms[key]):
            return default
        return Unknown(f"the default of {key} depends on the release", self._doubt.remedy)

    def ever_had(self, key: str) -> bool:
        """Return whether any release of the table has this entry."""
        return key in self.releases.table

    def removed_in(self, key: str) -> str | None:
        """For a key that is not in `entries`, return the release that removed it, if any."""
        return self.releases.table.removed_in(key, self.candidates[0])

    def added_in(self, key: str) -> str | None:
        """For a key that is not in `entries`, return the later release that adds it, if any."""
        return self.releases.table.added_in(key, self.candidates[-1])

    def why_missing(self, key: str) -> str:
        """For a key that is not in `entries`, return why, as a clause that starts with "it"."""
        title = self.releases.title
        runs = f", and the job runs {self.version}" if self.version else ""
        if removed := self.removed_in(key):
            return f"it was removed in {title} {removed}{runs}"
        if added := self.added_in(key):
            return f"it was added in {title} {added}{runs}"
        return f"it is in no release of {title} since {self.releases.versions[0]}"
