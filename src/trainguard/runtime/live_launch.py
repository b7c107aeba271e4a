"""Builds a Launch from what this process can see."""

from __future__ import annotations

import os
from collections.abc import Sequence

from trainguard.model.command import Command, Word
from trainguard.model.files import Files
from trainguard.model.holes import hole
from trainguard.model.launch import UNKNOWN_GPU, Launch
from trainguard.model.settings import Setting, Settings
from trainguard.model.topology import Topology
from trainguard.model.versions import Versions
from trainguard.reading.commands import read_command
from trainguard.runtime import rank_info, session


def own_command(argv: Sequence[str]) -> Command:
    """Return `argv` as a command, with this process's environment and working directory."""
    try:
        folder = os.getcwd()
    except OSError:
        folder = hole("the deleted working directory")
    return Command(tuple(map(Word, argv)), Settings.of(os.environ), Files(folder))


def live_topology() -> Topology:
    """Read the process group, or else the launcher's variables. Assume that nodes are alike."""
    topology = Topology()
    dist = rank_info.initialized_distributed()
    launched = rank_info.integer_variable("WORLD_SIZE")
    world = dist.get_world_size() if dist else launched
    if not world:
        return topology
    topology = topology._replace(world_size=Setting("world size", world, given=False))
    # The launcher's variables do not describe a group that has another size.
    local = 1 if world == 1 else rank_info.ranks_on_node() if launched in (world, None) else None
    if not local or world % local:
        return topology
    return topology._replace(
        nodes=Setting("nodes", world // local, given=False),
        ranks_per_node=Setting("ranks per node", local, given=False),
    )


def live_launch(**sections: Settings) -> Launch:
    """Return the job as this worker sees it. The GPU is unknown until the job starts CUDA."""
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
