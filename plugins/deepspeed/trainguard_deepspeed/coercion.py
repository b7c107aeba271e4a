"""Converts values as the pydantic models of DeepSpeed's strict blocks do.

Each converter returns None if pydantic refuses the value.
"""

from __future__ import annotations

import re
from typing import Any

_TRUE = ("1", "on", "t", "true", "y", "yes")
_FALSE = ("0", "off", "f", "false", "n", "no")


def is_number(value: object) -> bool:
    return isinstance(value, int | float)


def to_bool(value: Any) -> bool | None:
    if isinstance(value, str):
        return True if value.lower() in _TRUE else False if value.lower() in _FALSE else None
    return bool(value) if is_number(value) and value in (0, 1) else None


def to_int(value: Any) -> int | None:
    if isinstance(value, str):
        digits = re.fullmatch(r"\s*([+-]?[0-9]{1,99}(?:_[0-9]+){0,9})(?:\.0+)?\s*", value)
        return int(digits[1]) if digits else None
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**63 else None
    return int(value) if isinstance(value, int) else None


def to_float(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def to_str(value: Any) -> str | None:
    return value if isinstance(value, str) else None


CONVERTERS = {"bool": to_bool, "int": to_int, "float": to_float, "str": to_str}
