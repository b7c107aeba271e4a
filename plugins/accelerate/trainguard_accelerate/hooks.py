"""What this plugin registers."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from trainguard.hookspecs import Framework, Guard, Launcher, WorkerStart, hookimpl

if TYPE_CHECKING:
    from trainguard.api import Command, Document, Launch, Rule
    from trainguard.cost import Workload
    from trainguard.planning import SearchSpace

_WORKERS = "trainguard_accelerate.guards.workers"
_FSDP_PLUGIN = "accelerate.utils.dataclasses:FullyShardedDataParallelPlugin"
_VARIABLE_PREFIXES = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")
# The modules of rules that are imported if a launch has a section.
_RULE_MODULES = {
    "accelerate": ("flags", "config", "processes", "modes"),
    "fsdp": ("fsdp", "hybrid", "wrapping"),
    "parallelism": ("parallelism",),
    "accelerate.caller": ("precision",),
}


@hookimpl
def trainguard_frameworks() -> list[Framework]:
    return [Framework("accelerate", "1.0.0", "1.16.0")]


@hookimpl
def trainguard_launchers() -> list[Launcher]:
    commands = ("accelerate launch", "accelerate-launch")
    return [Launcher(commands, ("accelerate.commands",), ("--fsdp_config",))]


@hookimpl
def trainguard_read_config(document: Document, launch: Launch) -> bool | None:
    from trainguard_accelerate.readers.recognition import is_accelerate_config

    if not is_accelerate_config(document.text):
        return None
    from trainguard_accelerate.readers.launcher import read_lone_config

    read_lone_config(document, launch)
    return True


@hookimpl
def trainguard_read_launcher(command: Command, launch: Launch) -> bool | None:
    from trainguard_accelerate.readers.recognition import launch_arguments

    if (words := launch_arguments(command)) is None:
        return None
    from trainguard_accelerate.readers.launcher import read_launcher

    return read_launcher(command, words, launch)


@hookimpl
def trainguard_resolve(launch: Launch) -> None:
    if "accelerate.caller" in launch.sections or _has_variables(launch):
        from trainguard_accelerate.readers.workers import read_workers

        read_workers(launch)


@hookimpl
def trainguard_rules(launch: Launch | None) -> list[Rule]:
    from trainguard.api import rules_in

    if launch is None:
        from trainguard_accelerate import diagnostics, rules

        return rules_in(diagnostics, rules)
    names = [
        name for key, names in _RULE_MODULES.items() if key in launch.sections for name in names
    ]
    if _has_variables(launch):
        names += ("variables", "precision")
    return rules_in(*(import_module(f"trainguard_accelerate.rules.{name}") for name in names))


@hookimpl
def trainguard_worker_start(launch: Launch) -> WorkerStart | None:
    if launch.launcher != "accelerate launch":
        return None
    from trainguard_accelerate.worker_start import worker_start

    return worker_start(launch)


def _has_variables(launch: Launch) -> bool:
    return any(name.startswith(_VARIABLE_PREFIXES) for name in launch.env)


@hookimpl
def trainguard_guards() -> list[Guard]:
    return [
        Guard(
            "fsdp-hybrid-shard",
            "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel.__init__",
            before="trainguard_accelerate.guards.hybrid:before_wrap",
            after="trainguard_accelerate.guards.hybrid:after_wrap",
            rules=("fsdp-hybrid-shard",),
        ),
        Guard(
            "accelerator-agreement",
            "accelerate.accelerator:Accelerator.prepare",
            before="trainguard_accelerate.guards.agreement:before_prepare",
            rules=("ranks-differ",),
        ),
        Guard(
            "trainer-agreement",
            "transformers.trainer_callback:CallbackHandler.on_train_begin",
            before="trainguard_accelerate.guards.agreement:before_training",
            rules=("ranks-differ",),
        ),
        Guard(
            "accelerate-launch",
            "accelerate.commands.utils:CustomArgumentParser.parse_args",
            before="trainguard_accelerate.guards.launcher:before_parse",
        ),
        Guard(
            "accelerate-accelerator",
            "accelerate.accelerator:Accelerator.__init__",
            before=f"{_WORKERS}:before_accelerator",
        ),
        Guard(
            "accelerate-parallelism",
            "accelerate.parallelism_config:ParallelismConfig.__post_init__",
            before=f"{_WORKERS}:before_parallelism_config",
        ),
        Guard(
            "fsdp-plugin",
            f"{_FSDP_PLUGIN}.__post_init__",
            before=f"{_WORKERS}:before_fsdp_plugin",
        ),
        Guard(
            "fsdp-wrap-policy",
            f"{_FSDP_PLUGIN}.set_auto_wrap_policy",
            after=f"{_WORKERS}:after_wrap_policy",
            rules=("fsdp-no-wrap-policy",),
        ),
    ]


@hookimpl
def trainguard_layouts(launch: Launch, workload: Workload) -> SearchSpace | None:
    if "accelerate" not in launch.sections:
        return None
    from trainguard_accelerate.layouts import search_space

    return search_space(launch, workload)
