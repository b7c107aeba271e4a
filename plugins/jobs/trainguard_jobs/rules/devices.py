"""Rules about the devices and memory that a container gets."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.api import Finding, Launch, rule, warning
from trainguard_jobs.sections import JOB


@rule("job-shared-memory-small", "warning", needs=JOB)
def job_shared_memory_small(launch: Launch) -> Iterable[Finding]:
    """A container runs several GPU ranks, and has no volume at `/dev/shm`.

    The container runtime then gives it only 64 MiB of shared memory. NCCL uses shared memory
    between the GPUs of a node, and data loader workers use it for batches. Whether the job fails,
    often with "Bus error" or "No space left on device", depends on the node. This is not checked
    for a TrainJob whose runtime is in another file.
    """
    origin, gpus = launch[JOB].lacks_shared_memory, launch.placement.gpus_per_node
    if origin is None or not gpus.known or gpus.value < 2:
        return
    if (ranks := launch.topology.ranks_per_node.value) > 1:
        yield warning(
            f"The container has no volume at /dev/shm, so its {ranks} ranks share only 64 MiB of "
            "shared memory. NCCL or the data loader may run out of it and fail.",
            "Mount an emptyDir volume with medium: Memory at /dev/shm.",
            origin,
        )


@rule("job-efa-not-requested", "warning", needs=JOB)
def job_efa_not_requested(launch: Launch) -> Iterable[Finding]:
    """A job is configured for Amazon's Elastic Fabric Adapter (EFA), but does not request one.

    A container sees an EFA device only if its resources include `vpc.amazonaws.com/efa`. Without
    one, NCCL falls back to TCP, and traffic between nodes is much slower.
    """
    if not launch[JOB].lacks_efa:
        return
    for name, value in (("FI_PROVIDER", "efa"), ("FI_EFA_USE_DEVICE_RDMA", "1")):
        if name in launch.env and launch.env[name].raw == value and launch.topology.nodes.value > 1:
            yield warning(
                f"{launch.env[name]} is meant for EFA, but the container does not request "
                "vpc.amazonaws.com/efa. NCCL falls back to TCP, which is much slower.",
                "Add vpc.amazonaws.com/efa to the container's limits.",
                launch.env[name],
            )
            return
