"""Sizes are bytes inside. A GB is 10**9 of them and a GiB 2**30, on the way in and out."""

import re

from trainguard.model.files import InputError
from trainguard.util.suggest import did_you_mean

_UNITS = {"B": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("KMGT", 1)
    for suffix, base in (("B", 1000), ("iB", 1024))
}
_MOST_BYTES = 2**50


def parse_bytes(text: str) -> int:
    """Read "32GB", "1.5 GiB" or "1048576"."""
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:[eE]\+?\d+)?|\.\d+)\s*([A-Za-z]*)\s*", text)
    if not found:
        raise InputError(f"{text!r} is not a size; write it as 32GB, 128MiB or a count of bytes")
    number, unit = found[1], found[2] or "B"
    if (prefix := unit.upper()) in ("K", "M", "G", "T"):
        raise InputError(
            f"{text!r} could be {number}{prefix}B or {number}{prefix}iB; "
            f"nccl-tests means {number}{prefix}iB"
        )
    if re.fullmatch("[KMGT]i?b", unit):
        raise InputError(f"{text!r} counts bits; did you mean '{number}{unit[:-1]}B'?")
    scale = {name.lower(): scale for name, scale in _UNITS.items()}.get(unit.lower())
    if scale is None:
        raise InputError(f"{text!r} has no known unit{did_you_mean(unit, _UNITS)}")
    size = float(number) * scale
    if not 1 <= size <= _MOST_BYTES:
        raise InputError(f"{text!r} is not between 1 B and {show_bytes(_MOST_BYTES)}")
    return round(size)


def show_bytes(size: float) -> str:
    unit = next((name for name in ("TiB", "GiB", "MiB", "KiB") if size >= _UNITS[name]), None)
    return f"{size / _UNITS[unit]:.1f} {unit}" if unit else f"{size:.0f} B"


def show_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    value = seconds * scale
    return f"{value:.0f} {unit}" if value >= 99.95 else f"{value:#.3g} {unit}"
