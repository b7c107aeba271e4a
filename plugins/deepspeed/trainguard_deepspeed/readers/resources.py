"""Follows the `deepspeed` launcher from its flags to the ranks that it starts."""

from __future__ import annotations

from typing import Any

from trainguard.api import (
    Command,
    Finding,
    Launch,
    NotKnown,
    Rule,
    Section,
    Setting,
    Settings,
    Unknown,
    error,
    note,
    warning,
)
from trainguard_deepspeed import diagnostics
from trainguard_deepspeed.readers.backends import (
    backend_faults,
    backend_of,
    is_multi_node,
    rendezvous_faults,
)
from trainguard_deepspeed.readers.hosts import (
    Refusal,
    Slots,
    apply_filter,
    first_slots,
    parse_filter,
    parse_hostfile,
)
from trainguard_deepspeed.releases import RELEASES

DEFAULT_HOSTFILE = "/job/hostfile"
# The ways in which people say that there is no hostfile.
_NO_HOSTFILE = ("", "none", "null", "/dev/null", DEFAULT_HOSTFILE)


class Selection:
    """The hosts and GPUs that the launcher picks, and the faults on the way.

    `modern` stands for 0.19.7 and later, which compare `--include` with the real slots.
    """

    def __init__(self, command: Command, flags: Settings, *, modern: bool, live: bool) -> None:
        self.live = live
        self.command = command
        self.flags = flags
        self.modern = modern
        self.found: list[tuple[Rule, Finding]] = []
        self.unknown: Unknown | None = None
        self.slots: Slots | None = None
        # The flag or variable that chooses the GPUs. Without one, a host uses all its slots.
        self.decider: Setting[Any] | None = None
        self.has_hostfile = False
        self.visible_devices = command.env.entries.get("CUDA_VISIBLE_DEVICES")
        try:
            self.slots = self._select()
            self._check_visible_devices(self.slots)
        except Refusal as refusal:
            self.slots = None
            self.found.append((refusal.rule, refusal.finding))
        except NotKnown as stop:
            self.unknown = stop.unknown

    @property
    def backend(self) -> str | None:
        """The name of the multi-node backend that starts the ranks, if one does."""
        if self.slots and is_multi_node(self.flags, self.slots):
            return str(backend_of(self.flags).value).lower()
        return None

    def _given(self, key: str) -> Setting[Any] | None:
        flag = self.flags.get(key)
        unset = flag is None or flag.raw == "" or (isinstance(flag.raw, int) and flag.raw < 0)
        return None if unset else flag

    def _count(self, key: str) -> int:
        return int(self.flags.value(key, -1))

    def _select(self) -> Slots:
        filters = [flag for flag in map(self._given, ("include", "exclude")) if flag]
        counts = [flag for flag in map(self._given, ("num_gpus", "num_nodes")) if flag]
        if len(filters) == 2 or (filters and counts):
            first, second, *_ = *filters, *counts
            message = (
                f"{first} cannot be combined with {second}, so the launcher raises a ValueError."
            )
            fix = f"Remove {second.name}, and select the GPUs with {first.name} only."
            raise Refusal(diagnostics.RESOURCE_CONFLICT, error(message, fix, second))
        chooser = filters[0] if filters else None
        pool = self._pool(chooser)
        text = chooser.value if chooser else ""
        if (
            self.visible_devices
            and self.visible_devices.raw
            and not filters
            and self._uses_visible_devices()
        ):
            if counts:
                message = (
                    f"The launcher turns {self.visible_devices} into an --include list. That "
                    f"cannot be combined with {counts[0]}, so it raises a ValueError."
                )
                fix = f"Remove {counts[0].name}."
                raise Refusal(diagnostics.RESOURCE_CONFLICT, error(message, fix, counts[0]))
            chooser, text = self.visible_devices, f"localhost:{self.visible_devices.value}"
        active = self._filtered(pool, chooser, text) if chooser else pool
        active = self._trimmed(active)
        for fault in backend_faults(self.flags, active, [*filters, *counts], modern=self.modern):
            raise Refusal(diagnostics.LAUNCHER_BACKEND, fault)
        for fault in rendezvous_faults(self.flags, active, self.command.placement):
            self.found.append((diagnostics.HOSTS_NEVER_MEET, fault))
        return active

    def _uses_visible_devices(self) -> bool:
        return (
            not self.has_hostfile and self._count("num_gpus") <= 0 and self._count("num_nodes") <= 1
        )

    def _pool(self, chooser: Setting[Any] | None) -> Slots:
        flag = self.flags.get("hostfile")
        path = flag.raw if flag and isinstance(flag.raw, str) else DEFAULT_HOSTFILE
        default = Setting("--hostfile", path, self.command.origin, given=False)
        meant = path.lower() not in _NO_HOSTFILE
        files, placement = self.command.files, self.command.placement
        document = files.read(path) if meant else None
        if path == DEFAULT_HOSTFILE:
            document = files.read_default(path)
        if document is not None:
            self.has_hostfile = True
            uses_ssh = "no_ssh" not in self.flags and not chooser
            return parse_hostfile(
                document, flag or default, placement.allocated_nodes.raw, uses_ssh=uses_ssh
            )
        near = files.lookalike(path) if meant else None
        fix = f"Did you mean {near}?" if near else "Pass --hostfile with `HOST slots=N` lines."
        if path == DEFAULT_HOSTFILE:
            self._allow_for_the_clusters_hostfile(flag, chooser, fix)
        if self._count("num_nodes") > 1:
            lack = f"{flag} does not exist" if meant else "there is no hostfile"
            message = (
                f"{self.flags['num_nodes']} needs several hosts, but {lack}. "
                "The launcher raises a ValueError."
            )
            raise Refusal(
                diagnostics.HOSTFILE_MISSING, error(message, fix, self.flags["num_nodes"])
            )
        if flag and meant:
            message = f"{flag} does not exist, so the job silently runs on the local node only."
            self.found.append((diagnostics.HOSTFILE_MISSING, warning(message, fix, flag)))
        nodes = placement.nodes if placement.spawner else placement.allocated_nodes
        alone = placement.batch and not placement.accompanied and not meant
        if alone and nodes.known and nodes.value > 1:
            effect = "Each node trains alone" if placement.spawner else "The others stay idle"
            message = (
                f"The job has {nodes.value} nodes, but without a hostfile the deepspeed launcher "
                f"uses only the local one. {effect}."
            )
            self.found.append((diagnostics.HOSTFILE_MISSING, warning(message, fix, default)))
        gpus = placement.gpus_per_task or placement.gpus_per_node
        return {"localhost": first_slots(gpus.value) if gpus.known else None}

    def _allow_for_the_clusters_hostfile(
        self, flag: Setting[Any] | None, chooser: Setting[Any] | None, fix: str
    ) -> None:
        """Some clusters put a hostfile at the default path, so the job may still find one."""
        placement = self.command.placement
        described = placement.gpus_per_node.known or placement.allocated_nodes.known
        if self.live or (described and not flag):
            return
        needs = self.flags["num_nodes"] if self._count("num_nodes") > 1 else None
        if chooser and not chooser.value.startswith("localhost"):
            needs = chooser
        if needs and not flag:
            message = f"{needs} needs a hostfile, and fails unless the job has {DEFAULT_HOSTFILE}."
            self.found.append((diagnostics.HOSTFILE_MISSING, note(message, fix, needs)))
        if needs or flag:
            reason = f"{DEFAULT_HOSTFILE} is not here, but the job's cluster may provide it"
            raise NotKnown(Unknown(reason, "check on that cluster"))

    def _filtered(self, pool: Slots, flag: Setting[Any], text: str) -> Slots:
        keep = flag is not self.flags.get("exclude")
        named = parse_filter(flag, text)
        active = apply_filter(pool, flag, named, keep=keep, checked=self.modern)
        self.decider = flag
        bare = [host for host, slots in named.items() if keep and not self.modern and not slots]
        if bare:
            effect = "it is silently left out" if active else "the launcher raises an IndexError"
            message = (
                f"{flag} names {bare[0]} without GPU numbers. Before DeepSpeed 0.19.7, such a host "
                f"gets no GPU, so {effect}."
            )
            slots = ",".join(map(str, (pool[bare[0]] or range(8))[:16]))
            finding = (warning if active else error)(message, f"Write {bare[0]}:{slots}.", flag)
            if not active:
                raise Refusal(diagnostics.INCLUDE_BARE_HOST, finding)
            self.found.append((diagnostics.INCLUDE_BARE_HOST, finding))
        if not active:
            message = f"{flag} leaves no GPU, so the launcher raises an IndexError."
            raise Refusal(diagnostics.RESOURCE_FILTER, error(message, "Exclude fewer GPUs.", flag))
        self._check_devices(flag, active)
        return active

    def _check_devices(self, flag: Setting[Any], active: Slots) -> None:
        """The launcher may pass GPU numbers that a node does not have."""
        gpus = self.command.placement.gpus_per_node
        highest = max((max(slots) for slots in active.values() if slots), default=-1)
        if gpus.known and highest >= gpus.value:
            message = (
                f"{flag} starts a rank on GPU {highest}, but a node has {gpus.value} GPUs. "
                "The launcher does not check this, so that rank finds no device."
            )
            fix = f"Use GPU numbers below {gpus.value}."
            raise Refusal(diagnostics.MISSING_GPU, error(message, fix, flag))

    def _trimmed(self, active: Slots) -> Slots:
        if (nodes := self._count("num_nodes")) > len(active):
            flag = self.flags["num_nodes"]
            message = (
                f"{flag} asks for more hosts than the hostfile lists, "
                f"so the job silently runs on only {len(active)}."
            )
            fix = f"Add hosts to the hostfile, or use {flag.name} {len(active)}."
            self.found.append((diagnostics.TOO_FEW_HOSTS, warning(message, fix, flag)))
        if nodes > 0:
            active = dict(list(active.items())[:nodes])
        if (gpus := self._count("num_gpus")) > 0:
            self.decider = self.flags["num_gpus"]
            active = dict.fromkeys(active, first_slots(gpus))
        return active

    def _check_visible_devices(self, active: Slots) -> None:
        visible = self.visible_devices
        # Slurm sets the variable on every node, and lists all the GPUs of the job in it.
        if not (visible and visible.raw and visible.given) or self.decider is visible:
            return
        allowed = {entry.strip() for entry in visible.value.split(",")}
        used = {slot for slots in active.values() for slot in slots or ()}
        # UUIDs cannot be compared with GPU numbers, and they usually come from the scheduler.
        if all(map(str.isdigit, allowed)) and any(str(slot) not in allowed for slot in used):
            cause = self.decider or self.flags.setting("hostfile", DEFAULT_HOSTFILE, "--hostfile")
            message = (
                f"{cause} makes the launcher ignore {visible}, so the job runs on GPUs "
                f"{','.join(map(str, sorted(used)[:16]))}."
            )
            host = next(iter(active))
            fix = f"Select the GPUs with --include {host}:{visible.value} alone."
            self.found.append((diagnostics.VISIBLE_DEVICES_IGNORED, warning(message, fix, visible)))


SELECTION = Section[Selection]("deepspeed.selection")


def select(command: Command, launch: Launch, flags: Settings) -> Selection:
    """If the release is not known, keep only what the old and the new launcher agree on."""
    try:
        kinds = [RELEASES.of(launch).since("0.19.7")]
    except NotKnown:
        kinds = [False, True]
    first, *others = [Selection(command, flags, modern=each, live=launch.live) for each in kinds]
    first.found = [each for each in first.found if all(each in other.found for other in others)]
    if any(other.slots != first.slots for other in others):
        first.slots = None
        reason = "the GPUs that the launcher selects depend on its release"
        first.unknown = Unknown(reason, "--assume deepspeed==VERSION")
    return first
