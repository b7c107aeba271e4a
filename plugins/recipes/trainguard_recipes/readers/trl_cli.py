"""`trl sft` and its siblings, which give the launcher whatever their script does not know."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

from trainguard.api import (
    Command,
    Document,
    Launch,
    NotKnown,
    Setting,
    Unknown,
    Word,
    either,
    error,
    has_hole,
    looks_like_flag,
)
from trainguard.launchers import visible_gpus
from trainguard_recipes.diagnostics import MISPLACED_ARGUMENT, UNKNOWN_PRESET
from trainguard_recipes.readers import trl
from trainguard_recipes.readers.arguments import Arguments, Fate, name_of
from trainguard_recipes.readers.launcher_line import (
    accelerate_knows,
    as_flag,
    imply,
    split_at_flags,
    start,
    text_of,
    torchrun_knows,
    with_variables,
    words_at,
)
from trainguard_recipes.readers.schema import Schema, presets_of
from trainguard_recipes.releases import TRL_RELEASES, behaves_since

_PRESET_FLAG = "--accelerate_config"
_LAUNCHER_REFUSES = Fate(error, "it is passed to the launcher, which refuses it")


def expand(command: Command, method: str, words: Sequence[Word], launch: Launch) -> Command | None:
    facts, module = trl.script_facts(launch, method), f"trl.scripts.{method}"
    if facts is None:
        return None
    if not facts["launcher_flags"]:
        return start(command, "accelerate launch", [], module, words)

    arguments = Arguments(launch, Schema(launch, TRL_RELEASES, facts["groups"]), command.origin)
    leftovers = trl.parse(arguments, command, words)
    command = command._replace(env=with_variables(command.env, leftovers.variables))
    from_file = [as_flag(f"--{each.name}", each) for each in leftovers.keys]
    groups = _for_launcher(arguments, [*from_file, *split_at_flags(leftovers.words)])
    trl.finish(launch, arguments, method)

    left = set(map(id, leftovers.words))
    script_words = [word for word in words if id(word) not in left]
    flags = [word for group in groups for word in group]
    if not _uses_torchrun(launch, command, groups):
        command, flags = _with_config_file(launch, command, groups)
        return start(command, "accelerate launch", flags, module, script_words)
    if not flags and visible_gpus(command.placement, command.env).raw in (0, 1):
        return start(command, "python", [], module, script_words)
    if not any(word.text.startswith("--nproc") for word in flags):
        imply(launch, ranks_per_node="--nproc_per_node")
        flags = [*words_at(command.origin, "--nproc_per_node", "gpu"), *flags]
    return start(command, "torchrun", flags, module, script_words)


def _for_launcher(arguments: Arguments, groups: list[list[Word]]) -> list[list[Word]]:
    """Report the leftovers that no launcher knows, and return the others."""
    kept = []
    for group in groups:
        flag = group[0]
        known = flag.flag_name == _PRESET_FLAG or torchrun_knows(flag)
        if known or (looks_like_flag(flag.text) and accelerate_knows(arguments.launch, flag)):
            kept.append(group)
        else:
            arguments.reject_words(group[:1], _LAUNCHER_REFUSES)
    return kept


def _uses_torchrun(launch: Launch, command: Command, groups: list[list[Word]]) -> bool:
    if not behaves_since(launch, TRL_RELEASES, "1.20"):
        return False
    if groups:
        return all(torchrun_knows(group[0]) for group in groups)

    def folder(name: str, default: str) -> str:
        return text_of(command.env[name]) if name in command.env else default

    cache = folder("XDG_CACHE_HOME", f"{folder('HOME', os.path.expanduser('~'))}/.cache")
    path = f"{folder('HF_HOME', f'{cache}/huggingface')}/accelerate/default_config.yaml"
    try:
        return command.files.read_default(path) is None
    except NotKnown:
        return False  # Accelerate's reader then says that the file is not known


def _with_config_file(
    launch: Launch, command: Command, groups: list[list[Word]]
) -> tuple[Command, list[Word]]:
    """Replace accelerate_config with --config_file. A preset becomes a file that the job sees."""
    named = [group for group in groups if group[0].flag_name == _PRESET_FLAG]
    flags = [word for group in groups if group not in named for word in group]
    if not named:
        return command, flags
    flag, *values = named[0]
    name = values[0].text if values else flag.text.partition("=")[2]
    choice = Setting(name_of(flag), name, flag.origin)
    if len(named) > 1:
        message = (
            f"{_PRESET_FLAG} does not replace {choice}. TRL uses the first one and passes the "
            "second to the launcher, which refuses it."
        )
        fix = "Set accelerate_config in one place only."
        launch.report(MISPLACED_ARGUMENT, error(message, fix, named[1][0].origin))
    elif not values:
        message = f"TRL does not recognize {flag.text}, so the launcher gets it and refuses it."
        fix = f"Write {_PRESET_FLAG} {name or 'NAME'} as two words."
        launch.report(MISPLACED_ARGUMENT, error(message, fix, flag.origin))

    presets, path = presets_of(TRL_RELEASES.of(launch)), name
    if command.files.text_at_hand(name) is None:
        if name in presets:
            path = f"/trl/accelerate_configs/{name}.yaml"
            # On one line, so that every finding about it points to the user's own line.
            preset = Document(json.dumps(_as_it_takes_effect(presets[name])), flag.origin)
            files = command.files._replace(written={**command.files.written, path: preset})
            command = command._replace(files=files)
            if not any(word.text.replace("-", "_").startswith("__num_proc") for word in flags):
                imply(launch, ranks_per_node=f"the {name} preset's num_processes")
        elif name and not has_hole(name) and not {".", "/"} & set(name):
            message = f"{choice} is neither a file nor a preset of TRL, so the job stops."
            fix = f"Give the path of an Accelerate config, or one of {either(presets)}."
            launch.report(UNKNOWN_PRESET, error(message, fix, choice))
            doubt = Unknown(f"{choice} names no preset")
            command = command._replace(files=command.files._replace(doubt=doubt))
    return command, [*as_flag("--config_file", choice, path), *flags]


def _as_it_takes_effect(preset: dict[str, Any]) -> dict[str, Any]:
    """single_gpu also asks for 8 processes, which the launcher ignores and no user can change."""
    return {**preset, "num_processes": 1} if preset["distributed_type"] == "NO" else preset
