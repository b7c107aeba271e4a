"""Derives a launch again with other settings. No file is written."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from trainguard.frameworks.config_files.config_file import ConfigSyntaxError
from trainguard.frameworks.flag_table import dest_of
from trainguard.frameworks.flags import looks_like_flag
from trainguard.model.command import Command, Word
from trainguard.model.edits import Edit
from trainguard.model.files import Document, InputError, load
from trainguard.model.holes import HOLE
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Origin, Setting, Settings, Unknown
from trainguard.reading.commands import PLUGINS, read_command
from trainguard.reading.context import InputContext, Options


class Argument(NamedTuple):
    """A flag with its values, or a word that stands alone, as `words[start:end]` of a command."""

    # "launcher" or "program".
    kind: str
    # The flag's `dest`, or the key of a `key=value` word.
    key: str
    start: int
    end: int


def edit_of(launch: Launch, setting: Setting[Any], value: Any) -> Edit:
    """Return the edit for a setting of the program, be it a flag or a top-level key of a recipe."""
    words = launch.command.words if launch.command else ()
    is_override = any(word.text.startswith(f"{setting.name}=") for word in words)
    if setting.name.startswith("-") or is_override:
        return Edit("program", setting.name, value)
    return Edit("key", setting.name, value, setting.origin)


def reread(launch: Launch, changes: Iterable[Edit]) -> Launch:
    """Return the launch that the plugins would read if the user had made these changes.

    Raises NotKnown if a change has no place, such as a key of a tool's built-in preset.
    """
    if launch.command is None:
        return _reread_alone(launch, changes)
    again = Launch(launch.versions, launch.origin, gpu=launch.gpu, alongside=launch.alongside)
    read_command(launch[PLUGINS], edited_command(launch, changes), again)
    again.placement = again.placement._replace(accompanied=launch.placement.accompanied)
    return again


def _reread_alone(launch: Launch, changes: Iterable[Edit]) -> Launch:
    """Read a recipe or a config that was given without a command."""
    path, document = config_at(launch, launch.origin)
    configs = {path: document}
    for edit in changes:
        if edit.kind != "key":
            raise NotKnown(Unknown(f"a file that is read alone has no place for {edit.name}"))
        changed, document = config_at(launch, edit.at)
        configs[changed] = _with_key(configs.get(changed, document), edit)

    class WithChangedConfigs(InputContext):
        def add_launch(self, launch: Launch) -> None:
            if program := launch.program:
                launch.program = program._replace(files=program.files._replace(written=configs))
            super().add_launch(launch)

    counts = launch.placement.allocated_nodes, launch.placement.gpus_per_node
    nodes, gpus = (each.value if each.known else None for each in counts)
    options = Options(launch[PLUGINS], launch.versions, os.environ, nodes, gpus, launch.gpu)
    context = WithChangedConfigs(options, configs[path])
    options.registry.hook.trainguard_read_input(document=configs[path], context=context)
    for again, _ in context.result().launches:
        return again
    raise NotKnown(Unknown(f"after the change, {launch.origin.file} holds no launch"))


def edited_command(launch: Launch, changes: Iterable[Edit]) -> Command:
    """Return the launch's command with the changes. Its files hold the changed configs."""
    command = launch.command
    assert command is not None
    words, env, written = command.words, dict(command.env.entries), dict(command.files.written)
    for edit in changes:
        if edit.kind == "key":
            path, document = config_at(launch, edit.at)
            changed = written.get(path)
            written[path] = _with_key(changed if isinstance(changed, Document) else document, edit)
        elif edit.kind != "variable":
            words = _with_argument(launch, words, edit)
        elif edit.value is None:
            env.pop(edit.name, None)
        else:
            origin = env[edit.name].origin if edit.name in env else command.origin
            env[edit.name] = Setting(edit.name, edit.text, origin)
    return command._replace(
        words=words,
        env=Settings(env, command.env.origin, command.env.gap),
        files=command.files._replace(written=written, opened=set()),
    )


def config_at(launch: Launch, place: Origin) -> tuple[str, Document]:
    """Return the config that holds a place, and the absolute path at which the job finds it."""
    command = launch.command
    for path, document in command.files.written.items() if command else ():
        if isinstance(document, Document) and document.start.file == place.file:
            first = document.start.line or 0
            if first <= (place.line or 0) <= first + document.text.rstrip("\n").count("\n"):
                return path, document
    scripts = {word.origin.file for word in command.words} if command else set()
    if place.file is None or place.file in scripts:
        raise NotKnown(Unknown("the setting is not in a config file of its own"))
    try:
        return os.path.abspath(place.file), load(os.path.abspath(place.file))
    except InputError as error:
        raise NotKnown(Unknown(str(error))) from None


def _with_key(document: Document, edit: Edit) -> Document:
    from trainguard.frameworks.config_files import editing  # PyYAML is slow to import

    try:
        return document._replace(text=editing.changed(document.text, edit.name, edit.value))
    except (ConfigSyntaxError, InputError) as fault:
        raise NotKnown(Unknown(f"{edit.at.file} cannot be changed: {fault}")) from None


def program_start(launch: Launch, words: Sequence[Word]) -> int:
    """Return the index of the program's first word. A training tool takes all the words itself."""
    program = launch.program
    if launch.tool or program is None or not program.words:
        return 0
    return next((index for index, word in enumerate(words) if word == program.words[0]), 0)


def arguments_of(launch: Launch, words: Sequence[Word]) -> list[Argument]:
    """Group the words of a command. No parser is asked, so a flag takes all the values after it."""
    boundary = program_start(launch, words)
    arguments: list[Argument] = []
    takes_values = False
    for index, word in enumerate(words):
        is_flag = looks_like_flag(word.text)
        if takes_values and not is_flag and index != boundary:
            # After a first value, an unknown word is more likely a list of further flags.
            last = arguments[-1]
            if last.end - last.start == 1 or not HOLE.fullmatch(word.text):
                arguments[-1] = last._replace(end=index + 1)
                continue
        kind = "launcher" if index < boundary else "program"
        arguments.append(Argument(kind, key_of(word.text), index, index + 1))
        takes_values = is_flag and "=" not in word.text
    return arguments


def key_of(word: str) -> str:
    """Return what identifies an argument, whether it is written with dashes or underscores."""
    return f"--{dest_of(word)}" if word.startswith("-") else word.partition("=")[0]


def uses_of(launch: Launch, words: Sequence[Word], edit: Edit) -> list[Argument]:
    wanted = edit.kind, key_of(edit.name)
    return [each for each in arguments_of(launch, words) if (each.kind, each.key) == wanted]


def new_words(edit: Edit) -> list[str]:
    """Return the words that give a flag or an override its value."""
    if not edit.name.startswith("-"):
        return [f"{edit.name}={edit.text}"]
    return [edit.name] if edit.value is True else [edit.name, edit.text]


def _with_argument(launch: Launch, words: Sequence[Word], edit: Edit) -> tuple[Word, ...]:
    result, uses = list(words), uses_of(launch, words, edit)
    if edit.value is None:
        for use in reversed(uses):
            del result[use.start : use.end]
    elif not uses:
        position = program_start(launch, words) if edit.kind == "launcher" else len(words)
        if position == 0:
            raise NotKnown(Unknown(f"the command has no launcher that could take {edit.name}"))
        if words[position - 1].text == "-m":
            position -= 1
        origin = words[position - 1].origin
        result[position:position] = [Word(text, origin) for text in new_words(edit)]
    else:
        _, _, start, end = uses[-1]
        first = words[start]
        if "=" in first.text:
            result[start] = Word(f"{first.flag_name}={edit.text}", first.origin)
        elif end > start + 1:
            result[start + 1] = Word(edit.text, words[start + 1].origin)
        elif edit.value is not True:
            result.insert(end, Word(edit.text, first.origin))
    return tuple(result)
