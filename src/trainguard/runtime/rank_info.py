"""Which rank and node this process is, and what it should have in common with the other ranks."""

from __future__ import annotations

import os
import platform
import sys
from typing import Any

from trainguard.runtime import session

# The ranks of one NCCL communicator fail or hang if these differ between them.
_NCCL_VARIABLES = (
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_COLLNET_ENABLE",
    "NCCL_CROSS_NIC",
    "NCCL_IB_DISABLE",
    "NCCL_IB_QPS_PER_CONNECTION",
    "NCCL_MNNVL_ENABLE",
    "NCCL_NET",
    "NCCL_NTHREADS",
    "NCCL_PROTO",
)
# For these, 0 on one node and no value on another are the same setting.
_OFF_BY_DEFAULT = ("NCCL_COLLNET_ENABLE", "NCCL_IB_DISABLE")
# Training and inference frameworks each ask for their own values of these.
_VARIABLES_OF_A_ROLE = ("CUDA_DEVICE_MAX_CONNECTIONS", "NCCL_CUMEM_ENABLE")
_INFERENCE_ENGINES = ("sglang", "tensorrt_llm", "vllm")
# No other variable ever leaves a process. Interface names, device lists, paths and logging options
# are not here, because they rightly differ between hosts.
SHARED_VARIABLES = (
    *_NCCL_VARIABLES,
    *_VARIABLES_OF_A_ROLE,
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "ACCELERATE_MIXED_PRECISION",
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_USE_FSDP",
    "FSDP_AUTO_WRAP_POLICY",
    "FSDP_RESHARD_AFTER_FORWARD",
    "FSDP_SHARDING_STRATEGY",
    "FSDP_SYNC_MODULE_STATES",
    "FSDP_VERSION",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_NVLS_ENABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_SHM_DISABLE",
    "NVIDIA_TF32_OVERRIDE",
)
UNSET = "unset"
# A rank is compared only with the ranks that have the same value for this fact.
ROLE = "role"


def integer_variable(*names: str) -> int | None:
    """Return the value of the first of these variables that holds a whole number."""
    values = (os.environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def initialized_distributed() -> Any:
    """Return the module torch.distributed if there is a default process group, or else None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def own_rank() -> int | None:
    """Return the rank in the process group, or else by the launcher's variables."""
    if dist := initialized_distributed():
        return int(dist.get_rank())
    return integer_variable("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def node_name() -> str:
    return platform.node()


def node_marks(rank: int) -> list[int | str | None]:
    """Return values that the ranks of one node share. Use the first one that every rank has."""
    # mpirun and pdsh copy the Slurm variables of the batch shell to every node.
    under_srun = integer_variable("SLURM_PROCID") == rank
    local_rank = integer_variable("LOCAL_RANK")
    numbered_by_node = (integer_variable("LOCAL_WORLD_SIZE") or 0) > 1
    return [
        integer_variable("GROUP_RANK", "CROSS_RANK"),
        integer_variable("SLURM_NODEID") if under_srun else None,
        rank - local_rank if numbered_by_node and local_rank is not None else None,
        node_name(),
    ]


def ranks_on_node() -> int | None:
    """Return how many ranks the launcher started on this node, if it says so."""
    count = integer_variable("LOCAL_WORLD_SIZE")
    # Tools that give each worker one GPU, such as verl, set it to 1 whatever the node holds.
    if count and (count > 1 or "GROUP_RANK" in os.environ):
        return count
    return integer_variable("LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


def visible_devices() -> int | None:
    """Return how many GPUs this process sees, if that can be known without starting CUDA."""
    torch = sys.modules["torch"]
    if not (torch.version.cuda or torch.version.hip):
        return int(torch.cpu.device_count())
    if torch.cuda.is_initialized():
        return int(torch.cuda.device_count())
    # device_count starts the driver when these calls fail, which would break a later fork.
    count = (
        torch.cuda._device_count_amdsmi if torch.version.hip else torch.cuda._device_count_nvml
    )()
    return int(count) if count >= 0 else None


def launcher_role() -> str:
    """Return torchrun's role, unless it only puts the host's name before each line of the log."""
    name = os.environ.get("ROLE_NAME", "")
    names_host = name.partition(".")[0] == node_name().partition(".")[0]
    return "" if names_host or name.rstrip().endswith(":") else name


def role_in_job() -> str:
    """Return a text that tells ranks with different tasks apart, such as trainer and rollout."""
    engines = [name for name in _INFERENCE_ENGINES if name in sys.modules]
    variables = [os.environ.get(name) for name in _VARIABLES_OF_A_ROLE]
    return repr([launcher_role(), os.path.basename(script()), engines, variables])


def script() -> str:
    """Return the path of the program that this process runs."""
    return next(iter(getattr(sys, "argv", ())), "")


def software_versions(*, imported_only: bool) -> dict[str, str]:
    """Return the versions of Python, torch, NCCL and the frameworks."""
    from trainguard.model.versions import installed_version

    versions = {"Python": "{}.{}".format(*sys.version_info)}
    for package, _, _ in session.current().registry.frameworks:
        in_use = package.replace("-", ".") in sys.modules
        if (in_use or not imported_only) and (version := installed_version(package)):
            versions[package] = version
    if torch := sys.modules.get("torch"):
        versions["torch"] = str(torch.__version__)
        # torch.cuda.nccl.version() is the version that torch was built with, not the loaded one.
        backend = getattr(torch.distributed, "ProcessGroupNCCL", None)
        if loaded_version := getattr(backend, "get_runtime_nccl_version", None):
            versions["NCCL"] = ".".join(map(str, loaded_version()))
    return versions


def facts_to_compare() -> dict[str, str]:
    """Return the facts for which a difference between the ranks of a job is likely a fault."""
    inherited = session.current().environment_at_start
    # A program that changes a variable itself does so on purpose.
    variables = {
        name: os.environ.get(name, "0" if name in _OFF_BY_DEFAULT else UNSET)
        for name in _NCCL_VARIABLES
        if os.environ.get(name) == inherited.get(name)
    }
    return {**variables, **software_versions(imported_only=True), ROLE: role_in_job()}
