"""Finds memory that grows with each iteration of a loop, and that would run out after it is cut."""

from __future__ import annotations

import itertools

from trainguard.rehearsal.rank import memory
from trainguard.rehearsal.rank.frames import is_user_code, user_place
from trainguard.rehearsal.rank.memory import gibibytes
from trainguard.rehearsal.rank.source import Site
from trainguard.rehearsal.rank.state import rank
from trainguard.rehearsal.result import Fault

# How long a loop of unknown length is taken to be.
_ASSUMED_ITERATIONS = 2000
# Batches that happen to get longer can look like growth for a few iterations.
_CONVINCING_ITERATIONS = 6


class MemoryGrowth:
    def __init__(self) -> None:
        self._gpu: list[int] = []
        self._host: list[int] = []
        # The peaks of the latest iteration. What an earlier phase needed has been freed since.
        self._gpu_peak = self._host_peak = 0

    def measure(self) -> None:
        self._gpu.append(memory.gpu_bytes())
        self._host.append(memory.HOST.used)
        peaks = (pool.take_iteration_peak() for pool in memory.gpus.values())
        self._gpu_peak, self._host_peak = max(peaks, default=0), memory.HOST.take_iteration_peak()

    def _overflow(self, remaining: int | None, site: Site) -> tuple[str, float, int] | None:
        """Return the kind of fault, the growth per iteration and the iterations until it fails."""
        job = rank.job
        if any(pool.exhausted_at for pool in memory.gpus.values()):
            return None
        candidates = [("gpu-memory", self._gpu, job.gpu.memory_bytes - self._gpu_peak)]
        if job.host_memory_bytes:
            # Only rank 0 may be collecting results, so it is given the node's memory to itself.
            sharing = job.ranks_per_node - 1 if rank.report.rank else 1
            candidates.append(
                (
                    "host-memory",
                    self._host,
                    job.host_memory_bytes // max(sharing, 1) - self._host_peak,
                )
            )
        if remaining is None:
            remaining = 100 * _ASSUMED_ITERATIONS if site.is_endless else _ASSUMED_ITERATIONS
        for kind, used, free in candidates:
            increases = [after - before for before, after in itertools.pairwise(used)]
            # A buffer that the program empties from time to time shows as a decrease.
            if len(increases) >= 2 and min(increases[-64:]) > 0 and free > 0:
                growth = sorted(increases[-64:])[(len(increases[-64:]) - 1) // 2]
                if growth * remaining > free:
                    return kind, growth, len(used) + free // growth + 1
        return None

    def would_run_out(self, remaining: int | None, site: Site) -> bool:
        return self._overflow(remaining, site) is not None

    def report(self, remaining: int | None, site: Site, unit: str) -> None:
        if not (overflow := self._overflow(remaining, site)):
            return
        kind, growth, iterations = overflow
        on_gpu = kind == "gpu-memory"
        size = gibibytes(growth) if growth >= 1 << 30 else f"{growth / 2**20:,.1f} MiB"
        limit = memory.describe_gpu() if on_gpu else "the job's limit for a node is reached"
        message = (
            f"The tensors on the {'GPU' if on_gpu else 'host'} grow by {size} with each {unit} of "
            f"this loop. Memory will run out at about {unit} {iterations:,}, because {limit}."
        )
        known_length = site.is_endless or (remaining is not None and not site.can_break)
        certain = known_length and len(self._gpu) >= _CONVINCING_ITERATIONS
        place = site.place if is_user_code("", site.place.file or "<") else user_place()
        stated = rank.job.gpu.stated or not on_gpu
        rank.report.faults.append(
            Fault("memory-growth", message, place, certain=certain and stated)
        )
