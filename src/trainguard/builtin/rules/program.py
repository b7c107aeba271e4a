"""How a launcher starts the training program, and what the program gets from it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trainguard.builtin.rules.rendezvous import NODE_ZERO, is_loopback
from trainguard.builtin.torchrun import TORCHRUN
from trainguard.builtin.torchrun_flags import LEGACY
from trainguard.engine.rule import rule
from trainguard.frameworks.script_source import source_of
from trainguard.model.findings import Finding, error, note
from trainguard.model.launch import Launch


@rule("torchrun-not-a-script", "error")
def torchrun_not_a_script(launch: Launch) -> Iterable[Finding]:
    """What torchrun is told to run is no Python script.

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
        message = f"{options['module']} takes {script.text} for a module, so every rank fails."
        yield error(message, f"Remove {options['module'].name}.", script.origin)


@rule("local-rank-flag-refused", "error")
def local_rank_flag_refused(launch: Launch) -> Iterable[Finding]:
    """The script takes `--local_rank`, but `torch.distributed.launch` passes `--local-rank`.

    The spelling changed in torch 2.0, and argparse exits with "unrecognized arguments". This is
    reported only where the script is at hand and builds and runs its parser by itself.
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


def _tasks_are_ranks(launch: Launch) -> bool:
    return launch.launcher is not None and launch.launcher == launch.placement.spawner


@rule(
    "tasks-never-meet",
    "error",
    evidence="torch.distributed's env:// rendezvous, which reads MASTER_ADDR",
)
def tasks_never_meet(launch: Launch) -> Iterable[Finding]:
    """The tasks of srun on several nodes are all told that MASTER_ADDR is localhost.

    Those on the other nodes then look for rank 0 on their own node, and wait until they time out.
    This is a note for a program that no plugin knows, since it may set the variable again itself.
    """
    if not _tasks_are_ranks(launch) or launch.launcher != "srun" or "MASTER_ADDR" not in launch.env:
        return
    address, nodes = launch.env["MASTER_ADDR"], launch.placement.nodes
    if not is_loopback(address.raw) or address.varies or nodes.value < 2:
        return
    yield (error if launch.frameworks and "RANK" in launch.env else note)(
        f"{address} is each node itself, so unless the program sets it again, the tasks on the "
        f"{nodes.value} nodes never meet and the job hangs.",
        f"Set MASTER_ADDR to {NODE_ZERO}.",
        address,
    )


@rule(
    "task-rank-repeated",
    "error",
    evidence="torch.distributed's env:// rendezvous, which reads RANK and WORLD_SIZE",
)
def task_rank_repeated(launch: Launch) -> Iterable[Finding]:
    """Every task of srun or mpirun inherits the same RANK.

    `export RANK=$SLURM_PROCID` in a batch script is expanded once, to 0. Every task then joins as
    rank 0 and waits for the others. Export it inside the task. This is a note for a program that
    no plugin knows, since it may set the variable again itself.
    """
    spawner, env = launch.placement.spawner, launch.env
    if not _tasks_are_ranks(launch) or "RANK" not in env or "WORLD_SIZE" not in env:
        return
    rank = env["RANK"]
    if rank.varies or not rank.known or launch.topology.world_size.value < 2:
        return
    if launch.placement.nodes.value * launch.placement.tasks_per_node.value < 2:
        return
    variable = "SLURM_PROCID" if spawner == "srun" else "OMPI_COMM_WORLD_RANK"
    yield (error if launch.frameworks else note)(
        f"{rank} is set before {spawner} starts the tasks, so unless the program sets it again, "
        f"each joins as rank {rank.value} and the job hangs.",
        f"Set it in each task: {spawner} bash -c 'RANK=${variable} python ...'.",
        rank,
    )
