"""Builds the launcher command that a tool starts, and keeps the user's own names in it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

from trainguard.api import (
    Command,
    FlagTable,
    Launch,
    Origin,
    Section,
    Setting,
    Settings,
    Unknown,
    Word,
    hole,
    looks_like_flag,
)
from trainguard.launchers import TORCHRUN_FLAGS, build_topology
from trainguard_accelerate.sections import ACCELERATE_RELEASES

# The variables that LLaMA-Factory and ms-swift turn into torchrun's flags of the same names, by
# the field of the topology that each one sets.
TORCHRUN_VARIABLES = {
    "nodes": "NNODES",
    "ranks_per_node": "NPROC_PER_NODE",
    "node_rank": "NODE_RANK",
    "address": "MASTER_ADDR",
    "port": "MASTER_PORT",
}
# For the fields of the topology that the tool chose itself: the name that the user would set.
_IMPLIED = Section[dict[str, str]]("recipes.implied")


def start(
    command: Command,
    launcher: str,
    flags: Iterable[Word],
    module: str,
    arguments: Iterable[Word],
) -> Command:
    """Return `LAUNCHER FLAGS -m MODULE ARGUMENTS`, with the launcher from the tool's own folder."""
    executable, *subcommand = launcher.split()
    head = [os.path.join(os.path.dirname(command.words[0].text), executable), *subcommand]
    words = [*words_at(command.origin, *head), *flags, *words_at(command.origin, "-m", module)]
    return command._replace(words=(*words, *arguments))


def words_at(origin: Origin, *texts: str) -> list[Word]:
    return [Word(text, origin) for text in texts]


def as_flag(flag: str, setting: Setting[Any], *values: str) -> list[Word]:
    """Return a generated flag that stands for a key or a variable of the user's."""
    texts = values or [text_of(setting)]
    return [
        Word(flag, setting.origin, spelling=setting.name),
        *(Word(text, setting.origin, setting.varies) for text in texts),
    ]


def text_of(setting: Setting[Any]) -> str:
    return str(setting.raw) if setting.known or isinstance(setting.raw, str) else hole(setting.name)


def variable(command: Command, name: str, default: str | None = None) -> Setting[Any]:
    """Return a variable, or its default. It is unknown if the environment is not fully known."""
    setting = command.env.setting(name, default)
    return (
        setting if name in command.env else Setting(name, setting.raw, command.origin, given=False)
    )


def with_variables(env: Settings, variables: Iterable[tuple[str, Setting[Any]]]) -> Settings:
    added = {name: setting.holding(str(setting.raw)) for name, setting in variables}
    return Settings(env.entries | added, env.origin, env.gap, env.absent)


def split_at_flags(words: Sequence[Word]) -> list[list[Word]]:
    """Return each flag together with the words after it."""
    groups: list[list[Word]] = []
    for word in words:
        if looks_like_flag(word.text) or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def torchrun_knows(flag: Word) -> bool:
    return flag.flag_name in TORCHRUN_FLAGS


def accelerate_knows(launch: Launch, flag: Word) -> bool:
    return flag.flag_name in FlagTable(ACCELERATE_RELEASES.of(launch), dashes=True).flags


def imply(launch: Launch, **names: str) -> None:
    """Record fields of the topology that the user did not set, with the name that sets each."""
    launch[_IMPLIED] = names


def imply_absent_variables(launch: Launch, env: Settings, **renamed: str) -> None:
    names = TORCHRUN_VARIABLES | renamed
    imply(launch, **{field: name for field, name in names.items() if name not in env})


def settle_topology(launch: Launch) -> None:
    """Correct what the launcher's reader cannot know about a tool's command."""
    topology = launch.topology
    if launch.launcher == "python" and "WORLD_SIZE" not in launch.env:
        one = Setting("python", 1, launch.origin, given=False)
        launch.topology = build_topology(launch.placement, launch.env, one, one)
        return
    for field, name in (launch.get(_IMPLIED) or {}).items():
        rendezvous = topology.rendezvous
        old = getattr(topology, field, None) or getattr(rendezvous, field, None)
        if old is None or (old.name.startswith("PET_") and old.name != name):
            continue
        new = Setting(name, old.raw, old.origin, given=False, varies=old.varies)
        change: dict[str, Any] = {field: new}
        if rendezvous and field in rendezvous._fields:
            change = {"rendezvous": rendezvous._replace(**change)}
        topology = topology._replace(**change)
    launch.topology = topology


def leave_ranks_to_ray(launch: Launch) -> None:
    unknown: Setting[int] = Setting("ranks", Unknown("Ray places the ranks"), given=False)
    launch.topology = build_topology(launch.placement, launch.env, unknown, unknown)
