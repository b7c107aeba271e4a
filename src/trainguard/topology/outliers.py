"""Finds the ranks that differ from the rest, and names them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

_MOST_NAMED = 4


class Variant(NamedTuple):
    """The ranks that have exactly these facts."""

    facts: Mapping[str, str]
    ranks: Sequence[int]


class Difference(NamedTuple):
    """A fact whose value on `ranks` is not the most common one."""

    fact: str
    value: str
    ranks: tuple[int, ...]
    usual_value: str
    usual_ranks: tuple[int, ...]


def differences(variants: Iterable[Variant]) -> Iterator[Difference]:
    """Yield each unusual value. In a tie, the value of the lowest rank counts as the usual one.

    A rank that lacks a fact is not compared on it.
    """
    holders: dict[str, dict[str, list[Sequence[int]]]] = {}
    for variant in variants:
        for fact, value in variant.facts.items():
            holders.setdefault(fact, {}).setdefault(value, []).append(variant.ranks)
    for fact, by_value in sorted(holders.items()):
        if len(by_value) > 1:
            groups = [(value, tuple(sorted(itertools.chain(*r)))) for value, r in by_value.items()]
            usual, *others = sorted(groups, key=lambda group: (-len(group[1]), group[1]))
            yield from (Difference(fact, *other, *usual) for other in others)


def name_ranks(ranks: Iterable[int], host_of: Callable[[int], str | None] | None = None) -> str:
    """Return "rank 37 on node-4" or "ranks 8-15, 24 on node-1, node-3"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    text = f"{'ranks' if len(ordered) > 1 else 'rank'} {_shortened(spans)}"
    hosts = list(dict.fromkeys(filter(None, map(host_of, ordered)))) if host_of else []
    return f"{text} on {_shortened(hosts)}" if hosts else text


def _shortened(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
