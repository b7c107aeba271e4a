"""Rules that compare ranks with GPUs, and launchers with nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from trainguard.builtin.torchrun import TORCHRUN
from trainguard.engine.rule import rule
from trainguard.launchers.addresses import is_own_host
from trainguard.launchers.devices import device_mask
from trainguard.launchers.plain_python import looks_like_training
from trainguard.model.findings import Finding, error, note, warning
from trainguard.model.launch import Launch
from trainguard.model.settings import Setting
from trainguard.util.wording import counted


def stated(setting: Setting[Any]) -> str:
    """Return the setting with its value, and a remark if it is a default."""
    is_option = setting.name.startswith("-") or "_" in setting.name or setting.name.isupper()
    return setting.describe() if is_option else str(setting)


def several_nodes(launch: Launch) -> bool:
    """Return whether the launchers of several nodes have to find each other."""
    return bool(launch.launcher and launch.topology.rendezvous) and launch.topology.nodes.value > 1


def tasks_are_ranks(launch: Launch) -> bool:
    """Return whether the scheduler starts the training processes itself, with no launcher."""
    return launch.launcher is not None and launch.launcher == launch.placement.spawner


def own_rank_example(launch: Launch) -> str:
    """Return a command that runs the launcher on every node, each with its own node rank."""
    rendezvous, scheduler = launch.topology.rendezvous, launch.placement.scheduler
    program = launch.tool or launch.launcher
    if rendezvous is None or rendezvous.backend.raw != "static":
        return f"`{scheduler.on_each_node.format(f'{program} ...')}`"
    name = rendezvous.node_rank.name
    command = f"{program} --{name.lstrip('-')} {scheduler.node_rank} ..."
    if name.isupper():
        command = f"{name}={scheduler.node_rank} {program} ..."
    if not scheduler.starts_all_nodes:
        command = scheduler.on_each_node.format(f"bash -c '{command}'")
    return f"`{command}`"


def may_join_other_jobs(launch: Launch) -> bool:
    """Return whether this one-node job is written to join jobs that are submitted separately.

    The user has then chosen its node rank, or an address that does not come from the job itself.
    """
    rendezvous, placement = launch.topology.rendezvous, launch.placement
    is_job = placement.batch or placement.spawner or placement.scheduler.starts_all_nodes
    if not (rendezvous and is_job and placement.scheduler.jobs_may_join):
        return False
    if placement.allocated_nodes.raw != 1:
        return False
    address, rank = rendezvous.address, rendezvous.node_rank
    # A command that srun or mpirun spreads is meant to cover the whole job.
    is_spread = placement.spawner and not placement.scheduler.starts_all_nodes
    chosen = address.given and not is_own_host(address.raw) and not is_spread
    if rendezvous.backend.raw != "static":
        return chosen and address.known
    return rank.given and (rank.raw != 0 or chosen)


def _tasks_work_apart(launch: Launch) -> bool:
    """Return whether each task has its own arguments, rendezvous or GPUs, as in a sweep."""
    rendezvous, mask = launch.topology.rendezvous, device_mask(launch.env, launch.placement)
    words = launch.program.words if launch.program else ()
    if any(word.varies and not word.text.startswith("--local-rank") for word in words):
        return True
    if rendezvous and (rendezvous.port.varies or rendezvous.address.varies):
        return True
    return bool(mask and mask.varies)


def _needs_no_gpu(launch: Launch) -> bool:
    """Return whether this batch job asks for no GPU and does not train. It may only tokenize."""
    gpus = launch.placement.gpus_per_node
    asks_for_gpus = "SLURM_JOB_GPUS" in launch.env or gpus.origin.file
    if not launch.placement.batch or asks_for_gpus or launch.frameworks:
        return False
    program = launch.program
    return program is not None and not (
        device_mask(launch.env, launch.placement) or looks_like_training(program)
    )


@rule(
    "ranks-exceed-gpus",
    "error",
    evidence="NCCL's source, which refuses two ranks on one device, and torch.cuda.set_device",
)
def ranks_exceed_gpus(launch: Launch) -> Iterable[Finding]:
    """A node runs more ranks than it has visible GPUs.

    Either a rank asks for a device that does not exist ("invalid device ordinal"), or two ranks use
    one device and NCCL refuses them ("Duplicate GPU detected"). Start one rank per GPU.

    This is not reported for a job that hides every GPU, or that allows shared GPUs with
    `NCCL_MULTI_RANK_GPU_ENABLE`. Nor is it reported for a batch job that asks for no GPU and whose
    program shows no sign of training.
    """
    topology, placement = launch.topology, launch.placement
    if launch.launcher in (None, "python"):
        return
    if (
        "NCCL_MULTI_RANK_GPU_ENABLE" in launch.env
        and launch.env["NCCL_MULTI_RANK_GPU_ENABLE"].raw != "0"
    ):
        return
    ranks, mask = topology.ranks_per_node, device_mask(launch.env, launch.placement)
    gpus, count = topology.visible_gpus, ranks.raw
    if topology.listed_nodes:
        fullest = max(topology.listed_nodes, key=lambda node: len(node.ranks))
        gpus, count = topology.gpus_per_node, len(fullest.ranks)
    if count == 1 or topology.visible_gpus.raw == 0 or _needs_no_gpu(launch):
        return
    if tasks_are_ranks(launch):
        if not launch.frameworks:
            return  # its tasks may not use GPUs
        if placement.scheduler.assigns_gpus or mask is None or mask.varies:
            gpus = topology.gpus_per_node  # each task may be shown a different GPU
    if not gpus.known and topology.gpus_per_node.known:
        gpus = topology.gpus_per_node
    count = count if isinstance(count, int) else ranks.value
    if not 0 < gpus.value < count:
        return
    cause, other = f"{gpus} gives it", "spread the job over more nodes"
    if mask and mask.name in gpus.name:
        cause = f"{mask} shows it"
        if not (topology.gpus_per_node.known and topology.gpus_per_node.value < count):
            other = f"list {count} GPUs in {mask.name}"
    # A derived count is named after its formula, and adding the value would make that unreadable.
    source = ranks.name if " / " in ranks.name else ranks
    yield error(
        f"{source} starts {count} ranks on a node, but {cause} only {counted(gpus.value, 'GPU')}. "
        "A rank will find no device, or NCCL will refuse two ranks on one device.",
        f"Start {counted(gpus.value, 'rank')} per node, or {other}.",
        ranks,
    )


@rule("nodes-never-start", "error")
def nodes_never_start(launch: Launch) -> Iterable[Finding]:
    """The launcher waits for more nodes than the job starts it on.

    torchrun and `accelerate launch` start the ranks of one node, so they must run once on each
    node. A Slurm or PBS batch script runs only on the first node, so it needs `srun` or `mpirun`
    before the launcher. The launchers that do start wait for the others, by default for 10 to 15
    minutes, and then fail.

    This is only a note if a job of one node seems written to join another job, because it sets its
    own node rank or the address of another host.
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
    waits = f"{nodes} makes the launcher wait for {nodes.value} nodes, but"
    if allocated.known and allocated.given and allocated.value < nodes.value:
        cause = f"{allocated} gives the job only {allocated.value}"
        fix = f"Set {nodes.name} to {allocated.value}, or raise {allocated.name}."
    elif placement.accompanied or (placement.spawner and allocated.raw != placement.nodes.raw):
        return  # the other launchers may be started one by one
    elif placement.spawner:
        cause = f"{placement.spawner} starts it on only {started}"
        fix = f"Start it on {nodes.value} nodes, or set {nodes.name} to {started}."
    else:
        cause = "a batch script runs only on the first node, and nothing starts it on the others"
        fix = f"Start it on every node: {own_rank_example(launch)}."
    if may_join_other_jobs(launch):
        message = f"{waits} {cause}. It trains only if other jobs start the remaining nodes."
        yield note(message, f"Submit the other nodes' jobs too. If there are none: {fix}", nodes)
    else:
        yield error(f"{waits} {cause}. The job hangs.", fix, nodes)


@rule("launcher-repeated-on-node", "error")
def launcher_repeated_on_node(launch: Launch) -> Iterable[Finding]:
    """srun, mpirun or pbsdsh starts several copies of a launcher on each node.

    Each copy starts the ranks of a whole node. The copies then compete for the rendezvous port or
    for the node ranks. If each copy picks a free port, they train the same model several times on
    the same GPUs. Start one task per node.
    """
    placement, rendezvous = launch.placement, launch.topology.rendezvous
    if not (rendezvous and placement.spawner) or placement.tasks_per_node.value < 2:
        return
    tasks, nodes, port = placement.tasks_per_node, launch.topology.nodes, rendezvous.port
    if _tasks_work_apart(launch):
        return
    start = (
        f"{tasks} makes {placement.spawner} start {tasks.value} copies of "
        f"{launch.tool or launch.launcher} on each node."
    )
    fix = f"{placement.scheduler.one_task_per_node}. The launcher starts the node's ranks itself."
    if placement.nodes.value * tasks.value <= nodes.value:
        # Each task may play the part of a node, if it uses only its share of the GPUs.
        ranks, gpus = launch.topology.ranks_per_node, placement.gpus_per_node
        is_shared = ranks.known and gpus.known and not placement.gpus_per_task
        if is_shared and ranks.value <= gpus.value < ranks.value * tasks.value:
            count = ranks.value * tasks.value
            outcome = f"Together they start {count} ranks on {counted(gpus.value, 'GPU')}."
            yield error(f"{start} {outcome}", f"{fix} Count each host once in {nodes.name}.", tasks)
        return
    # On one node, Accelerate finds a free port, and so does a torchrun that is given no port.
    fixed = rendezvous.backend.raw == "static" and port.given and port.raw != 0
    if nodes.value > 1 or rendezvous.needs_port or (fixed and TORCHRUN in launch):
        outcome = f"That is more than {stated(nodes)} expects, so they compete for {port.name}."
        yield error(f"{start} {outcome}", fix, tasks)
    else:
        outcome = f"They compete for {port.name}, or run the same job side by side."
        yield warning(f"{start} {outcome}", fix, tasks)


@rule("nodes-unused", "warning")
def nodes_unused(launch: Launch) -> Iterable[Finding]:
    """The job has more nodes than its launcher is told to use.

    If the launcher is started on every node and is told to use one, each node trains alone. If it
    is told to use too few, the remaining nodes wait. In a batch script with no `srun` or `mpirun`,
    the other nodes stay idle. Take the launcher's node count from the scheduler, for example from
    `$SLURM_NNODES`.
    """
    placement, nodes = launch.placement, launch.topology.nodes
    have = placement.nodes if placement.spawner else placement.allocated_nodes
    if not (launch.topology.rendezvous and have.known and have.value > 1):
        return
    if nodes.value >= have.value or (placement.spawner and placement.tasks_per_node.value > 1):
        return
    message = f"{stated(nodes)} uses only {nodes.value} of the {have.value} nodes of {have}, so"
    if placement.spawner:
        if not _tasks_work_apart(launch):
            outcome = "each node trains alone" if nodes.value == 1 else "the others never train"
            yield warning(f"{message} {outcome}.", f"Set {nodes.name} to {have.value}.", nodes)
    elif not placement.accompanied and (nodes.value == 1 or not placement.batch):
        fix = f"Set {nodes.name} to {have.value} and start it on each node, or ask for fewer nodes."
        yield (warning if placement.batch else note)(f"{message} the others stay idle.", fix, nodes)
