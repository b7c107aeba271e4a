"""What this plugin registers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainguard.hookspecs import Framework, Guard, Launcher, WorkerStart, hookimpl

if TYPE_CHECKING:
    from collections.abc import Mapping

    from trainguard.api import Command, Document, Launch, Rule
    from trainguard.cost import Workload
    from trainguard.planning import SearchSpace

_LAUNCHER = "trainguard_deepspeed.guards.launcher:"
_WORKERS = "trainguard_deepspeed.guards.workers:"


@hookimpl
def trainguard_frameworks() -> list[Framework]:
    return [Framework("deepspeed", "0.16.0", "0.20.4")]


@hookimpl
def trainguard_launchers() -> list[Launcher]:
    config_flags = "--deepspeed", "--deepspeed_config", "--deepspeed-config"
    return [Launcher(("deepspeed",), ("deepspeed",), config_flags)]


@hookimpl
def trainguard_workload(launch: Launch) -> Workload | None:
    if "deepspeed" not in launch.sections:
        return None
    from trainguard_deepspeed.workload import describe

    return describe(launch)


@hookimpl
def trainguard_rules(launch: Launch | None) -> list[Rule]:
    from trainguard_deepspeed.readers.detection import uses_deepspeed

    if launch is not None and not uses_deepspeed(launch):
        return []
    from trainguard.api import rules_in
    from trainguard_deepspeed import diagnostics, rules

    return rules_in(diagnostics) + (rules.rules_for(launch) if launch else rules_in(rules))


@hookimpl
def trainguard_read_config(document: Document, launch: Launch) -> bool | None:
    from trainguard_deepspeed.readers.locate import read_lone_config

    return read_lone_config(document, launch)


@hookimpl
def trainguard_read_launcher(command: Command, launch: Launch) -> bool | None:
    from trainguard.launchers import launcher_arguments

    words = launcher_arguments(command, "deepspeed", "deepspeed.launcher.runner")
    words = words or launcher_arguments(command, "ds")
    if not words or words[0].text in ("-h", "--help"):
        return None
    from trainguard_deepspeed.readers.launcher import read_launcher

    read_launcher(command, words, launch)
    return True


@hookimpl
def trainguard_resolve(launch: Launch) -> None:
    from trainguard_deepspeed.readers.detection import may_have_config

    if may_have_config(launch):
        from trainguard_deepspeed.readers.locate import resolve

        resolve(launch)


@hookimpl
def trainguard_worker_start(launch: Launch) -> WorkerStart | None:
    from trainguard_deepspeed.sections import DEEPSPEED_LAUNCHER

    if DEEPSPEED_LAUNCHER not in launch:
        return None
    flags = launch[DEEPSPEED_LAUNCHER]
    flags.no_local_rank.require()
    return WorkerStart(local_rank_flag="--local_rank" if flags.adds_local_rank else None)


@hookimpl
def trainguard_stand_ins() -> Mapping[str, str]:
    from trainguard_deepspeed.stand_ins import STAND_INS

    return STAND_INS


@hookimpl
def trainguard_guards() -> list[Guard]:
    return [
        Guard(
            "deepspeed-elasticity",
            "deepspeed.elasticity.elasticity:compute_elastic_config",
            before="trainguard_deepspeed.guards.elasticity:before_compute",
            package="deepspeed",
            versions="<0.19.8",
        ),
        Guard(
            "deepspeed-launcher",
            "deepspeed.launcher.runner:main",
            before=_LAUNCHER + "before_main",
            failed=_LAUNCHER + "check_pending",
        ),
        Guard(
            "deepspeed-launcher-gpus",
            "deepspeed.launcher.runner:parse_inclusion_exclusion",
            before=_LAUNCHER + "before_selection",
        ),
        Guard(
            "deepspeed-initialize",
            "deepspeed:initialize",
            before=_WORKERS + "before_initialize",
            after=_WORKERS + "after_initialize",
        ),
        Guard(
            "deepspeed-zero-init",
            "deepspeed.runtime.zero.partition_parameters:Init.__init__",
            before=_WORKERS + "before_zero_init",
        ),
        Guard(
            "deepspeed-op-build",
            "deepspeed.ops.op_builder.builder:OpBuilder.jit_load",
            failed="trainguard_deepspeed.guards.op_build:failed_to_build",
            rules=("deepspeed-op-cannot-compile",),
        ),
        Guard(
            "deepspeed-trainer-config",
            "transformers.integrations.deepspeed:HfTrainerDeepSpeedConfig.trainer_config_process",
            before=_WORKERS + "before_trainer_fills",
        ),
        Guard(
            "deepspeed-accelerate-plugin",
            "accelerate.utils.dataclasses:DeepSpeedPlugin.__post_init__",
            after=_WORKERS + "after_plugin",
        ),
        Guard(
            "deepspeed-accelerate-loading",
            "accelerate.utils.deepspeed:HfDeepSpeedConfig.__init__",
            failed=_WORKERS + "failed_to_load",
        ),
    ]


@hookimpl
def trainguard_layouts(launch: Launch, workload: Workload) -> SearchSpace | None:
    if "deepspeed" not in launch.sections:
        return None
    from trainguard_deepspeed.layouts import search_space

    return search_space(launch, workload)
