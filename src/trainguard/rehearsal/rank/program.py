"""Sets up one process of the launcher, and runs the user's program in it."""

from __future__ import annotations

import ctypes
import faulthandler
import importlib
import os
import runpy
import signal
import sys
import threading
import types
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.utils.deterministic

from trainguard.rehearsal.job import Job
from trainguard.rehearsal.protocol import Plan, Report, Restart
from trainguard.rehearsal.rank import (
    autocast,
    checkpoints,
    collectives,
    compilers,
    cuda,
    devices,
    ending,
    kernels,
    loaders,
    loops,
    operators,
    process_groups,
    processes,
    source,
    training,
    wrappers,
)
from trainguard.rehearsal.rank.channel import Channel
from trainguard.rehearsal.rank.patching import after_import, nothing
from trainguard.rehearsal.rank.state import rank

# The supervisor sends this to have a process report what it has seen, and end.
STOP_SIGNAL = signal.SIGRTMAX - 1
_M_MMAP_THRESHOLD, _M_MMAP_MAX, _PR_SET_THP_DISABLE = -3, -4, 41


def _launcher_variables(job: Job, number: int) -> dict[str, object]:
    node, local = divmod(number, job.ranks_per_node)
    if job.launcher == "slurm":
        return {
            "SLURM_PROCID": number,
            "SLURM_LOCALID": local,
            "SLURM_NODEID": node,
            "SLURM_NTASKS": job.world_size,
        }
    if job.launcher == "mpi":
        return {
            "OMPI_COMM_WORLD_RANK": number,
            "OMPI_COMM_WORLD_SIZE": job.world_size,
            "OMPI_COMM_WORLD_LOCAL_RANK": local,
            "OMPI_COMM_WORLD_LOCAL_SIZE": job.ranks_per_node,
        }
    if job.launcher == "none":
        return {}
    common = {
        "RANK": number,
        "WORLD_SIZE": job.world_size,
        "LOCAL_RANK": local,
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or "127.0.0.1",
        "MASTER_PORT": os.environ.get("MASTER_PORT") or 29500,
    }
    if job.launcher == "deepspeed":
        sizes = {"LOCAL_SIZE": job.ranks_per_node, "CROSS_SIZE": job.nodes}
        return {**common, **sizes, "CROSS_RANK": node}
    return {
        **common,
        "LOCAL_WORLD_SIZE": job.ranks_per_node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": job.nodes,
        "ROLE_RANK": number,
        "ROLE_WORLD_SIZE": job.world_size,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }


def _keep_large_blocks_untouched() -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):  # Every large block gets fresh pages of its own.
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 18)
        libc.mallopt(_M_MMAP_MAX, 1 << 20)
    # With huge pages, the header that malloc writes would cost 2 MiB for each tensor.
    libc.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    torch.utils.deterministic.fill_uninitialized_memory = False


def _install_stand_ins(spare: dict[int, Connection]) -> None:
    _keep_large_blocks_untouched()
    torch.set_num_threads(1)
    torch.set_num_threads = nothing
    torch.backends.mha.set_fastpath_enabled(False)  # Its nested tensors have no shapes to follow.
    devices.install_storages()
    compilers.install()
    if rank.plan.has_gpus:
        for part in (devices, cuda, autocast, kernels):
            part.install()
    else:
        cuda.install_without_gpus()
    for part in (process_groups, collectives, training, wrappers, loaders, checkpoints, loops):
        part.install()
    processes.install(spare)
    ending.install()
    operators.install()
    for module_name, target in rank.job.stand_ins:

        def patch(module: Any, target: str = target) -> None:
            home, _, function = target.partition(":")
            getattr(importlib.import_module(home), function)(module)

        after_import(module_name, patch)


def _run_program(job: Job, number: int) -> None:
    flag = job.local_rank_flag
    local_rank = [f"{flag}={number % job.ranks_per_node}"] if flag else []
    sys.argv = [job.program, *local_rank, *job.arguments]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if job.is_module:
        sys.path.insert(0, os.getcwd())
        _, spec, code = runpy._get_module_details(job.program)  # type: ignore[attr-defined]
        main.__spec__, main.__package__, main.__loader__ = spec, spec.parent, spec.loader
        sys.argv[0] = main.__file__ = spec.origin
    else:
        main.__file__ = os.path.abspath(job.program)
        sys.path.insert(0, os.path.dirname(os.path.realpath(job.program)))
        with open(main.__file__, "rb") as file:
            code = source.compile_user_code(file.read(), main.__file__)
    exec(code, vars(main))


def run(
    job: Job,
    plan: Plan,
    number: int,
    folder: str,
    connection: Connection,
    spare: dict[int, Connection],
    restart: Restart | None = None,
) -> NoReturn:
    """Be the launcher's process with this number. This is called in a fork of the supervisor."""
    rank.job, rank.plan, rank.folder = job, plan, folder
    rank.report, rank.channel = Report(number), Channel(connection)
    rank.live, rank.world_size = plan.live, job.world_size
    signal.signal(STOP_SIGNAL, lambda *_: ending.end_process(None, interrupted=True))
    faulthandler.enable()
    os.environ.update({key: str(value) for key, value in _launcher_variables(job, number).items()})
    try:
        if restart:
            os.environ.clear()
            os.environ.update(restart.environment)
            program = job.program if job.is_module else os.path.abspath(job.program)
            job = replace(job, program=program, arguments=restart.arguments, local_rank_flag=None)
            os.chdir(restart.directory)
        _install_stand_ins(spare)
        # The numbers of the spare channels differ between all processes.
        processes.seed_differently(2000 + min(spare) if restart else number)
        _run_program(job, number)
        # As the interpreter does, wait for threads such as one that writes a checkpoint.
        threading._shutdown()  # type: ignore[attr-defined]
    except BaseException as error:
        ending.end_process(error)
    ending.end_process(None)
