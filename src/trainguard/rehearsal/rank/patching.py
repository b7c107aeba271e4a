"""Replaces functions of other modules, now or as soon as those modules are imported."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

Patch = Callable[[Any], None]
_waiting: dict[str, list[Patch]] = {}


def nothing(*args: Any, **kwargs: Any) -> None:
    """Stand for a function that has no effect in a rehearsal."""


def always(value: Any) -> Callable[..., Any]:
    """Return a function that ignores its arguments and returns `value`."""
    return lambda *args, **kwargs: value


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a function so that it replaces `owner.name`, if this release has that name.

    The function is given the original and then the arguments of the call.
    """

    def replace(replacement: Callable[..., Any]) -> Any:
        original = getattr(owner, name, None)
        if original is None:
            return None

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        if isinstance(owner, types.ModuleType):  # So that pickle finds the function by its name.
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        setattr(owner, name, wrapper)
        return wrapper

    return replace


def provide_module(name: str, **attributes: Any) -> types.ModuleType:
    """Make `import name` give a module with these attributes, in place of a compiled extension."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__spec__ = ModuleSpec(name, None)
    vars(module).update(attributes, _trainguard_stand_in=True)
    return module


def after_import(name: str, patch: Patch) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _waiting.setdefault(name, []).append(patch)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not _Finder)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, name)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, name: str) -> None:
        self._loader, self._name = loader, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: types.ModuleType) -> None:
        self._loader.exec_module(module)
        for patch in _waiting.pop(self._name, ()):
            patch(sys.modules.get(self._name, module))
