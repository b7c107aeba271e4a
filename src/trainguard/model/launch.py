"""What a job will run. Readers fill it in, and rules only look at it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trainguard.model.command import Command, Placement
from trainguard.model.findings import Finding
from trainguard.model.gpu import Gpu
from trainguard.model.settings import NOWHERE, Origin, Setting, Settings, Unknown
from trainguard.model.topology import Topology
from trainguard.model.versions import Versions

if TYPE_CHECKING:
    from trainguard.engine.registry import Registry

UNKNOWN_GPU: Setting[Gpu] = Setting("GPU", Unknown("the GPU model is not known", "--gpu"))


@dataclass(eq=False)
class Launch:
    versions: Versions
    origin: Origin = NOWHERE
    # "torchrun", "accelerate launch", "deepspeed", "srun", "mpirun" or "python". None for a lone
    # config, and inside a worker.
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
    # Effective settings by consumer: "deepspeed", "trainer", "megatron". Plugins meet here.
    sections: dict[str, Settings] = field(default_factory=dict)
    # Whether the facts come from a running process.
    live: bool = False
    # Faults that only a reader can see, such as a syntax error, by the id of the rule to say them.
    noticed: dict[str, list[Finding]] = field(default_factory=dict)
    # What the readers could not find out, such as a config whose path is unknown.
    unread: list[Unknown] = field(default_factory=list)
    # Phrases for the one-line summary, such as "ZeRO-3" or "global batch 512".
    summary: list[str] = field(default_factory=list)
    # Objects that a plugin keeps between its readers and its rules, by a name of its own.
    private: dict[str, Any] = field(default_factory=dict)
    # The plugins that read this launch, for a rule that has a further question for them.
    registry: Registry | None = None

    def notice(self, rule_id: str, finding: Finding) -> None:
        self.noticed.setdefault(rule_id, []).append(finding)
