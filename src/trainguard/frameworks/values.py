"""Converts values as the program that reads them does, and explains those that it refuses."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from trainguard.frameworks.tables import Facts
from trainguard.model.settings import Setting, Unknown
from trainguard.util.suggest import nearest_name
from trainguard.util.wording import either


class ValueType(NamedTuple):
    """`parse` raises where the real program does. `wanted` completes "it must be ..."."""

    parse: Callable[[Any], Any]
    wanted: str
    choices: Collection[Any] = ()

    def convert(self, setting: Setting[Any]) -> Setting[Any] | None:
        """Return the typed setting, or None if the value is refused. An unknown value stays so."""
        if not setting.known:
            return setting.holding(setting.unknown)
        try:
            return setting.holding(self.parse(setting.raw))
        except (ValueError, TypeError, LookupError, OverflowError):
            return None

    def refusal(self, setting: Setting[Any]) -> tuple[str, str]:
        """Return the message and the fix for a value that `convert` refused."""
        message = f"{setting.describe()} is not accepted: the value must be {self.wanted}."
        names = list(map(str, self.choices))
        if setting.raw is False and "no" in map(str.lower, names):
            quoted = setting.written_as("'no'")
            message += " YAML reads the word no as false unless it is in quotes."
            return message, f"Write {quoted}, with the quotes."
        if nearest := nearest_name(str(setting.raw), names):
            return message, f"Write {setting.written_as(nearest)}."
        return message, f"Set {setting.name} to {self.wanted}."


def invalid(setting: Setting[Any]) -> Setting[Any]:
    """Return a refused setting as unknown, so that no further finding is built on it."""
    return setting.holding(Unknown(f"{setting} is not a valid value"))


def one_of(choices: Collection[Any], normalize: Callable[[Any], Any] = str) -> ValueType:
    """`normalize` is what the program does to the value before it looks the value up."""
    by_name = {str(choice): choice for choice in choices}
    return ValueType(lambda value: by_name[normalize(value)], either(choices), choices)


def boolean(*extra: str) -> ValueType:
    """`extra` is a further pair of words for true and false."""
    words = ("true", "false", "t", "f", "yes", "no", "y", "n", "1", "0", *extra)
    return ValueType(lambda value: words.index(str(value).lower()) % 2 == 0, "true or false")


# These values reach the program as text, so 2.0 and true are not integers.
INTEGER = ValueType(lambda value: int(str(value)), "a whole number, written in digits")
NUMBER = ValueType(float, "a number")
TEXT = ValueType(str, "text")
_BY_NAME = {"int": INTEGER, "float": NUMBER, "bool": boolean()}


def value_type(facts: Facts) -> ValueType:
    """Return the type that a table's entry gives with its `type` and `choices`."""
    base = _BY_NAME.get(facts.get("type", ""), TEXT)
    if "choices" in facts:
        return one_of(facts["choices"], lambda value: str(base.parse(value)))
    return base
