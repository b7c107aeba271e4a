"""How many processes `accelerate launch` starts, and how its nodes meet."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import (
    Finding,
    Launch,
    either,
    error,
    nearest_multiples,
    note,
    rule,
    warning,
)
from trainguard_accelerate.messages import mode_choice
from trainguard_accelerate.readers.launcher import INVOCATION
from trainguard_accelerate.readers.topology import starts_nodes_from_hostfile
from trainguard_accelerate.sections import (
    ACCELERATE,
    ACCELERATE_YAML,
)


@rule("accelerate-process-count", "error", needs=ACCELERATE)
def process_count(launch: Launch) -> Iterator[Finding]:
    """`num_processes` is the total for all machines, and it does not fit `num_machines`.

    Each machine starts `num_processes // num_machines` ranks. The launcher silently drops a
    remainder, and fails if the result is zero. If `num_processes` is the count for one node, GPUs
    stay idle on every node. One rank on a machine with several GPUs may be intended, so that is
    only a note.
    """
    merged = launch[ACCELERATE]
    processes, machines = merged["num_processes"], merged.num_machines
    if launch.is_lone_config or launch[INVOCATION].mode.raw in ("NO", "XLA"):
        return
    if processes.raw in (None, -1) or (machines.raw == 1 and not processes.known):
        return
    total, count = processes.value, max(machines.value, 1)
    per_machine = total // count
    gpus = launch.topology.visible_gpus
    idle = per_machine == 1 and gpus.known and gpus.value > 1
    if per_machine >= 1 and count == 1 and not idle:
        return
    totals = [gpus.value * count] if gpus.known else nearest_multiples(total, count)
    fix = f"Write {processes.written_as(either(totals))}."
    said = f"{processes.describe()} is the total for {machines.describe()}"
    if per_machine < 1:
        yield error(
            f"{said}. That is less than one rank per machine, so torchrun fails.", fix, processes
        )
    elif total % count:
        message = (
            f"{said}, and it is rounded down. Only {per_machine * count} ranks start,"
            f" {per_machine} on each machine."
        )
        yield warning(message, fix, processes)
    elif total == gpus.value:
        message = (
            f"{said}, not the count per machine. Each machine uses only {per_machine} of its"
            f" {total} GPUs."
        )
        yield warning(message, fix, processes)
    elif idle:
        message = f"{said}, so each machine runs one rank, although it has {gpus.value} GPUs."
        yield note(message, fix, processes)


@rule("accelerate-single-process", "warning", needs=ACCELERATE)
def single_process(launch: Launch) -> Iterator[Finding]:
    """Several processes are requested, but only one starts because no distributed mode is chosen.

    With `distributed_type: 'NO'`, the launcher runs the script once, whatever `num_processes` is.
    The same happens on a machine with one GPU if there is no config file.
    """
    merged, mode = launch[ACCELERATE], launch[INVOCATION].mode
    processes = merged["num_processes"]
    if (
        launch.is_lone_config
        or mode.raw != "NO"
        or not processes.given
        or processes.value in (None, -1)
    ):
        return
    config = launch.get(ACCELERATE_YAML)
    kind = config.entries.get("distributed_type") if config else None
    on_cpu = any(merged.setting(key).raw for key in ("cpu", "use_cpu", "mpirun_hostfile"))
    refused = config is not None and (kind is None or kind.raw not in ("NO", False, None))
    if on_cpu or refused or processes.value <= 1:
        return
    cause = f"{kind} chooses no distributed mode" if kind else "it sees only one GPU"
    yield warning(
        f"The launcher ignores {processes} and starts a single process, because {cause}.",
        "Set distributed_type: MULTI_GPU, or pass --multi_gpu.",
        kind or processes,
    )


@rule("accelerate-machines-incomplete", "error", needs=ACCELERATE)
def machines_incomplete(launch: Launch) -> Iterator[Finding]:
    """A launch on several machines lacks a setting that the launcher needs.

    Without a config file, `--machine_rank` has no default, even under c10d. With `--same_network`,
    the launcher gives c10d no endpoint, so each node waits alone. A launch with no distributed mode
    needs the address and port of the main process. A `$VARIABLE` in the config file is not
    expanded.
    """
    merged, mode = launch[ACCELERATE], launch[INVOCATION].mode
    machines, rank = merged.num_machines, merged.machine_rank
    if launch.is_lone_config or machines.value <= 1 or mode.value == "XLA":
        return
    if mode.value == "NO":
        for key in ("main_process_ip", "main_process_port"):
            needed = key.endswith("ip") or launch.versions.match("accelerate", ">=1.8")
            if merged[key].raw is None and needed:
                message = (
                    f"{machines} needs {merged[key].name}, which is not set, so the launcher fails."
                )
                yield error(message, f"Pass --{key}.", machines)
        return
    backend, same_network = merged.rdzv_backend, merged["same_network"]
    if rank.raw is None:
        # The job's nodes may have a default config file, although there is none here. That would
        # not help a static rendezvous under srun, because all nodes would get the same rank.
        may_have_default = launch.origin.file is not None and ACCELERATE_YAML not in launch
        message = f"{machines} needs {rank.name}, which is not set, so the launcher fails"
        fix = "Pass --machine_rank with a different value on each node, starting from 0."
        if may_have_default and not (launch.placement.spawner and backend.raw == "static"):
            yield warning(f"{message}, unless the nodes have a default config file.", fix, machines)
        else:
            yield error(f"{message}.", fix, machines)
    address = merged.main_process_ip
    if address.known and "$" in str(address.value) and not address.name.startswith("-"):
        message = f"{address} is not expanded, so the nodes cannot find that host."
        yield error(message, f"Pass --main_process_ip {address.value} as a flag.", address)
    if (
        backend.raw == "c10d"
        and same_network.value
        and not starts_nodes_from_hostfile(merged, mode)
    ):
        yield error(
            f"With {same_network}, {address.name} is not passed to {backend}, so"
            " each node waits for the others on localhost.",
            f"Remove {same_network}.",
            same_network,
        )


@rule("accelerate-deepspeed-hostfile", "warning", needs=ACCELERATE)
def deepspeed_hostfile(launch: Launch) -> Iterator[Finding]:
    """DeepSpeed on several machines has no hostfile, so it trains on one.

    Unless `deepspeed_multinode_launcher` is `standard`, Accelerate hands the job to the `deepspeed`
    launcher, which finds its nodes in `deepspeed_hostfile`. Without that file it uses the local
    machine alone.
    """
    merged, mode = launch[ACCELERATE], launch[INVOCATION].mode
    if (
        launch.program is None
        or not starts_nodes_from_hostfile(merged, mode)
        or merged.num_machines.value <= 1
    ):
        return
    hostfile, launcher = merged.deepspeed_hostfile, merged.deepspeed_multinode_launcher
    if hostfile.value and launch.program.files.read(str(hostfile.value)):
        return
    lacking = f"{hostfile} does not exist" if hostfile.value else f"there is no {hostfile.name}"
    yield warning(
        f"With {mode_choice(mode)} and {merged.num_machines}, the launcher reads its machines from"
        f" a hostfile, because {launcher.name} is {launcher.value or 'pdsh by default'}. But"
        f" {lacking}, so the job runs on this machine alone.",
        f"Write {launcher.written_as('standard')} and start the launcher on every node, or name a"
        " hostfile.",
        hostfile if hostfile.value else merged.num_machines,
    )
