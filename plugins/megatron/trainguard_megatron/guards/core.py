"""Applies the rules at each point of Megatron's start at which more settings become known."""

from __future__ import annotations

import copy
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainguard.api import Launch, Settings, Unknown
from trainguard.live import Call, enforce, live_launch, must_agree, plugin_state, retire
from trainguard_megatron.guards import dispatch, objects
from trainguard_megatron.hooks import CONFIG_GUARD
from trainguard_megatron.sections import (
    MEGATRON,
    SCRIPT,
)

_DEGREES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "virtual_pipeline_model_parallel_size",
)
# Paths and ranks rightly differ between hosts, and layer counts between stages.
_ALIKE_ON_ALL_RANKS = (
    *("micro_batch_size", "global_batch_size", "seq_length", "train_iters", "train_samples"),
    *("hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("num_experts", "moe_router_topk", "moe_token_dispatcher_type", "sequence_parallel"),
    *("fp16", "bf16", "fp8", "lr", "min_lr", "clip_grad", "seed", "use_distributed_optimizer"),
    *("eval_interval", "eval_iters", "save_interval"),
)


class _Job(NamedTuple):
    launch: Launch
    # What holds the dispatcher: Megatron-LM's parsed arguments, or the model config of a recipe.
    source: Any


@dataclass
class _State:
    job: _Job | None = None


def _with_gpu(launch: Launch) -> Launch:
    """Return a copy that has the GPU, if the job has started CUDA in the meantime."""
    later = copy.copy(launch)
    later.sections, later.gpu = dict(launch.sections), live_launch().gpu
    return later


def before_arguments(call: Call) -> None:
    arguments = call.get("args")
    job = plugin_state(_State).job = _Job(
        objects.from_arguments(arguments, call.get("defaults") or {}), arguments
    )
    # Megatron-LM builds a config from these same arguments at every step.
    retire(CONFIG_GUARD)
    enforce(job.launch)


def arguments_failed(call: Call) -> None:
    """Validation has probed the GPU, so the rules that need the GPU can now be applied."""
    if job := plugin_state(_State).job:
        enforce(_with_gpu(job.launch))


def check_container(call: Call) -> None:
    container = call.get("self")
    job = plugin_state(_State).job = _Job(
        objects.from_container(container), objects.transformer_of(container.model)
    )
    enforce(job.launch)


def before_config(call: Call) -> None:
    config = call.get("self")
    launch = _of_config(config)
    has_job = launch.gpu.known and dispatch.in_process_group()
    if dispatch.is_flex(config) and (has_job or dispatch.was_switched(config)):
        dispatch.repair_if_unfit(config, _with_user_spelling(launch))
        launch = _of_config(config)
    enforce(launch)


def _of_config(config: Any) -> Launch:
    # Converters describe a model that other ranks than their own will run.
    return objects.from_fields(vars(config), Unknown("a config alone says nothing of the ranks"))


def before_groups(call: Call) -> None:
    dispatch.vote_against_switch()
    alike = {name: call.get(name) for name in _DEGREES}
    job = plugin_state(_State).job
    if job is None:
        must_agree("megatron", alike)
        return
    launch = _with_gpu(job.launch)
    section = launch[MEGATRON]
    alike |= {section[key].name: section[key].raw for key in _ALIKE_ON_ALL_RANKS if key in section}
    must_agree("megatron", alike)
    enforce(launch)
    if dispatch.is_flex(job.source):
        dispatch.repair_if_unfit(job.source, launch)


def groups_failed(call: Call) -> None:
    if plugin_state(_State).job is None:
        enforce(objects.from_fields({name: call.get(name) for name in _DEGREES}))


def before_moe_layer(call: Call) -> None:
    """This is the last chance to change the dispatcher, and the first to see the real groups."""
    dispatch.vote_against_switch()
    config = call.get("config")
    # Releases before 0.15 hand their groups over in other ways.
    default_groups = getattr(sys.modules[call.target.__module__], "get_default_pg_collection", None)
    if not dispatch.is_flex(config) or default_groups is None:
        return
    groups = call.get("pg_collection") or default_groups()
    ranks = sys.modules["torch.distributed"].get_process_group_ranks(groups.tp_ep)
    real = {
        "expert_model_parallel_size": groups.ep.size(),
        "expert_tensor_parallel_size": len(ranks) // groups.ep.size(),
    }
    launch = _with_user_spelling(objects.from_fields(vars(config) | real))
    dispatch.repair_if_unfit(config, launch, tuple(ranks))


def _with_user_spelling(launch: Launch) -> Launch:
    """Name the settings as the earlier guards did, so that each finding is printed only once."""
    if job := plugin_state(_State).job:
        earlier, now = job.launch[MEGATRON], launch[MEGATRON]
        merged = Settings(now.entries | earlier.entries, gap=earlier.gap)
        for key in set(now) & set(earlier):
            if now[key].raw is not None or not job.launch[SCRIPT].from_flags:
                merged[key] = earlier[key].holding(now[key].raw)
        launch[MEGATRON], launch[SCRIPT] = merged, job.launch[SCRIPT]
    return launch
