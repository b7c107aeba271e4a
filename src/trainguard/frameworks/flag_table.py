"""Parses a command line against the flags of a release, and explains what the parser refuses."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from trainguard.frameworks.flags import Flag, parse_flags
from trainguard.frameworks.releases import Release
from trainguard.frameworks.tables import Facts
from trainguard.frameworks.values import TEXT, ValueType, invalid, value_type
from trainguard.model.command import Word
from trainguard.model.settings import Origin, Setting, Settings
from trainguard.util.suggest import nearest_name


class FlagProblem(NamedTuple):
    """One thing that the parser refuses. `FlagTable.explain` gives the message and the fix."""

    kind: Literal["unknown", "removed", "too-new", "malformed", "invalid-value"]
    # The flag as the user wrote it, without its value.
    name: str
    origin: Origin
    # For "malformed": what is wrong, such as "needs a value".
    cause: str = ""
    # For "invalid-value": the setting, and what it must be.
    refused: tuple[Setting[Any], ValueType] | None = None

    @property
    def is_missing_flag(self) -> bool:
        return self.kind in ("unknown", "removed", "too-new")


class CommandLine(NamedTuple):
    # Typed values by argparse's `dest`. A value that is refused is unknown.
    settings: Settings
    problems: list[FlagProblem]
    # The positional words; with `stop_at_positional`, the first one and everything after it.
    rest: tuple[Word, ...]


def dest_of(flag: str) -> str:
    """Return the name under which argparse stores a flag: `--max-steps=5` gives max_steps."""
    return flag.partition("=")[0].lstrip("-").replace("-", "_")


class FlagTable:
    """The flags of one parser: the entries of a release whose names start with a dash.

    An entry may have argparse's `dest`, `nargs`, `const`, `type` ("int", "float" or "bool"),
    `choices` and `default`, and a list of `aliases`. With `const` and no `nargs`, it is a switch.
    With `dashes`, `--max-steps` is accepted for `--max_steps`.
    """

    def __init__(self, source: Release | Mapping[str, Facts], *, dashes: bool = False) -> None:
        self._release = source if isinstance(source, Release) else None
        self._dashes = dashes
        entries = source.entries if isinstance(source, Release) else source
        self.entries = {name: facts for name, facts in entries.items() if name[0] == "-"}
        self.flags: dict[str, Flag] = {}
        self._facts: dict[str, Facts] = {}
        for name, facts in self.entries.items():
            nargs = facts.get("nargs", 0 if "const" in facts else 1)
            flag = Flag(facts.get("dest") or dest_of(name), nargs, facts.get("const", True))
            dashed = name.replace("_", "-") if dashes else name
            for spelling in (name, dashed, *facts.get("aliases", ())):
                self.flags[spelling], self._facts[spelling] = flag, facts

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """The main flag of each `dest`."""
        names: dict[str, str] = {}
        for name in self.entries:
            key = self.flags[name].key
            if key not in names or dest_of(name) == key:
                names[key] = name
        return names

    @functools.cached_property
    def defaults(self) -> dict[str, Setting[Any]]:
        """The default of each `dest`, under the name of its flag."""
        release = self._release
        return {
            key: Setting(
                name,
                release.default(name) if release else self.entries[name].get("default"),
                given=False,
            )
            for key, name in self.names.items()
        }

    def parse(
        self,
        words: Sequence[Word],
        *,
        abbreviations: bool = False,
        stop_at_positional: bool = False,
        aliases: Mapping[str, str] | None = None,
    ) -> CommandLine:
        """`aliases` maps further spellings to flags of the table."""
        extra = {name: self.flags[meant] for name, meant in (aliases or {}).items()}
        parsed = parse_flags(
            words,
            self.flags | extra if extra else self.flags,
            abbreviations=abbreviations,
            stop_at_positional=stop_at_positional,
        )
        problems = [
            FlagProblem("malformed", word.flag_name, word.origin, cause)
            for word, cause in parsed.malformed
        ]
        problems += (self.missing(word.flag_name, word.origin) for word in parsed.unrecognized)
        settings = parsed.settings
        for key, setting in settings.entries.items():
            settings[key] = self.typed(key, setting, problems)
        return CommandLine(settings, problems, parsed.rest)

    def typed(self, key: str, setting: Setting[Any], problems: list[FlagProblem]) -> Setting[Any]:
        """Convert a text or a list of texts. A value that is refused is added to `problems`."""
        expected = value_type(self._facts.get(setting.name) or self._facts[self.names[key]])
        # Text stays as it is, because its holes tell rules where it came from.
        if expected is TEXT or not isinstance(setting.raw, str | list):
            return setting
        if isinstance(setting.raw, list):
            parse = expected.parse
            expected = expected._replace(parse=lambda values: list(map(parse, values)))
        converted = expected.convert(setting)
        if converted is None:
            refused = (setting, expected)
            problems.append(FlagProblem("invalid-value", setting.name, setting.origin, "", refused))
        return converted or invalid(setting)

    def missing(self, name: str, origin: Origin) -> FlagProblem:
        """Return the problem of a flag that the table lacks."""
        entry = self._entry_name(name)
        if self._release and entry not in self.entries:
            if self._release.removed_in(entry):
                return FlagProblem("removed", name, origin)
            if self._release.added_in(entry):
                return FlagProblem("too-new", name, origin)
        return FlagProblem("unknown", name, origin)

    def explain(self, problem: FlagProblem) -> tuple[str, str]:
        """Return the message and the fix. The caller adds what then happens to the job."""
        name, release = problem.name, self._release
        if problem.refused:
            setting, expected = problem.refused
            return expected.refusal(setting)
        if problem.kind == "malformed":
            return f"{name} {problem.cause}.", f"Correct {name} and its value."
        if release is None or problem.kind == "unknown":
            meant = self.nearest(name)
            message = f"{release.releases.title if release else 'The parser'} has no flag {name}."
            return message, f"Write {meant}." if meant else f"Remove {name}."
        entry, package = self._entry_name(name), release.releases.package
        needed = f">={release.added_in(entry)}"
        if problem.kind == "removed":
            needed = f"<{release.removed_in(entry)}"
        message = f"{name} is not accepted: {release.why_missing(entry)}."
        return message, f"Remove {name}, or install {package}{needed}."

    def nearest(self, name: str, cutoff: float = 0.8) -> str | None:
        """Return the flag that `name` probably misspells."""
        wanted = dest_of(name).lower()
        # Comparing with a thousand flags is slow, and a typo keeps one end of the name.
        near = {
            key: flag
            for flag in self.entries
            if (key := dest_of(flag))[:3] == wanted[:3] or key[-3:] == wanted[-3:]
        }
        meant = nearest_name(wanted, near, cutoff)
        return meant and near[meant]

    def _entry_name(self, name: str) -> str:
        return f"--{dest_of(name)}" if self._dashes else name
