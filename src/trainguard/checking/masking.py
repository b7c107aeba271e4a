"""Decides which values a report may show.

A value is shown only if it belongs to a setting that trainguard knows, or if a finding is about it.
The masks by name and by form, from `util.redaction`, apply on top of that.
"""

from __future__ import annotations

import functools
import itertools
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
_SHORTEST_TOKEN = 12
_SCRIPT_SUFFIXES = (".py", ".pyc", ".pyz", ".sh")
_FILE_SUFFIXES = (*_SCRIPT_SUFFIXES, ".yaml", ".yml", ".json", ".toml")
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
                values.update(self._values_as_written(command))
        return values

    def _values_as_written(self, command: Command) -> Iterator[str]:
        """A reader does not store the text of a value that it has converted or refused."""
        flag = ""
        for word in command.words:
            name, equals, value = word.text.partition("=")
            name, value = (name, value) if equals else (flag, word.text)
            if plain_name(name) in self.names or _names_a_config(command.files, value):
                yield value
            flag = word.text if word.text.startswith("-") and not equals else ""

    @functools.cached_property
    def _settings(self) -> list[Setting[Any]]:
        listed = "\n".join(itertools.chain(TORCHRUN_FLAGS, *Table.loaded.values()))
        # Searching one text is quicker than converting thousands of keys.
        listed = f"\n{listed}\n".lower().replace("--", "\n").replace("-", "_").replace(".", "\n")
        is_listed = functools.cache(lambda name: f"\n{plain_name(name)}\n" in listed)
        settings: list[Setting[Any]] = []
        for launch in self._launches:
            settings += _settings_in((launch.topology, launch.placement))
            stored = _settings_in(tuple(launch.sections.values()))
            settings += (each for each in stored if each.given and is_listed(each.name))
        return settings


def _settings_in(holders: tuple[object, ...]) -> Iterator[Setting[Any]]:
    for holder in holders:
        if isinstance(holder, Setting):
            yield holder
        elif isinstance(holder, Settings):
            yield from [each for each in holder.entries.values() if each.given]
        elif isinstance(holder, tuple) and not isinstance(holder, Command):
            yield from _settings_in(holder)


def _names_a_config(files: Files, word: str) -> bool:
    return (
        "." in word
        and files.resolve(word) in (files.opened or ())
        and os.path.isfile(files.locate(word))
    )


@functools.cache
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
    if any(re.fullmatch(_TAKES_ANY_PROGRAM, word) for word in before):
        is_program = re.fullmatch(r"[\w./-]+|.{0,3}", name) is not None
    elif len(name) > 3:
        is_from_file = any(name in text for text in launch.command.file_texts)
        script_follows = any(word.endswith(".py") for word in words[len(before) :])
        is_word = re.fullmatch(r"[a-z_./-]+", name) is not None
        is_value = script_follows and "".join(before[-1:]).startswith("-")
        is_program = is_word and not is_from_file and not is_value
    else:
        is_program = True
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
    arguments |= {each.partition("=")[2] for each in arguments}
    for text in {*file_texts, *(text for each in commands for text in each.file_texts)}:
        secrets.learn_from(text)
        for value in _values_in_file(text, arguments):
            # A token is still a token if a mistake has made it the value of a known setting.
            if (value.isalnum() and _looks_random(value)) or value not in known.values:
                secrets.add(value)
    return secrets


def _misplaced_values(launch: Launch, known: KnownSettings) -> Iterator[str]:
    """Yield the values that a message may quote only because they stand in the wrong place."""
    program = launch.program.words[:1] if launch.program else ()
    for word in (*program, *(launch.command.words if launch.command else ())):
        value = word.text.partition("=")[2] or word.text
        is_suspect = _looks_random(value) or (word in program and program_of(launch) == MASK)
        if is_suspect and len(value) >= _SHORTEST_MISPLACED and value not in known.values:
            yield value


def _looks_random(text: str) -> bool:
    """Return whether a text mixes letters and digits, and is not a flag, a name or a path."""
    if (
        len(text) < _SHORTEST_TOKEN
        or text.startswith(("--", "$", "/", "./"))
        or has_hole(text)
        or text.endswith(_FILE_SUFFIXES)
    ):
        return False
    # Names such as llama3_8b, bfloat16 and Qwen2DecoderLayer have short runs, or only one number.
    runs = re.findall(rf"[^\W_]{{{_SHORTEST_TOKEN},}}", text)
    return any(re.search(r"\d\D+\d", run) for run in runs)


def _values_in_file(text: str, arguments: set[str]) -> Iterator[str]:
    """Yield the parts of a file that may be secrets, if the script copies them into a command."""
    if len(text.split()) == 1 and not _is_plain(text.strip()):
        yield text.strip()
    lines = [line.strip() for line in text.splitlines()]
    values = (word.partition("=")[2] for word in text.split())
    for each in {*lines, *values, *re.findall(r"""[^\s"',;=]+""", text)}:
        # Masking every word, as from a comment, would garble the messages.
        if each in arguments:
            if not (each.startswith("--") or each.endswith(_FILE_SUFFIXES) or _is_plain(each)):
                yield each
        elif " " not in each and "=" not in each and _looks_random(each):
            yield each


def _is_plain(text: str) -> bool:
    return text.lower() in ("true", "false", "none") or re.fullmatch(_NUMBER, text) is not None
