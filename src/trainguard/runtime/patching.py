"""Puts a guard around its target, and takes it off again."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from trainguard._boot import hidden_from_warnings
from trainguard.hookspecs import Guard


class Patch:
    """Replaces a guard's target with a `_GuardedFunction`."""

    def __init__(self, guard: Guard, module: ModuleType, *, imported_earlier: bool) -> None:
        *path, self._name = guard.target.partition(":")[2].split(".")
        self.guard = guard
        self.active = True
        self._owner = functools.reduce(getattr, path, module)
        self._original = inspect.getattr_static(self._owner, self._name)
        is_descriptor = isinstance(self._original, staticmethod | classmethod)
        self.function = self._original.__func__ if is_descriptor else self._original
        guarded = _GuardedFunction(self)
        self._replacement = type(self._original)(guarded) if is_descriptor else guarded
        setattr(self._owner, self._name, self._replacement)
        if imported_earlier:
            self._rebind(self._original, self._replacement)

    def remove(self) -> None:
        self.active = False
        if vars(self._owner).get(self._name) is self._replacement:
            setattr(self._owner, self._name, self._original)
            self._rebind(self._replacement, self._original)

    def _rebind(self, old: object, new: object) -> None:
        """Update the modules that have already run `from module import function`."""
        if not isinstance(self._owner, ModuleType):
            return
        for name, module in list(sys.modules.items()):
            namespace = namespace_of(module)
            # A library exports a function under its own name, but the user's script may rename it.
            for alias in list(namespace) if name == "__main__" else [self._name]:
                if namespace.get(alias) is old:
                    namespace[alias] = new


def namespace_of(module: object) -> dict[str, Any]:
    """Return a module's variables without `getattr`, which would load a lazy module."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


class _GuardedFunction:
    """Calls a function through its guard, and otherwise behaves as the function itself.

    A wrapper made with `functools.wraps` has its own `__code__` and `__defaults__`, so programs
    that inspect it would find no arguments. This object forwards every attribute instead.
    """

    def __init__(self, patch: Patch) -> None:
        object.__setattr__(self, "_patch", patch)
        # `help` reads this attribute without going through `__getattribute__`.
        object.__setattr__(self, "__doc__", patch.function.__doc__)

    @hidden_from_warnings
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        patch = _patch_of(self)
        if not patch.active:  # Someone kept a reference, or put another patch around this one.
            return patch.function(*args, **kwargs)
        from trainguard.runtime.calls import run_guarded

        return run_guarded(patch.guard, patch.function, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__call__", "__get__", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        function = _patch_of(self).function
        # `inspect.unwrap` can reach the original, as it can through any other wrapper.
        return (
            getattr(function, name, function) if name == "__wrapped__" else getattr(function, name)
        )

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_patch_of(self).function, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_patch_of(self).function, name)

    def __repr__(self) -> str:
        return repr(_patch_of(self).function)

    def __reduce_ex__(self, protocol: object) -> Any:
        """Pickle by name, as a function is, even if that name now holds the original again."""
        function = _patch_of(self).function
        name = f"{function.__module__}:{function.__qualname__}"
        if pkgutil.resolve_name(name) is self:
            return function.__qualname__
        return pkgutil.resolve_name, (name,)


def _patch_of(guarded: _GuardedFunction) -> Patch:
    patch: Patch = object.__getattribute__(guarded, "_patch")
    return patch
