"""The layouts that training tools select with presets and keys of their own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from trainguard.api import Edit, Files, Launch, Setting, edit_of
from trainguard.cost import Workload
from trainguard.planning import Choice, SearchSpace
from trainguard_accelerate.sections import ACCELERATE_FLAGS
from trainguard_recipes.sections import AXOLOTL, LLAMAFACTORY, SWIFT, TRL

# For each tool, the configs without offload and then those with it.
_SWIFT_PRESETS = (("zero1", "zero2", "zero3"), ("zero2_offload", "zero3_offload"))
_TRL_PRESETS = (("zero1", "zero2", "zero3", "fsdp2"), ())
# These come with the tool's repository, and are offered only if the job can see them.
_LLAMAFACTORY_FILES = (("z2", "z3"), ("z2_offload", "z3_offload"))
_LLAMAFACTORY_PATH = "examples/deepspeed/ds_{}_config.json"
_OPTIMIZER_KEYS = (
    "optimizer",
    "use_adam_mini",
    "use_apollo",
    "use_badam",
    "use_galore",
    "use_muon",
)
_SHARDED = {"deepspeed", "fsdp"}


def search_space(launch: Launch, workload: Workload) -> SearchSpace | None:
    def recomputation(_: Workload) -> Iterator[Choice]:
        settings = launch.get(LLAMAFACTORY)
        if settings is not None and not settings.setting("gradient_checkpointing").is_known_true():
            setting, is_on = settings.setting("disable_gradient_checkpointing"), workload.recompute
            yield Choice([edit_of(launch, setting, bool(is_on))], {"recompute": not is_on})

    if "megatron" in launch.sections:
        return None

    return SearchSpace(
        _splits(launch, offload=False),
        _splits(launch, offload=True),
        recomputation,
        keeps_sharding=_own_optimizer(launch),
    )


def _own_optimizer(launch: Launch) -> str | None:
    settings = launch.get(LLAMAFACTORY) or launch.get(SWIFT)
    for key in _OPTIMIZER_KEYS:
        if settings and (setting := settings.setting(key)).given and setting.raw:
            return f"the optimizer of {setting.name} may not work on shards"
    return None


def _splits(launch: Launch, *, offload: bool) -> Iterator[Choice]:
    if SWIFT in launch:
        yield from _swift(launch, offload)
    elif AXOLOTL in launch:
        yield from _axolotl(launch, offload)
    elif LLAMAFACTORY in launch:
        yield from _llamafactory(launch, offload)
    elif TRL in launch and launch.tool:
        yield from _trl(launch, offload)


def _others(launch: Launch, setting: Setting[Any], values: list[str]) -> Iterator[Choice]:
    return (Choice([edit_of(launch, setting, each)]) for each in values if each != setting.raw)


def _swift(launch: Launch, offload: bool) -> Iterator[Choice]:
    setting = launch[SWIFT].setting("deepspeed")
    uses_preset = str(setting.raw).startswith("zero") and "." not in str(setting.raw)
    if uses_preset or not _SHARDED & launch.sections.keys():
        yield from _others(launch, setting, list(_SWIFT_PRESETS[offload]))


def _llamafactory(launch: Launch, offload: bool) -> Iterator[Choice]:
    setting = launch[LLAMAFACTORY].setting("deepspeed")
    files = launch.program.files if launch.program else Files(os.getcwd())
    stock = [_LLAMAFACTORY_PATH.format(name) for names in _LLAMAFACTORY_FILES for name in names]
    if setting.raw in stock or not _SHARDED & launch.sections.keys():
        paths = [_LLAMAFACTORY_PATH.format(name) for name in _LLAMAFACTORY_FILES[offload]]
        yield from _others(launch, setting, list(filter(files.text_at_hand, paths)))


def _trl(launch: Launch, offload: bool) -> Iterator[Choice]:
    """A preset has no file, so the only way to change it is to name another one."""
    flags = launch.get(ACCELERATE_FLAGS)
    named = flags.entries.get("config_file") if flags else None
    if named and str(named.raw).startswith("/trl/"):
        present = named.holding(str(named.raw).rpartition("/")[2].removesuffix(".yaml"))
        yield from _others(launch, present, list(_TRL_PRESETS[offload]))


def _axolotl(launch: Launch, offload: bool) -> Iterator[Choice]:
    settings = launch[AXOLOTL]
    if "deepspeed" in launch.sections:
        return

    def edits(values: dict[str, Any]) -> Iterator[Edit]:
        for key, value in values.items():
            present = settings.entries.get(key)
            if present is None or present.raw != value:
                name = present.name if present else key
                yield Edit("key", name, value, settings.origin)

    fsdp = launch.sections.get("fsdp")
    common: dict[str, Any] = {}
    if fsdp is None:
        common = {
            "fsdp_version": 2,
            "fsdp_config.auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_config.cpu_ram_efficient_loading": True,
            "fsdp_config.state_dict_type": "FULL_STATE_DICT",
        }
    if offload or settings.setting("fsdp_config.offload_params").is_known_true():
        common["fsdp_config.offload_params"] = offload
    is_fsdp2 = fsdp is None or fsdp.value("version") == 2
    strategies = [{"fsdp_config.reshard_after_forward": each} for each in (True, False)]
    for strategy in strategies if is_fsdp2 else [{}]:
        if changes := list(edits(common | strategy)):
            yield Choice(changes)
