"""Brace expansion: `{a,b}` and `{1..8}`."""

from __future__ import annotations

import re
from itertools import pairwise

from trainguard.shell.limits import MAX_NESTING, LimitError, check_items, check_length
from trainguard.shell.syntax.nodes import Literal, Parts, plain
from trainguard.shell.syntax.text import cut, origin_of, placed

_RANGE = r"(?:(-?\d{1,18})\.\.(-?\d{1,18})|([A-Za-z])\.\.([A-Za-z]))(?:\.\.-?(\d{1,18}))?"


def expand_braces(word: Parts) -> list[Parts]:
    tokens: Parts = []
    for part in word:
        if isinstance(part, Literal) and not part.quoted:
            check_items(len(tokens) + sum(map(part.text.count, "{,}")))
            spans = (found.span() for found in re.finditer("[{,}]|[^{,}]+", part.text))
            tokens += [Literal(cut(part.text, *span), False) for span in spans]
        else:
            tokens.append(part)
    return _expand(tokens, 0)


def _expand(tokens: Parts, depth: int) -> list[Parts]:
    if depth > MAX_NESTING:
        raise LimitError(f"braces nest deeper than the limit of {MAX_NESTING} levels")
    group = _first_group(tokens)
    if not group:
        return [tokens]
    start, end, choices = group
    tails = _expand(tokens[end + 1 :], depth + 1)
    words: list[Parts] = []
    for choice in choices:
        for middle in _expand(choice, depth + 1):
            check_items(len(words) + len(tails))
            check_length((len(words) + len(tails)) * (start + len(middle) + len(tails[0])))
            words += [tokens[:start] + middle + tail for tail in tails]
    return words


def _first_group(tokens: Parts) -> tuple[int, int, list[Parts]] | None:
    opened: list[list[int]] = []
    first = None
    for position, token in enumerate(tokens):
        mark = plain([token])
        if mark == "{":
            opened.append([position])
        elif mark == "," and opened:
            opened[-1].append(position)
        elif mark == "}" and opened:
            marks = [*opened.pop(), position]
            if first and first[0] < marks[0]:
                continue
            if len(marks) > 2:
                choices = [tokens[a + 1 : b] for a, b in pairwise(marks)]
                first = (marks[0], position, choices)
            elif position == marks[0] + 2 and (
                choices := _range(plain([tokens[position - 1]]) or "")
            ):
                first = (marks[0], position, choices)
    return first


def _range(text: str) -> list[Parts]:
    found = re.fullmatch(_RANGE, text)
    if not found:
        return []
    first, last = map(int, found.group(1, 2)) if found[1] else map(ord, found.group(3, 4))
    step = (int(found[5] or 1) or 1) * (1 if first <= last else -1)
    values = range(first, last + (1 if step > 0 else -1), step)
    check_items(len(values))
    padded = found[1] and any(re.match(r"-?0\d", each) for each in found.group(1, 2))
    width = max(map(len, found.group(1, 2))) if padded else 0
    texts = (str(each).zfill(width) if found[1] else chr(each) for each in values)
    return [[Literal(placed(each, origin_of(text)), False)] for each in texts]
