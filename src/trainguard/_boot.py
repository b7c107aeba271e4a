"""The import hook that trainguard.pth installs at every interpreter start.

It imports nothing that the interpreter has not already loaded. The rest of trainguard loads only
once a framework has really been imported.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

# Importing one of these starts trainguard, which then adds the modules that its guards patch.
watched = {
    "accelerate",
    "deepspeed",
    "megatron.bridge.training",
    "megatron.core",
    "torch",
    "transformers",
}


def hidden_from_warnings(function: "Function") -> "Function":
    """Keep a function's frame from counting towards the `stacklevel` of a warning or a log line.

    Otherwise a framework's warning would be attributed to trainguard, and the user's filters
    would not match it. Python skips the frames whose file name contains these two words.
    """
    name = "<trainguard, which warnings skip as they do importlib._bootstrap>"
    function.__code__ = function.__code__.replace(co_filename=name)
    return function


def _module_loaded(module: "ModuleType") -> None:
    try:
        from trainguard.runtime import activation

        activation.module_loaded(module)
    except Exception as failure:
        if os.environ.get("TRAINGUARD_DEBUG") == "1":
            raise
        watched.clear()
        print(f"trainguard: not active: {type(failure).__name__}: {failure}", file=sys.stderr)


class _Loader:
    """Runs a module with its real loader, and then tells trainguard."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        # Copying a spec skips __init__, and `self._loader` would then recurse without end.
        return getattr(vars(self).get("_loader"), name)

    @hidden_from_warnings
    def exec_module(self, module: "ModuleType") -> None:
        spec: Any = module.__spec__
        if spec is not None and spec.loader is self:
            module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        _module_loaded(module)


class Finder:
    """Lets the other finders find a watched module, and wraps the loader that they return."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        # Another hook of this kind asks every finder in turn, this one included.
        if name not in watched or name in self._asking:
            return None
        self._asking.add(name)
        try:
            for finder in sys.meta_path:
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._asking.discard(name)


def install() -> None:
    if os.environ.get("TRAINGUARD", "").strip().lower() == "off":
        return
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Finder())


def uninstall() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, Finder)]
