"""Finds the arguments of a training program that carry settings, but that no plugin has read."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trainguard.frameworks.flag_table import dest_of
from trainguard.frameworks.flags import looks_like_flag
from trainguard.model.command import Command
from trainguard.model.holes import HOLE
from trainguard.model.launch import Launch
from trainguard.model.settings import Unknown
from trainguard.util.wording import listed

_CONFIG_SUFFIXES = (
    *(".yaml", ".yml", ".toml", ".json", ".json5", ".jsonc", ".jsonnet", ".hjson"),
    *(".gin", ".cfg", ".conf", ".ini", ".args"),
)
# The value of these flags is a config whatever its form, as in Hydra's `--config-name small`.
_CONFIG_FLAG = r"--?(cn|config-name|(\w+\.)?(config|cfg|recipe)s?([_-](file|path))?|flagfile)"
# A file after one of these flags holds data or results.
_DATA_FLAG = r"data|vocab|merge|token|out|log|save|(train|valid\w*|eval|test|dev)_(file|path|json)"
# JSON is more often data than settings, so its flag must say that it is a config.
_JSON_CONFIG_FLAG = r"conf|cfg|recipe|arg|param|setting|opt|deepspeed|^ds"
_MOST_NAMED = 8


def unread_arguments(launch: Launch) -> list[Unknown]:
    """Return the config files, overrides and unknown words that may set anything at all.

    If there are any, the sharding, the batch and the sequence length may differ from what was read.
    `check` and `read_launches` have already added them to `launch.unread`.
    """
    program = launch.program or launch.command
    if program is None:
        return []
    unread, overrides = [], []
    for flag, text in _arguments(program, launch.read_words):
        if key := _override_key(flag, text):
            overrides.append(key)
        elif _is_config(flag, text) and not _was_opened(text, program):
            reason = f"the config {text.lstrip('@')} was not read, because no plugin knows it"
            unread.append(Unknown.within(text) if HOLE.fullmatch(text) else Unknown(reason))
        elif not flag and HOLE.fullmatch(text):
            unread.append(Unknown.within(text))
    if overrides:
        sections = (launch.sections[name] for name in launch.frameworks)
        stored = (each for section in sections for each in getattr(section, "entries", {}).values())
        known = {dest_of(each.name.lstrip("+~")) for each in stored if each.given}
        # Only the keys are named, since a value may be a secret.
        if keys := [key for key in dict.fromkeys(overrides) if dest_of(key) not in known]:
            if len(keys) > _MOST_NAMED:
                keys[_MOST_NAMED:] = [f"{len(keys) - _MOST_NAMED} more"]
            subject = f"overrides of {listed(keys)} were" if keys[1:] else f"override {keys[0]} was"
            unread.append(Unknown(f"the {subject} not read"))
    return list(dict.fromkeys(unread))


def _arguments(program: Command, already_read: set[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag with an empty value, and each value with the flag before it, if any."""
    flag = ""
    for word in program.words[1:]:
        wanted = word.text not in already_read
        if looks_like_flag(word.text):
            flag, equals, value = word.text.partition("=")
            if wanted:
                yield flag, ""
            if wanted and value:
                yield flag, value
            flag = "" if equals else flag
        else:
            if wanted and word.text:
                yield flag, word.text
            flag = ""


def _override_key(flag: str, text: str) -> str | None:
    """Return the key of `model.layers=4`, `+seed=1` or `--model.layers 4`."""
    if not text:
        return flag if "." in flag else None
    found = "=" in text and re.match(r"[+~]{0,2}([A-Za-z_][\w./@-]*)=(?!=)", text)
    if not found:
        return None
    # Flags such as `--optim_args rank=4` take a value of this form.
    is_value = "." not in found[1] and re.search(r"args|conf|env|name|dir|path|tag", flag)
    return None if is_value else found[1]


def _is_config(flag: str, text: str) -> bool:
    if not text or text.startswith("{"):
        return False
    if re.fullmatch(_CONFIG_FLAG, flag):
        return True
    name = text.lower()
    if not flag and (name.startswith("@") or (name.endswith(".py") and "config" in name)):
        return True
    if not name.endswith(_CONFIG_SUFFIXES):
        return False
    if not flag or re.search(_JSON_CONFIG_FLAG, dest_of(flag)):
        return "data" not in flag
    return not name.endswith(".json") and not re.search(_DATA_FLAG, dest_of(flag))


def _was_opened(path: str, program: Command) -> bool:
    return program.files.resolve(path) in (program.files.opened or ())
