"""Who this process is within its job, and what it must have in common with the other ranks."""

from __future__ import annotations

import os
import platform
import sys

from trainguard.runtime import session

# The only variables that ever leave a process. Interface names, device lists, paths and logging
# are not here, since they rightly differ between hosts.
SHARED_VARIABLES = (
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "ACCELERATE_MIXED_PRECISION",
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_USE_FSDP",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "FSDP_AUTO_WRAP_POLICY",
    "FSDP_RESHARD_AFTER_FORWARD",
    "FSDP_SHARDING_STRATEGY",
    "FSDP_SYNC_MODULE_STATES",
    "FSDP_VERSION",
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_COLLNET_ENABLE",
    "NCCL_CROSS_NIC",
    "NCCL_CUMEM_ENABLE",
    "NCCL_IB_DISABLE",
    "NCCL_IB_QPS_PER_CONNECTION",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_MNNVL_ENABLE",
    "NCCL_NET",
    "NCCL_NTHREADS",
    "NCCL_NVLS_ENABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_PROTO",
    "NCCL_SHM_DISABLE",
    "NVIDIA_TF32_OVERRIDE",
)
UNSET = "unset"
# Ranks are compared only with others that have the same value for this fact.
ROLE = "role"


def integer_variable(*names: str) -> int | None:
    """The first of these variables that holds a whole number."""
    values = (os.environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def launcher_rank() -> int | None:
    """The rank by the launcher's variables. A child process inherits them."""
    return integer_variable("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def node_name() -> str:
    return platform.node()


def role() -> str:
    """torchrun's role, unless it is only there to put the host's name before each log line."""
    name = os.environ.get("ROLE_NAME", "")
    names_host = name.partition(".")[0] == node_name().partition(".")[0]
    return "" if names_host or name.rstrip().endswith(":") else name


def node_marks(rank: int) -> list[int | str | None]:
    """Values that the ranks of one node share, best first. Use the first that every rank has."""
    # mpirun and pdsh copy the batch shell's Slurm variables to every node.
    under_srun = integer_variable("SLURM_PROCID") == rank
    local_rank = integer_variable("LOCAL_RANK")
    in_blocks = local_rank is not None and integer_variable("LOCAL_WORLD_SIZE") is not None
    return [
        integer_variable("GROUP_RANK", "CROSS_RANK"),
        integer_variable("SLURM_NODEID") if under_srun else None,
        rank - (local_rank or 0) if in_blocks else None,
        node_name(),
    ]


def ranks_on_node() -> int | None:
    return integer_variable("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


def visible_devices() -> int | None:
    """What FSDP will count, if that can be had without starting the CUDA driver."""
    torch = sys.modules["torch"]
    if not (torch.version.cuda or torch.version.hip):
        return int(torch.cpu.device_count())
    if torch.cuda.is_initialized():
        return int(torch.cuda.device_count())
    # device_count falls back on the driver when these fail, which would break a later fork.
    count = (
        torch.cuda._device_count_amdsmi if torch.version.hip else torch.cuda._device_count_nvml
    )()
    return int(count) if count >= 0 else None


def rank_facts(*, imported_only: bool = False) -> dict[str, str]:
    """A fact that this rank cannot know yet is left out, and is then not compared.

    With `imported_only`, a framework that is installed but not in use does not count.
    """
    from trainguard.hardware import probe_gpu
    from trainguard.model.versions import installed_version

    facts = {name: os.environ.get(name, UNSET) for name in SHARED_VARIABLES}
    facts[ROLE] = role()
    facts["Python"] = "{}.{}".format(*sys.version_info)
    for package, _, _ in session.current().registry.frameworks:
        in_use = package.replace("-", ".") in sys.modules
        if (in_use or not imported_only) and (version := installed_version(package)):
            facts[package] = version
    if torch := sys.modules.get("torch"):
        facts["torch"] = str(torch.__version__)
        if torch.distributed.is_nccl_available():
            facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        if gpu := probe_gpu():
            facts["GPU"] = gpu.name
    return facts
