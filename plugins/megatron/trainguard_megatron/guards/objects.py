"""Reads Megatron's live objects: parsed arguments, a TransformerConfig and Bridge's container."""

from __future__ import annotations

import enum
import sys
from collections.abc import Mapping
from typing import Any

from trainguard.api import Launch, Setting, Settings, Unknown
from trainguard.live import live_launch
from trainguard_megatron.readers.recognition import has_stock_name
from trainguard_megatron.readers.script_kind import kind_of
from trainguard_megatron.releases import MEGATRON_CORE, SIZES, flags_of
from trainguard_megatron.sections import (
    MEGATRON,
    SCRIPT,
    Script,
)

# The fields of TransformerConfig whose flags have another `dest`.
_DESTS = {
    "num_moe_experts": "num_experts",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank",
}
# The fields of Bridge's container that mean the same as in Megatron-LM.
_CONTAINER = {
    "model": ("seq_length",),
    "optimizer": ("lr", "min_lr"),
    "train": (
        "micro_batch_size",
        "global_batch_size",
        "decrease_batch_size_if_needed",
        "rampup_batch_size",
        "train_iters",
        "train_samples",
        "skip_train",
    ),
    "validation": ("skip_train",),
}


class PythonSetting(Setting[Any]):
    """A setting as Python spells it."""

    __slots__ = ()

    def holding(self, raw: Any) -> PythonSetting:
        return PythonSetting(self.name, raw, given=self.given)

    def __str__(self) -> str:
        return f"{self.name}={self.raw!r}"


def from_arguments(arguments: Any, defaults: Mapping[str, Any]) -> Launch:
    """`arguments` as `validate_args` receives them, with the script's own `defaults`."""
    section = Settings()
    launch = _launch(section, from_flags=True)
    script = launch[SCRIPT]
    table = flags_of(script.release)
    typed = {word.partition("=")[0] for word in sys.argv}
    for key, value in vars(arguments).items():
        if default := table.defaults.get(key):
            value = _plain(key, defaults.get(key) if value is None else value)
            changed = default.known and value != default.raw
            section[key] = Setting(default.name, value, given=default.name in typed or changed)
    if script.is_upstream and has_stock_name(sys.argv[0]):
        own_flags = any(name not in table.flags for name in typed if name.startswith("--"))
        launch[SCRIPT] = script._replace(kind="extended" if own_flags else "stock", pretrains=True)
    world_size = Setting("world size", arguments.world_size, given=False)
    launch.topology = launch.topology._replace(world_size=world_size)
    return launch


def from_fields(fields: Mapping[str, Any], own_world: Unknown | None = None) -> Launch:
    section = Settings(gap=Unknown("a config does not hold it"))
    for name, value in fields.items():
        key = _DESTS.get(name, name)
        section[key] = PythonSetting(name, _plain(key, value))
    return _launch(section, from_flags=False, own_world=own_world)


def transformer_of(model: Any) -> Any:
    """Newer Bridge models keep their TransformerConfig in a field."""
    return getattr(model, "transformer", model)


def from_container(container: Any) -> Launch:
    fields = dict(vars(transformer_of(container.model)))
    for part, names in _CONTAINER.items():
        owner = getattr(container, part, None)
        fields |= {name: getattr(owner, name) for name in names if hasattr(owner, name)}
    if fields.get("expert_tensor_parallel_size") is None:
        fields["expert_tensor_parallel_size"] = Unknown("Bridge has not yet chosen its default")
    split = getattr(getattr(container.model, "dist_train", None), "use_dist_train", False)
    return from_fields(fields, Unknown("the modules have ranks of their own") if split else None)


def _launch(section: Settings, *, from_flags: bool, own_world: Unknown | None = None) -> Launch:
    launch = live_launch()
    # The running package is often a checkout that pip knows nothing about.
    version = str(getattr(sys.modules.get("megatron.core"), "__version__", "0"))
    launch.versions = launch.versions.assuming(
        MEGATRON_CORE.package, version, "imported by the job"
    )
    release = MEGATRON_CORE.of(launch)
    launch[MEGATRON] = section
    launch[SCRIPT] = Script(release, kind_of(launch, release), from_flags, own_world)
    return launch


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if key.endswith("_dtype") and str(value) == "torch.float32":
        return "fp32"  # as its flag spells it
    if key in SIZES and value is not None and not (isinstance(value, int) and value > 0):
        return Unknown(f"{key} is not a positive whole number")
    return value
