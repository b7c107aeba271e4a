"""Parses a config as its consumer does: as Hjson for DeepSpeed, as strict JSON for Accelerate."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from trainguard.api import HOLE, Document, InputError, NotKnown, Origin, Setting, Unknown, has_hole
from trainguard_deepspeed.config import MAX_DEPTH, Entries, escape, flatten
from trainguard_deepspeed.readers.hosts import is_utf8

# The Hjson parser is pure Python, and quadratic on a long line. Plain JSON has no such limit.
MAX_HJSON_CHARACTERS = 2**16

_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = r"#[^\n]*|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"
_TOKEN = rf"""({_STRING}|'[^'\n]*'?|[\w.-]+)([ \t]*:)?|[{{}}\[\]]|{_COMMENT}"""


class SyntaxFault(Exception):
    def __init__(self, cause: str, origin: Origin) -> None:
        super().__init__(cause)
        self.origin = origin


class Parsed(NamedTuple):
    entries: Entries
    duplicates: list[Setting[Any]]
    # Why it is not strict JSON, if it is only Hjson.
    not_json: SyntaxFault | None


def parse(document: Document, *, strict: bool) -> Parsed:
    """Raises SyntaxFault, or NotKnown if unknown text may be what breaks the syntax."""
    # Both consumers open the file in text mode.
    document = document._replace(text=re.sub(r"\r\n?", "\n", document.text))
    text = _quote_holes(document.text) if has_hole(document.text) else document.text
    if not is_utf8(text):
        raise SyntaxFault("it is not UTF-8", document.start)
    origins, repeats = _locate(document)
    repeated: set[str] = set()

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        block: dict[str, Any] = {}
        for key, value in pairs:
            if has_hole(key):
                raise NotKnown(Unknown.within(key))
            if key in block:
                repeated.add(escape(key))
            block[key] = value
        return block

    not_json = None
    try:
        try:
            tree = _json(document, text, build, strict)
        except SyntaxFault as fault:
            if strict:
                raise
            not_json, tree = fault, _hjson(document, text, build)
        if not isinstance(tree, dict):
            raise SyntaxFault("it is not an object of settings", document.start)
    except SyntaxFault:
        if has_hole(text):
            raise NotKnown(Unknown.within(text)) from None
        raise
    entries = flatten(tree, origins, document.start)
    duplicates = [entries[p] for p in repeats if p in entries and p.split(".")[-1] in repeated]
    return Parsed(entries, duplicates, not_json)


def _json(document: Document, text: str, build: Any, strict: bool) -> Any:
    """Where JSON is valid, Hjson reads it alike but for its numbers; and this is much faster."""
    if text.startswith("\ufeff"):
        raise SyntaxFault("it starts with a byte-order mark", document.start)
    like_hjson: dict[str, Any] = {"parse_float": _hjson_number, "parse_constant": _not_hjson}
    try:
        return json.loads(text, object_pairs_hook=build, **({} if strict else like_hjson))
    except ValueError as failure:
        raise _fault(document, failure) from None


def _hjson_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1e10 else number


def _not_hjson(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON number")


def _hjson(document: Document, text: str, build: Any) -> Any:
    import hjson

    if len(text) > MAX_HJSON_CHARACTERS:
        limit = f"the limit of {MAX_HJSON_CHARACTERS // 1024} KiB for Hjson"
        raise InputError(f"{document.start.file}: not plain JSON, and larger than {limit}")
    try:
        return hjson.loads(text, object_pairs_hook=build)
    except (ValueError, IndexError, OverflowError, RecursionError) as failure:
        raise _fault(document, failure) from None


def _fault(document: Document, failure: Exception) -> SyntaxFault:
    line = getattr(failure, "lineno", 1)
    cause = getattr(failure, "msg", str(failure)).removesuffix(" at")
    return SyntaxFault(f"{cause[:1].lower()}{cause[1:]} (line {line})", document.at(line))


def _quote_holes(text: str) -> str:
    """Make a string of each bare word that a script left unknown."""

    def quoted(match: re.Match[str]) -> str:
        word = match[0]
        return f'"{word}"' if word[0] != '"' and HOLE.search(word) else word

    return re.sub(rf'{_STRING}|[^\s,:"{{}}\[\]]+', quoted, text)


def _locate(document: Document) -> tuple[dict[str, Origin], list[str]]:
    """Where each key stands, and the paths that occur twice. Refuses deep nesting."""
    text = document.text
    origins: dict[str, Origin] = {}
    repeats: dict[str, None] = {}
    prefixes = [""]
    path, line, counted = "", 1, 0
    for match in re.finditer(_TOKEN, text):
        if match[2]:
            line += text.count("\n", counted, match.start())
            counted = match.start()
            path = prefixes[-1] + escape(match[1].strip("\"'"))
            if path in origins:
                repeats[path] = None
            origins[path] = document.at(line)
        elif match[0] in ("{", "["):
            prefixes.append(path and path + ".")
            if len(prefixes) > MAX_DEPTH:
                place = f"{document.start.file}:{document.at(line).line}"
                raise InputError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels")
        elif match[0] in ("}", "]") and len(prefixes) > 1:
            path = prefixes.pop()[:-1]
    return origins, list(repeats)
