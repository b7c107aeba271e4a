"""From a file or a command line to the launches in it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from trainguard.engine.registry import Registry
from trainguard.launchers import plain_python
from trainguard.model.command import UNKNOWN_GPU_COUNT, UNKNOWN_NODE_COUNT, Command, Placement
from trainguard.model.files import Document, load
from trainguard.model.gpu import Gpu
from trainguard.model.launch import Launch
from trainguard.model.settings import NOWHERE, Origin, Setting, Unknown
from trainguard.model.topology import Topology
from trainguard.model.versions import Versions
from trainguard.reading.commands import complete, read_command

if TYPE_CHECKING:
    from trainguard.shell.script import Cluster, ScriptReading

_SHELL_HEAD = r"\ufeff?(#!.*\b(ba|z|da|k|a)?sh\b|#SBATCH)"
_FIRST_STATEMENT = r"(?m)^[ \t\ufeff]*([^#\s\ufeff].*\s*.?)"
_DATA = r"""[{\[]\s*(["'{}\]]|//|/\*|\w+:)|//|/\*|---|["']?[\w.-]+["']?:(\s|$)"""
_PYTHON = r'''"""|import \w|from [\w.]+ import '''
_REMOTE_SHELLS = ("pssh", "parallel-ssh", "blaunch", "pbsdsh")


class Reading(NamedTuple):
    """One input: a script, a config, or the command line."""

    # What concerns the input as a whole, such as a slip in a script. It is no launch itself.
    whole: Launch
    # Each launch, with the places where its words were written and where it is run.
    launches: list[tuple[Launch, set[Origin]]]
    # Why there is no launch, if there is none.
    lack: str = "no launch found"
    # What the script read from other files. It may hold secrets, so it must not be printed.
    file_texts: tuple[str, ...] = ()


class Reader(NamedTuple):
    registry: Registry
    versions: Versions
    env: Mapping[str, str]
    nodes: int | None
    gpus_per_node: int | None
    gpu: Setting[Gpu]

    def read_file(self, path: str, args: Sequence[str]) -> Reading:
        document = load(path)
        whole = self._blank(Origin(document.start.file))
        if not re.match(_SHELL_HEAD, document.text):
            config = self._lone_config(document)
            if self.registry.hook.trainguard_read_config(document=document, launch=config):
                complete(self.registry, config)
                return Reading(whole, [(config, set())])
            if kind := _other_kind(document.text):
                return Reading(whole, [], f"no launch found: {kind}")

        from trainguard.shell.script import read_script

        reading = self._launches(read_script(document, args, self.env, self._cluster()), whole)
        if not reading.launches and (cause := _hidden_by(document.text)):
            return reading._replace(lack=f"no launch found: {cause}")
        return reading

    def read_command(self, words: Sequence[str]) -> Reading:
        from trainguard.shell.script import read_command_line

        if len(words) == 1 and " " in words[0]:
            words = ["bash", "-c", words[0]]  # the whole command, in one pair of quotes
        script = read_command_line(words, self.env, self._cluster())
        return self._launches(script, self._blank(NOWHERE))

    def _cluster(self) -> Cluster:
        from trainguard.shell.script import Cluster

        return Cluster(self.nodes, self.gpus_per_node)

    def _blank(self, origin: Origin) -> Launch:
        return Launch(self.versions, origin, gpu=self.gpu)

    def _lone_config(self, document: Document) -> Launch:
        launch = self._blank(document.start)
        nodes = Setting("--nodes", self.nodes) if self.nodes else UNKNOWN_NODE_COUNT
        gpus = UNKNOWN_GPU_COUNT
        if self.gpus_per_node is not None:
            gpus = Setting("--gpus-per-node", self.gpus_per_node)
        launch.placement = Placement(allocated_nodes=nodes, gpus_per_node=gpus)
        launch.topology = Topology(gpus_per_node=gpus)
        return launch

    def _launches(self, script: ScriptReading, whole: Launch) -> Reading:
        whole.reader_findings, whole.unread = dict(script.findings), list(script.unread)
        read = [(self._launch(command), command) for command in script.commands]
        kept = [
            (launch, command)
            for launch, command in read
            if launch and plain_python.is_launch(launch)
        ]
        if not kept:
            kept = [
                (launch, command)
                for launch, command in read
                if launch and launch.program and plain_python.looks_like_training(launch.program)
            ]
            for launch, _ in kept:
                launch.unread.append(Unknown("no plugin knows the program's arguments"))
        spreading = list(filter(_reaches_other_nodes, script.commands))
        by_words = {id(command.words): launch for launch, command in kept}
        for launch, command in kept:
            running = (by_words.get(id(words)) for words in command.alongside)
            launch.alongside = list(filter(None, running))
            if any(each is not command for each in spreading):
                launch.placement = launch.placement._replace(accompanied=True)
        launches = [(launch, _places(command)) for launch, command in kept]
        return Reading(whole, launches, file_texts=script.file_texts)

    def _launch(self, command: Command) -> Launch | None:
        if tree := command.files.tree:
            tree = tree._replace(words=tuple(word.text for word in command.words))
            command = command._replace(files=command.files._replace(tree=tree))
        launch = self._blank(command.origin)
        if (model := command.placement.gpu_model) and not launch.gpu.known:
            from trainguard.hardware.catalogue import match

            if found := match(str(model.raw)):
                launch.gpu = model.holding(found[1])
        return launch if read_command(self.registry, command, launch) else None


def _places(command: Command) -> set[Origin]:
    return {*command.callers, *(word.origin for word in command.words)}


def _reaches_other_nodes(command: Command) -> bool:
    name = command.words[0].text.rpartition("/")[2] if command.words else ""
    if name in _REMOTE_SHELLS:
        return True
    # `srun hostname` and `srun mkdir` are over before the launch starts.
    brief = ("hostname", "mkdir", "echo", "nvidia-smi", "cp", "rm", "ls", "date", "printenv")
    return bool(command.placement.spawner) and name not in brief


def _other_kind(text: str) -> str | None:
    """What a file is that no plugin claims, if it is plainly no shell script."""
    statement = re.search(_FIRST_STATEMENT, text)
    first = statement[1] if statement else ""
    if re.match(r"#!.*\bpython", text) or re.match(_PYTHON, first):
        return "this is a Python program; check the script or the command that launches it"
    if not text.strip():
        return "the file is empty"
    if first.startswith("```"):
        return "the file starts with a Markdown fence"
    if re.match(_DATA, first):
        return "this is JSON or YAML, but not a config that a plugin knows"
    return None


def _hidden_by(text: str) -> str | None:
    """A slip in saving or typing that keeps bash from seeing the rest of a script."""
    if "\r" in text and "\n" not in text:
        return "its lines end in a bare carriage return, so to bash they are one line"
    if glued := re.search("(torchrun|deepspeed|accelerate|python3?)[\xa0\u3000]", text):
        return f"the space after {glued[1]} is not a plain one, so to bash it is part of the word"
    lines = text.split("\n")
    stripped = {line.strip(): number for number, line in enumerate(lines, 1)}
    for word in sorted(set(re.findall(r"""(?<!<)<<\s*["']?(\w+)""", text)).difference(lines)):
        if number := stripped.get(word):
            return f"blanks around {word} on line {number} keep it from ending its heredoc"
    return None
