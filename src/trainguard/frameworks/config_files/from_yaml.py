"""`yaml.safe_load`, with the line of each key and with limits on what a file may expand to."""

from __future__ import annotations

from collections import Counter
from typing import Any

import yaml

from trainguard.frameworks.config_files.config_file import (
    MAX_DEPTH,
    ConfigFile,
    ConfigSyntaxError,
    KeyPath,
    name_of,
)
from trainguard.model.files import Document, InputError
from trainguard.model.settings import Origin

MAX_CHARACTERS = 2**17
MAX_VALUES = 10_000


class _Loader(yaml.SafeLoader):
    """The pure Python loader, which the frameworks use. The C loader accepts more tabs."""

    def __init__(self, document: Document) -> None:
        super().__init__(document.text)
        self._file = name_of(document)
        self._depth = 0
        self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        before = self._values
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise InputError(f"{self._file}: nested deeper than the limit of {MAX_DEPTH} levels")
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias to a node that is still open expands without end.
        self._values += self._sizes.get(id(node), MAX_VALUES) if is_alias else 1
        self._sizes[id(node)] = self._values - before
        if self._values > MAX_VALUES:
            cause = f"with its aliases expanded, it holds more than {MAX_VALUES} values"
            raise InputError(f"{self._file}: {cause}")
        return node


def load_documents(document: Document) -> list[ConfigFile]:
    text = document.text
    if len(text) > MAX_CHARACTERS:
        limit = f"the limit of {MAX_CHARACTERS // 1024} KiB for a YAML file"
        raise InputError(f"{name_of(document)}: larger than {limit}")
    try:
        loader = _Loader(document)
        configs = []
        while loader.check_node():
            configs.append(_config(document, loader, loader.get_node()))
        return configs
    except yaml.MarkedYAMLError as fault:
        line = fault.problem_mark.line + 1 if fault.problem_mark else 1
        raise ConfigSyntaxError(str(fault.problem), document.at(line)) from None
    except yaml.reader.ReaderError as fault:
        origin = document.at(text.count("\n", 0, fault.position) + 1)
        raise ConfigSyntaxError("it holds a control character, or is not UTF-8", origin) from None
    except (ValueError, LookupError, AttributeError) as fault:  # 2024-13-45, or !!bool maybe
        cause = f"a value does not fit its type ({fault})"
        raise ConfigSyntaxError(cause, document.start) from None


def _config(document: Document, loader: _Loader, root: Any) -> ConfigFile:
    origins: dict[KeyPath, Origin] = {(): document.at(root.start_mark.line + 1)}
    text_starts: dict[KeyPath, Origin] = {}
    duplicates: list[KeyPath] = []

    def visit(node: Any, path: KeyPath) -> None:
        if isinstance(node, yaml.ScalarNode):
            first_line = node.start_mark.line + (2 if node.style in ("|", ">") else 1)
            text_starts[path] = document.at(first_line)
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                origins[(*path, index)] = document.at(item.start_mark.line + 1)
                visit(item, (*path, index))
        else:
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            repeated = (key for key, count in Counter(keys).items() if count > 1)
            duplicates.extend((*path, key) for key in repeated if key != "<<")
            for key, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
                if key.value == "<<":  # the block's own keys, visited later, replace these
                    for merged in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                        visit(merged, path)
                elif isinstance(key, yaml.ScalarNode):
                    origins[(*path, key.value)] = document.at(key.start_mark.line + 1)
                    visit(value, (*path, key.value))

    visit(root, ())
    data = loader.construct_document(root)
    return ConfigFile(data, document.start, origins, duplicates, None, text_starts)
