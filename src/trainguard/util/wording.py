"""Phrases that many messages need."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    """Return "1 rank" or "8 ranks"."""
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def either(values: Iterable[object]) -> str:
    """Return "2", "2 or 4" or "2, 4 or 8"."""
    return _joined(values, "or") or "another value"


def listed(values: Iterable[object]) -> str:
    """Return "a", "a and b" or "a, b and c"."""
    return _joined(values, "and")


def _joined(values: Iterable[object], conjunction: str) -> str:
    *rest, last = [str(value) for value in values] or [""]
    return f"{', '.join(rest)} {conjunction} {last}" if rest else last
