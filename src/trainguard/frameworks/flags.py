"""Reads a command line as argparse would, even if some of its words are not known."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from trainguard.model.command import Word
from trainguard.model.holes import HOLE, has_hole
from trainguard.model.settings import NOWHERE, Setting, Settings, Unknown

_NEGATIVE_NUMBER = re.compile(r"-\d+$|-\d*\.\d+$")


class Flag(NamedTuple):
    """`key` is argparse's `dest`. A flag that takes no value stores `const`."""

    key: str
    nargs: int | Literal["?", "*", "+"] = 1
    const: Any = True


class ParsedFlags(NamedTuple):
    # Strings, or lists of them, by key and named as the user spelt them. The last use wins.
    settings: Settings
    # Flags that the parser does not define.
    unrecognized: list[Word]
    # Flags that lack a value, have one too many or are ambiguous, each with the cause.
    malformed: list[tuple[Word, str]]
    # The positional words; with `stop_at_positional`, the first one and everything after it.
    rest: tuple[Word, ...]


def looks_like_flag(text: str) -> bool:
    name = text.partition("=")[0]
    return (
        text[:1] == "-" and len(text) > 1 and " " not in name and not _NEGATIVE_NUMBER.match(text)
    )


def parse_flags(
    words: Sequence[Word],
    flags: Mapping[str, Flag],
    *,
    abbreviations: bool = False,
    stop_at_positional: bool = False,
) -> ParsedFlags:
    """`flags` maps every spelling, dashes included, to its Flag.

    An unknown word where a flag could stand may hold any flags, so it leaves a gap in the settings.
    """
    settings = Settings(origin=words[0].origin if words else NOWHERE)
    unrecognized: list[Word] = []
    malformed: list[tuple[Word, str]] = []
    rest: list[Word] = []
    index = 0
    while index < len(words):
        word = words[index]
        index += 1
        if word.text == "--":
            rest += words[index:]
            break
        if not looks_like_flag(word.text):
            if _may_hold_flags(word, words[index:], stop_at_positional):
                settings.gap = settings.gap or Unknown.within(word.text)
            elif stop_at_positional:
                rest += words[index - 1 :]
                break
            else:
                rest.append(word)
            continue
        name, inline = _split(word.text, flags)
        if has_hole(name):
            settings.gap = settings.gap or Unknown.within(name)
            continue
        candidates = _candidates(name, flags, abbreviations)
        if len({flags[each] for each in candidates}) > 1:
            malformed.append((word, f"could match {', '.join(candidates)}"))
        elif not candidates:
            unrecognized.append(word)
            # Its value, known or not, is not a place where further flags could hide.
            if inline is None and not stop_at_positional and _values(words, index, 1):
                rest.append(words[index])
                index += 1
        else:
            flag = flags[candidates[0]]
            if inline is None:
                values = _values(words, index, 1 if flag.nargs == "?" else flag.nargs)
                index += len(values)
            else:
                values = [word._replace(text=inline)]
            if cause := _count_fault(flag, values):
                malformed.append((word, cause))
            else:
                settings[flag.key] = _setting(name, word, flag, values)
                open_ended = flag.nargs in ("*", "+") or (flag.nargs == "?" and inline is None)
                if open_ended and values and HOLE.fullmatch(values[-1].text):
                    settings.gap = settings.gap or Unknown.within(values[-1].text)
    return ParsedFlags(settings, unrecognized, malformed, tuple(rest))


def _may_hold_flags(word: Word, later: Sequence[Word], stop_at_positional: bool) -> bool:
    if not stop_at_positional:
        return bool(HOLE.match(word.text))
    # Before a launcher's script, a wholly unknown word is the script unless one follows it.
    return bool(HOLE.fullmatch(word.text)) and any(each.text.endswith(".py") for each in later)


def _split(text: str, flags: Mapping[str, Flag]) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    if name not in flags and text[1] != "-" and text[:2] in flags and flags[text[:2]].nargs != 0:
        return text[:2], text[2:]
    return name, value if equals else None


def _candidates(name: str, flags: Mapping[str, Flag], abbreviations: bool) -> list[str]:
    if name in flags:
        return [name]
    return [each for each in flags if each.startswith(name)] if abbreviations else []


def _values(words: Sequence[Word], start: int, most: int | str) -> list[Word]:
    end = min(len(words), start + most) if isinstance(most, int) else len(words)
    stop = next((i for i in range(start, end) if looks_like_flag(words[i].text)), end)
    return list(words[start:stop])


def _count_fault(flag: Flag, values: list[Word]) -> str | None:
    if flag.nargs == 0:
        return "takes no value" if values else None
    least = {"?": 0, "*": 0, "+": 1}.get(str(flag.nargs), flag.nargs)
    if len(values) >= int(least) or any(has_hole(value.text) for value in values):
        return None
    return "needs a value" if least == 1 else f"needs {least} values"


def _setting(name: str, word: Word, flag: Flag, values: list[Word]) -> Setting[Any]:
    texts = [value.text for value in values]
    raw: Any
    if flag.nargs in (0, 1, "?"):
        raw = texts[0] if texts else flag.const
    else:
        raw = next((Unknown.within(text) for text in texts if has_hole(text)), texts)
    varies = any(value.varies for value in values)
    return Setting(word.spelling or name, raw, word.origin, varies=varies)
