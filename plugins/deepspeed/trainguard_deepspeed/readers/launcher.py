"""The `deepspeed` launcher's command line."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from trainguard.api import (
    Command,
    Flag,
    Launch,
    NotKnown,
    ParsedFlags,
    Setting,
    Settings,
    Unknown,
    Word,
    either,
    error,
    nearest_name,
    parse_flags,
)
from trainguard.launchers import build_topology
from trainguard.topology import Node, Rendezvous, Topology
from trainguard_deepspeed.readers.backends import spreads
from trainguard_deepspeed.readers.resources import Selection
from trainguard_deepspeed.releases import Facts, Release, possible_releases, table
from trainguard_deepspeed.sections import DEEPSPEED_LAUNCHER, LauncherFlags

LAUNCHER = "deepspeed.launcher"
_ASSUME = "--assume deepspeed==VERSION"


def read_launcher(command: Command, words: tuple[Word, ...], launch: Launch) -> None:
    """`words` are the launcher's arguments."""
    try:
        releases = possible_releases(launch)
    except NotKnown as stop:
        launch.unread.append(stop.unknown)
        releases = ()
    facts, flags = _flags(releases[0] if len(releases) == 1 else None)
    parsed = parse_flags(words, flags, abbreviations=True, stop_at_positional=True)
    options, rest = parsed.settings, parsed.rest
    if parsed.unrecognized or parsed.malformed:
        options.gap = options.gap or Unknown("the deepspeed launcher is given a flag that it lacks")
        # The value of an unknown flag is not the script.
        rest = tuple(itertools.dropwhile(lambda word: not word.text.endswith(".py"), rest))
    if releases:
        _check_spelling(launch, parsed, flags, releases)
    _convert(launch, options, facts)
    launch.launcher = "deepspeed"
    launch[DEEPSPEED_LAUNCHER] = LauncherFlags(options.entries, options.origin, options.gap)
    # The launcher sets this variable anew for its ranks.
    launch.env = Settings(command.env.entries, command.env.origin, command.env.gap)
    launch.env.entries.pop("CUDA_VISIBLE_DEVICES", None)
    launch.program = command._replace(words=rest, env=launch.env) if rest else None
    selection = launch.private["deepspeed.selection"] = select(command, launch, options)
    for rule, finding in selection.found:
        launch.notice(rule, finding)
    if selection.unknown:
        launch.unread.append(selection.unknown)
    launch.topology = _topology(command, launch, selection)


@functools.cache
def _flags(release: Release | None) -> tuple[dict[str, Facts], dict[str, Flag]]:
    entries = release.entries if release else table().ever()
    spelt = {name: facts for name, facts in entries.items() if name.startswith("-")}
    flags = {name: Flag(facts["key"], facts["nargs"]) for name, facts in spelt.items()}
    return {facts["key"]: facts for facts in spelt.values()}, {**flags, "--help": Flag("help", 0)}


def _check_spelling(
    launch: Launch, parsed: ParsedFlags, flags: dict[str, Flag], releases: tuple[Release, ...]
) -> None:
    def refuse(word: Word, cause: str, fix: str) -> None:
        message = f"The deepspeed launcher exits, since {word.text.partition('=')[0]} {cause}."
        launch.notice("deepspeed-launcher-flag", error(message, fix, word.origin))

    for word, cause in parsed.malformed:
        refuse(word, cause, "Write the flag in full, with its value.")
    for word in parsed.unrecognized:
        name, version = word.text.partition("=")[0], releases[-1].version
        if removed := table().removed_in(name, version):
            refuse(word, f"was removed in DeepSpeed {removed}", "Remove it.")
        elif added := table().added_in(name, version):
            refuse(word, f"needs DeepSpeed {added}", "Remove it, or upgrade.")
        else:
            near = nearest_name(name, flags, cutoff=0.8)
            fix = f"Write {near}." if near else "If it is the script's, put it after the script."
            refuse(word, "is not one of its flags", fix)


def _convert(launch: Launch, options: Settings, facts: dict[str, Facts]) -> None:
    for key in list(options):
        flag, choices = options[key], facts.get(key, {}).get("choices")
        if facts.get(key, {}).get("type") == "int":
            options[key] = flag.convert(int)
        if flag.known and (not options[key].known or (choices and flag.raw not in choices)):
            wanted = either(choices) if choices else "a whole number"
            message = f"The deepspeed launcher exits, since {flag} is not {wanted}."
            launch.notice("deepspeed-launcher-flag", error(message, f"Give {wanted}.", flag))


def select(command: Command, launch: Launch, options: Settings) -> Selection:
    """Where the release is not known, only what old and new launchers agree on counts."""
    try:
        kinds = {release.since("0.19.7") for release in possible_releases(launch)}
    except NotKnown:
        kinds = {False, True}
    first, *others = [Selection(command, options, modern=modern) for modern in sorted(kinds)]
    first.found = [each for each in first.found if all(each in other.found for other in others)]
    if any(other.slots != first.slots for other in others):
        first.slots = None
        first.unknown = Unknown("what the launcher selects depends on its release", _ASSUME)
    return first


def spreading(launch: Launch) -> Selection | None:
    """The launcher's selection, if a multi-node backend starts its ranks."""
    selection: Selection = launch.private["deepspeed.selection"]
    return selection if selection.slots and spreads(selection.flags, selection.slots) else None


def _topology(command: Command, launch: Launch, selection: Selection) -> Topology:
    placement, options, slots = command.placement, selection.flags, selection.slots
    unknown = selection.unknown or Unknown("the deepspeed launcher does not get to start ranks")
    decider = selection.decider or options.entries.get("num_gpus")
    origin = decider.origin if decider else command.origin
    counts = [len(each) for each in (slots or {}).values() if each is not None]
    ranks: Any = unknown
    if slots and len(counts) < len(slots):
        ranks = placement.gpus_per_node.unknown or unknown
    elif slots:
        ranks = counts[0] if len(set(counts)) == 1 else Unknown("the hosts differ in their slots")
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
    """Where each node runs a launcher of its own: under --no_ssh, or as the only one."""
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
        return None  # the missing hostfile is the fault
    port = options.setting("master_port", 29500, "--master_port")
    static, standalone = Setting("rendezvous", "static"), Setting("standalone", False, given=False)
    return Rendezvous(static, address, port, rank, standalone, needs_port=True)
