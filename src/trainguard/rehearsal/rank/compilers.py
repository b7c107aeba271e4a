"""Stands for torch.compile and for exporting a model. They need true tensors and true kernels."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from trainguard.rehearsal.rank.patching import after_import, wrap


class _Eager(torch._dynamo.eval_frame.DisableContext):  # type: ignore[misc]
    def __call__(self, function: Any) -> Any:
        return function


def _compile(model: Any = None, **options: Any) -> Any:
    """Return what torch.compile returns, including its wrapper module, but run it eagerly."""
    if model is None:
        return functools.partial(_compile, **options)
    if isinstance(model, torch.nn.Module):
        return torch._dynamo.eval_frame.OptimizedModule(model, _Eager())
    return model


def _write_empty_file(f: Any = None, *args: Any, **kwargs: Any) -> None:
    if isinstance(f, (str, os.PathLike)):
        open(f, "wb").close()


def _script(original: Any, *args: Any, **kwargs: Any) -> Any:
    """With TorchScript switched off, torch returns the module itself, which has no `save`."""
    result = original(*args, **kwargs)
    if isinstance(result, torch.nn.Module) and not hasattr(result, "save"):
        vars(result)["save"] = _write_empty_file
    return result


def _skip_onnx_export(module: Any) -> None:
    module.export = lambda model, args=(), f=None, *rest, **options: _write_empty_file(f)


def install() -> None:
    torch.compile = _compile
    wrap(torch.jit, "script")(_script)
    wrap(torch.jit, "trace")(_script)
    torch.jit.save = lambda m, f, *args, **kwargs: _write_empty_file(f)
    after_import("torch.onnx", _skip_onnx_export)
