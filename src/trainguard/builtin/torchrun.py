"""torchrun, `python -m torch.distributed.run` and `python -m torch.distributed.launch`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trainguard.frameworks.flags import ParsedFlags, parse_flags
from trainguard.launchers.devices import build_topology, visible_gpus
from trainguard.launchers.python_command import launcher_arguments
from trainguard.launchers.torchrun_flags import (
    LEGACY,
    LEGACY_FLAGS,
    TORCHRUN_FLAGS,
    add_pet_variables,
    node_range,
    split_endpoint,
    uses_file_store,
)
from trainguard.model.command import Command, Word
from trainguard.model.holes import HOLE, has_hole
from trainguard.model.launch import Launch
from trainguard.model.sections import Section
from trainguard.model.settings import Setting, Settings, Unknown
from trainguard.model.topology import Rendezvous, Topology

TORCHRUN = Section[ParsedFlags]("torchrun.flags")
# Whether `--` stands between torchrun's flags and the script.
SEPARATED = Section[bool]("torchrun.separated")


def read_torchrun(command: Command, launch: Launch) -> bool | None:
    words, launcher = launcher_arguments(command, "torchrun", "torch.distributed.run"), "torchrun"
    if words is None:
        words, launcher = launcher_arguments(command, LEGACY, LEGACY), LEGACY
    if words is None or [word.text for word in words[:1]] in (["-h"], ["--help"]):
        return None
    launch.launcher = launcher
    program = read_arguments(words, command, launch)
    if program:
        launch.program = command._replace(words=program)
    return True


def read_arguments(words: Sequence[Word], command: Command, launch: Launch) -> tuple[Word, ...]:
    """Fill in the topology from torchrun's arguments, and return the workers' command line."""
    flags = LEGACY_FLAGS if launch.launcher == LEGACY else TORCHRUN_FLAGS
    parsed = parse_flags(words, flags, abbreviations=True, stop_at_positional=True)
    options = parsed.settings
    add_pet_variables(options, command.env)
    if parsed.unrecognized or parsed.malformed:
        # What follows a bad flag is not what its author meant, so nothing is built on it.
        options = Settings(gap=Unknown(f"{launch.launcher} does not accept its arguments"))
    own_words = words[: len(words) - len(parsed.rest)]
    launch[TORCHRUN] = parsed
    launch[SEPARATED] = any(word.text == "--" for word in own_words)
    launch.env = command.env
    launch.topology = topology_of(options, command)
    program = parsed.rest
    if program and launch.launcher == LEGACY and "use_env" not in options and not options.gap:
        return (program[0], Word("--local-rank=0", command.origin, varies=True), *program[1:])
    return program


def topology_of(options: Settings, command: Command) -> Topology:
    """`options` holds torchrun's arguments as text, by argparse's `dest`."""
    rendezvous = _rendezvous(options)
    nodes, ranks = _nodes(options, rendezvous, command), _ranks_per_node(options, command)
    return build_topology(command.placement, command.env, nodes, ranks, rendezvous)


def _option(options: Settings, key: str, default: object) -> Setting[str]:
    return options.setting(key, default, f"--{key}")


def _nodes(options: Settings, rendezvous: Rendezvous, command: Command) -> Setting[int]:
    placement = command.placement

    def count(text: str) -> int:
        least, most = node_range(text)
        if least == most or rendezvous.backend.value == "static":
            return most
        # An elastic job takes as many nodes as turn up.
        if not placement.spawner:
            return least if placement.batch else max(least, min(placement.nodes.value, most))
        hosts = placement.allocated_nodes if placement.accompanied else placement.nodes
        return max(least, min(hosts.value * placement.tasks_per_node.value, most))

    return _option(options, "nnodes", "1").convert(count)


def _ranks_per_node(options: Settings, command: Command) -> Setting[int]:
    def count(text: str) -> int:
        by_device = text in ("gpu", "auto")
        ranks = visible_gpus(command.placement, command.env).value if by_device else int(text)
        if ranks < 1:
            raise ValueError(text)
        return ranks

    given = _option(options, "nproc_per_node", "1")
    if given.known and given.value not in ("gpu", "auto") and re.fullmatch("[a-z]+", given.value):
        return given.holding(Unknown(f"{given} depends on the node"))
    return given.convert(count)


def _rendezvous(options: Settings) -> Rendezvous:
    backend = _option(options, "rdzv_backend", "static")
    endpoint = _option(options, "rdzv_endpoint", "")
    standalone = _option(options, "standalone", False).convert(bool)
    address: Setting[str | None]
    if standalone.raw is True:
        backend, address = standalone.holding("c10d"), standalone.holding("localhost")
        port = standalone.holding(0)
    elif backend.raw == "static" and endpoint.raw == "":
        master = _option(options, "master_addr", "127.0.0.1")
        # Its holes are kept, since they show where the address came from.
        address = master.holding(
            master.raw.strip("[]") if isinstance(master.raw, str) else master.raw
        )
        port = _option(options, "master_port", "29500").convert(int)
    elif backend.raw in ("static", "c10d") and not uses_file_store(options):
        address, port = _endpoint(endpoint)
    else:
        unknown = backend.unknown or Unknown(f"{backend} keeps its state in another service")
        address, port = endpoint.holding(unknown), endpoint.holding(unknown)
    node_rank = _option(options, "node_rank", "0").convert(int)
    return Rendezvous(backend, address, port, node_rank, standalone)


def _endpoint(endpoint: Setting[str]) -> tuple[Setting[str | None], Setting[int]]:
    if isinstance(endpoint.raw, Unknown):
        return endpoint.holding(endpoint.raw), endpoint.holding(endpoint.raw)
    host, port = split_endpoint(endpoint.raw)
    if port is None:
        port = host if HOLE.fullmatch(host) else "29400"
    number = endpoint.holding(port).convert(int)
    address: Setting[str | None] = endpoint.holding(host or "localhost")
    # Only the whole word is known to vary. A part varies if the other one cannot.
    address.varies &= not has_hole(port)
    number.varies &= has_hole(port) and not has_hole(host)
    return address, number
