"""The `deepspeed` launcher's command line."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from trainguard.api import (
    Command,
    FlagProblem,
    FlagTable,
    Launch,
    Setting,
    Settings,
    Unknown,
    Word,
    error,
    warning,
)
from trainguard.launchers import build_topology
from trainguard.topology import Node, Rendezvous, Topology
from trainguard_deepspeed.diagnostics import LAUNCHER_FLAG, TOO_FEW_HOSTS
from trainguard_deepspeed.readers.resources import SELECTION, Selection, select
from trainguard_deepspeed.releases import RELEASES
from trainguard_deepspeed.sections import DEEPSPEED_LAUNCHER, LauncherFlags

_flag_table = functools.cache(FlagTable)


def read_launcher(command: Command, words: tuple[Word, ...], launch: Launch) -> None:
    """`words` are the launcher's arguments."""
    release = RELEASES.of(launch)
    table = _flag_table(release)
    given, problems, rest = table.parse(words, abbreviations=True, stop_at_positional=True)
    flags = LauncherFlags(given.entries, given.origin, given.gap)
    if release.untested:
        launch.unread.append(release.not_exact)
    if any(problem.kind != "invalid-value" for problem in problems):
        flags.gap = flags.gap or Unknown("the deepspeed launcher gets a flag that it cannot read")
        # The word after an unknown flag may be its value, and not the program.
        rest = tuple(itertools.dropwhile(lambda word: not word.text.endswith(".py"), rest))
    for problem in problems:
        if problem.kind == "invalid-value" or not release.untested:
            _report_flag(launch, table, problem)
    launch.launcher = "deepspeed"
    launch[DEEPSPEED_LAUNCHER] = flags
    # The launcher gives its ranks a new value of this variable.
    launch.env = Settings(command.env.entries, command.env.origin, command.env.gap)
    launch.env.entries.pop("CUDA_VISIBLE_DEVICES", None)
    launch.program = command._replace(words=rest, env=launch.env) if rest else None
    selection = launch[SELECTION] = select(command, launch, flags)
    for rule, finding in selection.found:
        launch.report(rule, finding)
    if selection.unknown:
        launch.unread.append(selection.unknown)
    _report_idle_nodes(launch, selection)
    launch.topology = _topology(command, launch, selection)


def _report_flag(launch: Launch, table: FlagTable, problem: FlagProblem) -> None:
    message, fix = table.explain(problem)
    if problem.kind == "unknown" and not table.nearest(problem.name):
        fix = f"If {problem.name} belongs to the program, put it after the program."
    message += " The deepspeed launcher exits before it starts any rank."
    launch.report(LAUNCHER_FLAG, error(message, fix, problem.origin))


def _report_idle_nodes(launch: Launch, selection: Selection) -> None:
    placement = selection.command.placement
    if not (selection.has_hostfile and selection.slots and placement.batch):
        return
    nodes, hosts = placement.allocated_nodes, len(selection.slots)
    limited = any(key in selection.flags for key in ("num_nodes", "include", "exclude"))
    # An earlier command may have rewritten the hostfile.
    certain = not (limited or placement.accompanied or selection.command.files.doubt)
    if certain and nodes.known and hosts < nodes.value:
        message = (
            f"The job asks for {nodes}, but the hostfile lists only {hosts} of them. "
            "The other nodes stay idle."
        )
        fix = "List every node in the hostfile."
        launch.report(TOO_FEW_HOSTS, warning(message, fix, selection.flags.origin))


def _topology(command: Command, launch: Launch, selection: Selection) -> Topology:
    placement, options, slots = command.placement, selection.flags, selection.slots
    unknown = selection.unknown or Unknown("the deepspeed launcher fails before it starts ranks")
    decider = selection.decider or options.entries.get("num_gpus")
    origin = decider.origin if decider else command.origin
    counts = [len(each) for each in (slots or {}).values() if each is not None]
    ranks: Any = unknown
    if slots and len(counts) < len(slots):
        ranks = placement.gpus_per_node.unknown or unknown
    elif slots:
        ranks = (
            counts[0]
            if len(set(counts)) == 1
            else Unknown("the hosts have different numbers of slots")
        )
    elif selection.unknown and decider and isinstance(decider.raw, int) and decider.raw > 0:
        ranks = decider.raw
    name = decider.name if decider and decider.raw == ranks else "ranks per node"
    if decider is None and selection.has_hostfile:
        name = "hostfile slots"
    nodes: Setting[int] = Setting("hosts", len(slots) if slots else unknown, origin, given=False)
    per_node = Setting(name, ranks, origin, given=name != "ranks per node")
    topology = build_topology(placement, launch.env, nodes, per_node, _rendezvous(selection))
    if slots and len(counts) == len(slots) and len(set(counts)) > 1:
        ends = itertools.accumulate(counts)
        listed = (Node(tuple(range(e - n, e)), (n,) * n) for n, e in zip(counts, ends, strict=True))
        world = Setting("world size", sum(counts), origin, given=False)
        return topology._replace(world_size=world, listed_nodes=tuple(listed))
    if per_node.known and topology.visible_gpus.known and ranks < topology.visible_gpus.value:
        return topology._replace(visible_gpus=per_node)
    return topology


def _rendezvous(selection: Selection) -> Rendezvous | None:
    """Return the rendezvous if each node runs its own launcher: with --no_ssh, or on one node."""
    options, placement = selection.flags, selection.command.placement
    found_by_ssh = Unknown("the launcher asks the first host for its address")
    address = options.setting("master_addr", found_by_ssh, "--master_addr")
    rank = Setting("--node_rank", 0, given=False)
    nodes = placement.nodes, placement.allocated_nodes
    if "no_ssh" in options and "node_rank" in options:
        rank = options["node_rank"]
    elif selection.has_hostfile or not selection.slots or "force_multi" in options:
        return None
    elif placement.tasks_per_node.raw == 1 and any(each.known and each.value > 1 for each in nodes):
        return None  # the missing hostfile is reported instead
    port = options.setting("master_port", 29500, "--master_port")
    static, standalone = Setting("rendezvous", "static"), Setting("standalone", False, given=False)
    return Rendezvous(static, address, port, rank, standalone, needs_port=True)
