"""Builds a Launch from what this process can see."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from trainguard.model.command import Command, Word
from trainguard.model.files import Files
from trainguard.model.launch import UNKNOWN_GPU, Launch
from trainguard.model.settings import Setting, Settings
from trainguard.model.topology import Topology
from trainguard.model.versions import Versions
from trainguard.reading.commands import read_command
from trainguard.runtime import rank_info, session


def own_command(argv: Sequence[str]) -> Command:
    """`argv`, with this process's environment and working directory."""
    return Command(tuple(map(Word, argv)), Settings.of(os.environ), Files(os.getcwd()))


def live_topology() -> Topology:
    """From the process group, or else the launcher's variables. Nodes are taken to be alike."""
    topology = Topology()
    dist = sys.modules.get("torch.distributed")
    launched = rank_info.integer_variable("WORLD_SIZE")
    in_group = dist and dist.is_available() and dist.is_initialized()
    world = dist.get_world_size() if dist and in_group else launched
    if not world:
        return topology
    topology = topology._replace(world_size=Setting("world size", world, given=False))
    # A group of another size than the launcher's is not the one that its variables describe.
    local = 1 if world == 1 else rank_info.ranks_on_node() if launched in (world, None) else None
    if not local or world % local:
        return topology
    return topology._replace(
        nodes=Setting("nodes", world // local, given=False),
        ranks_per_node=Setting("ranks per node", local, given=False),
    )


def live_launch(**sections: Settings) -> Launch:
    """The job as this worker sees it. The GPU is unknown until the job has initialised CUDA."""
    from trainguard.hardware import probe_gpu

    gpu = probe_gpu()
    return Launch(
        Versions(session.current().registry.frameworks),
        topology=live_topology(),
        gpu=Setting("GPU", gpu) if gpu else UNKNOWN_GPU,
        env=Settings.of(os.environ),
        sections=sections,
        live=True,
    )


def launch_of_command(argv: Sequence[str] | Command) -> Launch | None:
    """Read a launcher's own command line, such as ["deepspeed", ...], as `check` would."""
    registry = session.current().registry
    command = argv if isinstance(argv, Command) else own_command(argv)
    launch = Launch(Versions(registry.frameworks), live=True)
    return launch if read_command(registry, command, launch) else None
