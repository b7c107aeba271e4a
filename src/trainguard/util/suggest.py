"""Suggests the nearest valid name or number for a wrong one."""

from collections.abc import Iterable


def nearest_name(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib  # only a mistake pays for this import

    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[close[0]] if close else None


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Return "; did you mean ...?" with the nearest choice, to end a message about a wrong name."""
    nearest = nearest_name(name, choices, cutoff=0.0)
    return f"; did you mean {nearest!r}?" if nearest else ""


def nearest_multiples(value: int, step: int) -> list[int]:
    """The positive multiples of `step` on either side of `value`."""
    below = value // step * step
    return [each for each in (below, below + step) if each > 0] or [step]


def nearest_divisors(value: int, total: int) -> list[int]:
    """The divisors of `total` on either side of `value`."""
    small = [d for d in range(1, min(int(abs(total) ** 0.5), 10**5) + 1) if total % d == 0]
    divisors = sorted({*small, *(total // d for d in small)})
    return [d for d in divisors if d < value][-1:] + [d for d in divisors if d > value][:1]
