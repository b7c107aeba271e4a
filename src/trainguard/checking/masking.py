"""Decides which values a report may show.

A value is shown only if it belongs to a setting that trainguard knows, or if a finding is about it.
The masks by name and by form, from `util.redaction`, apply on top of that.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trainguard.frameworks.tables import Table
from trainguard.launchers.torchrun_flags import TORCHRUN_FLAGS
from trainguard.model.command import Command
from trainguard.model.files import Files
from trainguard.model.holes import has_hole, shown
from trainguard.model.launch import Launch
from trainguard.model.settings import Setting, Settings
from trainguard.util.redaction import MASK, Secrets

_NUMBER = r"[-+]?\d{0,15}\.?\d{1,15}([eE][-+]?\d{1,3})?"
# A shorter value may also be a part of an ordinary word.
_SHORTEST_MISPLACED = 8
_SCRIPT_SUFFIXES = (".py", ".pyc", ".pyz", ".sh")
_TAKES_ANY_PROGRAM = r"-[a-zA-Z]?m|--module|--no[_-]python"


class KnownSettings:
    """The names and the values of the launches' settings that trainguard knows.

    A reader may also store keys that it does not know, in order to report them. So a setting counts
    only if it describes the ranks or the nodes, or if the table of some framework lists it.
    """

    def __init__(self, launches: Iterable[Launch]) -> None:
        self._launches = launches

    @functools.cached_property
    def names(self) -> set[str]:
        return {plain_name(each.name) for each in self._settings}

    @functools.cached_property
    def values(self) -> set[str]:
        values: set[str] = set()
        for raw in (each.raw for each in self._settings):
            items = raw if isinstance(raw, list) else [raw]
            values.update(shown(item) for item in items if isinstance(item, str))
        for launch in self._launches:
            values.update(f"{launch.launcher} {launch.tool} {program_of(launch)}".split())
            if command := launch.command:
                words = (word.text.rpartition("=")[2] for word in command.words)
                values.update(filter(functools.partial(_names_a_config, command.files), words))
        return values

    @functools.cached_property
    def _settings(self) -> list[Setting[Any]]:
        listed = "\n".join(key for keys in (TORCHRUN_FLAGS, *Table.loaded.values()) for key in keys)
        # Searching one text is quicker than converting thousands of keys.
        listed = f"\n{listed}\n".lower().replace("--", "\n").replace("-", "_").replace(".", "\n")
        is_listed = functools.cache(lambda name: f"\n{plain_name(name)}\n" in listed)
        settings = []
        for launch in self._launches:
            settings += _settings_in((launch.topology, launch.placement))
            stored = _settings_in(tuple(launch.sections.values()))
            settings += (each for each in stored if is_listed(each.name))
        return settings


def _settings_in(holders: tuple[object, ...]) -> Iterator[Setting[Any]]:
    for holder in holders:
        if isinstance(holder, Setting):
            yield holder
        elif isinstance(holder, Settings):
            yield from holder.entries.values()
        elif isinstance(holder, tuple) and not isinstance(holder, Command):
            yield from _settings_in(holder)


def _names_a_config(files: Files, word: str) -> bool:
    return (
        "." in word
        and files.resolve(word) in (files.opened or ())
        and os.path.isfile(files.locate(word))
    )


def plain_name(name: str) -> str:
    """Return one spelling for `--max-steps`, `max_steps`, `MAX_STEPS` and `trainer.max_steps`."""
    return name.rpartition(" ")[2].rpartition(".")[2].lstrip("-").replace("-", "_").lower()


def program_of(launch: Launch) -> str | None:
    """Return the training program's name.

    After a mistyped flag, the word in the program's place may be any value, so it is shown only if
    it looks like a program.
    """
    if not launch.program or not launch.program.words:
        return None
    name = launch.program.words[0].text
    if name.endswith(_SCRIPT_SUFFIXES) or has_hole(name) or not launch.command:
        return shown(name)
    words = [word.text for word in launch.command.words]
    before = words[: words.index(name)] if name in words else words
    is_program = re.fullmatch(r"[a-z_./-]+", name) or (
        re.fullmatch(r"[\w./-]+", name)
        and any(re.fullmatch(_TAKES_ANY_PROGRAM, word) for word in before)
    )
    return name if is_program or launch.program.files.text_at_hand(name) else MASK


def secrets_of(
    launches: Iterable[Launch],
    *,
    texts: Iterable[str] = (),
    env: Mapping[str, str] | None = None,
    file_texts: Iterable[str] = (),
) -> Secrets:
    """Return the secrets in these launches' variables, arguments and files.

    texts, env: further scripts and variables, which are searched for values with a secret name.
    file_texts: further files that a script has read. All that may be a secret in them is masked.
    """
    launches = list(launches)
    commands = [launch.command for launch in launches if launch.command]
    secrets = Secrets({*texts, *(" ".join(w.text for w in each.words) for each in commands)}, env)
    # A sourced file may appear in no finding, and still give a value to one.
    for variable in {setting for each in commands for setting in each.env.entries.values()}:
        if isinstance(variable.raw, str):
            secrets.learn(variable.name, variable.raw)

    known = KnownSettings(launches)
    for launch in launches:
        for value in _misplaced_values(launch, known):
            secrets.add(value)
    arguments = {word.text for each in commands for word in each.words}
    for text in {*file_texts, *(text for each in commands for text in each.file_texts)}:
        secrets.learn_from(text)
        for value in _values_in_file(text, arguments):
            if value not in known.values:
                secrets.add(value)
    return secrets


def _misplaced_values(launch: Launch, known: KnownSettings) -> Iterator[str]:
    """Yield the values that a message may quote only because they stand in the wrong place."""
    for index, word in enumerate(launch.program.words if launch.program else ()):
        name, equals, value = word.text.partition("=")
        if equals and not name.startswith("-") and len(value) >= _SHORTEST_MISPLACED:
            if plain_name(name) not in known.names and word.text not in known.values:
                yield value
        elif index and _looks_random(value or name) and (value or name) not in known.values:
            yield value or name
        elif index == 0 and len(name) >= _SHORTEST_MISPLACED and program_of(launch) == MASK:
            yield word.text


def _looks_random(text: str) -> bool:
    """Return whether a text is a long run of letters and digits, unlike a name or a path."""
    return len(text) >= 12 and text.isalnum() and not (text.isalpha() or text.isdigit())


def _values_in_file(text: str, arguments: set[str]) -> Iterator[str]:
    """Yield the parts of a file that may be secrets, if the script copies them into a command."""
    lines = text.strip().splitlines()
    for line in (each.strip() for each in lines):
        words = re.findall(r"""[^\s"',;=]+=*(?![^\s"',;])|[^\s"',;=]+=?""", line)
        is_whole_value = len(words) == 1 or line in arguments
        if is_whole_value and not line.endswith(":") and not re.fullmatch(_NUMBER, line):
            yield line
        for word in words:
            is_name = word.startswith(("--", "$", "#")) or word.endswith(":")
            # Masking an ordinary word, as from a comment, would garble the messages.
            is_ordinary = re.fullmatch(r"[A-Za-z][a-z_-]*[.:=]?|[A-Z_]+=?", word)
            if is_name or re.fullmatch(_NUMBER, word):
                continue
            if word in arguments or not is_ordinary:
                yield word
