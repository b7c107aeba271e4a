"""Reads the flags of a Megatron-LM program."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from trainguard.api import (
    HOLE,
    CommandLine,
    FlagProblem,
    Launch,
    NotKnown,
    Settings,
    Unknown,
    ValueType,
    Word,
    has_hole,
    invalid,
    looks_like_flag,
)
from trainguard_deepspeed.sections import DEEPSPEED_LAUNCHER
from trainguard_megatron import sizes
from trainguard_megatron.args import Args
from trainguard_megatron.readers import flag_faults, script_kind
from trainguard_megatron.releases import MEGATRON_CORE, RETIRED, SIZES, flags_of
from trainguard_megatron.sections import MEGATRON, SCRIPT, TOOL_SETTINGS, Script

_POSITIVE = ValueType(int, "a whole number of 1 or more")


def read_flags(launch: Launch) -> None:
    command = launch.program
    assert command is not None
    words = (*_added_by_launcher(launch), *_with_paths_closed(command.words[1:]))
    names = {word.flag_name for word in words if looks_like_flag(word.text)}
    unknown = {name for name in names if not has_hole(name) and name not in MEGATRON_CORE.table}
    meant = {name: flag for name in unknown if (flag := flag_faults.intended_flag(name))}
    script = script_kind.identify(launch, command, unknown - set(meant))
    table = flags_of(script.release)
    # A misspelt flag is read as it was meant, so that it causes only one finding.
    aliases = {name: flag for name, flag in meant.items() if flag in table.flags}
    line = table.parse(words, aliases=aliases)
    if "yaml_cfg" in line.settings:
        launch.unread.append(Unknown("Megatron's --yaml-cfg is not read"))
        return
    launch[SCRIPT] = script
    line = _as_the_script_takes_it(line, script, meant)
    flag_faults.report_faults(launch, (command.words[0], *words), line, meant)

    gap = line.settings.gap
    if "use_checkpoint_args" in line.settings:
        gap = gap or Unknown("--use-checkpoint-args takes settings from the checkpoint")
    launch[MEGATRON] = Settings(None if gap else table.defaults, command.origin, gap)
    launch[MEGATRON].entries.update(line.settings.entries)
    _summarise(Args(launch))


def read_tool_settings(launch: Launch) -> None:
    """Judge a tool's settings as a config that is built in Python, without Megatron's parser."""
    settings, release = launch[TOOL_SETTINGS], script_kind.release_of(launch)
    gap = settings.gap or Unknown(f"{launch.tool or 'the tool'} chooses it itself")
    launch[MEGATRON] = Settings(settings.entries, settings.origin, gap)
    for key in SIZES:
        if key in settings and isinstance(settings[key].raw, int) and settings[key].value < 1:
            launch[MEGATRON][key] = invalid(settings[key])
    launch[SCRIPT] = Script(release, script_kind.kind_of(launch, release), from_flags=False)
    _summarise(Args(launch))


def _added_by_launcher(launch: Launch) -> list[Word]:
    options = launch.get(DEEPSPEED_LAUNCHER)
    if options is not None and options.adds_local_rank:
        return [Word("--local_rank=0", launch.origin)]
    return []


def _with_paths_closed(words: Sequence[Word]) -> list[Word]:
    """An unknown word at the end of a list may hold flags, but not where a data path must be."""
    closed, in_paths, path_expected = [], False, False
    for word in words:
        if looks_like_flag(word.text):
            in_paths = path_expected = word.text.endswith("-data-path")
        elif path_expected and HOLE.fullmatch(word.text):
            word, path_expected = word._replace(text=word.text + "/"), False
        else:  # a path follows its weight
            path_expected = in_paths and word.text.replace(".", "").isdigit()
        closed.append(word)
    return closed


def _as_the_script_takes_it(
    line: CommandLine, script: Script, meant: dict[str, str]
) -> CommandLine:
    """Correct the parsed values where the script may differ from Megatron-LM's own parser."""
    settings, problems = line.settings, []
    keys = {setting.name: key for key, setting in settings.entries.items()}
    for problem in line.problems:
        if problem.refused:
            text, expected = problem.refused
            key = keys[text.name]
            # A script may add choices, and a retired flag has a rule of its own.
            if key in RETIRED or (expected.choices and script.kind != "stock"):
                settings[key] = text
                continue
        problems.append(problem)
    for key, setting in settings.entries.items():
        if setting.name in meant and script.kind != "stock":
            reason = Unknown(f"the script may give {setting.name} a meaning of its own")
            settings[key] = setting.holding(reason)
        elif key in SIZES and isinstance(setting.raw, int) and setting.raw < 1:
            refused = (setting, _POSITIVE)
            problems.append(FlagProblem("invalid-value", setting.name, setting.origin, "", refused))
            settings[key] = invalid(setting)
    return line._replace(problems=problems)


def _summarise(args: Args) -> None:
    degrees = {
        "TP": args.tensor_model_parallel_size,
        "PP": args.pipeline_model_parallel_size,
        "CP": args.context_parallel_size,
        "EP": args.expert_model_parallel_size,
    }
    parts = [f"{name} {each.raw}" for name, each in degrees.items() if each.known and each.raw != 1]
    with contextlib.suppress(NotKnown):
        if data_parallel := sizes.data_parallel_size(args):
            parts.append(f"DP {data_parallel}")
    args.launch.summary.append(" ".join(["Megatron", *parts]))
    if args.global_batch_size.known and args.global_batch_size.raw:
        args.launch.summary.append(f"global batch {args.global_batch_size.raw}")
