"""Reports a failure of trainguard itself in one line, so that the job can continue."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

_reported: set[str] = set()
_print: Callable[[str], object] = lambda line: print(line, file=sys.stderr)  # noqa: E731


def print_with(printer: Callable[[str], object]) -> None:
    """Send the lines to `printer`. A running job uses this to print each line on one rank only."""
    global _print
    _print = printer


def raise_if_debugging(failure: BaseException) -> None:
    if os.environ.get("TRAINGUARD_DEBUG") == "1":
        raise failure


def describe(failure: BaseException) -> str:
    """Return an exception as one short line. It may quote a value, so secrets are masked."""
    from trainguard.util.redaction import Secrets

    text = Secrets([" ".join(sys.argv)], os.environ).hide(f"{type(failure).__name__}: {failure}")
    return " ".join(text.split())[:300]


def report_failure(activity: str, failure: Exception) -> None:
    raise_if_debugging(failure)
    if activity not in _reported:
        _reported.add(activity)
        _print(f"trainguard: skipped {activity}: {describe(failure)}")


@contextlib.contextmanager
def contained(activity: str) -> Iterator[None]:
    """`activity` completes the sentence "trainguard: skipped ..."."""
    try:
        yield
    except Exception as failure:
        report_failure(activity, failure)
