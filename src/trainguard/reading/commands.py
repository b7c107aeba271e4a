"""Reads one command into a launch, by calling the plugins' readers in order."""

from __future__ import annotations

from trainguard.engine.registry import Registry
from trainguard.model.command import Command
from trainguard.model.launch import Launch
from trainguard.model.sections import Section

# The plugins that read the launch, for code that has a further question for them.
PLUGINS = Section[Registry]("core.plugins")

_MOST_EXPANSIONS = 8


def read_command(registry: Registry, command: Command, launch: Launch) -> bool:
    """Fill in a blank launch. Return whether the command is a launch."""
    launch.command = command
    for _ in range(_MOST_EXPANSIONS):
        expanded = registry.hook.trainguard_expand_command(command=command, launch=launch)
        if expanded is None:
            break
        command = expanded
    launch.placement, launch.env = command.placement, command.env
    claimed = registry.hook.trainguard_read_launcher(command=command, launch=launch)
    if not (claimed or launch.unread or launch.reader_findings):
        return False
    # If a reader gave up halfway, the launch is reported as not checked. It is never lost.
    launch.launcher = launch.launcher or launch.tool or command.words[0].text
    complete(registry, launch)
    return True


def complete(registry: Registry, launch: Launch) -> None:
    """Let every plugin read the launch's program, and then the other plugins' sections."""
    launch[PLUGINS] = registry
    if launch.program is not None:
        registry.hook.trainguard_read_program(launch=launch)
    registry.hook.trainguard_resolve(launch=launch)
