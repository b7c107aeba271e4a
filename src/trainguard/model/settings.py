"""Values that know where they came from, and that may be unknown."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from trainguard.model.holes import HOLE, description, has_hole, shown

T = TypeVar("T")
U = TypeVar("U")


class Origin(NamedTuple):
    """A place in a file. A command-line option or a live object has neither file nor line."""

    file: str | None = None
    line: int | None = None


NOWHERE = Origin()


class Unknown(NamedTuple):
    """A value that is not known. `reason` says why, and `remedy` says how to make it known."""

    reason: str
    remedy: str | None = None

    @classmethod
    def within(cls, text: str) -> Unknown:
        """Return the reason why the first unknown part of `text` is not known."""
        found = HOLE.search(text)
        label = found[1] if found else "?"
        remedy = f"export {label} before checking" if label.isupper() else None
        remedy = "give the script's arguments after --" if label.isdigit() else remedy
        if phrase := description(label):
            option = "--nodes" if phrase == "SLURM_JOB_NUM_NODES" else None
            unknown = UnknownText(f"{phrase} is not known before the job runs", option)
        else:
            unknown = UnknownText(f"the value of ${{{label}}} is not known", remedy)
        unknown.text = text
        return unknown


class UnknownText(Unknown):
    """An unknown value that comes from a text with holes. It keeps that text."""

    text = ""


class NotKnown(Exception):
    """A rule has read an unknown value. The engine reports that rule as not checked."""

    def __init__(self, unknown: Unknown) -> None:
        super().__init__(unknown.reason)
        self.unknown = unknown


class Setting(Generic[T]):
    """One value, under the name that the user spelt: `--num_gpus`, `zero_optimization.stage`.

    `given` is false for a default or a derived value. `varies` is true if nodes or tasks get
    different values, and `raw` is then that of the first task.
    """

    __slots__ = ("given", "name", "origin", "raw", "varies")

    def __init__(
        self,
        name: str,
        raw: T | Unknown,
        origin: Origin = NOWHERE,
        *,
        given: bool = True,
        varies: bool = False,
    ) -> None:
        self.name = name
        self.raw = raw
        self.origin = origin
        self.given = given
        self.varies = varies

    @property
    def unknown(self) -> Unknown | None:
        if isinstance(self.raw, Unknown):
            return self.raw
        if isinstance(self.raw, str) and has_hole(self.raw):
            return Unknown.within(self.raw)
        return None

    @property
    def known(self) -> bool:
        return self.unknown is None

    @property
    def value(self) -> T:
        """The value. If it is unknown this raises NotKnown, which a rule need not catch."""
        if unknown := self.unknown:
            raise NotKnown(unknown)
        return self.raw  # type: ignore[return-value]

    def require(self) -> None:
        """Raise NotKnown if the value is unknown. A rule may depend on a value without using it."""
        if unknown := self.unknown:
            raise NotKnown(unknown)

    def is_known_true(self) -> bool:
        """Return whether this is certainly on. An unknown value gives False and does not raise."""
        return self.raw is True

    def describe(self) -> str:
        """Return the setting for a message, with a remark if the user did not write it."""
        return str(self) if self.given else f"{self} (the default)"

    def written_as(self, value: object) -> str:
        """Return how the user would write `value` here: as a flag, a variable or a YAML key."""
        if self.name.startswith("-"):
            return f"{self.name} {value}"
        return f"{self.name}={value}" if self.name.isupper() else f"{self.name}: {value}"

    def holding(self, raw: U | Unknown) -> Setting[U]:
        """Return the same setting with another value."""
        return Setting(self.name, raw, self.origin, given=self.given, varies=self.varies)

    def convert(self, function: Callable[[T], U]) -> Setting[U]:
        """Apply `function` to the value. If the value is unknown or invalid, so is the result."""
        try:
            return self.holding(function(self.value))
        except NotKnown as error:
            return self.holding(error.unknown)
        except (TypeError, ValueError, OverflowError):
            return self.holding(Unknown(f"{self} is not a valid value"))

    def __str__(self) -> str:
        """Return the setting as a message shows it: `--lr 1e-4`, `--bf16` or `stage=3`."""
        is_flag = self.name.startswith("-")
        if isinstance(self.raw, Unknown) or (is_flag and isinstance(self.raw, bool)):
            return self.name
        if isinstance(self.raw, str):
            text = shown(self.raw)
        elif is_flag and isinstance(self.raw, list):
            text = shown(" ".join(map(str, self.raw)))
        else:
            text = json.dumps(self.raw, default=str, ensure_ascii=False)
        return f"{self.name}{' ' if is_flag else '='}{text}"

    def __repr__(self) -> str:
        return f"Setting({self.name!r}, {self.raw!r})"


def derive(name: str, compute: Callable[[], T], origin: Origin = NOWHERE) -> Setting[T]:
    """Return a setting computed from others. It is unknown if `compute` reads an unknown value."""
    try:
        return Setting(name, compute(), origin, given=False)
    except NotKnown as error:
        return Setting(name, error.unknown, origin, given=False)


class Settings:
    """Settings by canonical key.

    `gap` says why further settings may exist, as after an unknown `$EXTRA_ARGS`. With a gap, no
    key can be called absent, so asking for one that is not here raises NotKnown. The keys in
    `absent` are an exception: the gap is known not to hide them.
    """

    __slots__ = ("absent", "entries", "gap", "origin")

    def __init__(
        self,
        entries: Mapping[str, Setting[Any]] | None = None,
        origin: Origin = NOWHERE,
        gap: Unknown | None = None,
        absent: frozenset[str] = frozenset(),
    ) -> None:
        self.absent = absent
        self.entries = dict(entries or {})
        self.origin = origin
        self.gap = gap

    @classmethod
    def of(cls, values: Mapping[str, Any], origin: Origin = NOWHERE) -> Settings:
        """Wrap plain values, such as those of a live object."""
        return cls({key: Setting(key, raw, origin) for key, raw in values.items()}, origin)

    def get(self, key: str) -> Setting[Any] | None:
        """Return the setting, or None if it is certainly absent. Otherwise raise NotKnown."""
        setting = self.entries.get(key)
        if setting is None and self.gap and key not in self.absent:
            raise NotKnown(self.gap)
        return setting

    def setting(self, key: str, default: Any = None, name: str | None = None) -> Setting[Any]:
        """Return the setting or its default. With a `gap`, the default is an unknown value."""
        if key in self.entries:
            return self.entries[key]
        gap = None if key in self.absent else self.gap
        return Setting(name or key, gap or default, self.origin, given=False)

    def value(self, key: str, default: Any = None) -> Any:
        setting = self.get(key)
        return default if setting is None else setting.value

    def __contains__(self, key: str) -> bool:
        """Return whether the key was seen. Only `get` can show that it is certainly absent."""
        return key in self.entries

    def __getitem__(self, key: str) -> Setting[Any]:
        return self.entries[key]

    def __setitem__(self, key: str, setting: Setting[Any]) -> None:
        self.entries[key] = setting

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)
