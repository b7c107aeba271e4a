"""Turns a launch that was read from a script into a job that can be rehearsed."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from trainguard.hookspecs import WorkerStart
from trainguard.launchers.python_command import invocation
from trainguard.model.command import Command, Word
from trainguard.model.files import Document
from trainguard.model.holes import HOLE, description, has_hole, shown
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Unknown
from trainguard.reading.commands import PLUGINS
from trainguard.rehearsal.job import GpuModel, Job
from trainguard.rehearsal.result import Fault

# Values that differ from run to run, and on which no healthy program depends. Each pattern matches
# the name of a variable or the description of a hole, in lower case.
_SUBSTITUTES = (
    (r"slurm_array_task_id|slurm_nodeid|\w*(node|machine)_rank", "0"),
    (r"slurm_(cpus_on_node|job_cpus_per_node|cpus_per_task)|the output of nproc", "8"),
    (r".*(host_?name|node_?list|master_(addr|ip))|the (name|address) of .*node.*", "localhost"),
    (r"\w*job_?id|(\w*_)?port|a random value|the output of date|.* of (epoch)?seconds", "29500"),
    (r"slurm_(job_name|job_partition|cluster_name)|the output of (git|whoami|id)", "rehearsal"),
    (r"the output of mktemp|(slurm_)?tmp(dir)?", "/tmp/rehearsal"),
)
# Flags and variables that only name a run, say where its results go, or hold a credential.
_NAMING = re.compile(
    r"(?i)(^|[-_.])(out(put)?|log(ging|s)?|save|tensorboard|tb|work)([-_]?(dir|path|file|root))?$"
    r"|(run|exp(eriment)?|job|project)[-_]?(name|id)$|(^|[-_])(token|key|secret|password)$"
    r"|wandb|mlflow|comet|nccl|master_|hub_model_id"
)
# Variables that the rehearsal sets for each rank, or that mean nothing to it.
_IGNORED_VARIABLES = re.compile(r"SLURMD?_.*|OMPI_.*|PMIX?_.*|PET_.*|.*RANK|.*_VISIBLE_DEVICES")
_MISSING_FILE = ("OSError", "HFValidationError")
_LAUNCHER_KINDS = {"srun": "slurm", "mpirun": "mpi", "python": "none", "deepspeed": "deepspeed"}


class Doubt(NamedTuple):
    """A way in which the rehearsal differs from the job, so that a failure may not be real."""

    reason: str
    # The exceptions that it can cause.
    exceptions: tuple[str, ...] = ("BaseException",)
    # A text that the exception's message must hold.
    clue: str = ""

    def explains(self, fault: Fault) -> bool:
        return self.clue in fault.message and any(n in fault.exception for n in self.exceptions)


@dataclasses.dataclass
class Preparation:
    job: Job
    # The whole environment of the workers. It may hold secrets, so it is not part of `job`.
    environment: dict[str, str]
    # The folders that the script makes.
    folders: tuple[str, ...]
    # A folder that only the job has, such as one in its image, with the folder that stands for it.
    links: dict[str, str]
    doubts: list[Doubt] = dataclasses.field(compare=False)
    # What the rehearsal goes without, for the report.
    left_out: list[Unknown] = dataclasses.field(compare=False)


def prepare(launch: Launch, own_environment: Mapping[str, str]) -> Preparation:
    """Raises NotKnown if something that decides the run is not known."""
    if launch.program is None or not launch.program.words:
        what = launch.tool or launch.launcher
        raise NotKnown(Unknown(f"the program that {what} starts is not known"))
    return _Builder(launch, launch.program).build(own_environment)


class _Builder:
    def __init__(self, launch: Launch, program: Command) -> None:
        self._launch = launch
        self._program = program
        self._doubts: list[Doubt] = []
        self._left_out: list[Unknown] = []
        # A hole gets one value everywhere, so that paths which are built from it still agree.
        self._values: dict[str, str] = {}
        self._links: dict[str, str] = {}
        self._target_text = program.words[0].text
        self._directory = self._working_directory()

    def build(self, own_environment: Mapping[str, str]) -> Preparation:
        launch, files = self._launch, self._program.files
        nodes, ranks_per_node = _ranks(launch)
        start = self._worker_start()
        words, local_rank_flag = list(self._program.words), start.local_rank_flag
        if words[1:] and words[1].varies and re.fullmatch(r"--local[-_]rank=0", words[1].text):
            local_rank_flag = words.pop(1).flag_name
        # `torchrun --no-python python train.py` names the interpreter itself.
        found = invocation(tuple(words))
        if found is None:
            raise NotKnown(Unknown("the command runs no Python file or module"))
        arguments = self._arguments(found.arguments)
        environment = self._environment(start, own_environment)
        program, is_module = self._target(found.target.text, environment)
        generated = self._generated_files([program, *arguments, *environment.values()])
        if files.doubt:
            reason = f"the job may have files that are not here, because {files.doubt.reason}"
            self._doubts.append(Doubt(reason, (*_MISSING_FILE, "ImportError")))
        if gap := launch.env.gap:
            self._doubts.append(Doubt(gap.reason, ("KeyError", "ImportError")))
        for unknown, value in self._values.items():
            reason = f"{value} stood for {shown(unknown)}, which only the job knows"
            self._doubts.append(Doubt(reason, (*_MISSING_FILE, "LookupError"), clue=value))
        visible = launch.topology.visible_gpus
        job = Job(
            interpreter=self._interpreter(),
            program=program,
            directory=self._directory,
            is_module=is_module,
            arguments=tuple(arguments),
            generated_files=generated,
            nodes=nodes,
            ranks_per_node=ranks_per_node,
            launcher=_launcher_kind(launch),
            local_rank_flag=local_rank_flag,
            visible_gpus=visible.value if visible.known else None,
            gpu=_gpu(launch),
            host_memory_bytes=launch.placement.memory_per_node,
        )
        folders = (self._filled(path) for path in sorted(files.folders))
        made = tuple(self._absolute(path) for path in folders if not has_hole(path))
        return Preparation(job, environment, made, self._links, self._doubts, self._left_out)

    def _interpreter(self) -> str:
        installation = self._launch.versions.installation
        if installation.hidden:
            reason = f"{installation.hidden}, so the program was run with {sys.executable}"
            self._left_out.append(Unknown(reason))
            # These are what other releases of the libraries would cause.
            self._doubts.append(Doubt(reason, ("ImportError",)))
            self._doubts.append(Doubt(reason, ("TypeError",), "unexpected keyword"))
            self._doubts.append(Doubt(reason, ("AttributeError",), "module '"))
            self._doubts.append(Doubt(reason, ("ValueError", "SystemExit"), "arguments"))
        return installation.interpreter or sys.executable

    def _worker_start(self) -> WorkerStart:
        launch = self._launch
        before = len(launch.unread)
        answers = launch[PLUGINS].hook.trainguard_worker_start(launch=launch)
        # This is where the registry puts the failure of a hook.
        if failures := launch.unread[before:]:
            raise NotKnown(failures[0])
        return WorkerStart(
            {name: value for each in answers for name, value in each.environment.items()},
            next((each.local_rank_flag for each in answers if each.local_rank_flag), None),
        )

    def _working_directory(self) -> str:
        """Find where the job starts, also if the user runs trainguard from somewhere else."""
        files, target = self._program.files, self._target_text
        directory = self._filled(files.cwd)
        if has_hole(directory):
            directory = self._home()
            reason = f"the job starts in {shown(files.cwd)}, but the rehearsal in {directory}"
            self._doubts.append(Doubt(reason, (*_MISSING_FILE, "ImportError")))
        elif not os.path.isabs(target) and (found := files.locate(target)) != files.resolve(target):
            back = os.path.relpath(directory, files.resolve(target))
            directory = os.path.normpath(os.path.join(found, back))
        return directory

    def _home(self) -> str:
        script = self._launch.origin.file
        return os.path.dirname(os.path.abspath(script)) if script else os.getcwd()

    def _local_copy(self, path: str) -> str | None:
        """Find the program here, if the job has it in a folder that this machine lacks."""
        for folder in reversed(Path(path).parents):
            for home in () if os.path.lexists(folder) else (self._home(), os.getcwd()):
                if os.path.isfile(copy := os.path.join(home, os.path.relpath(path, folder))):
                    self._links[str(folder)] = home
                    reason = f"{folder} is not on this machine, so {home} was used in its place"
                    self._left_out.append(Unknown(reason))
                    self._doubts.append(Doubt(reason, (*_MISSING_FILE, "ImportError")))
                    return copy
        return None

    def _target(self, text: str, environment: dict[str, str]) -> tuple[str, bool]:
        """Return the script's path or the module's name, and whether it is a module."""
        name = self._required(text)
        path = self._absolute(name)
        written = map(self._filled, self._program.files.written)
        if not os.path.isfile(path) and path not in written:
            parts = name.split(".")
            if parts[-1] not in ("py", "sh") and all(re.fullmatch(r"[\w-]+", p) for p in parts):
                # Under --no-python, this is a command that pip has installed.
                command = shutil.which(name, path=environment.get("PATH", os.defpath))
                if os.path.isdir(path) or not (command and _is_python_script(command)):
                    return name, True
                return command, False
            path = self._local_copy(path) or self._program.files.locate(name)
            if not os.path.exists(path):
                remedy = "rehearse on a machine that has it, from the folder that the job starts in"
                raise NotKnown(Unknown(f"the program {name} is not here", remedy))
        if path.endswith(".sh"):
            raise NotKnown(Unknown(f"{name} is a shell script, and those are never run"))
        return path, False

    def _arguments(self, words: Sequence[Word]) -> list[str]:
        arguments: list[str] = []
        for word in words:
            previous = arguments[-1] if arguments else ""
            follows_flag = previous.startswith("-") and "=" not in previous
            name = word.flag_name if "=" in word.text else previous if follows_flag else ""
            text = self._filled(word.text, only_names=bool(_NAMING.search(name)))
            found = HOLE.fullmatch(text)
            is_variable = found and found[1].isupper() and not description(found[1])
            if found and is_variable and (not follows_flag or _holds_flags(found[1])):
                # Bash makes no word of a variable that is not set, such as $EXTRA_ARGS.
                unknown = Unknown.within(text)
                reason = f"{unknown.reason}, so the program was run without it"
                self._left_out.append(Unknown(reason, unknown.remedy))
                self._doubts.append(Doubt(unknown.reason))
            else:
                arguments.append(self._required(text))
        return arguments

    def _environment(self, start: WorkerStart, own: Mapping[str, str]) -> dict[str, str]:
        given = {name: setting.raw for name, setting in self._launch.env.entries.items()}
        # Where the job's variables come from elsewhere, ours are what finds packages and caches.
        environment = dict(own) if self._launch.env.gap else {}
        for name, value in (given | dict(start.environment)).items():
            environment.pop(name, None)
            if value is None:
                continue
            if isinstance(value, Unknown):
                raise NotKnown(value)
            text = self._filled(str(value), only_names=bool(_NAMING.search(name)))
            if not has_hole(text):
                environment[name] = text
            elif name.endswith("PATH") and ":" in text:
                environment[name] = ":".join(p for p in text.split(":") if not has_hole(p))
            elif not _IGNORED_VARIABLES.fullmatch(name):
                unknown = Unknown.within(text)
                reason = f"{unknown.reason}, so the program was run without {name}"
                self._left_out.append(Unknown(reason, unknown.remedy))
                exceptions = (*_MISSING_FILE, "KeyError")
                is_read = name in (self._program.files.text_at_hand(self._target_text) or "")
                self._doubts.append(Doubt(reason) if is_read else Doubt(reason, exceptions))
        return environment | {"PWD": self._directory}

    def _generated_files(self, named: list[str]) -> dict[str, str]:
        generated = {}
        for path, content in self._program.files.written.items():
            path = self._filled(path)
            if has_hole(path) or path.startswith("/dev/"):
                continue
            if isinstance(content, Document):
                text = self._filled(content.text)
                if not has_hole(text):
                    generated[self._absolute(path)] = text
                    continue
                content = Unknown.within(text)
            if any(os.path.basename(path) in each for each in named):
                raise NotKnown(content)
            if not path.endswith((".log", ".out", ".err")):
                self._doubts.append(Doubt(content.reason))
        return generated

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._directory, path))

    def _filled(self, text: str, only_names: bool = False) -> str:
        """Fill the holes that are harmless, which in a text that `only_names` something is all."""

        def fill(found: re.Match[str]) -> str:
            label = (description(found[1]) or found[1]).lower()
            usual = (value for labels, value in _SUBSTITUTES if re.fullmatch(labels, label))
            if value := self._values.get(found[0]) or next(usual, "rehearsal" * only_names):
                self._values[found[0]] = value
            return value or found[0]

        return HOLE.sub(fill, text)

    def _required(self, text: str) -> str:
        if has_hole(filled := self._filled(text)):
            raise NotKnown(Unknown.within(filled))
        return filled


def _holds_flags(variable: str) -> bool:
    return variable.endswith(("ARGS", "FLAGS", "OPTS", "OPTIONS"))


def _is_python_script(path: str) -> bool:
    with open(path, "rb") as file:
        return bool(re.match(rb"#!.*python", file.readline(300)))


def _launcher_kind(launch: Launch) -> str:
    topology = launch.topology
    if launch.launcher in _LAUNCHER_KINDS:
        return _LAUNCHER_KINDS[launch.launcher]
    if launch.is_lone_config:
        return "torchrun"
    return "none" if topology.world_size.raw == 1 and topology.rendezvous is None else "torchrun"


def _ranks(launch: Launch) -> tuple[int, int]:
    """Return the nodes, and the ranks on each."""
    topology = launch.topology
    if launch.launcher == "python" and "WORLD_SIZE" not in launch.env:
        return 1, 1
    if topology.nodes.known and topology.ranks_per_node.known:
        return topology.nodes.value, topology.ranks_per_node.value
    if launch.is_lone_config:
        nodes = launch.placement.allocated_nodes
        return nodes.value if nodes.known else 1, topology.gpus_per_node.value
    if topology.listed_nodes:
        raise NotKnown(Unknown("the nodes have different numbers of ranks"))
    if not topology.world_size.known:
        topology.nodes.require()
        topology.ranks_per_node.require()
    world, gpus = topology.world_size.value, topology.gpus_per_node
    per_node = min(world, gpus.value if gpus.known else 8)
    if world % per_node:
        raise NotKnown(Unknown(f"it is not known how the {world} ranks are spread", "--nodes"))
    return world // per_node, per_node


def _gpu(launch: Launch) -> GpuModel:
    if not launch.gpu.known:
        return GpuModel()
    gpu, default = launch.gpu.value, GpuModel()
    memory, capability = gpu.capacity_bytes, gpu.capability or default.capability
    return GpuModel(gpu.name, memory or default.memory_bytes, capability, stated=bool(memory))
