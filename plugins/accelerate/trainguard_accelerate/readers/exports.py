"""The variables through which the launcher passes its settings to the workers.

Each variable keeps the name and the origin of the setting that the user wrote.
"""

from __future__ import annotations

from trainguard.api import Launch, NotKnown, Setting, Settings
from trainguard_accelerate.releases import RELEASES, launcher_flags

_RENAMED = {
    "fsdp_transformer_layer_cls_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
    "mixed_precision": "ACCELERATE_MIXED_PRECISION",
    "gpu_ids": "CUDA_VISIBLE_DEVICES",
    "use_fsdp": "ACCELERATE_USE_FSDP",
    "use_deepspeed": "ACCELERATE_USE_DEEPSPEED",
    "use_parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
}
_ONLY_IF_SET = (
    "fsdp_auto_wrap_policy",
    "fsdp_transformer_layer_cls_to_wrap",
    "fsdp_backward_prefetch",
    "fsdp_state_dict_type",
)


def exports(launch: Launch, merged: Settings, mode: Setting[str]) -> Settings:
    options = launcher_flags(RELEASES.of(launch)).names
    chosen = {"mixed_precision": merged["mixed_precision"]}
    if merged["gpu_ids"].raw not in (None, "all"):
        chosen["gpu_ids"] = merged["gpu_ids"]
    if mode.raw == "DEEPSPEED":
        chosen["use_deepspeed"] = merged["use_deepspeed"]
    if mode.raw == "FSDP" or not mode.known:
        for dest in options:
            unset = dest in _ONLY_IF_SET and merged[dest].raw is None
            if dest.startswith(("fsdp_", "use_fsdp")) and not unset:
                chosen[dest] = merged[dest].holding(mode.unknown or merged[dest].raw)
    if _passes_parallelism(launch, merged, mode):
        chosen |= {dest: merged[dest] for dest in options if "parallelism_config" in dest}
    return Settings(
        {_RENAMED.get(dest, dest.upper()): _as_text(each) for dest, each in chosen.items()}
    )


def _passes_parallelism(launch: Launch, merged: Settings, mode: Setting[str]) -> bool:
    try:
        if not merged.value("use_parallelism_config") or mode.value in ("NO", "XLA"):
            return False
        return mode.value != "DEEPSPEED" or launch.versions.match("accelerate", ">=1.12")
    except NotKnown:
        return False


def _as_text(setting: Setting[object]) -> Setting[str]:
    return setting.convert(
        lambda value: str(value).lower() if isinstance(value, bool) else str(value)
    )
