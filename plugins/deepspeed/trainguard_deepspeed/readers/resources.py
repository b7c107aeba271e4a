"""Follows the `deepspeed` launcher from its flags to the ranks that it starts."""

from __future__ import annotations

from typing import Any

from trainguard.api import (
    Command,
    Finding,
    NotKnown,
    Setting,
    Settings,
    Unknown,
    error,
    note,
    warning,
)
from trainguard_deepspeed.readers.backends import backend_faults, meeting_faults
from trainguard_deepspeed.readers.hosts import (
    Refusal,
    Slots,
    apply_filter,
    first_slots,
    parse_filter,
    parse_hostfile,
)

DEFAULT_HOSTFILE = "/job/hostfile"
# The ways in which people say that there is no hostfile.
_NO_HOSTFILE = ("", "none", "null", "/dev/null", DEFAULT_HOSTFILE)


class Selection:
    """`modern` is true from 0.19.7 on, where `--include` is held to the real slots."""

    def __init__(self, command: Command, flags: Settings, *, modern: bool) -> None:
        self.command = command
        self.flags = flags
        self.modern = modern
        self.found: list[tuple[str, Finding]] = []
        self.unknown: Unknown | None = None
        self.slots: Slots | None = None
        # What decides the GPUs of a host, if not the host itself.
        self.decider: Setting[Any] | None = None
        self.has_hostfile = False
        self.mask = command.env.entries.get("CUDA_VISIBLE_DEVICES")
        try:
            self.slots = self._select()
            self._check_mask(self.slots)
        except Refusal as refusal:
            self.slots = None
            self.found.append((refusal.rule, refusal.finding))
        except NotKnown as stop:
            self.unknown = stop.unknown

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
            message = f"The launcher refuses {first} together with {second}: ValueError."
            fix = f"Remove {second.name}; {first.name} alone selects the GPUs."
            raise Refusal("deepspeed-resource-conflict", error(message, fix, second))
        chooser = filters[0] if filters else None
        pool = self._pool(chooser)
        text = chooser.value if chooser else ""
        if self.mask and self.mask.raw and not filters and self._heeds_mask():
            if counts:
                message = (
                    f"{self.mask} becomes an --include list, which the launcher refuses together "
                    f"with {counts[0]}: ValueError."
                )
                fix = f"Remove {counts[0].name}."
                raise Refusal("deepspeed-resource-conflict", error(message, fix, counts[0]))
            chooser, text = self.mask, f"localhost:{self.mask.value}"
        active = self._filtered(pool, chooser, text) if chooser else pool
        active = self._trimmed(active)
        for fault in backend_faults(self.flags, active, [*filters, *counts], modern=self.modern):
            raise Refusal("deepspeed-launcher-backend", fault)
        for fault in meeting_faults(self.flags, active, self.command.placement):
            self.found.append(("deepspeed-hosts-never-meet", fault))
        return active

    def _heeds_mask(self) -> bool:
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
            reached = "no_ssh" not in self.flags and not chooser
            return parse_hostfile(
                document, flag or default, placement.allocated_nodes.raw, reached=reached
            )
        near = files.lookalike(path) if meant else None
        fix = f"Did you mean {near}?" if near else "Pass --hostfile a file of `HOST slots=N` lines."
        if path == DEFAULT_HOSTFILE:
            self._allow_for_the_clusters_hostfile(flag, chooser, fix)
        if self._count("num_nodes") > 1:
            lack = f"{flag} does not exist" if meant else "there is no hostfile"
            message = f"{self.flags['num_nodes']} needs several hosts, but {lack}: ValueError."
            raise Refusal(
                "deepspeed-hostfile-missing", error(message, fix, self.flags["num_nodes"])
            )
        if flag and meant:
            message = f"{flag} does not exist, so the job silently runs on the local node alone."
            self.found.append(("deepspeed-hostfile-missing", warning(message, fix, flag)))
        nodes = placement.nodes if placement.spawner else placement.allocated_nodes
        alone = placement.batch and not placement.accompanied and not meant
        if alone and nodes.known and nodes.value > 1:
            effect = "each node trains alone" if placement.spawner else "the others stay idle"
            message = f"With no hostfile, deepspeed uses one of the {nodes.value} nodes: {effect}."
            self.found.append(("deepspeed-hostfile-missing", warning(message, fix, default)))
        gpus = placement.gpus_per_task or placement.gpus_per_node
        return {"localhost": first_slots(gpus.value) if gpus.known else None}

    def _allow_for_the_clusters_hostfile(
        self, flag: Setting[Any] | None, chooser: Setting[Any] | None, fix: str
    ) -> None:
        """Some clusters put a hostfile at the default path, so its absence here proves little."""
        placement = self.command.placement
        described = placement.gpus_per_node.known or placement.allocated_nodes.known
        if self.command.files.tree is None or (described and not flag):
            return
        needs = self.flags["num_nodes"] if self._count("num_nodes") > 1 else None
        if chooser and not chooser.value.startswith("localhost"):
            needs = chooser
        if needs and not flag:
            message = f"{needs} needs a hostfile, and fails unless the job has {DEFAULT_HOSTFILE}."
            self.found.append(("deepspeed-hostfile-missing", note(message, fix, needs)))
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
            effect = "is silently left out" if active else "leaves no host: IndexError"
            message = (
                f"{flag} names {bare[0]} without slots. Before DeepSpeed 0.19.7 such a host gets "
                f"no GPU, so it {effect}."
            )
            slots = ",".join(map(str, (pool[bare[0]] or range(8))[:16]))
            finding = (warning if active else error)(message, f"Write {bare[0]}:{slots}.", flag)
            if not active:
                raise Refusal("deepspeed-include-bare-host", finding)
            self.found.append(("deepspeed-include-bare-host", finding))
        if not active:
            message = f"{flag} leaves no GPU, so the launcher raises an IndexError."
            raise Refusal("deepspeed-resource-filter", error(message, "Exclude fewer.", flag))
        self._check_devices(flag, active)
        return active

    def _check_devices(self, flag: Setting[Any], active: Slots) -> None:
        """The launcher may pass GPU numbers that a node does not have."""
        gpus = self.command.placement.gpus_per_node
        highest = max((max(slots) for slots in active.values() if slots), default=-1)
        if gpus.known and highest >= gpus.value:
            message = (
                f"{flag} starts a rank on GPU {highest}, but a node has {gpus.value} GPUs. "
                "The launcher does not check, and that rank finds no device."
            )
            fix = f"Use GPU numbers below {gpus.value}."
            raise Refusal("deepspeed-missing-gpu", error(message, fix, flag))

    def _trimmed(self, active: Slots) -> Slots:
        if (nodes := self._count("num_nodes")) > len(active):
            flag = self.flags["num_nodes"]
            message = (
                f"{flag} is more than the {len(active)} hosts of the hostfile, "
                f"so the job silently runs on {len(active)}."
            )
            fix = f"Add hosts to the hostfile, or use {flag.name} {len(active)}."
            self.found.append(("deepspeed-too-few-hosts", warning(message, fix, flag)))
        if nodes > 0:
            active = dict(list(active.items())[:nodes])
        if (gpus := self._count("num_gpus")) > 0:
            self.decider = self.flags["num_gpus"]
            active = dict.fromkeys(active, first_slots(gpus))
        return active

    def _check_mask(self, active: Slots) -> None:
        mask = self.mask
        # Slurm sets it on every node, to all that the job has.
        if not (mask and mask.raw and mask.given) or self.decider is mask:
            return
        allowed = {entry.strip() for entry in mask.value.split(",")}
        used = {slot for slots in active.values() for slot in slots or ()}
        # A list of UUIDs names no numbers to compare with, and usually comes from the scheduler.
        if all(map(str.isdigit, allowed)) and any(str(slot) not in allowed for slot in used):
            cause = self.decider or self.flags.setting("hostfile", DEFAULT_HOSTFILE, "--hostfile")
            message = (
                f"{cause} makes the launcher ignore {mask}, so the job runs on GPUs "
                f"{','.join(map(str, sorted(used)[:16]))}."
            )
            host = next(iter(active))
            fix = f"Select the GPUs with --include {host}:{mask.value} alone."
            self.found.append(("deepspeed-visible-devices-ignored", warning(message, fix, mask)))
