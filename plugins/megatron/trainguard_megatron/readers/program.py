"""Reads the flags of a Megatron-LM program."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from trainguard.api import (
    HOLE,
    Launch,
    NotKnown,
    ParsedFlags,
    Setting,
    Settings,
    Unknown,
    Word,
    either,
    error,
    looks_like_flag,
    parse_flags,
)
from trainguard_megatron import sizes
from trainguard_megatron.args import SECTION, Args, Program
from trainguard_megatron.readers import script_kind, unknown_flags
from trainguard_megatron.readers.schema import RETIRED, SIZES, legacy_flags, schema

_NUMBERS = {"int": (int, "a whole number"), "float": (float, "a number")}


def read_program(launch: Launch) -> None:
    command = launch.program
    if command is None or not command.words or not script_kind.is_megatron(command):
        return
    words = (*_added_by_launcher(launch), *_with_paths_closed(command.words[1:]))
    unknown = list(filter(unknown_flags.in_no_release, words))
    meant = {
        name: flag
        for name in map(unknown_flags.name_of, unknown)
        if (flag := unknown_flags.intended(name))
    }
    program = script_kind.identify(
        launch, command, set(map(unknown_flags.name_of, unknown)) - set(meant)
    )
    known = schema(program.release.value if program.release.known else None)
    # A slip is read as it was meant, so that it draws one finding and not those that follow.
    aliases = {name: known.flags[flag] for name, flag in meant.items() if flag in known.flags}
    parsed = parse_flags(words, known.flags | aliases if aliases else known.flags)
    if "yaml_cfg" in parsed.settings:
        launch.unread.append(Unknown("Megatron's --yaml-cfg is not read"))
        return
    launch.private[SECTION] = program
    _notice_refusals(launch, program, parsed, unknown, meant)
    for finding in (
        unknown_flags.malformed(command.words, parsed) if program.kind == "stock" else ()
    ):
        launch.notice("megatron-flag-value", finding)

    gap = parsed.settings.gap
    if "use_checkpoint_args" in parsed.settings:
        gap = gap or Unknown("--use-checkpoint-args takes settings from the checkpoint")
    section = Settings(None if gap else known.defaults, command.origin, gap)
    for key, setting in parsed.settings.entries.items():
        facts = known.facts[meant.get(setting.name, setting.name)]
        if setting.name in meant and program.kind != "stock":
            setting = setting.holding(
                Unknown(f"the script may give {setting.name} its own meaning")
            )
        section[key] = _typed(launch, program, key, setting, facts)
    launch.sections[SECTION] = section
    _summarise(Args(launch))


def _added_by_launcher(launch: Launch) -> list[Word]:
    options = launch.sections.get("deepspeed.launcher")
    adds_rank = options is not None and options.setting("no_local_rank", False).raw is False
    return [Word("--local_rank=0", launch.origin)] * adds_rank


def _with_paths_closed(words: Sequence[Word]) -> list[Word]:
    """An unknown word at the end of a list may hold flags, but not where a data path is due."""
    closed, in_paths, due = [], False, False
    for word in words:
        if looks_like_flag(word.text):
            in_paths = due = word.text.endswith("-data-path")
        elif due and HOLE.fullmatch(word.text):
            word, due = word._replace(text=word.text + "/"), False
        else:
            due = in_paths and word.text.replace(".", "").isdigit()  # a path follows its weight
        closed.append(word)
    return closed


def _notice_refusals(
    launch: Launch,
    program: Program,
    parsed: ParsedFlags,
    unknown: list[Word],
    meant: dict[str, str],
) -> None:
    if program.kind == "fork":
        reason, remedy = program.release.unknown or Unknown("it runs a fork")
        launch.unread.append(Unknown(f"Megatron's own limits were left out, as {reason}", remedy))
        return
    bygone = legacy_flags() - set(meant)
    unknown = [word for word in unknown if unknown_flags.name_of(word) not in bygone]
    for finding in unknown_flags.unknown_flags(unknown, meant, program):
        launch.notice("megatron-unknown-flag", finding)
    if not program.release.known:
        return
    for word in parsed.unrecognized:
        if word not in unknown:
            finding = unknown_flags.out_of_release(
                word, program.release.value, stock=program.kind == "stock"
            )
            launch.notice("megatron-flag-not-in-release", finding)


def _typed(
    launch: Launch, program: Program, key: str, text: Setting[Any], facts: dict[str, Any]
) -> Setting[Any]:
    if not text.known or not isinstance(text.raw, str | list) or key in RETIRED:
        return text
    convert, wanted = _NUMBERS.get(facts.get("type", ""), (str, ""))
    many = isinstance(text.raw, list)
    typed = text.convert(lambda raw: list(map(convert, raw)) if many else convert(raw))
    if typed.known:
        values: Any = typed.raw if many else [typed.raw]
        if key in SIZES and values[0] < 1:
            wanted = "a whole number of 1 or more"
        elif program.kind == "stock" and not set(values) <= set(facts.get("choices", values)):
            wanted = either(facts["choices"])
        else:
            return typed
    if program.kind != "fork":
        message = f"Megatron refuses {text}: it takes {wanted}."
        launch.notice("megatron-flag-value", error(message, f"Give {text.name} {wanted}.", text))
    return text.holding(Unknown(f"{text} is not a valid value"))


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
