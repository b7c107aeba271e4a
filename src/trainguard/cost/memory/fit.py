"""Whether a workload fits a GPU, with the memory that is not tensors.

docs/evidence/memory.md gives the published measurements behind each constant.
"""

from __future__ import annotations

from typing import NamedTuple

from trainguard.cost.memory.estimate import Memory, estimate_memory
from trainguard.cost.model import Model
from trainguard.cost.workload import Parallel, Workload
from trainguard.model.gpu import Gpu
from trainguard.model.topology import Topology

FITS, TIGHT, DOES_NOT_FIT = "fits", "tight", "does not fit"
# For a launch that does not state its sequence length.
ASSUMED_SEQ_LEN = 2048

_MIB = 2**20
# The CUDA context with its kernels grows with the number of multiprocessors.
_CONTEXT_BYTES = {"before Hopper": 500 * _MIB, "since Hopper": 680 * _MIB}
# torch sees this much less than nvidia-smi. It counts where only the latter figure is known.
_DRIVER_BYTES = 550 * _MIB
# NCCL allocates buffers for each channel, and NVLink needs many more channels than PCIe.
_COMMUNICATOR_BYTES = {"switched": 600 * _MIB, "pcie": 100 * _MIB}
# An all-to-all connects every pair of GPUs. Other nodes are reached through few channels.
_PEER_BYTES, _MOST_PEERS = 450 * _MIB, 7
_USUAL_CAPACITY = 80 * 2**30
# What the allocator has reserved but cannot use, as a share of the tensors. These are the median
# and the upper quartile at the moment when a job ran out of memory.
USUAL_SLACK, HIGH_SLACK = 0.02, 0.15


class Fit(NamedTuple):
    memory: Memory
    # The keys are "context", "communication" and "allocator".
    overhead: dict[str, int]
    capacity_bytes: int | None
    # FITS, TIGHT or DOES_NOT_FIT. None if the capacity is not known, or if the estimate is
    # incomplete or in doubt.
    verdict: str | None

    @property
    def tensor_bytes(self) -> int:
        return self.memory.tensor_bytes

    @property
    def total_bytes(self) -> int:
        return self.tensor_bytes + sum(self.overhead.values())


def fit_of(workload: Workload, gpu: Gpu | None) -> Fit:
    """A job is tight if it fits with the allocator's usual slack, but not with a high one."""
    memory = estimate_memory(workload)
    since_hopper = bool(gpu and gpu.capability and gpu.capability >= (9, 0))
    context = _CONTEXT_BYTES["since Hopper" if since_hopper else "before Hopper"]
    if gpu and gpu.torch_memory_bytes is None:
        context += _DRIVER_BYTES
    communication = _communication_bytes(workload, gpu)
    capacity = gpu.capacity_bytes if gpu else None
    verdict = None
    if capacity and not (workload.doubtful or workload.doubts):
        verdict = _verdict(workload, memory, capacity - context - communication)
    memory = _with_setup(memory, (capacity or _USUAL_CAPACITY) - context - communication)
    slack = round(memory.tensor_bytes * USUAL_SLACK)
    overhead = {"context": context, "communication": communication, "allocator": slack}
    return Fit(memory, overhead, capacity, verdict)


def _with_setup(memory: Memory, room: int) -> Memory:
    """Return the peak of the setup, if that is higher. It never decides whether a job fits."""
    weights, copy = memory.resident["parameters"], memory.setup_copy_bytes
    if not (copy and memory.tensor_bytes < weights + copy <= room / (1 + USUAL_SLACK)):
        return memory
    parts = dict.fromkeys(memory.parts, 0) | {"parameters": weights, "buffers": copy}
    return memory._replace(tensor_bytes=weights + copy, moment="setup", parts=parts)


def host_bytes_per_node(memory: Memory, topology: Topology) -> int:
    """Return what the ranks of one node offload. The program's own memory comes on top."""
    ranks = topology.ranks_per_node
    return memory.host_bytes * (ranks.value if ranks.known else 1)


def _verdict(workload: Workload, memory: Memory, room: int) -> str | None:
    if _least_bytes(memory) * (1 + USUAL_SLACK) > room:
        if not workload.possible_savings:
            return DOES_NOT_FIT
        at_best = _least_bytes(estimate_memory(_with_savings(workload, memory.model)))
        return DOES_NOT_FIT if at_best * (1 + USUAL_SLACK) > room else None
    if workload.omissions or not workload.seq_len:
        return None
    return FITS if memory.tensor_bytes * (1 + HIGH_SLACK) <= room else TIGHT


def _with_savings(workload: Workload, model: Model) -> Workload:
    if "fused loss" in workload.possible_savings:
        workload = workload._replace(model=model._replace(loss="fused"))
    if "recomputation" in workload.possible_savings:
        workload = workload._replace(recompute=True)
    return workload


def open_questions(workload: Workload) -> list[str]:
    """Return the clauses that say why the real job may differ from the estimate."""
    savings = [f"it is not known if {each} is on" for each in workload.possible_savings]
    unexplained = ["a plugin says that the estimate does not cover this job"] * bool(
        workload.doubtful
    )
    return [*workload.doubts, *unexplained, *workload.omissions, *savings]


def _least_bytes(memory: Memory) -> float:
    """Return the peak without the parts that the real job may not have."""
    least: float = memory.tensor_bytes
    if memory.state.optimizer_may_shrink:
        least -= memory.parts["optimizer"]
    elif memory.model.shape_known and memory.model.other_parameters:
        # Most tools freeze a vision tower.
        share = memory.model.other_parameters / memory.model.parameter_count()
        least -= share * (memory.parts["optimizer"] + memory.parts["gradients"])
    return least


def _communication_bytes(workload: Workload, gpu: Gpu | None) -> int:
    """Each kind of parallelism has a communicator, and hybrid sharding has a second one."""
    parallel, sharding = workload.parallel or Parallel(), workload.sharding
    replicas = parallel.data * parallel.context
    hybrid = bool(sharding and sharding.stage and 1 < sharding.ranks < replicas)
    degrees = (replicas, parallel.tensor, parallel.pipeline, parallel.context, parallel.expert)
    communicators = sum(degree > 1 for degree in degrees) + hybrid
    if gpu and gpu.link in ("pcie", "bridge"):
        return communicators * _COMMUNICATOR_BYTES["pcie"]
    peers = min(parallel.expert - 1, _MOST_PEERS)
    return communicators * _COMMUNICATOR_BYTES["switched"] + peers * _PEER_BYTES
