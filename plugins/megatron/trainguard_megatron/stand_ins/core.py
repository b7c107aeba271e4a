"""Patches for Megatron Core, which also serve programs that have their own training loop."""

from __future__ import annotations

import importlib.util
from typing import Any

from trainguard.rehearsal.stand_ins import (
    Unsupported,
    all_ranks_live,
    always,
    nothing,
    optimizer_step,
    wrap,
)


def patch_dataset_helpers(module: Any) -> None:
    compile_helpers = module.compile_helpers

    def compile_if_missing() -> None:
        if importlib.util.find_spec("megatron.core.datasets.helpers_cpp"):
            return
        try:
            compile_helpers()
        except (OSError, SystemExit) as error:
            raise Unsupported(
                "Megatron could not compile its dataset helpers on this machine. Run `make` in"
                " megatron/core/datasets where a compiler and pybind11 are installed."
            ) from error

    module.compile_helpers = compile_if_missing


def patch_legacy_kernels(module: Any) -> None:
    # It only asks nvcc for its version.
    module.load = nothing


def patch_shard_validation(module: Any) -> None:
    """These checks need the shards of every rank."""
    if not all_ranks_live():
        module._validate_sharding_for_key = module._validate_objects_for_key = always([])


def patch_optimizers(module: Any) -> None:
    """Count one step, however many torch optimizers Megatron has chained."""
    for name in ("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"):
        wrap(getattr(module, name), "step")(_as_one_step)


def _as_one_step(step: Any, *arguments: Any, **options: Any) -> Any:
    with optimizer_step():
        return step(*arguments, **options)
