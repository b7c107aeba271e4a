"""Typed keys for what plugins store on a launch.

A plugin declares its sections in its own `sections` module. That module is the only part of a
plugin that other plugins may import, so mypy checks every place where two plugins meet.
"""

from __future__ import annotations

from typing import Generic, TypeVar

from trainguard.model.settings import Setting, Settings

T = TypeVar("T")


class Section(Generic[T]):
    """A key for `launch[key]`, which holds a value of type T.

    A plain name, such as "trainer", says that the launch uses that framework. It holds `Settings`,
    and reports list it. A dotted name, such as "trainer.flags", may hold any object.
    """

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"Section({self.name!r})"


# The nodes, and the ranks on each, that a config asks for when it is given without its launch.
CONFIGURED_RANKS = Section[tuple[int, int]]("core.configured_ranks")


class Field(Generic[T]):
    """A typed attribute of a `Settings` subclass: `bf16 = Field[bool]()`.

    It reads `settings.setting(key, default)`. The key is the attribute's name, unless one is given.
    """

    __slots__ = ("_default", "_key")

    def __init__(self, key: str = "", default: T | None = None) -> None:
        self._key, self._default = key, default

    def __set_name__(self, owner: type, name: str) -> None:
        self._key = self._key or name

    def __get__(self, settings: Settings, owner: type) -> Setting[T]:
        return settings.setting(self._key, self._default)
