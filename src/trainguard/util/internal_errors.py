"""A failure of trainguard's own costs one line, and the job goes on."""

import contextlib
import os
from collections.abc import Iterator

_reported: set[str] = set()


def raise_if_debugging(failure: BaseException) -> None:
    if os.environ.get("TRAINGUARD_DEBUG") == "1":
        raise failure


def describe(failure: BaseException) -> str:
    return " ".join(f"{type(failure).__name__}: {failure}".split())[:300]


def report_failure(activity: str, failure: Exception) -> None:
    raise_if_debugging(failure)
    if activity not in _reported:
        _reported.add(activity)
        from trainguard.runtime.reporter import say_once

        say_once(f"trainguard: skipped {activity}: {describe(failure)}")


@contextlib.contextmanager
def contained(activity: str) -> Iterator[None]:
    """`activity` completes the sentence "trainguard: skipped ..."."""
    try:
        yield
    except Exception as failure:
        report_failure(activity, failure)
