"""Rules about how the training program is started, and what it gets from its launcher."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trainguard.builtin.rules.topology import tasks_are_ranks
from trainguard.builtin.torchrun import TORCHRUN
from trainguard.engine.rule import rule
from trainguard.frameworks.script_source import source_of
from trainguard.launchers.addresses import is_loopback
from trainguard.launchers.torchrun_flags import LEGACY
from trainguard.model.findings import Finding, error, note
from trainguard.model.launch import Launch


@rule("torchrun-not-a-script", "error")
def torchrun_not_a_script(launch: Launch) -> Iterable[Finding]:
    """torchrun is told to run something that is not a Python script.

    torchrun puts `python` before its first positional argument, so `torchrun python train.py` looks
    for a script named `python`. A shell script needs `--no-python`, and `-m` takes a module's name.
    """
    parsed = launch.get(TORCHRUN)
    if parsed is None or parsed.malformed or parsed.unrecognized or not parsed.rest:
        return
    options, script = parsed.settings, parsed.rest[0]
    name = script.text.rpartition("/")[2]
    if not re.fullmatch(r"python[\d.]*|bash|.*\.sh", name) and "module" not in options:
        return
    if options.value("no_python") or options.value("run_path"):
        return
    if not options.value("module"):
        fix = f"Remove {name}." if name.startswith("python") else "Add --no-python."
        message = f"{launch.launcher} runs {script.text} as a Python script, so every rank fails."
        yield error(message, fix, script.origin)
    elif name.endswith(".py"):
        message = f"{options['module']} treats {script.text} as a module name, so every rank fails."
        yield error(message, f"Remove {options['module'].name}.", script.origin)


@rule("local-rank-flag-refused", "error")
def local_rank_flag_refused(launch: Launch) -> Iterable[Finding]:
    """The script takes `--local_rank`, but `torch.distributed.launch` passes `--local-rank`.

    The spelling changed in torch 2.0, and argparse exits with "unrecognized arguments". This is
    reported only if the script can be read, and if it builds and runs its own parser.
    """
    program = launch.program
    if launch.launcher != LEGACY or not program or not program.words[1:]:
        return
    script = program.words[0]
    if program.words[1].text != "--local-rank=0" or not script.text.endswith(".py"):
        return
    flags = source_of(launch).argparse_flags or ()
    if "--local_rank" not in flags or "--local-rank" in flags:
        return
    if launch.versions.match("torch", ">=2"):
        yield error(
            f"{LEGACY} passes --local-rank, but {script.text} defines only --local_rank, so every "
            "rank exits with unrecognized arguments.",
            'Define both spellings: parser.add_argument("--local-rank", "--local_rank", ...).',
            script.origin,
        )


@rule(
    "tasks-never-meet",
    "error",
    evidence="torch.distributed's env:// rendezvous, which reads MASTER_ADDR",
)
def tasks_never_meet(launch: Launch) -> Iterable[Finding]:
    """The tasks on several nodes are all told that MASTER_ADDR is localhost.

    The tasks on the other nodes then look for rank 0 on their own node, and wait until they time
    out. For a program that no plugin knows, this is a note, since it may set the variable itself.
    """
    scheduler = launch.placement.scheduler
    # Under MPI, frameworks ask MPI for the address and overwrite the variable.
    if not tasks_are_ranks(launch) or scheduler.shares_address or "MASTER_ADDR" not in launch.env:
        return
    address, nodes = launch.env["MASTER_ADDR"], launch.placement.nodes
    if not is_loopback(address.raw) or address.varies or nodes.value < 2:
        return
    yield (error if launch.frameworks and "RANK" in launch.env else note)(
        f"{address} makes each node connect to itself. Unless the program sets it again, the tasks "
        f"on the {nodes.value} nodes never find each other, and the job hangs.",
        f"Set MASTER_ADDR to the name of the first node: {scheduler.first_node}.",
        address,
    )


@rule(
    "task-rank-repeated",
    "error",
    evidence="torch.distributed's env:// rendezvous, which reads RANK and WORLD_SIZE",
)
def task_rank_repeated(launch: Launch) -> Iterable[Finding]:
    """Every task of a job gets the same RANK.

    `export RANK=$SLURM_PROCID` in a batch script is expanded once, to 0. Every task then joins as
    rank 0 and waits for the others. Export it inside the task. For a program that no plugin knows,
    this is a note, since it may set the variable itself.
    """
    spawner, env = launch.placement.spawner, launch.env
    if not tasks_are_ranks(launch) or "RANK" not in env or "WORLD_SIZE" not in env:
        return
    rank = env["RANK"]
    if rank.varies or not rank.known or launch.topology.world_size.value < 2:
        return
    if launch.placement.nodes.value * launch.placement.tasks_per_node.value < 2:
        return
    scheduler = launch.placement.scheduler
    example = f"bash -c 'RANK=${scheduler.task_rank_variable} python ...'"
    if not scheduler.starts_all_nodes:
        example = f"{spawner} {example}"
    yield (error if launch.frameworks else note)(
        f"{rank} is the same in every task that {spawner} starts. Unless the program sets it "
        f"again, each task joins as rank {rank.value}, and the job hangs.",
        f"Set it in each task: {example}.",
        rank,
    )
