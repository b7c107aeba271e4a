"""The keys that one of a tool's parsers accepts, with the Trainer's fields among them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from packaging.specifiers import SpecifierSet

from trainguard.api import Facts, FlagTable, Launch, Release, Releases, Unknown, nearest_name
from trainguard_transformers.sections import TRANSFORMERS_RELEASES

# A tool may declare these as plain text, but the Trainer still turns them into its enums.
_ENUMS = ("eval_strategy", "save_strategy", "lr_scheduler_type")


class Schema:
    """`groups` name the dataclasses or commands in the tool's table. A later one overrides.

    own: the fields that the user's script defines.
    trainer: whether the parser takes the Trainer's fields even if no group says so.
    unseen: why the parser may accept further keys.
    """

    def __init__(
        self,
        launch: Launch,
        releases: Releases,
        groups: Sequence[str] = (),
        *,
        own: Mapping[str, Facts] | None = None,
        trainer: bool = False,
        unseen: Unknown | None = None,
    ) -> None:
        self.release = releases.of(launch)
        self.trainer_release = _trainer_release(launch, self.release)
        self.unseen = unseen
        self._groups = [each for group in groups for each in _lineage(self.release, group)]
        self.takes_trainer_fields = trainer or any(
            self.release.entries.get(group, {}).get("trainer") for group in self._groups
        )
        # The release and the table entry that define each key.
        self._sources: dict[str, tuple[Release, str]] = {}
        for release, prefix in self._tables():
            self._sources |= _entries_under(release, prefix)
        self._own = own or {}
        self.facts = {
            key: release.entries[entry] for key, (release, entry) in self._sources.items()
        }
        for key in _ENUMS:
            inherited = self.trainer_release.entries.get(f"--{key}", {}).get("choices")
            if inherited and self.takes_trainer_fields and "choices" not in self.facts[key]:
                self.facts[key] = {**self.facts[key], "choices": inherited}
        self.facts |= self._own

    def _tables(self) -> list[tuple[Release, str]]:
        trainer = [(self.trainer_release, "--")] if self.takes_trainer_fields else []
        return [*trainer, *((self.release, f"{group} --") for group in self._groups)]

    @property
    def doubt(self) -> Unknown | None:
        """Why a key that is not in `facts` may be accepted all the same."""
        if self.unseen:
            return self.unseen
        if self.release.version is None:
            return self.release.not_exact
        if self.takes_trainer_fields and self.trainer_release.untested:
            return self.trainer_release.not_exact
        return None

    def default(self, key: str) -> Any:
        if key in self._own:
            return self._own[key].get("default")
        release, entry = self._sources[key]
        return release.default(entry)

    @functools.cached_property
    def flag_table(self) -> FlagTable:
        """The flags that HfArgumentParser makes of the fields."""
        flags = {f"--{key}": facts for key, facts in self.facts.items()}
        for key, facts in self.facts.items():
            if facts.get("default") is True:
                flags.setdefault(f"--no_{key}", {"dest": key, "const": False})
        return FlagTable(flags, dashes=True)

    def history(self, key: str) -> str | None:
        """For a key that is not in `facts`, return which release removed it or will add it."""
        for release, prefix in reversed(self._tables()):
            if release.removed_in(prefix + key) or release.added_in(prefix + key):
                return release.why_missing(prefix + key)
        return None

    def was_removed(self, key: str) -> bool:
        return any(release.removed_in(prefix + key) for release, prefix in self._tables())

    def nearest(self, key: str, cutoff: float) -> str | None:
        """Return the key that `key` probably misspells."""
        # Comparing with hundreds of keys is slow, and a typo keeps one end of the name.
        key = key.lower().replace("-", "_")
        near = [each for each in self.facts if each[:3] == key[:3] or each[-3:] == key[-3:]]
        return nearest_name(key, near, cutoff)


def keys_of(release: Release, group: str) -> Mapping[str, object]:
    return _entries_under(release, f"{group} --")


def presets_of(release: Release) -> dict[str, Any]:
    """Return the configs that the tool packages, by name."""
    entries = _entries_under(release, "preset ")
    return {name: release.entries[entry]["config"] for name, (_, entry) in entries.items()}


@functools.cache
def _entries_under(release: Release, prefix: str) -> dict[str, tuple[Release, str]]:
    """An entry with a `dest`, such as --no_log_on_each_node, is a flag but not a field."""
    return {
        entry[len(prefix) :]: (release, entry)
        for entry, facts in release.entries.items()
        if entry.startswith(prefix) and "dest" not in facts
    }


def _lineage(release: Release, group: str) -> list[str]:
    base = release.entries.get(group, {}).get("extends")
    return [base, group] if base else [group]


def _trainer_release(launch: Launch, tool: Release) -> Release:
    """Return the release of transformers that the tool runs with.

    The installed one counts only if the tool is installed beside it.
    """
    versions, package = launch.versions, tool.releases.package
    installed = versions.text(package) is not None and not versions.is_assumed(package)
    if installed or versions.is_assumed("transformers") or package == "transformers":
        return TRANSFORMERS_RELEASES.of(launch)
    return _required_by(tool)


@functools.cache
def _required_by(tool: Release) -> Release:
    reason = f"the release of transformers beside {tool.releases.title} is not known"
    doubt = Unknown(reason, "--assume transformers==VERSION")
    if tool.version is None:
        return TRANSFORMERS_RELEASES.unknown(doubt)
    required = SpecifierSet(tool.entries["requires transformers"]["specifier"])
    allowed = tuple(required.filter(TRANSFORMERS_RELEASES.versions))
    return Release(TRANSFORMERS_RELEASES, allowed or TRANSFORMERS_RELEASES.versions, doubt, False)
