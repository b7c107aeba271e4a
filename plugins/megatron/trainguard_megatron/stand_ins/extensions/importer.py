"""Answers every import of the extensions, also of the parts that have no stand-in.

Megatron imports hundreds of their names and uses few of them in any one job. So a name without a
stand-in can be imported and subclassed. Only a call to it ends the rehearsal as incomplete.
"""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from trainguard.rehearsal.stand_ins import Unsupported, note_not_checked

_TRANSFORMER_ENGINE = ("transformer_engine", "transformer_engine_torch")
_APEX = (
    *("apex", "amp_C", "fused_weight_gradient_mlp_cuda", "scaled_softmax_cuda"),
    *("scaled_masked_softmax_cuda", "scaled_upper_triang_masked_softmax_cuda"),
)
_ASSUMED_VERSION = "2.12.0"


def install(_torch: ModuleType) -> None:
    sys.meta_path.insert(0, _Importer())


def _packages_of_the_job() -> set[str]:
    packages = {name for name in (*_TRANSFORMER_ENGINE, *_APEX) if _is_installed(name)}
    if "transformer_engine" in packages:
        packages.update(_TRANSFORMER_ENGINE)
    elif _command_line_needs_transformer_engine():
        packages.update(_TRANSFORMER_ENGINE, ["fused_weight_gradient_mlp_cuda"])
    return packages


def _is_installed(package: str) -> bool:
    return package not in sys.modules and importlib.util.find_spec(package) is not None


def _command_line_needs_transformer_engine() -> bool:
    """Megatron-LM's trainer uses it unless it is told otherwise."""
    words = " ".join(sys.argv).replace("=", " ")
    return "--micro-batch-size " in words and "--transformer-impl local" not in words


class _Importer:
    def __init__(self) -> None:
        self._packages: set[str] = set()

    def find_spec(self, name: str, _path: Sequence[str] | None, _target: Any = None) -> Any:
        if name == "megatron.core" and not self._packages:
            self._packages = _packages_of_the_job()
        if name.partition(".")[0] in self._packages:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "transformer_engine":
            reason = "a stand-in replaced Transformer Engine, so its own checks did not run"
            try:
                version = importlib.metadata.version("transformer_engine")
            except importlib.metadata.PackageNotFoundError:
                version = _ASSUMED_VERSION
                reason += f". It is not installed here, and the job was assumed to have {version}"
            note_not_checked("exception", reason)
            vars(module)["__version__"] = version


class _Module(ModuleType):
    """A module, or a function without a stand-in: a name in lower case could be either."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        from trainguard_megatron.stand_ins.extensions.exports import EXPORTS

        full_name = f"{self.__name__}.{name}"
        if name in EXPORTS:
            value = EXPORTS[name]
            value = _tolerant(value) if isinstance(value, FunctionType) else value
        elif name.lstrip("_")[:1].isupper():
            value = _absent_class(name)
        else:
            value = importlib.import_module(full_name)
        setattr(self, name, value)
        return value

    def __call__(self, *_arguments: Any, **_options: Any) -> NoReturn:
        _stop(self.__name__)


def _tolerant(stand_in: Any) -> Any:
    """Do not blame the program if a stand-in does not take the real function's arguments."""

    @functools.wraps(stand_in)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return stand_in(*arguments, **options)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:
                raise Unsupported(f"A stand-in does not take these arguments: {error}") from error
            raise

    return call


class _AbsentClass(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _absent_class(f"{cls.__name__}.{name}")

    def __call__(cls, *_arguments: Any, **_options: Any) -> NoReturn:
        _stop(cls.__name__)


_absent_classes: dict[str, type] = {}


def _absent_class(name: str) -> type:
    """Return one class for each name, whichever module it is imported from."""
    return _absent_classes.setdefault(name, _AbsentClass(name, (), {}))


def _stop(name: str) -> NoReturn:
    raise Unsupported(
        f"The job calls {name}, a part of Transformer Engine or Apex for which the rehearsal has"
        " no stand-in."
    )
