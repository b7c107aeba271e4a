"""The flags and defaults of one release, or of them all."""

from __future__ import annotations

import functools
import json
import os
from typing import Any, NamedTuple

from packaging.version import Version

from trainguard.api import Flag, Setting, Table, Unknown

_DATA = os.path.join(os.path.dirname(os.path.dirname(__file__)), "data")
ASSUME = "--assume megatron-core==VERSION"
# Settings that still parse and are then refused, with their successors.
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


class Schema(NamedTuple):
    facts: dict[str, dict[str, Any]]
    flags: dict[str, Flag]
    # By `dest`, each under the name of its flag.
    defaults: dict[str, Setting[Any]]


@functools.cache
def table() -> Table:
    return Table(os.path.join(_DATA, "flags.json"))


@functools.cache
def legacy_flags() -> frozenset[str]:
    """Those that Megatron-LM dropped before the first release of the table."""
    with open(os.path.join(_DATA, "legacy_flags.json"), "rb") as file:
        return frozenset(json.load(file))


@functools.cache
def every_flag() -> dict[str, dict[str, Any]]:
    return table().ever()


@functools.cache
def schema(release: Version | None) -> Schema:
    """With no release: every flag that any has, and the defaults on which they all agree."""
    facts = table().at(release) if release else every_flag()
    flags, defaults = {}, {}
    for name, each in facts.items():
        key, default = each["dest"], each.get("default")
        flags[name] = Flag(key, each.get("nargs", 1), each.get("const", True))
        if not release and any(
            old and old.get("default") != default for old in table().history(name)
        ):
            default = Unknown(f"the default of {name} depends on the release", ASSUME)
        if key not in defaults or name == "--" + key.replace("_", "-"):
            defaults[key] = Setting(name, default, given=False)
    return Schema(facts, flags, defaults)
