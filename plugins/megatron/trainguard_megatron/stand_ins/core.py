"""Patches for Megatron Core, which also serve programs that have their own training loop."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch

from trainguard.rehearsal.stand_ins import (
    Unsupported,
    all_ranks_live,
    always,
    note_not_checked,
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


def patch_routing(module: Any) -> None:
    """Send tokens to the experts in turn.

    The sizes of the all-to-all exchanges follow from the routing. They must add up, although the
    router's scores are not computed and most ranks do not run.
    """

    @wrap(module, "topk_routing_with_score_function")
    def _(original: Any, logits: Any, topk: int, *arguments: Any, **options: Any) -> Any:
        probabilities, routing = original(logits, topk, *arguments, **_unfused(options))
        if routing.dtype != torch.bool:
            return probabilities, routing
        tokens, experts = routing.shape
        chosen = torch.arange(tokens * topk, device=logits.device).view(tokens, topk) % experts
        unrouted = torch.zeros(routing.shape, dtype=torch.bool, device=logits.device)
        return probabilities, unrouted.scatter(1, chosen, True)

    for name in ("compute_routing_scores_for_aux_loss", "switch_load_balancing_loss_func"):
        wrap(module, name)(lambda original, *given, **named: original(*given, **_unfused(named)))


def _unfused(options: dict[str, Any]) -> dict[str, Any]:
    """Choose Megatron's own code in place of Transformer Engine's fused router."""
    return {**options, "fused": False} if "fused" in options else options


def patch_optimizers(module: Any) -> None:
    """Count one step, however many torch optimizers Megatron has chained."""
    for name in ("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"):
        wrap(getattr(module, name), "step")(_as_one_step)


def _as_one_step(step: Any, *arguments: Any, **options: Any) -> Any:
    for kind in ("never-updated", "replicas-drift", "same-samples"):
        note_not_checked(kind, "the rehearsal does not follow Megatron's replicas and optimizers")
    with optimizer_step():
        return step(*arguments, **options)
