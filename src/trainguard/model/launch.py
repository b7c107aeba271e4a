"""What a job will run. Readers fill it in, and rules only look at it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from trainguard.model.command import Command, Placement, Word
from trainguard.model.findings import Finding
from trainguard.model.gpu import Gpu
from trainguard.model.sections import Section
from trainguard.model.settings import NOWHERE, Origin, Setting, Settings, Unknown
from trainguard.model.topology import Topology
from trainguard.model.versions import Versions

if TYPE_CHECKING:
    from trainguard.engine.rule import Rule

T = TypeVar("T")

UNKNOWN_GPU: Setting[Gpu] = Setting("GPU", Unknown("the GPU model is not known", "--gpu"))


@dataclass(eq=False)
class Launch:
    versions: Versions
    origin: Origin = NOWHERE
    # What starts the ranks, such as "torchrun", "accelerate launch", "srun" or "python".
    # It is None for a config file that is checked alone, and inside a worker.
    launcher: str | None = None
    placement: Placement = field(default_factory=Placement)
    topology: Topology = field(default_factory=Topology)
    gpu: Setting[Gpu] = UNKNOWN_GPU
    # The environment of the workers.
    env: Settings = field(
        default_factory=lambda: Settings(gap=Unknown("no launch script is given"))
    )
    # The training script or module, then its arguments.
    program: Command | None = None
    # What the plugins have read, by the name of its Section. `launch[section]` is the typed way in.
    sections: dict[str, Any] = field(default_factory=dict)
    # Whether the facts come from a running process.
    live: bool = False
    # The command as the user wrote it.
    command: Command | None = None
    # The training tool that starts the launcher for the user, such as "swift sft".
    tool: str | None = None
    # The launches that the same script runs in the background at the same time.
    alongside: list[Launch] = field(default_factory=list)
    # Faults that a reader found, such as a syntax error. See `report`.
    reader_findings: dict[Rule, list[Finding]] = field(default_factory=dict)
    # What the readers could not find out, such as a config whose path is unknown.
    unread: list[Unknown] = field(default_factory=list)
    # The program's arguments that a plugin has read without storing a Setting. See `mark_read`.
    read_words: set[str] = field(default_factory=set)
    # Phrases for the one-line summary, such as "ZeRO-3" or "global batch 512".
    summary: list[str] = field(default_factory=list)

    def __getitem__(self, section: Section[T]) -> T:
        value: T = self.sections[section.name]
        return value

    def __setitem__(self, section: Section[T], value: T) -> None:
        self.sections[section.name] = value

    def __contains__(self, section: Section[Any]) -> bool:
        return section.name in self.sections

    def get(self, section: Section[T]) -> T | None:
        return self.sections.get(section.name)

    def report(self, rule: Rule, finding: Finding) -> None:
        """Record a fault that a reader found. `rule` is usually made by `diagnostic`."""
        self.reader_findings.setdefault(rule, []).append(finding)

    def mark_read(self, *words: Word) -> None:
        """Record that a plugin has understood these arguments, such as `model.layers=4`.

        Otherwise overrides and config files among the program's arguments are listed as not
        checked. There is no need to mark a file that was opened with `Files.read` or `find_config`.
        """
        self.read_words.update(word.text for word in words)

    @property
    def frameworks(self) -> list[str]:
        """The names of the sections that show which frameworks the launch uses."""
        return sorted(name for name in self.sections if "." not in name)

    @property
    def is_lone_config(self) -> bool:
        """Whether this is a config file that was given without its launch."""
        return self.launcher is None and not self.live

    @property
    def in_launcher(self) -> bool:
        """Whether the facts come from a running launcher, before it starts its workers."""
        return self.launcher is not None and self.live

    @property
    def in_worker(self) -> bool:
        """Whether the facts come from a running training process."""
        return self.launcher is None and self.live
