"""Compares the settings of ranks that train one model together.

Nothing is compared when an Accelerator or a Trainer is merely built. A rank may build one of its
own to log, to evaluate or to generate, with other settings on purpose.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

from trainguard.live import Call, must_agree

_ACCELERATOR = ("distributed_type", "mixed_precision", "gradient_accumulation_steps")
_FSDP = (
    "fsdp_version",
    "sharding_strategy",
    "reshard_after_forward",
    "state_dict_type",
    "sync_module_states",
    "transformer_cls_names_to_wrap",
    "min_num_params",
)
_SIZES = ("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size")
_TRAINER = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "max_steps",
    "num_train_epochs",
    "optim",
    "eval_strategy",
    "eval_steps",
)


def before_prepare(call: Call) -> None:
    """A model with trainable parameters is about to be replicated or sharded over all ranks."""
    from torch.nn import Module

    models = [each for each in call.args[1:] if isinstance(each, Module)]
    trains = any(weights.requires_grad for model in models for weights in model.parameters())
    accelerator = call.get("self")
    if not (trains and accelerator.use_distributed):
        return
    state = accelerator.state
    must_agree(
        "accelerate",
        {
            **_values(accelerator, _ACCELERATOR),
            **_values(getattr(state, "fsdp_plugin", None), _FSDP),
            **_values(getattr(state, "parallelism_config", None), _SIZES),
        },
    )


def before_training(call: Call) -> None:
    arguments = call.get("args")
    if getattr(arguments, "world_size", 1) > 1:
        must_agree("trainer", _values(arguments, _TRAINER))


def _values(holder: Any, names: Iterable[str]) -> dict[str, Any]:
    found = {name: getattr(holder, name) for name in names if hasattr(holder, name)}
    return {name: _comparable(value) for name, value in found.items()}


def _comparable(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    # The order of a set and the address of a class differ from process to process.
    if isinstance(value, set | frozenset | list | tuple):
        return sorted(getattr(each, "__name__", str(each)) for each in value)
    return value
