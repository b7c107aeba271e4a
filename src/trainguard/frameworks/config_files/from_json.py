"""Strict JSON and Hjson, with the line of each key."""

from __future__ import annotations

import json
import re
from typing import Any

from trainguard.frameworks.config_files.config_file import (
    MAX_DEPTH,
    ConfigFile,
    ConfigSyntaxError,
    KeyPath,
    name_of,
)
from trainguard.model.files import Document, InputError
from trainguard.model.holes import HOLE, has_hole
from trainguard.model.settings import Origin

# The Hjson parser is pure Python, and quadratic on a long line. Plain JSON has no such limit.
MAX_HJSON_CHARACTERS = 2**16

_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = r"#[^\n]*|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"
_TOKEN = rf"""({_STRING}|'[^'\n]*'?|[\w.-]+)([ \t]*:)?|[{{}}\[\],]|{_COMMENT}"""


def load(document: Document, *, strict: bool) -> ConfigFile:
    # The frameworks open the file in text mode, which translates line ends.
    document = document._replace(text=re.sub(r"\r\n?", "\n", document.text))
    text = _quote_holes(document.text) if has_hole(document.text) else document.text
    if undecoded := re.search("[\udc80-\udcff]", text):
        line = text.count("\n", 0, undecoded.start()) + 1
        raise ConfigSyntaxError("it is not UTF-8", document.at(line))
    origins, repeated_paths = _locate_keys(document)
    repeated_keys: set[str] = set()

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        block: dict[str, Any] = {}
        for key, value in pairs:
            if key in block:
                repeated_keys.add(key)
            block[key] = value
        return block

    not_json = None
    try:
        data = _json(document, text, build, strict)
    except ConfigSyntaxError as fault:
        if strict:
            raise
        not_json, data = fault, _hjson(document, text, build)
    duplicates = [path for path in repeated_paths if path[-1] in repeated_keys]
    return ConfigFile(data, document.start, origins, duplicates, not_json)


def _json(document: Document, text: str, build: Any, strict: bool) -> Any:
    """Hjson reads valid JSON in the same way, except for numbers. This parser is much faster."""
    if text.startswith("\ufeff"):
        raise ConfigSyntaxError("it starts with a byte-order mark", document.start)
    like_hjson: dict[str, Any] = {"parse_float": _hjson_number, "parse_constant": _not_hjson}
    try:
        return json.loads(text, object_pairs_hook=build, **({} if strict else like_hjson))
    except (ValueError, RecursionError) as failure:
        raise _syntax_error(document, failure) from None


def _hjson_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1e10 else number


def _not_hjson(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON number")


def _hjson(document: Document, text: str, build: Any) -> Any:
    import hjson

    if len(text) > MAX_HJSON_CHARACTERS:
        limit = f"the limit of {MAX_HJSON_CHARACTERS // 1024} KiB for Hjson"
        raise InputError(f"{name_of(document)}: not plain JSON, and larger than {limit}")
    try:
        return hjson.loads(text, object_pairs_hook=build)
    except (ValueError, IndexError, OverflowError, RecursionError) as failure:
        raise _syntax_error(document, failure) from None


def _syntax_error(document: Document, failure: Exception) -> ConfigSyntaxError:
    line = getattr(failure, "lineno", 1)
    cause = getattr(failure, "msg", str(failure)).removesuffix(" at")
    return ConfigSyntaxError(f"{cause[:1].lower()}{cause[1:]} (line {line})", document.at(line))


def _quote_holes(text: str) -> str:
    """Put quotes around each unquoted value that has an unknown part, so that it is valid JSON."""

    def quoted(match: re.Match[str]) -> str:
        word = match[0]
        return f'"{word}"' if word[0] != '"' and HOLE.search(word) else word

    return re.sub(rf'{_STRING}|[^\s,:"{{}}\[\]]+', quoted, text)


def _locate_keys(document: Document) -> tuple[dict[KeyPath, Origin], list[KeyPath]]:
    """Return the line of each key, and the paths that occur twice. Deep nesting is refused."""
    text = document.text
    origins: dict[KeyPath, Origin] = {}
    repeated: dict[KeyPath, None] = {}
    # The path of each open block. For a list, also the index of its current item.
    blocks: list[tuple[KeyPath, int | None]] = [((), None)]
    path: KeyPath = ()
    line, counted, previous = 1, 0, ""
    for match in re.finditer(_TOKEN, text):
        if match[2]:
            line += text.count("\n", counted, match.start())
            counted = match.start()
            path = (*blocks[-1][0], match[1].strip("\"'"))
            if path in origins:
                repeated[path] = None
            origins[path] = document.at(line)
        elif match[0] in ("{", "["):
            outer, index = blocks[-1]
            if index is not None:
                path = (*outer, index)
            blocks.append((path, 0 if match[0] == "[" else None))
            if len(blocks) > MAX_DEPTH:
                place = f"{name_of(document)}:{document.at(line).line}"
                raise InputError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels")
        elif match[0] in ("}", "]") and len(blocks) > 1:
            path = blocks.pop()[0]
        # In Hjson, a line break may separate two items in place of a comma.
        outer, index = blocks[-1]
        ends_item = match[0] in ("}", "]") or (match[0] == "," and previous not in ("}", "]"))
        if index is not None and ends_item:
            blocks[-1] = (outer, index + 1)
        previous = match[0]
    return origins, list(repeated)
