"""The stand-in for each name, in whichever module of the extensions that name is looked up."""

from __future__ import annotations

import contextlib
import enum
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from trainguard.rehearsal.stand_ins import Unsupported, always, nothing
from trainguard_megatron.stand_ins.extensions import kernels, layers, optimizers


def _get_cpu_offload_context(enabled: bool = False, *_: Any, **_options: Any) -> tuple[Any, None]:
    if enabled:
        raise Unsupported("The rehearsal has no stand-in for Transformer Engine's CPU offloading.")
    return contextlib.nullcontext(), None


def _softmax(scores: Tensor, *_: Any) -> Tensor:
    return kernels.result(scores.shape, scores.dtype, [scores])


def _named(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_RECIPES = ("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling")

EXPORTS: dict[str, Any] = {
    **_named(layers, "DotProductAttention GroupedLinear LayerNorm LayerNormLinear Linear RMSNorm"),
    **_named(layers, "get_dummy_wgrad"),
    **_named(optimizers, "FusedAdam multi_tensor_applier multi_tensor_l2norm multi_tensor_scale"),
    **_named(kernels, "apply_rotary_pos_emb checkpoint general_gemm parallel_cross_entropy"),
    **_named(kernels, "moe_permute moe_permute_with_probs moe_unpermute"),
    **_named(kernels, "moe_sort_chunks_by_index moe_sort_chunks_by_index_with_probs"),
    **_named(kernels, "FP8GlobalStateManager fp8_autocast"),
    **{name: type(name, (SimpleNamespace,), {}) for name in _RECIPES},
    "Format": enum.Enum("Format", "E4M3 E5M2 HYBRID"),
    "multi_tensor_scale_tensor": optimizers.multi_tensor_scale,
    "_SplitAlongDim": SimpleNamespace(apply=kernels.split_along_dim),
    "activation_recompute_forward": always(contextlib.nullcontext()),
    "get_cpu_offload_context": _get_cpu_offload_context,
    "get_workspace": nothing,
    "initialize_ub": nothing,
    # The rest are Apex's.
    "wgrad_gemm_accum_fp16": kernels.accumulate_weight_gradient,
    "wgrad_gemm_accum_fp32": kernels.accumulate_weight_gradient,
    "FastLayerNormFN": SimpleNamespace(apply=kernels.normalize),
    "FusedLayerNormAffineFunction": SimpleNamespace(apply=kernels.normalize),
    # These three are the functions of its softmax extensions.
    "forward": _softmax,
    "backward": _softmax,
    "get_batch_per_block": always(1),
}
