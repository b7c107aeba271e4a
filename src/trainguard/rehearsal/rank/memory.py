"""Counts the bytes of the tensors on each GPU and on the host."""

from __future__ import annotations

import torch

from trainguard.rehearsal.rank.frames import user_place
from trainguard.rehearsal.rank.state import rank, refuse
from trainguard.rehearsal.result import Fault

# The CUDA caching allocator rounds every block up to a multiple of this.
BLOCK_BYTES = 512
_NO_LIMIT = 1 << 62


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"


class Pool:
    """The memory of one device."""

    def __init__(self, device: torch.device, capacity: int = _NO_LIMIT) -> None:
        self.device = device
        self.is_gpu = device.type == "cuda"
        self.capacity = capacity
        self.used = 0
        self.peak = 0
        # The peak since the program last reset it, or on the host since the last collective.
        self.recent_peak = 0
        self._iteration_peak = 0
        self.exhausted_at: Fault | None = None

    def add(self, count: int) -> None:
        self.used += count
        if self.used > self._iteration_peak:
            self._iteration_peak = self.used
        if self.used > self.recent_peak:
            if self.used > self.capacity:
                self._run_out(count)
            self.recent_peak = self.used
            if self.used > self.peak:
                self.peak = self.used
                if self is HOST and rank.job.host_memory_bytes and count > 1 << 20:
                    rank.report.host_peak_place = user_place()

    def take_iteration_peak(self) -> int:
        """Return the peak since any loop last finished an iteration."""
        peak, self._iteration_peak = self._iteration_peak, self.used
        return peak

    def _run_out(self, count: int) -> None:
        if "catches_out_of_memory" in rank.report.traits and rank.job.gpu.stated:
            self.used -= count
            self._iteration_peak = self.used
            text = f"CUDA out of memory. Tried to allocate {gibibytes(count)}."
            error = torch.cuda.OutOfMemoryError(text)
            vars(error)["_trainguard_bytes"] = self.used + count
            refuse(error)
        # The program goes on, so that the report can say how much it needs in all.
        if not self.exhausted_at:
            when = f"after {rank.steps} optimizer steps" if rank.steps > 1 else "here"
            self.exhausted_at = Fault("gpu-memory", when, user_place())


HOST = Pool(torch.device("cpu"))
# Tensors that have no ordinary storage: those on the meta device, and sparse ones.
NOWHERE = Pool(torch.device("meta"))
gpus: dict[int, Pool] = {}


def gpu(index: int) -> Pool:
    if index not in gpus:
        gpus[index] = Pool(torch.device("cuda", index), rank.job.gpu.memory_bytes)
    return gpus[index]


def gpu_bytes() -> int:
    return max((pool.used for pool in gpus.values()), default=0)


def total_bytes() -> int:
    return HOST.used + sum(pool.used for pool in gpus.values())


def take_host_peak() -> int:
    peak, HOST.recent_peak = max(HOST.recent_peak, HOST.used), 0
    return peak


def add_to_report() -> None:
    report, model = rank.report, rank.job.gpu
    report.host_peak, report.last_host_peak = HOST.peak, take_host_peak()
    report.gpu_peak = max([report.gpu_peak, *(pool.peak for pool in gpus.values())])
    for pool in gpus.values():
        if pool.exhausted_at:
            message = (
                f"The GPU runs out of memory {pool.exhausted_at.message}. The tensors alone need "
                f"{gibibytes(pool.peak)} at their peak, and {describe_gpu()}."
            )
            report.faults.append(
                Fault("gpu-memory", message, pool.exhausted_at.place, certain=model.stated)
            )


def describe_gpu() -> str:
    model = rank.job.gpu
    text = f"one {model.name} has {gibibytes(model.memory_bytes)}"
    return text if model.stated else f"{text} (the launch does not name its GPU)"
