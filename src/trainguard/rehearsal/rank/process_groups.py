"""Creates process groups that connect to nothing. `collectives` does their work."""

from __future__ import annotations

import datetime
import os
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.testing._internal.distributed import fake_pg  # noqa: F401 - It registers the backend.

from trainguard.rehearsal.protocol import Rendezvous
from trainguard.rehearsal.rank import channel, collectives, progress
from trainguard.rehearsal.rank.frames import user_place
from trainguard.rehearsal.rank.patching import always, nothing, wrap
from trainguard.rehearsal.rank.state import rank, refuse


def _shared_store(name: object) -> Any:
    store = dist.FileStore(os.path.join(rank.folder, f"store-{name}"), -1)
    store.set_timeout(datetime.timedelta(seconds=rank.job.timeout_seconds))
    return store


class _TcpStore(dist.FileStore):  # type: ignore[misc]
    """Connects the live ranks through a file, since there is no network."""

    def __init__(self, host_name: str = "", port: int = 0, *args: Any, **kwargs: Any) -> None:
        super().__init__(os.path.join(rank.folder, f"store-{port}"), -1)
        self.host, self.port = host_name, port


class _NcclOptions:
    is_high_priority_stream = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.config = types.SimpleNamespace()


class _ProcessGroupNccl:
    Options = _NcclOptions


def _rendezvous(url: str, own: int = -1, world_size: int = -1, **kwargs: Any) -> Iterator[Any]:
    """Read the rank as torch does, and raise what torch raises if the launcher has not set it."""

    def variable(name: str) -> str:
        if not os.environ.get(name):
            text = "Error initializing torch.distributed using env:// rendezvous"
            error = ValueError(f"{text}: environment variable {name} expected, but not set")
            refuse(error, needs_gpu=False)
        return os.environ[name]

    query = dict(pair.split("=", 1) for pair in url.partition("?")[2].split("&") if "=" in pair)
    own = own if own >= 0 else int(query.get("rank") or variable("RANK"))
    if world_size < 0:
        world_size = int(query.get("world_size") or variable("WORLD_SIZE"))
    if url.startswith("env://"):
        variable("MASTER_ADDR")
        variable("MASTER_PORT")
    yield _shared_store("default"), own, world_size


def _new_group(
    original: Any, size: int, own: int, ranks: list[int], backend: Any, *args: Any, **kwargs: Any
) -> Any:
    if "nccl" in str(backend) and not rank.plan.has_gpus:
        refuse(ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!"))
    if not ranks:
        if size < 0:  # The MPI backend learns the rank from mpirun.
            size, own = rank.job.world_size, rank.report.rank
            args = (_shared_store("default"), *args[1:])
        collectives.forget_groups()
        rank.report.rank, rank.world_size = own, size
        rank.live = (own,)
        if size > 1:
            rank.live = channel.ask(Rendezvous(own, size, str(backend), user_place()))
        progress.enter_phase("setup")
    kwargs.update(device_id=None, backend_options=None)
    group, store = original(size, own, ranks, dist.Backend("fake"), *args, **kwargs)
    if group in c10d._world.pg_map:
        c10d._world.pg_map[group] = (backend, store)
        c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(backend))
    return group, store


def _object_device(group: Any = None) -> str:
    return "cuda" if str(dist.get_backend(group)) in ("nccl", "cuda:nccl") else "cpu"


def _split_group(parent_pg: Any = None, split_ranks: Any = None, **kwargs: Any) -> Any:
    parent = collectives.members_of(parent_pg or dist.group.WORLD)
    mine = [[parent[index] for index in part] for part in split_ranks]
    own = next((part for part in mine if rank.report.rank in part), None)
    return own and dist.new_group(own, use_local_synchronization=True)


def install() -> None:
    wrap(c10d, "_new_process_group_helper")(_new_group)
    c10d.rendezvous = dist.rendezvous = _rendezvous
    c10d._store_based_barrier = c10d._set_pg_timeout = nothing
    c10d._get_object_coll_device = _object_device
    c10d._get_pg_default_device = lambda group=None: torch.device(_object_device(group))
    dist.TCPStore = _TcpStore
    dist.split_group = c10d.split_group = _split_group
    dist.monitored_barrier = lambda group=None, *args, **kwargs: dist.barrier(group)
    if rank.plan.has_gpus:
        dist.is_nccl_available = c10d.is_nccl_available = always(True)
        c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
        for module in (dist, c10d):
            module.ProcessGroupNCCL = getattr(module, "ProcessGroupNCCL", _ProcessGroupNccl)
