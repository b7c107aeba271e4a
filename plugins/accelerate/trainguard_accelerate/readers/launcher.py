"""Reads `accelerate launch`, or its config file alone."""

from __future__ import annotations

from typing import Any, NamedTuple

from trainguard.api import (
    CONFIGURED_RANKS,
    Command,
    CommandLine,
    Document,
    Launch,
    Section,
    Setting,
    Settings,
    Unknown,
    ValueType,
    Word,
)
from trainguard.launchers import visible_gpus
from trainguard_accelerate.readers.command_line import read_command_line
from trainguard_accelerate.readers.config_file import find_launcher_config, load_launcher_config
from trainguard_accelerate.readers.exports import exports
from trainguard_accelerate.readers.merge import merge, mode_of
from trainguard_accelerate.readers.topology import read_topology
from trainguard_accelerate.releases import RELEASES, launcher_flags
from trainguard_accelerate.sections import ACCELERATE, ACCELERATE_FLAGS, ACCELERATE_YAML


class Invocation(NamedTuple):
    """What the launcher's rules need besides the public sections."""

    line: CommandLine
    # The distributed_type that takes effect.
    mode: Setting[str]
    # The launcher's own environment, and the variables that it sets for the workers.
    inherited: Settings
    exported: Settings
    # Each value on which the launcher fails when it uses it, with the type that it needs.
    refused: list[tuple[Setting[Any], ValueType]]
    # Each switch that is followed by a value, with that value.
    valued_switches: list[tuple[Word, Word]]


INVOCATION = Section[Invocation]("accelerate.invocation")


def read_launcher(command: Command, words: tuple[Word, ...], launch: Launch) -> bool | None:
    """`words` are the launcher's arguments."""
    if not words or words[0].text in ("-h", "--help"):
        return None
    launch.launcher = "accelerate launch"
    launch.env = command.env
    table = launcher_flags(RELEASES.of(launch))
    line, valued_switches = read_command_line(table, words, Settings(origin=launch.origin))
    config = find_launcher_config(launch, command, line.settings)
    _add_sections(launch, line, config, visible_gpus(command.placement, command.env))
    launch[INVOCATION].valued_switches.extend(valued_switches)
    launch.topology = read_topology(launch, command, launch[ACCELERATE], launch[INVOCATION].mode)
    if line.rest:
        launch.program = command._replace(words=line.rest, env=launch.env)
    else:
        launch.unread.append(Unknown("no training script is named", "give it after --"))
    return True


def read_lone_config(document: Document, launch: Launch) -> None:
    config = load_launcher_config(launch, document, document.start.file or "")
    _add_sections(launch, CommandLine(Settings(), [], ()), config, launch.topology.visible_gpus)
    written = launch[ACCELERATE].num_processes
    ranks, nodes = written.raw, launch[ACCELERATE].num_machines.raw
    if written.given and type(ranks) is int and type(nodes) is int and 0 < nodes <= ranks:
        launch[CONFIGURED_RANKS] = nodes, ranks // nodes


def _add_sections(
    launch: Launch, line: CommandLine, config: Settings | None, gpus: Setting[int]
) -> None:
    merged, refused = merge(launch, line.settings, config, gpus)
    mode = mode_of(merged)
    inherited, exported = launch.env, exports(launch, merged, mode)
    launch.env = Settings(inherited.entries | exported.entries, inherited.origin, inherited.gap)
    launch[INVOCATION] = Invocation(line, mode, inherited, exported, refused, [])
    launch[ACCELERATE] = merged
    launch[ACCELERATE_FLAGS] = line.settings
    if config is not None:
        launch[ACCELERATE_YAML] = config
    if gap := line.settings.gap or (config and config.gap):
        launch.unread.append(gap)
