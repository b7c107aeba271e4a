"""Ranks against GPUs, and launchers against nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from trainguard.engine.rule import rule
from trainguard.launchers.devices import device_mask
from trainguard.launchers.plain_python import looks_like_training
from trainguard.model.findings import Finding, error, note, warning
from trainguard.model.launch import Launch
from trainguard.model.settings import Setting


def stated(setting: Setting[Any]) -> str:
    """The setting with its value, marked if the user never wrote it."""
    spelt = setting.name.startswith("-") or "_" in setting.name
    return f"{setting} (the default)" if spelt and not setting.given else str(setting)


def several_nodes(launch: Launch) -> bool:
    """Whether a launcher on each node is to meet the others."""
    return bool(launch.launcher and launch.topology.rendezvous) and launch.topology.nodes.value > 1


def own_rank_example(launch: Launch) -> str:
    """A command that runs the launcher on every node, each with its own node rank."""
    meeting, mpi = launch.topology.rendezvous, launch.placement.spawner == "mpirun"
    spawner, variable = ("mpirun", "$OMPI_COMM_WORLD_RANK") if mpi else ("srun", "$SLURM_NODEID")
    if meeting is None or meeting.backend.raw != "static":
        return f"{spawner} {launch.launcher} ..."
    name = meeting.node_rank.name
    if name.isupper():
        return f"{spawner} bash -c '{name}={variable} {launch.launcher} ...'"
    return f"{spawner} bash -c '{launch.launcher} --{name.lstrip('-')} {variable} ...'"


def _tasks_work_apart(launch: Launch) -> bool:
    """Whether each task has arguments or a port of its own, as in a sweep."""
    meeting, mask = launch.topology.rendezvous, device_mask(launch.env)
    words = launch.program.words if launch.program else ()
    own = [word.varies and not word.text.startswith("--local-rank") for word in words]
    return any(own) or bool(meeting and meeting.port.varies) or bool(mask and mask.varies)


def _needs_no_gpu(launch: Launch) -> bool:
    """A Slurm job that asks for no GPU and does not train, such as one that tokenizes."""
    if not launch.placement.batch or "SLURM_JOB_GPUS" in launch.env or launch.frameworks:
        return False
    program = launch.program
    return program is not None and not (device_mask(launch.env) or looks_like_training(program))


@rule(
    "ranks-exceed-gpus",
    "error",
    evidence="NCCL's source, which refuses two ranks on one device, and torch.cuda.set_device",
)
def ranks_exceed_gpus(launch: Launch) -> Iterable[Finding]:
    """A node runs more ranks than it has visible GPUs.

    Either a rank asks for a device that is not there ("invalid device ordinal"), or two ranks land
    on one device and NCCL refuses them ("Duplicate GPU detected"). Start one rank per GPU. A job
    that hides every GPU is taken to run on CPUs, as is a Slurm job that asks for none and whose
    program shows no sign of training.
    """
    topology, placement = launch.topology, launch.placement
    if launch.launcher in (None, "python"):
        return
    ranks, mask = topology.ranks_per_node, device_mask(launch.env)
    gpus, count = topology.visible_gpus, ranks.raw
    if topology.listed_nodes:
        fullest = max(topology.listed_nodes, key=lambda node: len(node.ranks))
        gpus, count = topology.gpus_per_node, len(fullest.ranks)
    if count == 1 or topology.visible_gpus.raw == 0 or _needs_no_gpu(launch):
        return
    if launch.launcher == placement.spawner:
        if not launch.frameworks:
            return  # its tasks may not use GPUs
        # The tasks are the ranks, and each may be shown a different GPU.
        if placement.spawner == "srun" or mask is None or mask.varies:
            gpus = topology.gpus_per_node
    if not gpus.known and topology.gpus_per_node.known:
        gpus = topology.gpus_per_node
    count = count if isinstance(count, int) else ranks.value
    if not 0 < gpus.value < count:
        return
    hidden = mask is not None and mask.name in gpus.name
    cause = f"{mask} shows it" if hidden else f"{gpus} gives it"
    other = "spread the job over more nodes"
    if (
        mask
        and hidden
        and not (topology.gpus_per_node.known and topology.gpus_per_node.value < count)
    ):
        other = f"list {count} GPUs in {mask.name}"
    # A derived count is named after its formula, which the value would only garble.
    source = ranks.name if " / " in ranks.name else ranks
    yield error(
        f"{source} starts {count} ranks on a node, but {cause} only {gpus.value} "
        f"GPU{'s' * (gpus.value > 1)}, so a rank finds no device or NCCL refuses two on one.",
        f"Start {gpus.value} per node, or {other}.",
        ranks,
    )


@rule("nodes-never-start", "error")
def nodes_never_start(launch: Launch) -> Iterable[Finding]:
    """The launcher waits for more nodes than the job starts it on.

    torchrun and `accelerate launch` start the ranks of one node, and must be run once on each. A
    Slurm batch script runs on the first node alone, so it needs `srun` before the launcher. The
    launchers that do start wait for the rest, by default for 10 to 15 minutes, and then fail.
    """
    placement, nodes = launch.placement, launch.topology.nodes
    allocated = placement.allocated_nodes
    if not (placement.spawner or placement.batch or allocated.known) or not several_nodes(launch):
        return
    if placement.spawner:
        started = placement.nodes.value * placement.tasks_per_node.value
    else:
        started = 1 if placement.batch else allocated.value
    if started >= nodes.value:
        return
    if allocated.known and allocated.given and allocated.value < nodes.value:
        cause = f"{allocated} gives the job only {allocated.value}"
        fix = f"Ask for {nodes.value} nodes, or set {nodes.name} to {allocated.value}."
    elif placement.accompanied or (placement.spawner and allocated.raw != placement.nodes.raw):
        return  # the others may be started one by one
    elif placement.spawner:
        cause = f"{placement.spawner} starts the launcher on only {started}"
        fix = f"Start it on {nodes.value} nodes, or set {nodes.name} to {started}."
    else:
        cause = "a batch script runs on the first node only, and no srun starts the launcher"
        cause += " on the others"
        fix = f"Start it on every node: {own_rank_example(launch)}."
    yield error(f"{nodes} waits for {nodes.value} nodes, but {cause}, so it hangs.", fix, nodes)


@rule("launcher-repeated-on-node", "error")
def launcher_repeated_on_node(launch: Launch) -> Iterable[Finding]:
    """srun or mpirun starts several copies of a launcher on each node.

    Each copy starts a whole node's ranks. The copies clash over the rendezvous port or its seats,
    or, where each picks a free port, train the same model several times on the same GPUs. Give
    srun one task per node.
    """
    placement, meeting = launch.placement, launch.topology.rendezvous
    if not (meeting and placement.spawner) or placement.tasks_per_node.value < 2:
        return
    tasks, nodes = placement.tasks_per_node, launch.topology.nodes
    # Each task may stand for a node of its own, with its share of the GPUs.
    if placement.nodes.value * tasks.value <= nodes.value or _tasks_work_apart(launch):
        return
    start = f"{tasks} makes {placement.spawner} start {tasks.value} copies of {launch.launcher}"
    one = "--ntasks-per-node=1" if placement.spawner == "srun" else "-npernode 1"
    fix = f"Give {placement.spawner} {one}; the launcher starts the node's ranks itself."
    # On one node, Accelerate and a torchrun that is given no port find a free one.
    fixed = meeting.backend.raw == "static" and meeting.port.given and meeting.port.raw != 0
    if nodes.value > 1 or meeting.needs_port or (fixed and "torch" in str(launch.launcher)):
        outcome = f"more than {stated(nodes)} expects, so they clash over {meeting.port.name}"
        yield error(f"{start} on each node, {outcome}.", fix, tasks)
    else:
        outcome = f"so they clash over {meeting.port.name} or run the same job side by side"
        yield warning(f"{start} on each node, {outcome}.", fix, tasks)


@rule("nodes-unused", "warning")
def nodes_unused(launch: Launch) -> Iterable[Finding]:
    """The job has more nodes than its launcher is told of.

    Under srun or mpirun, a launcher that is told of one node trains alone on each, and one that is
    told of too few leaves the rest waiting. In a batch script with no srun, the other nodes stay
    idle. Derive the launcher's node count from `$SLURM_NNODES`.
    """
    placement, nodes = launch.placement, launch.topology.nodes
    have = placement.nodes if placement.spawner else placement.allocated_nodes
    if not (launch.topology.rendezvous and have.known and have.value > 1):
        return
    if nodes.value >= have.value or (placement.spawner and placement.tasks_per_node.value > 1):
        return
    message = f"{stated(nodes)} covers {nodes.value} of the {have.value} nodes of {have}, so "
    fix = f"Set {nodes.name} to {have.value} and start the launcher on each, or ask for fewer."
    if placement.spawner:
        if not _tasks_work_apart(launch):
            outcome = "each node trains alone" if nodes.value == 1 else "the rest never train"
            yield warning(f"{message}{outcome}.", f"Set {nodes.name} to {have.value}.", nodes)
    elif not placement.accompanied and (nodes.value == 1 or not placement.batch):
        yield (warning if placement.batch else note)(f"{message}the rest stay idle.", fix, nodes)
