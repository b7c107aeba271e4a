"""The Megatron plugin: Megatron-Core, Megatron-LM and Megatron-Bridge."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainguard.hookspecs import Framework, Guard, hookimpl

if TYPE_CHECKING:
    from trainguard.api import Launch, Rule
    from trainguard.cost import Workload
    from trainguard.planning import SearchSpace

CORE = Framework("megatron-core", "0.15.0", "0.21.0")
CONFIG_GUARD = "megatron-config"

_GATE = "megatron.bridge.training.flex_dispatcher_backend"
_GATE_RULES = ("megatron-bridge-gpu-name", "megatron-bridge-gpu-refused")
_CONTAINER = "megatron.bridge.training.config:ConfigContainer"
_BRIDGE, _CORE = "trainguard_megatron.guards.bridge", "trainguard_megatron.guards.core"


@hookimpl
def trainguard_frameworks() -> list[Framework]:
    return [CORE, Framework("megatron-bridge", "0.3.0", "0.8.0")]


@hookimpl
def trainguard_workload(launch: Launch) -> Workload | None:
    if "megatron" not in launch.frameworks:
        return None
    from trainguard_megatron.workload import describe

    return describe(launch)


@hookimpl
def trainguard_rules(launch: Launch | None) -> list[Rule]:
    if launch is not None and "megatron" not in launch.frameworks:
        return []
    from trainguard.api import rules_in
    from trainguard_megatron import diagnostics, rules

    return rules_in(diagnostics, rules)


@hookimpl
def trainguard_read_program(launch: Launch) -> None:
    from trainguard_megatron.readers.recognition import is_megatron

    if "megatron.tool" in launch.sections:
        from trainguard_megatron.readers.program import read_tool_settings

        read_tool_settings(launch)
    elif launch.program and is_megatron(launch.program):
        from trainguard_megatron.readers.program import read_flags

        read_flags(launch)


@hookimpl
def trainguard_guards() -> list[Guard]:
    # None asks for a version: Megatron often runs from a checkout that has no metadata.
    return [
        Guard(
            "megatron-bridge-apply",
            f"{_GATE}:apply_flex_dispatcher_backend",
            before=f"{_BRIDGE}:before_apply",
            after=f"{_BRIDGE}:after_apply",
            failed=f"{_BRIDGE}:apply_failed",
            rules=_GATE_RULES,
        ),
        Guard(
            "megatron-bridge-validate",
            f"{_GATE}:validate_flex_dispatcher_backend",
            before=f"{_BRIDGE}:before_validate",
            failed=f"{_BRIDGE}:validate_failed",
            rules=_GATE_RULES,
        ),
        Guard(
            "megatron-bridge-container",
            f"{_CONTAINER}.validate",
            after=f"{_CORE}:check_container",
            failed=f"{_CORE}:check_container",
        ),
        Guard(
            "megatron-bridge-world-size",
            f"{_CONTAINER}.get_data_parallel_size",
            failed=f"{_CORE}:check_container",
        ),
        Guard(
            "megatron-arguments",
            "megatron.training.arguments:validate_args",
            before=f"{_CORE}:before_arguments",
            failed=f"{_CORE}:arguments_failed",
        ),
        Guard(
            CONFIG_GUARD,
            "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
            before=f"{_CORE}:before_config",
        ),
        Guard(
            "megatron-groups",
            "megatron.core.parallel_state:initialize_model_parallel",
            before=f"{_CORE}:before_groups",
            failed=f"{_CORE}:groups_failed",
        ),
        Guard(
            "megatron-moe-layer",
            "megatron.core.transformer.moe.moe_layer:MoELayer.__init__",
            before=f"{_CORE}:before_moe_layer",
            rules=("megatron-flex-unfit", "megatron-bridge-gpu-name"),
        ),
    ]


@hookimpl
def trainguard_stand_ins() -> dict[str, str]:
    from trainguard_megatron.stand_ins import STAND_INS

    return STAND_INS


@hookimpl
def trainguard_layouts(launch: Launch, workload: Workload) -> SearchSpace | None:
    if "megatron" not in launch.frameworks:
        return None
    from trainguard_megatron.layouts import search_space

    return search_space(launch, workload)
