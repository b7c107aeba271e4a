"""Turns edits into a diff of the user's own files. No file is written."""

from __future__ import annotations

import collections
import contextlib
import difflib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from trainguard.checking.excerpts import masked_line
from trainguard.checking.inputs import inputs_named
from trainguard.checking.masking import KnownSettings, plain_name
from trainguard.frameworks.config_files import editing
from trainguard.frameworks.config_files.config_file import ConfigFile, ConfigSyntaxError
from trainguard.model.command import Command
from trainguard.model.edits import Edit
from trainguard.model.files import Document, InputError, load
from trainguard.model.holes import HOLE
from trainguard.model.launch import Launch
from trainguard.model.settings import NOWHERE, NotKnown
from trainguard.planning.script_edits import proposals
from trainguard.reading.edits import arguments_of, config_at, edited_command
from trainguard.reading.pipeline import Reader
from trainguard.util.redaction import Secrets

Facts = dict[tuple[Any, ...], Any]

# Characters that a terminal would act on, and bytes that are not UTF-8.
_UNPRINTABLE = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\udc80-\udcff]|\r(?!\n)"
# A script is read once for each proposal, so a long and repetitive one needs a limit.
_MOST_PROPOSALS = 40


class Script(NamedTuple):
    """The file that a launch was read from."""

    document: Document
    # Returns the launches of another version of the file. It may raise InputError.
    read: Callable[[Document], list[Launch]]
    # Which of them is meant.
    position: int = 0


class Patch(NamedTuple):
    # A unified diff for `patch -p0`. It is empty if no edit could be written.
    diff: str
    # The folder that the diff's paths start from.
    folder: str
    # The edits that the diff lacks, because they cannot be made or shown safely.
    by_hand: list[Edit]
    # Without lines of context, `git apply` needs --unidiff-zero.
    has_context: bool
    # The diff without the values that trainguard does not know, since those may be secret.
    masked_diff: str = ""


def script_of(
    launch: Launch, reader: Reader, files: Sequence[str], args: Sequence[str]
) -> Script | None:
    """Return the file that holds the launch's command. A pipe is no such file."""

    def read(document: Document) -> list[Launch]:
        return [each for each, _ in reader.read_document(document, args).launches]

    for source in inputs_named(files) if launch.command else ():
        with contextlib.suppress(InputError):
            document = load(source.path)
            for position, each in enumerate(read(document)):
                if each.command and launch.command and each.command.words == launch.command.words:
                    return Script(document, read, position)
    return None


def patch_for(
    launch: Launch, edits: Sequence[Edit], script: Script | None, secrets: Secrets, model: str = ""
) -> Patch:
    """`model` is the name that the output shows anyway, so it is not masked."""
    texts, made = edited_files(launch, edits, script)
    paths = {file: os.path.realpath(file) for file in texts}
    folder = os.getcwd()
    if any(os.path.commonpath([folder, path]) != folder for path in paths.values()):
        folder = os.path.commonpath([os.path.dirname(path) for path in paths.values()])
    diff, masked_diff, has_context, shown = "", "", True, []
    known, values = KnownSettings([launch]), " ".join([model, *(edit.text for edit in edits)])
    known.names.update(plain_name(edit.name) for edit in edits)
    for file, text in texts.items():
        name, old = f"./{os.path.relpath(paths[file], folder)}", load(file).text
        secrets.learn_from(old)
        for context in (1, 0):
            lines = list(_diff_lines(name, old, text, context))
            masked = lines[:2] + [_masked(line, known, values) for line in lines[2:]]
            hides_context = any(line[0] == " " for line in set(lines) - set(masked))
            if not hides_context and all(_may_be_printed(line, secrets) for line in lines):
                diff, masked_diff = diff + "".join(lines), masked_diff + "".join(masked)
                has_context &= context > 0
                shown += made[file]
                break
    by_hand = [edit for edit in edits if edit not in shown]
    return Patch(diff, folder, by_hand, has_context, masked_diff)


def edited_files(
    launch: Launch, edits: Sequence[Edit], script: Script | None
) -> tuple[dict[str, str], dict[str, list[Edit]]]:
    """Return the new text of each file, and the edits that it carries out."""
    texts: dict[str, str] = {}
    made: dict[str, list[Edit]] = collections.defaultdict(list)
    in_script = []
    for edit in edits:
        path, config = config_at(launch, edit.at) if edit.kind == "key" else ("", None)
        if config is None or (launch.command and path in launch.command.files.written):
            in_script.append(edit)
        elif text := editing.edited(texts.get(path, config.text), edit.name, edit.value):
            texts[path] = text
            made[path].append(edit)
    if in_script and script and (file := script.document.start.file):
        editor = _ScriptEditor(script, in_script)
        if done := [edit for edit in in_script if editor.carry_out(edit)]:
            texts[file], made[file] = editor.document.text, done
    return texts, made


class _ScriptEditor:
    """Keeps a change to the script only if the launches then differ as asked, and in no other way.

    So a variable that also sets the number of processes, or that another launch uses, stays as it
    is, and the flag gets its value directly.
    """

    def __init__(self, script: Script, edits: Sequence[Edit]) -> None:
        self._script = script
        self.document = script.document
        self._launches = script.read(self.document)
        self._facts = _facts_of(self._launches)
        self._original = self._launches[script.position]
        self._initial = self._facts
        self._flags = [edit.name for edit in edits if edit.name.startswith("-")]
        self._goal = self._facts_after(edits)

    def _facts_after(self, edits: Sequence[Edit]) -> Facts:
        position = self._script.position
        facts = {key: value for key, value in self._initial.items() if key[0] != position}
        command = edited_command(self._original, edits)
        return facts | dict(_launch_facts(position, self._original, command))

    def carry_out(self, edit: Edit) -> bool:
        wanted = _differences(self._initial, self._facts_after([edit]))
        while pending := wanted & _differences(self._facts, self._goal):
            if not self._advance(edit, pending):
                return False
        return True

    def _advance(self, edit: Edit, pending: set[tuple[Any, ...]]) -> bool:
        launch = self._launches[self._script.position]
        if edit.kind == "key" and launch.command:  # earlier changes may have moved its lines
            config = launch.command.files.written[config_at(self._original, edit.at)[0]]
            edit = edit._replace(at=config.start) if isinstance(config, Document) else edit
        candidates = proposals(self.document, launch, edit)
        for _, proposal in zip(range(_MOST_PROPOSALS), candidates, strict=False):
            document = self.document._replace(text=proposal.text)
            try:
                launches = self._script.read(document)
            except InputError:
                continue
            facts = _facts_of(launches)
            changed = _differences(self._facts, facts)
            wrong = changed & _differences(facts, self._goal)
            own = {("variable", name) for name in proposal.variables}
            # A script may export the variable in which it puts its command together.
            own |= {
                key[1:]
                for key in wrong
                if key[1] == "variable"
                and any(flag in f"{self._facts.get(key)} {facts.get(key)}" for flag in self._flags)
            }
            if (changed - wrong) & pending and all(key[1:] in own for key in wrong):
                self.document, self._launches, self._facts = document, launches, facts
                return True
        return False


def _differences(first: Facts, second: Facts) -> set[tuple[Any, ...]]:
    return {key for key in first.keys() | second.keys() if first.get(key) != second.get(key)}


def _facts_of(launches: Sequence[Launch]) -> Facts:
    return {
        key: value
        for position, launch in enumerate(launches)
        if launch.command
        for key, value in _launch_facts(position, launch, launch.command)
    }


def _launch_facts(
    position: int, launch: Launch, command: Command
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield all that a script hands to a launch, in a form that ignores the order of the flags."""
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    for kind, key, start, end in arguments_of(launch, command.words):
        name, values = (kind, _known_part(key)), command.words[start:end]
        seen[name] += 1
        yield (position, *name, seen[name]), [_known_part(word.text) for word in values]
    for variable, setting in command.env.entries.items():
        yield (position, "variable", variable), _known_part(setting.raw)
    placement = command.placement
    for count in (placement.nodes, placement.tasks_per_node, placement.gpus_per_node):
        yield (position, "placement", count.name), _known_part(count.raw)
    for path, document in command.files.written.items():
        if isinstance(document, Document):
            for key, value in _contents(document.text):
                yield (position, "key", _known_part(path), key), _known_part(value)


def _contents(text: str) -> list[tuple[str, Any]]:
    try:
        settings = ConfigFile(editing.data_of(text), NOWHERE, {}).settings()
    except (ConfigSyntaxError, InputError, NotKnown):
        return [("", text)]
    entries = settings.entries.items()
    return [(key, each.raw) for key, each in entries if not isinstance(each.raw, dict)]


def _known_part(value: object) -> str:
    """The label of an unknown value may name its line, which moves when a line is added."""
    return HOLE.sub("?", str(value))


def _diff_lines(name: str, old: str, new: str, context: int) -> Iterator[str]:
    before, after = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old, new))
    name += "\t" if " " in name else ""  # a tab tells patch where the name ends
    for line in difflib.unified_diff(before, after, name, name, n=context):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _masked(line: str, known: KnownSettings, new_values: str) -> str:
    text, end, rest = line[1:].partition("\n")
    return line if line[0] == "@" else line[0] + masked_line(text, known, new_values) + end + rest


def _may_be_printed(line: str, secrets: Secrets) -> bool:
    return secrets.hide_in_source(line[1:]) == line[1:] and not re.search(_UNPRINTABLE, line)
