"""What a plugin uses to turn an input file into launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from trainguard.engine.registry import Registry
from trainguard.engine.rule import Rule
from trainguard.launchers import plain_python
from trainguard.launchers.names import LauncherNames, launcher_names
from trainguard.model.command import UNKNOWN_GPU_COUNT, UNKNOWN_NODE_COUNT, Command, Placement
from trainguard.model.files import Document
from trainguard.model.findings import Finding
from trainguard.model.gpu import Gpu
from trainguard.model.job import Job
from trainguard.model.launch import Launch
from trainguard.model.settings import Origin, Setting, Unknown
from trainguard.model.topology import Topology
from trainguard.model.versions import Versions
from trainguard.reading.commands import complete, read_command

if TYPE_CHECKING:
    from trainguard.shell.script import ScriptReading

# Programs that start processes on other nodes, and that the shell reader does not follow.
_REMOTE_SHELLS = ("pssh", "parallel-ssh", "blaunch")
# Under srun, these have ended before the launch starts.
_BRIEF_COMMANDS = ("hostname", "mkdir", "echo", "nvidia-smi", "cp", "rm", "ls", "date", "printenv")


class Reading(NamedTuple):
    """What was read from one input: a script, a job spec, a config, or the command line."""

    # Holds what concerns the input as a whole, such as a typo in a script. It is not a launch.
    whole: Launch
    # Each launch, with the places where its words were written and where it is run.
    launches: list[tuple[Launch, set[Origin]]]
    # Why there is no launch, if there is none.
    lack: str = "no launch found"
    # What the script read from other files. It may hold secrets, so it must not be printed.
    file_texts: tuple[str, ...] = ()


class Options(NamedTuple):
    """What the user has said about every input."""

    registry: Registry
    versions: Versions
    env: Mapping[str, str]
    nodes: int | None
    gpus_per_node: int | None
    gpu: Setting[Gpu]
    # Returns the versions in a command's own Python environment.
    versions_for: Callable[[Command], Versions] | None = None
    # If a script has no other launch, take each Python program for one, whatever its name is.
    any_program: bool = False


class InputContext:
    """The second argument of `trainguard_read_input`. It collects the launches of one input."""

    def __init__(self, options: Options, document: Document, args: Sequence[str] = ()) -> None:
        self._options, self._document = options, document
        self._whole = Launch(options.versions, Origin(document.start.file), gpu=options.gpu)
        self._launches: list[tuple[Launch, set[Origin]]] = []
        self._file_texts: list[str] = []
        self._lack = "no launch found"
        # The words after `--`, and the environment of the check.
        self.args, self.env = args, options.env
        nodes, gpus = options.nodes, options.gpus_per_node
        # The counts that --nodes and --gpus-per-node give. Without those they are unknown.
        self.nodes = Setting("--nodes", nodes) if nodes else UNKNOWN_NODE_COUNT
        self.gpus_per_node = Setting("--gpus-per-node", gpus) if gpus else UNKNOWN_GPU_COUNT

    def read_script(self, script: Document) -> list[Launch]:
        """Add the launches of a shell script that the user runs or submits from this machine."""
        from trainguard.shell.script import read_script

        return self._add(read_script(script, self.args, self.env, self._here(), self.launchers))

    def read_command(self, words: Sequence[str]) -> list[Launch]:
        """Add the launches of one command that runs on this machine. No word is expanded."""
        from trainguard.shell.script import read_command_line

        start = self._document.start
        return self._add(read_command_line(words, self.env, self._here(), self.launchers, start))

    def read_job(self, job: Job, *, add: bool = True) -> list[Launch]:
        """Add the launches of a job that a scheduler runs. With `add=False`, only return them."""
        from trainguard.shell.script import read_job

        script = read_job(job, self._document, self.env, self.launchers)
        return self._add(script) if add else [launch for launch, _ in self._launches_in(script)]

    def new_launch(self, placement: Placement | None = None) -> Launch:
        """Return a blank launch, for an input that holds no command. Pass it to `add_launch`."""
        placement = placement or self._here()
        return Launch(
            self._options.versions,
            self._document.start,
            placement=placement,
            topology=Topology(gpus_per_node=placement.gpus_per_node),
            gpu=self._gpu(placement),
        )

    def add_launch(self, launch: Launch) -> None:
        """Let the other plugins complete a launch that was filled in by hand, and add it."""
        complete(self._options.registry, launch)
        self._launches.append((launch, set()))

    def read_config(self, document: Document) -> bool:
        """Offer a file to `trainguard_read_config`. Return whether a plugin has read it."""
        launch = self.new_launch()
        if not self._options.registry.hook.trainguard_read_config(document=document, launch=launch):
            return False
        self.add_launch(launch)
        return True

    def report(self, rule: Rule, finding: Finding) -> None:
        """Record a fault of the input as a whole."""
        self._whole.report(rule, finding)

    def not_checked(self, reason: str, remedy: str | None = None) -> None:
        """Record that a part of the input was not read."""
        self._whole.unread.append(Unknown(reason, remedy))

    def explain_no_launch(self, reason: str) -> None:
        """Give the reason to show if the input turns out to hold no launch."""
        self._lack = f"no launch found: {reason}"

    @property
    def launchers(self) -> LauncherNames:
        """The launchers that the plugins have declared."""
        return launcher_names(self._options.registry)

    def result(self) -> Reading:
        return Reading(self._whole, self._launches, self._lack, tuple(self._file_texts))

    def _here(self) -> Placement:
        return Placement(allocated_nodes=self.nodes, gpus_per_node=self.gpus_per_node)

    def _gpu(self, placement: Placement) -> Setting[Gpu]:
        """--gpu comes first, then the job's own request, then the user's config file."""
        gpu, model = self._options.gpu, placement.gpu_model
        if model is None or (gpu.known and gpu.given):
            return gpu
        from trainguard.hardware.catalogue import match

        found = match(str(model.raw))
        return model.holding(found[1]) if found else gpu

    def _add(self, script: ScriptReading) -> list[Launch]:
        for rule, findings in script.findings.items():
            self._whole.reader_findings.setdefault(rule, []).extend(findings)
        self._whole.unread += script.unread
        self._file_texts += script.file_texts
        found = self._launches_in(script)
        for launch, command in found:
            places = {*command.callers, *(word.origin for word in command.words)}
            self._launches.append((launch, places))
        return [launch for launch, _ in found]

    def _launches_in(self, script: ScriptReading) -> list[tuple[Launch, Command]]:
        read = [(launch, each) for each in script.commands if (launch := self._launch(each))]
        kept = [(launch, each) for launch, each in read if plain_python.is_launch(launch)]
        if not kept:
            kept = [
                (launch, each)
                for launch, each in read
                if launch.program and plain_python.looks_like_training(launch.program)
            ]
            if not kept and self._options.any_program:
                kept = [(launch, each) for launch, each in read if launch.program]
            for launch, _ in kept:
                launch.unread.append(Unknown("no plugin knows the program's arguments"))
        on_other_nodes = {each.number for each in script.commands if _reaches_other_nodes(each)}
        by_number = {command.number: launch for launch, command in kept}
        for launch, command in kept:
            launch.alongside = [by_number[each] for each in command.alongside if each in by_number]
            if not launch.placement.scheduler.starts_all_nodes and any(
                each != command.number for each in on_other_nodes
            ):
                launch.placement = launch.placement._replace(accompanied=True)
        return kept

    def _launch(self, command: Command) -> Launch | None:
        tree = command.files.tree
        tree = tree and tree._replace(words=tuple(word.text for word in command.words))
        command = command._replace(files=command.files._replace(tree=tree, opened=set()))
        options = self._options
        versions = options.versions_for(command) if options.versions_for else options.versions
        launch = Launch(versions, command.origin, gpu=self._gpu(command.placement))
        if launch.gpu.known:
            placement = command.placement._replace(gpu_vendor=launch.gpu.value.vendor)
            command = command._replace(placement=placement)
        return launch if read_command(options.registry, command, launch) else None


def _reaches_other_nodes(command: Command) -> bool:
    name = command.words[0].text.rpartition("/")[2] if command.words else ""
    return name in _REMOTE_SHELLS or bool(command.placement.spawner and name not in _BRIEF_COMMANDS)
