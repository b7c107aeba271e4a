"""Finds this process's place in its job from the launcher's variables."""

from __future__ import annotations

import os
from typing import NamedTuple

from trainguard.doctor.hostlist import expand_hosts
from trainguard.model.files import InputError
from trainguard.runtime.rank_info import integer_variable, ranks_on_node

MAX_RANKS = 1 << 18
# Slurm gives its batch and interactive steps numbers from here on.
_SPECIAL_STEPS = 0xFFFFFFF0
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


class Job(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    ranks_per_node: int = 1
    # This is None for a process that runs alone.
    master: tuple[str, int] | None = None
    # Whether this process opens the store, as it would in `init_process_group`.
    serves: bool = False
    restarted: bool = False
    # The hosts that Slurm gave the step.
    allocation: tuple[str, ...] = ()

    @property
    def shape(self) -> list[int]:
        even = self.world_size % self.ranks_per_node == 0
        per_node = self.ranks_per_node if even else 1
        return [self.world_size // per_node, per_node]


def find_job() -> Job:
    env = os.environ
    for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"):
        if env.get(name) and integer_variable(name) is None:
            raise InputError(f"{name} is {env[name]!r}, which is not a whole number")
    tasks = integer_variable("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") if _under_srun() else None
    rank, size = _place(tasks)
    if not rank < size <= MAX_RANKS:
        limit = f"more than rank {rank} and at most {MAX_RANKS}"
        raise InputError(f"the world size is {size}, but it must be {limit}")
    if size == 1:
        return Job()
    listed = (
        env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    )
    # mpirun's own step leaves out the first node.
    in_step = tasks is not None and "OMPI_COMM_WORLD_RANK" not in env
    allocation = tuple(expand_hosts(listed)) if listed and in_step else ()
    nodes = integer_variable("SLURM_STEP_NUM_NODES", "SLURM_NNODES") if size == tasks else None
    local_rank = integer_variable("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
    return Job(
        rank,
        size,
        local_rank=rank if local_rank is None else local_rank,
        ranks_per_node=ranks_on_node() or max(1, size // (nodes or size)),
        master=_master(allocation),
        serves=rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        restarted=bool(integer_variable("TORCHELASTIC_RESTART_COUNT")),
        allocation=allocation,
    )


def _place(tasks: int | None) -> tuple[int, int]:
    """Return the rank and size from one launcher. A script's own WORLD_SIZE may count GPUs."""
    for rank_name, size_name in _RANK_AND_SIZE:
        if (rank := integer_variable(rank_name)) is not None:
            size = integer_variable(size_name) if size_name in os.environ else tasks
            if size is None:
                raise InputError(f"{rank_name} is {rank}, but {size_name} is not set")
            return rank, size
    if tasks is not None:
        return integer_variable("SLURM_PROCID") or 0, tasks
    if (size := integer_variable("WORLD_SIZE") or 1) > 1 and "SLURM_PROCID" not in os.environ:
        raise InputError(f"WORLD_SIZE is {size}, but RANK is not set")
    return 0, 1


def _under_srun() -> bool:
    """The batch script's own shell also has SLURM_PROCID and SLURM_NTASKS, but runs alone."""
    env = os.environ
    if "SLURM_PROCID" not in env:
        return False
    if "SLURM_STEP_ID" not in env:
        return "SLURM_STEP_NUM_TASKS" in env or env.get("ENVIRONMENT") != "BATCH"
    step = integer_variable("SLURM_STEP_ID")
    return step is not None and step < _SPECIAL_STEPS


def _master(allocation: tuple[str, ...]) -> tuple[str, int]:
    host = os.environ.get("MASTER_ADDR") or next(iter(allocation), None)
    port = integer_variable("MASTER_PORT")
    if port is None and _under_srun():
        # Jobs and steps that share a node get different ports, all below the ephemeral range.
        job, step = (integer_variable(name) or 0 for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        port = 20000 + (job * 31 + step) % 9000
    if host is None or port is None:
        name = "MASTER_ADDR" if host is None else "MASTER_PORT"
        raise InputError(f"{name} is not set, so the ranks cannot find each other")
    if not 0 < port < 1 << 16:
        raise InputError(f"MASTER_PORT is {port}, but a port is from 1 to 65535")
    return host, port
