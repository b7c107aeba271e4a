"""How the `deepspeed` launcher reaches its hosts, and what each backend cannot do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainguard.api import Finding, Placement, Setting, Settings, either, error, warning
from trainguard.launchers import is_loopback
from trainguard_deepspeed.readers.hosts import Slots

MPI_BACKENDS = ("openmpi", "mpich", "impi", "mvapich")
BACKENDS = ("pdsh", "slurm", *MPI_BACKENDS)
_USE_MASTER_ADDR = ("pdsh", "mpich", "impi")


def backend_of(flags: Settings) -> Setting[Any]:
    return flags.setting("launcher", "pdsh", "--launcher")


def is_multi_node(flags: Settings, active: Slots) -> bool:
    """Return whether a multi-node backend starts the ranks."""
    return (len(active) > 1 or "force_multi" in flags) and "no_ssh" not in flags


def backend_faults(
    flags: Settings, active: Slots, limits: list[Setting[Any]], *, modern: bool
) -> Iterator[Finding]:
    """Yield what makes the launcher fail. `limits` are the flags that select hosts or GPUs."""
    backend = backend_of(flags)
    name = backend.value.lower()
    counts = {len(slots) for slots in active.values() if slots is not None}
    gaps = any(slots and max(slots) >= len(slots) for slots in active.values())
    if name == "slurm" and modern and (len(counts) > 1 or gaps):
        message = (
            f"{backend} needs GPUs 0 to N on every host, with the same N. "
            "The selected GPUs differ from that, so the launcher raises a ValueError."
        )
        yield error(message, "Filter whole hosts only, or use pdsh.", backend)
    if "no_ssh" in flags:
        rank = flags.setting("node_rank", -1, "--node_rank")
        if rank.known and not 0 <= rank.value < len(active):
            message = (
                f"--no_ssh needs a {rank.name} from 0 to {len(active) - 1}. "
                "Without one, the launcher raises an AssertionError."
            )
            yield error(message, f"Give each node its own {rank.name}.", flags["no_ssh"])
    if not is_multi_node(flags, active):
        return
    if name not in BACKENDS:
        message = f"{backend} is not a known backend, so the launcher raises a NotImplementedError."
        yield error(message, f"Use {either(BACKENDS)}.", backend)
    if name in MPI_BACKENDS and limits:
        message = f"{backend} does not support {limits[0]}, so the launcher raises a ValueError."
        yield error(
            message, "Use pdsh, or select the hosts and GPUs with the hostfile only.", backend
        )
    if name in MPI_BACKENDS[1:] and len(counts) > 1:
        message = (
            f"{backend} needs the same slots on every host. "
            "They differ in the hostfile, so the launcher raises a ValueError."
        )
        yield error(message, "Give every host the same slots, or use pdsh.", backend)


def rendezvous_faults(flags: Settings, active: Slots, placement: Placement) -> Iterator[Finding]:
    """Yield what the launcher accepts, although the ranks on different hosts cannot connect."""
    rank = flags.entries.get("node_rank")
    if rank and "no_ssh" not in flags and (rank.varies or (rank.known and rank.value > 0)):
        effect = "starts the whole job again" if len(active) > 1 else "trains alone"
        message = f"{rank} is silently ignored without --no_ssh, so each node {effect}."
        yield warning(message, "Pass --no_ssh, and give every node the same --hostfile.", rank)
    if len(active) < 2 or not is_multi_node(flags, active):
        return
    first, *others = (host.rpartition("@")[2] for host in active)
    address = flags.entries.get("master_addr")
    if address and address.known and backend_of(flags).value.lower() in _USE_MASTER_ADDR:
        fix = f"Remove {address.name}, or set it to {first}."
        if is_loopback(address.value) and not all(map(is_loopback, others)):
            message = (
                f"{address} makes each host connect to itself. "
                f"The ranks on {others[0]} never reach rank 0, so the job hangs."
            )
            yield error(message, fix, address)
        elif address.value in others and address.value != first:
            message = (
                f"The ranks connect to {address}, but rank 0 listens on {first}, "
                "the first host of the hostfile. The job hangs."
            )
            yield error(message, fix, address)
    copies = [each for each in (placement.nodes, placement.tasks_per_node) if each.known]
    several = next((each for each in copies if each.value > 1), None)
    apart = placement.accompanied or any(flag.varies for flag in flags.entries.values())
    if placement.spawner and several and not apart:
        message = (
            f"{placement.spawner} starts several deepspeed launchers ({several}). Each one starts "
            "the whole job on every host of the hostfile, so they compete for the master port."
        )
        fix = f"Run it once, without {placement.spawner}, or give it --no_ssh and --node_rank."
        if placement.scheduler.starts_all_nodes:
            fix = f"Add --no_ssh --node_rank {placement.scheduler.node_rank}, or use torchrun."
        yield error(message, fix, flags.origin)
