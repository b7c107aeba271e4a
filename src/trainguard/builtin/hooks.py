"""The core's own hooks: it registers as any plugin does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainguard.hookspecs import Guard, Launcher, hookimpl

if TYPE_CHECKING:
    from trainguard.engine.rule import Rule
    from trainguard.model.command import Command
    from trainguard.model.files import Document
    from trainguard.model.launch import Launch
    from trainguard.reading.context import InputContext


@hookimpl
def trainguard_rules(launch: Launch | None) -> list[Rule]:
    from trainguard.builtin import rules
    from trainguard.engine.rule import rules_in
    from trainguard.frameworks import diagnostics

    modules = [rules, diagnostics]
    if launch is None:  # otherwise the shell reader has put the ones that apply on the launch
        from trainguard.rehearsal import rules as rehearsal_rules
        from trainguard.shell import diagnostics as shell_diagnostics

        modules += [shell_diagnostics, rehearsal_rules]
    if launch is None or "doctor" in launch.sections:
        from trainguard.doctor import rules as doctor_rules

        modules.append(doctor_rules)
    return rules_in(*modules)


@hookimpl
def trainguard_launchers() -> list[Launcher]:
    return [Launcher(("torchrun",), ("torch.distributed",)), Launcher(("fabric run",))]


@hookimpl
def trainguard_expand_command(command: Command, launch: Launch) -> Command | None:
    if [word.text.rpartition("/")[2] for word in command.words[:2]] != ["fabric", "run"]:
        return None
    from trainguard.builtin import fabric

    return fabric.expand(command, launch)


@hookimpl(trylast=True)
def trainguard_read_input(document: Document, context: InputContext) -> bool:
    from trainguard.builtin.inputs import read_input

    read_input(document, context)
    return True


@hookimpl(trylast=True)
def trainguard_read_launcher(command: Command, launch: Launch) -> bool | None:
    from trainguard.builtin import torchrun
    from trainguard.launchers import plain_python

    readers = (torchrun.read_torchrun, plain_python.read_bare)
    return any(read(command, launch) for read in readers) or None


@hookimpl
def trainguard_guards() -> list[Guard]:
    agreement = "trainguard.runtime.ranks.agreement"
    return [
        Guard(
            "join-ranks",
            "torch.distributed.distributed_c10d:init_process_group",
            before=f"{agreement}:before_init",
            after=f"{agreement}:after_init",
        ),
        Guard(
            "extension-lock",
            "torch.utils.file_baton:FileBaton.wait",
            before="trainguard.builtin.extension_lock:before_wait",
            rules=("extension-lock-stale",),
        ),
    ]
