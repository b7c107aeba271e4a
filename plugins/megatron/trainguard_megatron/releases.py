"""The flags and defaults of each release of Megatron-Core."""

from __future__ import annotations

import functools
import json
import os

from trainguard.api import FlagTable, Release, Releases, Unknown

_DATA = os.path.join(os.path.dirname(__file__), "data")
MEGATRON_CORE = Releases("megatron-core", os.path.join(_DATA, "flags.json"), "Megatron-Core")
FORK = Unknown("it runs a fork")

# Settings that still parse but are then refused, with the flags that replace them.
RETIRED = {
    "batch_size": "--micro-batch-size",
    "warmup": "--lr-warmup-fraction",
    "model_parallel_size": "--tensor-model-parallel-size",
    "checkpoint_activations": "--recompute-activations",
}
# Settings that rules divide by.
SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "num_layers_per_virtual_pipeline_stage",
    "micro_batch_size",
    "global_batch_size",
    "eval_micro_batch_size",
    "num_attention_heads",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "microbatch_group_size_per_vp_stage",
    "num_distributed_optimizer_instances",
    "expert_num_distributed_optimizer_instances",
)


@functools.cache
def flags_of(release: Release) -> FlagTable:
    return FlagTable(release)


@functools.cache
def legacy_flags() -> frozenset[str]:
    """Return the flags that Megatron-LM removed before the first release of the table."""
    with open(os.path.join(_DATA, "legacy_flags.json"), "rb") as file:
        return frozenset(json.load(file))
