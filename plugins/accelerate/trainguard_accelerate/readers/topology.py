"""The nodes, ranks and rendezvous that the launcher hands to torchrun or to `deepspeed`."""

from __future__ import annotations

from trainguard.api import Command, Launch, NotKnown, Setting, Settings, Unknown, derive
from trainguard.launchers import build_topology
from trainguard.topology import Rendezvous, Topology

DEFAULT_PORT = 29500
_ONE_NODE = Setting("PET_NNODES", "1", given=False)


def starts_nodes_from_hostfile(merged: Settings, mode: Setting[str]) -> bool:
    """Return whether Accelerate hands the job to the `deepspeed` launcher, and not to torchrun."""
    return (
        mode.raw == "DEEPSPEED"
        and merged["num_machines"].raw != 1
        and merged["deepspeed_multinode_launcher"].raw != "standard"
    )


def read_topology(
    launch: Launch, command: Command, merged: Settings, mode: Setting[str]
) -> Topology:
    processes, machines = merged["num_processes"], merged["num_machines"]
    rendezvous = None

    def ranks_per_node() -> int:
        if mode.raw in ("NO", "XLA"):
            if merged["mpirun_hostfile"].raw or mode.raw == "XLA":
                raise NotKnown(Unknown("the ranks of a CPU or TPU job are not read"))
            return 1
        if not isinstance(processes.value, int) or not 0 < machines.value <= processes.value:
            raise NotKnown(Unknown(f"{processes} and {machines} do not start any rank"))
        return int(processes.value // machines.value)

    name = processes.name if machines.raw == 1 else f"{processes.name} / {machines.name}"
    per_node = derive(name, ranks_per_node, processes.origin)
    nodes = machines
    if mode.raw == "NO":
        # The script may still join a group by itself, as one task among several.
        alone = machines.raw == 1 and command.placement.spawner is None
        nodes = Setting("nodes", 1 if alone else Unknown("no process group is set up"), given=False)
    elif starts_nodes_from_hostfile(merged, mode):
        nodes = derive("hosts", lambda: _hosts(command, merged), machines.origin)
        if any(merged[f"deepspeed_{way}clusion_filter"].raw for way in ("in", "ex")):
            per_node = per_node.holding(Unknown("a filter on the hostfile picks the GPUs"))
    elif machines.raw == 1 and command.env.entries.get("PET_NNODES", _ONE_NODE).raw != "1":
        # For one machine the launcher gives torchrun no node count, so torchrun reads the
        # variables that an operator such as Kubeflow sets. num_processes is then per node.
        nodes = command.env["PET_NNODES"].convert(int)
    elif mode.known and mode.raw != "XLA":
        rendezvous = _rendezvous(launch, merged)
    return build_topology(command.placement, launch.env, nodes, per_node, rendezvous)


def _hosts(command: Command, merged: Settings) -> int:
    if unknown := merged["deepspeed_multinode_launcher"].unknown or merged["num_machines"].unknown:
        raise NotKnown(unknown)
    path = merged["deepspeed_hostfile"].value
    document = command.files.read(str(path)) if path else None
    if document is None:
        return 1
    return sum(line.strip()[:1] not in ("", "#") for line in document.text.splitlines())


def _rendezvous(launch: Launch, merged: Settings) -> Rendezvous:
    address, port, rank = (
        merged[dest] for dest in ("main_process_ip", "main_process_port", "machine_rank")
    )
    backend = merged["rdzv_backend"]
    if merged["num_machines"].raw == 1:
        # On one machine neither the address nor the rank is passed on.
        address = Setting(address.name, "127.0.0.1", given=False)
        rank = Setting(rank.name, 0, given=False)
    elif backend.raw == "c10d" and merged["same_network"].raw is True:
        address = address.holding(Unknown("--same_network keeps the address from c10d"))
    if address.raw == "":
        address = address.holding(None)
    if rank.raw is None:
        rank = rank.holding(Unknown(f"{rank.name} is missing"))
    if port.raw is None:
        port = Setting(port.name, DEFAULT_PORT, port.origin, given=False)
    standalone = Setting("standalone", False, given=False)
    old = derive("", lambda: launch.versions.match("accelerate", "<1.8")).raw is True
    picks_port = derive("", lambda: launch.versions.match("accelerate", ">=1.7")).raw is not False
    return Rendezvous(backend, address, port, rank, standalone, old and port.raw != 0, picks_port)
