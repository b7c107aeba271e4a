"""Changes one key in the text of a YAML or JSON file, and leaves every other character alone."""

from __future__ import annotations

import copy
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import yaml

from trainguard.frameworks.config_files.config_file import ConfigSyntaxError
from trainguard.frameworks.config_files.loading import Grammar, load_config
from trainguard.model.files import Document
from trainguard.model.holes import HOLE
from trainguard.model.settings import NOWHERE, NotKnown

# Shell expansions in a here-document, and the comments of Hjson.
_NOT_YAML = re.compile(rf"\$\{{[^}}\n]*\}}|\$\(\(.*?\)\)|{HOLE.pattern}")
_SLASH_COMMENT = re.compile(r"(?<=[\s,{])//(?=[^\"\n]*$)", re.MULTILINE)


def changed(text: str, key: str, value: Any) -> str:
    """Like `edited`, but write the whole file anew as JSON if its layout cannot be kept."""
    return edited(text, key, value) or json.dumps(_expected(text, key, value), default=str)


@functools.lru_cache(maxsize=64)
def data_of(text: str) -> Any:
    """Return the contents of a config, which must not be modified. Raises as `load_config` does."""
    grammar: Grammar = "hjson" if re.match(r"\s*(\{|//)", text) else "yaml"
    return load_config(Document(text, NOWHERE), grammar).data


def edited(text: str, key: str, value: Any) -> str | None:
    """Return the text with the dotted `key` set to `value`, or removed for None.

    Return None if no small change has exactly that effect, as when the value is a YAML anchor.
    """
    expected = _expected(text, key, value)
    result = spliced(text, key, value)
    try:
        return result if result and data_of(result) == expected else None
    except (ConfigSyntaxError, NotKnown):
        return None


def _expected(text: str, key: str, value: Any) -> Any:
    data = block = dict(data_of(text))
    *outer, last = key.split(".")
    for name in outer:
        if not isinstance(block.get(name), dict):
            if value is None:
                return data
            block[name] = {}
        block[name] = copy.copy(block[name])
        block = block[name]
    if value is None:
        block.pop(last, None)
    else:
        block[last] = value
    return data


def spliced(text: str, key: str, value: Any) -> str | None:
    """Make the change without checking its effect. The text may hold shell expansions."""
    # Each replacement keeps the length, so that positions hold for the real text.
    plain = _NOT_YAML.sub(lambda found: "x" * len(found[0]), text).replace("\t", " ")
    try:
        root = yaml.compose(_SLASH_COMMENT.sub(" #", plain), yaml.SafeLoader)
    except yaml.YAMLError:
        return None
    return _within(text, root, key.split("."), value) if _has_keys(root) else None


def _has_keys(node: Any) -> bool:
    return isinstance(node, yaml.MappingNode) and bool(node.value)


def _within(text: str, block: Any, path: Sequence[str], value: Any) -> str:
    found = [index for index, (key, _) in enumerate(block.value) if key.value == path[0]]
    if found and len(path) > 1 and _has_keys(inner := block.value[found[-1]][1]):
        return _within(text, inner, path[1:], value)
    if value is None:
        return _without(text, block, found[-1]) if found and len(path) == 1 else text
    for name in reversed(path[1:]):
        value = {name: value}
    if not found:
        return _with_new_key(text, block, path[0], value)
    key, old = block.value[found[-1]]
    start, end = old.start_mark.index, _end_of(old)
    if block.flow_style:
        return text[:start] + json.dumps(value) + text[end:]
    if isinstance(old, yaml.ScalarNode) and not isinstance(value, dict):
        space = " " if start == end else ""
        return text[:start] + space + _scalar(value, old.style) + text[end:]
    entry = _yaml_entry(text, key.start_mark.column, path[0], value)
    return text[: key.start_mark.index] + entry + text[end:]


def _end_of(node: Any) -> int:
    """The end mark of a block lies after the comments that follow it, so take its last value."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style and node.value:
        last = node.value[-1]
        node = last[1] if isinstance(node, yaml.MappingNode) else last
    return int(node.end_mark.index)


def _scalar(value: Any, quote: str | None) -> str:
    if not isinstance(value, str):
        return json.dumps(value)
    if quote == "'" and "'" not in value:
        return f"'{value}'"
    is_plain = re.fullmatch(r"[\w./][\w./ -]*", value) and yaml.safe_load(value) == value
    return value if is_plain and not quote else json.dumps(value)


def _newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _line_end(text: str, position: int) -> int:
    """Return where the line's break starts."""
    if text[position - 1] == "\n":  # a block of text ends after its line break
        return len(text[:position].rstrip("\r\n"))
    found = re.compile(r"\r?\n").search(text, position)
    return found.start() if found else len(text)


def _yaml_entry(text: str, column: int, key: str, value: Any) -> str:
    if not isinstance(value, dict):
        return f"{key}: {_scalar(value, None)}"
    start = _newline(text) + " " * (column + 2)
    return f"{key}:" + "".join(
        start + _yaml_entry(text, column + 2, *each) for each in value.items()
    )


def _with_new_key(text: str, block: Any, key: str, value: Any) -> str:
    last_key, last_value = block.value[-1]
    end = _end_of(last_value)
    if not block.flow_style:
        end, column = _line_end(text, end), int(last_key.start_mark.column)
        entry = _yaml_entry(text, column, key, value)
        return text[:end] + _newline(text) + " " * column + entry + text[end:]
    start: int = last_key.start_mark.index
    indent = text[text.rfind("\n", 0, start) + 1 : start]
    separator = " " if indent.strip() else _newline(text) + indent
    return f"{text[:end]},{separator}{json.dumps(key)}: {json.dumps(value)}{text[end:]}"


def _without(text: str, block: Any, index: int) -> str:
    key, value = block.value[index]
    start, end = key.start_mark.index, _end_of(value)
    if not block.flow_style:
        start = text.rfind("\n", 0, start) + 1
        end = _line_end(text, end) + len(_newline(text))
    elif index + 1 < len(block.value):
        end = block.value[index + 1][0].start_mark.index
    elif index:
        start = _end_of(block.value[index - 1][1])
    return text[:start] + text[end:]
