"""Gathers a rank's facts about its host. It reads only the variables that are named here."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import shutil
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from trainguard import __version__
from trainguard.doctor.job import Job
from trainguard.doctor.probes import network
from trainguard.doctor.protocol.clock import Background
from trainguard.doctor.protocol.store import RankLocation
from trainguard.doctor.protocol.worker import cause
from trainguard.runtime import rank_info
from trainguard.runtime.rank_info import node_marks, node_name

if TYPE_CHECKING:
    from trainguard.doctor.protocol.process_groups import ProcessGroups

# This prefix marks each topic that must be the same on every rank.
MUST_AGREE = "="
# These are shown, but not compared.
INTERFACE_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_IB_HCA")
UNLIMITED = "unlimited"
NO_GPU = "none"
_MIB = 1 << 20
_CAP_IPC_LOCK = 1 << 14


def own_location(job: Job) -> RankLocation:
    mark = next(mark for mark in node_marks(job.rank) if mark is not None)
    return RankLocation(node_name(), f"{node_name()}#{mark}", *network.gloo_endpoint())


def survey(job: Job, groups: ProcessGroups, seconds: float) -> dict[str, str]:
    import torch

    found = _host()
    try:
        found |= Background(lambda: _gpu(job)).result(monotonic() + seconds)
    except Exception as failure:  # torch.cuda's DeferredCudaCallError is not a RuntimeError.
        found["gpu failure"] = cause(failure)
    try:
        Background(lambda: groups.open(f"alone/{job.rank}", 0, 1, "gloo", 0)).result(
            monotonic() + seconds
        )
    except (RuntimeError, OSError) as failure:
        found["gloo failure"] = cause(failure)
    facts = {
        "trainguard": __version__,
        "WORLD_SIZE": str(job.world_size),
        **{name: os.environ.get(name, rank_info.UNSET) for name in rank_info.SHARED_VARIABLES},
        rank_info.ROLE: rank_info.launcher_role(),
        **rank_info.software_versions(imported_only=False),
    }
    if "gpu failure" not in found:
        facts["GPU"] = found.pop("GPU", NO_GPU)
    if torch.version.cuda or torch.version.hip:
        facts["CUDA" if torch.version.cuda else "ROCm"] = torch.version.cuda or torch.version.hip
    return found | {MUST_AGREE + name: value for name, value in facts.items()}


def _gpu(job: Job) -> dict[str, str]:
    import torch

    from trainguard.hardware import gpu_from_properties

    count = torch.cuda.device_count()
    if not count:
        return {}
    # One GPU, or any number under srun, may have been bound to this rank alone.
    if "LOCAL_WORLD_SIZE" in os.environ and 1 < count <= job.local_rank:
        raise RuntimeError(f"only {count} GPUs are visible to {job.ranks_per_node} ranks")
    device = job.local_rank % count
    torch.cuda.set_device(device)
    torch.ones(1, device="cuda").item()
    return {
        "GPU": gpu_from_properties(torch.cuda.get_device_properties(device)).name,
        "visible GPUs": str(count),
        "backend": "nccl" if torch.distributed.is_nccl_available() else "gloo",
    }


def _locked_memory() -> str:
    """Containers often keep a low limit, and grant a capability that removes it."""
    with contextlib.suppress(OSError):
        held = re.search(rb"CapEff:\s*(\w+)", Path("/proc/self/status").read_bytes())
        if held and int(held[1], 16) & _CAP_IPC_LOCK:
            return UNLIMITED
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return UNLIMITED if limit == resource.RLIM_INFINITY else str(limit // _MIB)


def _host() -> dict[str, str]:
    """Sizes are in MiB. Addresses and host names are left out, since no two hosts share them."""
    names = [name for name, _ in network.interfaces()]
    found = {"locked memory": _locked_memory(), "interfaces": network.list_interfaces()}
    if network.is_loopback(address := network.gloo_endpoint()[0]):
        found["gloo loopback"] = str(address)
    if names and not network.nccl_selects(
        wanted := os.environ.get("NCCL_SOCKET_IFNAME", ""), names
    ):
        found["nccl mismatch"] = (
            f"NCCL_SOCKET_IFNAME={wanted} selects none of {found['interfaces']}"
        )
    for name in INTERFACE_VARIABLES:
        if name in os.environ:
            found[name] = os.environ[name]
    with contextlib.suppress(OSError):
        size = shutil.disk_usage("/dev/shm").total
        # Identical hosts differ by a few MiB. A tmpfs with no limit has size 0.
        unit = 1024 if size > 4096 * _MIB else 1
        found["shared memory"] = str(round(size / _MIB / unit) * unit) if size else UNLIMITED
    for module in ("nvidia", "amdgpu"):
        with contextlib.suppress(OSError):
            found["driver"] = Path("/sys/module", module, "version").read_text().strip()
    with contextlib.suppress(OSError):
        ports = [path.read_text() for path in Path("/sys/class/infiniband").glob("*/ports/*/state")]
        if ports:
            active = sum("ACTIVE" in port for port in ports)
            found["RDMA ports"] = f"{active} of {len(ports)} active"
    return found
