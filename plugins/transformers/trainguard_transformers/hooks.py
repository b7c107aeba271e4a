"""What this plugin registers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainguard.hookspecs import Framework, Guard, hookimpl

if TYPE_CHECKING:
    from trainguard.api import Files, Launch, Rule
    from trainguard.cost import Workload
    from trainguard.planning import SearchSpace

# The Trainer runs on Accelerate.
BUILDS_ON = ("accelerate",)


@hookimpl
def trainguard_frameworks() -> list[Framework]:
    return [Framework("transformers", "4.46", "5.27.1")]


@hookimpl
def trainguard_read_program(launch: Launch) -> None:
    if "trainer.recipe" in launch.sections or _has_trainer_flag(launch):
        from trainguard_transformers.readers.program import read_program

        read_program(launch)


def _has_trainer_flag(launch: Launch) -> bool:
    # A tool that runs Megatron may have flags with the same names as the Trainer's.
    if launch.program is None or "megatron.tool" in launch.sections:
        return False
    from trainguard.api import dest_of
    from trainguard_transformers.releases import RELEASES

    flags = (word.text for word in launch.program.words[1:] if word.text.startswith("--"))
    return any(f"--{dest_of(flag)}" in RELEASES.table for flag in flags)


@hookimpl(tryfirst=True)
def trainguard_resolve(launch: Launch) -> None:
    # A recipe that is checked alone has no program, so the hook above was not called.
    if launch.program is None and "trainer.recipe" in launch.sections:
        trainguard_read_program(launch)


@hookimpl(trylast=True)
def trainguard_workload(launch: Launch) -> Workload | None:
    from trainguard_transformers.workload import describe

    return describe(launch)


@hookimpl(trylast=True)
def trainguard_model(launch: Launch, name: str, files: Files, download: bool) -> Workload:
    from trainguard_transformers.checkpoints.describe import describe_model

    return describe_model(launch, name, files, download)


@hookimpl
def trainguard_rules(launch: Launch | None) -> list[Rule]:
    if launch is not None and "trainer" not in launch.sections:
        return []
    from trainguard.api import rules_in
    from trainguard_transformers import diagnostics, rules

    return rules_in(diagnostics, rules)


@hookimpl
def trainguard_guards() -> list[Guard]:
    return [
        Guard(
            "trainer-arguments",
            "transformers.training_args:TrainingArguments.__post_init__",
            before="trainguard_transformers.guards:before_training_arguments",
        ),
    ]


@hookimpl
def trainguard_stand_ins() -> dict[str, str]:
    from trainguard_transformers.stand_ins import STAND_INS

    return STAND_INS


@hookimpl
def trainguard_layouts(launch: Launch, workload: Workload) -> SearchSpace | None:
    if "megatron" in launch.sections:
        return None
    from trainguard_transformers.layouts import search_space

    return search_space(launch, workload)
