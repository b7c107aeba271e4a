"""Opens the store, and opens each process group only when it is needed.

A timeout closes every connection of a gloo group, and an NCCL timeout ends the process. So each
link is a separate group with a timeout that is never reached, and the caller abandons a late call.
"""

from __future__ import annotations

import os
from datetime import timedelta
from time import perf_counter
from typing import Any

import torch
import torch.distributed as distributed

from trainguard.doctor.job import Job
from trainguard.doctor.protocol.store import DoctorStore

_NO_TIMEOUT = timedelta(days=1)
_SETTINGS = {
    # A ring then opens two connections a rank, in place of one to every other rank.
    "TORCH_GLOO_LAZY_INIT": "1",
    # A blocking wait polls, which would blur the timings.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # Each of these would have torch end the process, or write a dump, where NCCL fails.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


class _PolledStore(distributed.Store):  # type: ignore[misc]
    """Lets gloo exchange addresses without blocking the one client that all threads share."""

    def __init__(self, store: DoctorStore, name: str, deadline: float) -> None:
        super().__init__()
        self._store, self._name, self._deadline = store, name, deadline
        self._seen: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self._seen[key] = value
        self._store.put(f"{self._name}/{key}", value)

    def get(self, key: str) -> bytes:
        if key not in self._seen:
            self._seen[key] = self._store.fetch(f"{self._name}/{key}", self._deadline)
        return self._seen[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class Group:
    def __init__(self, backend: Any, device: Any) -> None:
        self._backend, self._device = backend, device

    def send(self, text: str) -> None:
        """Send to the other rank of a pair."""
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)]), data):
            self._backend.send([tensor], 1 - self._backend.rank(), 0).wait()

    def receive(self) -> str:
        length = self._receive(torch.zeros(1, dtype=torch.int64))
        data = bytearray(int(length))
        self._receive(torch.frombuffer(data, dtype=torch.uint8))
        return data.decode()

    def _receive(self, tensor: Any) -> Any:
        self._backend.recv([tensor], 1 - self._backend.rank(), 0).wait()
        return tensor

    def anyone(self, vote: bool) -> bool:
        """Return whether any rank votes yes. This is also a barrier."""
        return bool(self._sum(torch.tensor([float(vote)], device=self._device)))

    def sum_is_correct(self, size: int) -> bool:
        """All-reduce `size` bytes of small whole numbers, which float32 adds exactly."""
        weights = [rank % 16 + 1 for rank in range(self._backend.size())]
        pattern = torch.arange(1.0, 8.0, device=self._device).repeat(size // 28)
        summed = self._sum(pattern * weights[self._backend.rank()])
        return bool(torch.equal(summed, pattern * sum(weights)))

    def time(self, size: int, repeats: int, seconds: float) -> float:
        """Return the best time of several all-reduces of `size` bytes. Stop after `seconds`.

        At least two run, since NCCL opens more connections for the first one of a size.
        """
        tensor = torch.zeros(size // 4, device=self._device)
        times: list[float] = []
        while len(times) < repeats and not self.anyone(len(times) > 1 and sum(times) > seconds):
            start = perf_counter()
            self._sum(tensor)[0].item()  # Reading the result waits for the GPU.
            times.append(perf_counter() - start)
        return min(times)

    def _sum(self, tensor: Any) -> Any:
        self._backend.allreduce([tensor]).wait()
        return tensor


class ProcessGroups:
    def __init__(self, job: Job) -> None:
        os.environ.update(_SETTINGS)
        self._job = job
        self._torch_store = self._client(job.serves) if job.master else distributed.HashStore()
        self.store = DoctorStore(self._torch_store)
        # These are never freed, because a group's destructor waits for work that may never end.
        self._kept: list[object] = []

    def _client(self, serve: bool = False) -> Any:
        assert self._job.master
        host, port = self._job.master
        return distributed.TCPStore(
            host, port, is_master=serve, timeout=timedelta(minutes=10), wait_for_workers=False
        )

    def open(self, name: str, index: int, size: int, backend: str, deadline: float) -> Group:
        """Join the group `name` as rank `index`. On NCCL, use it from this thread only."""
        if backend == "nccl":
            device = torch.device("cuda", self._job.local_rank % torch.cuda.device_count())
            torch.cuda.set_device(device)
            # A call that hangs blocks its stream forever, and must not block later groups.
            torch.cuda.set_stream(torch.cuda.Stream(device))
            # NCCL blocks on its store, so it gets a client of its own.
            client = self._client() if self._job.master else self._torch_store
            store = distributed.PrefixStore(f"trainguard-doctor-nccl/{name}", client)
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = _NO_TIMEOUT
            opened = distributed.ProcessGroupNCCL(store, index, size, options)
        else:
            device = torch.device("cpu")
            store = _PolledStore(self.store, name, deadline)
            opened = distributed.ProcessGroupGloo(store, index, size, _NO_TIMEOUT)
        self._kept += [store, opened]
        group = Group(opened, device)
        if size == 2:
            group.anyone(False)  # A link connects on first use, and the caller must see a failure.
        return group
