"""Runs each DataLoader in the rank's own process, and notes which samples it reads."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, dataloader
from torch.utils.data._utils import worker

from trainguard.rehearsal.rank import memory
from trainguard.rehearsal.rank.frames import user_place
from trainguard.rehearsal.rank.patching import nothing, wrap
from trainguard.rehearsal.rank.state import rank, thread
from trainguard.rehearsal.result import Fault, Place


class _Reads:
    # The loaders that have been read since the last training forward pass, and their first indices.
    recent: dict[Place, int] = {}  # noqa: RUF012


def _random_state() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy")
    return torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()


def _set_random_state(state: tuple[Any, ...]) -> None:
    torch.set_rng_state(state[0])
    random.setstate(state[1])
    if state[2]:
        sys.modules["numpy"].random.set_state(state[2])


class _Worker:
    """Stands for a loader's worker processes: one worker with its own dataset and random state."""

    def __init__(self, loader: Any, seed: int) -> None:
        context = loader.multiprocessing_context or multiprocessing
        self._is_forked = (
            context.get_start_method() == "fork" and "spawns" not in rank.report.traits
        )
        self.info = worker.WorkerInfo(id=0, num_workers=1, seed=seed, dataset=loader.dataset)
        self._state = _random_state()
        with self.running():
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            if numpy := sys.modules.get("numpy"):
                numpy.random.seed(seed % 2**32)
            if loader.worker_init_fn:
                loader.worker_init_fn(0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outside = _random_state()
        _set_random_state(self._state)
        worker._worker_info = self.info
        thread.in_loader_worker = self._is_forked and bool(memory.gpu_bytes())
        try:
            yield
        finally:
            worker._worker_info, thread.in_loader_worker = None, False
            self._state = _random_state()
            _set_random_state(outside)


class _Iterator(dataloader._SingleProcessDataLoaderIter):  # type: ignore[misc]
    _shutdown_workers = nothing

    def __init__(self, loader: Any) -> None:
        self._place = vars(loader).get("_trainguard_place") or user_place()
        self._worker = None
        own = copy.copy(loader) if loader.num_workers else loader
        if loader.num_workers:
            vars(own).update(num_workers=0, timeout=0)
            if loader.worker_init_fn:  # It may change the dataset, of which a worker has a copy.
                with contextlib.suppress(Exception):
                    vars(own)["dataset"] = copy.copy(loader.dataset)
        dataloader._BaseDataLoaderIter.__init__(self, own)
        if loader.num_workers:
            self._worker = _Worker(own, self._base_seed)
        self._start_fetching()

    def _in_worker(self) -> contextlib.AbstractContextManager[None]:
        return self._worker.running() if self._worker else contextlib.nullcontext()

    def _start_fetching(self) -> None:
        if isinstance(self._dataset, (dataloader.IterDataPipe, dataloader.MapDataPipe)):
            settings = torch.utils.data.graph_settings
            settings.apply_sharding(self._dataset, self._world_size, self._rank)
        with self._in_worker():
            self._dataset_fetcher = dataloader._DatasetKind.create_fetcher(
                self._dataset_kind,
                self._dataset,
                self._auto_collation,
                self._collate_fn,
                self._drop_last,
            )

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._start_fetching()

    def _next_data(self) -> Any:
        indices = self._next_index()
        _Reads.recent.setdefault(self._place, hash(repr(indices)))
        with self._in_worker():
            batch = self._dataset_fetcher.fetch(indices)
        if self._pin_memory:
            batch = torch.utils.data._utils.pin_memory.pin_memory(batch, self._pin_memory_device)
        return batch


def note_training() -> None:
    """Note that the batches read lately are being trained on."""
    known = {place for place, _ in rank.report.loaders}
    rank.report.loaders += [item for item in _Reads.recent.items() if item[0] not in known]
    _Reads.recent.clear()


def note_evaluation() -> None:
    _Reads.recent.clear()


def _check_sampler(sampler: Any) -> None:
    """Find a sampler that was given the rank within the node, as no two live ranks would show."""
    own, local = rank.report.rank, rank.report.rank % rank.job.ranks_per_node
    if sampler.rank == local != own and rank.world_size == rank.job.world_size:
        message = (
            f"Rank {own} gives this DistributedSampler its local rank, {local}. So every node "
            f"reads the same samples, and only 1/{rank.job.nodes} of the dataset is ever used."
        )
        rank.report.faults.append(Fault("same-samples", message, user_place()))


def install() -> None:
    @wrap(DataLoader, "__init__")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        vars(self)["_trainguard_place"] = user_place()

    @wrap(DistributedSampler, "__init__")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.num_replicas == rank.world_size:
            _check_sampler(self)

    @wrap(DistributedSampler, "__iter__")
    def _(original: Any, self: Any) -> Any:
        if self.num_replicas == rank.world_size:
            rank.report.traits.add("distributed_sampler")
        return original(self)

    DataLoader._get_iterator = lambda self: _Iterator(self)
    DataLoader.check_worker_number_rationality = nothing
