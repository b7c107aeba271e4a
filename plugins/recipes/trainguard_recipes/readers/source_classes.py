"""Finds the fields of a dataclass in Python source, through its bases and imports.

The source is parsed and never run. The generators of the key tables use this too.
"""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

_MOST_STEPS = 24
_BASES_WITHOUT_FIELDS = ("object", "ABC", "BaseModel")


class ClassFields(NamedTuple):
    fields: dict[str, ast.AnnAssign]
    # The classes of the libraries that it is built on, such as "trl.SFTConfig".
    library_bases: list[str]
    # False if the class, or one of its bases, was not found.
    complete: bool = True


class ClassFinder:
    """`read` returns a file's text or None. Imports are looked up under `roots`.

    The classes of `libraries` are only named, and their source is not opened.
    """

    def __init__(
        self, read: Callable[[str], str | None], roots: Sequence[str], libraries: Collection[str]
    ) -> None:
        self._read = read
        self._roots = roots
        self._libraries = libraries
        self._modules: dict[str, list[ast.stmt] | None] = {}
        self._found: dict[tuple[str, str], ClassFields | None] = {}

    def fields(self, path: str, name: str, steps: int = 0) -> ClassFields:
        """Return the fields of the class that `name` refers to in the file at `path`."""
        return self._find(path, name, steps) or ClassFields({}, [], complete=False)

    def _find(self, path: str, name: str, steps: int) -> ClassFields | None:
        if (path, name) not in self._found and steps < _MOST_STEPS:
            self._found[path, name] = None  # this ends a cycle of imports
            self._found[path, name] = self._look_up(path, name, self._statements(path), steps + 1)
        return self._found.get((path, name))

    def _look_up(
        self, path: str, name: str, statements: Sequence[ast.stmt] | None, steps: int
    ) -> ClassFields | None:
        """The last statement that binds the name decides, as it does when the module runs."""
        first, dot, rest = name.partition(".")
        for index, node in reversed(list(enumerate(statements or ()))):
            earlier = (statements or ())[:index]
            found = None
            if isinstance(node, ast.ClassDef) and node.name == name:
                return self._class_fields(path, node, earlier, steps)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                return self._look_up(path, ast.unparse(node.value), earlier, steps)
            if isinstance(node, ast.Import) and dot:
                for alias in node.names:
                    if (alias.asname or alias.name.partition(".")[0]) == first:
                        full = f"{alias.name}.{rest}" if alias.asname else name
                        module, _, member = full.rpartition(".")
                        found = self._imported(path, 0, module, member, steps)
            elif isinstance(node, ast.ImportFrom) and not dot:
                for alias in node.names:
                    if (alias.asname or alias.name) in (name, "*"):
                        member = name if alias.name == "*" else alias.name
                        found = self._imported(path, node.level, node.module or "", member, steps)
            if found:
                return found
        return None

    def _class_fields(
        self, path: str, node: ast.ClassDef, earlier: Sequence[ast.stmt], steps: int
    ) -> ClassFields:
        fields: dict[str, ast.AnnAssign] = {}
        library_bases: list[str] = []
        complete = True
        for name in map(ast.unparse, reversed(node.bases)):
            if name in _BASES_WITHOUT_FIELDS:
                continue
            base = self._look_up(path, name, earlier, steps + 1) if steps < _MOST_STEPS else None
            complete = complete and base is not None and base.complete
            if base:
                fields |= base.fields
                library_bases += base.library_bases
        for statement in node.body:
            if isinstance(statement, ast.AnnAssign):
                fields[ast.unparse(statement.target)] = statement
        return ClassFields(fields, list(dict.fromkeys(library_bases)), complete)

    def _imported(
        self, path: str, level: int, module: str, name: str, steps: int
    ) -> ClassFields | None:
        parts = module.split(".") if module else []
        if not level and parts[0] in self._libraries:
            return ClassFields({}, [f"{parts[0]}.{name}"])
        roots = [os.path.join(os.path.dirname(path), *[".."] * (level - 1))]
        for root in roots if level else self._roots:
            stem = os.path.normpath(os.path.join(root, *parts))
            for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                if self._statements(file) is not None:
                    return self._find(file, name, steps)
        return None

    def _statements(self, path: str) -> list[ast.stmt] | None:
        if path not in self._modules:
            text = self._read(path)
            self._modules[path] = None if text is None else _parsed(text)
        return self._modules[path]


def _parsed(text: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the file's own escape sequences
            return list(_flattened(ast.parse(text.removeprefix("\ufeff")).body))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _flattened(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Include the statements in blocks and functions, because imports also stand there."""
    for statement in statements:
        if isinstance(statement, ast.If | ast.Try | ast.With | ast.FunctionDef):
            yield from _flattened([*statement.body, *getattr(statement, "orelse", ())])
        else:
            yield statement
