"""Combines the plugins' choices into layouts that keep the global batch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainguard.cost.time.compute import parameters_of_layers
from trainguard.cost.workload import Parallel, Sharding, Workload
from trainguard.model.edits import Edit
from trainguard.model.files import InputError
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown
from trainguard.planning.space import Choice, SearchSpace
from trainguard.reading.commands import PLUGINS
from trainguard.reading.edits import reread

# Returns what a launch trains. It raises NotKnown if that cannot be known.
Describe = Callable[[Launch], Workload]

_MICRO_BATCHES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128)
# Beyond this many tokens in a micro-batch, the kernels gain nothing.
_MOST_TOKENS = 2**16


class Candidate(NamedTuple):
    workload: Workload
    edits: tuple[Edit, ...]


class Split:
    """One way to divide the model, with the micro-batches and the recomputation that it allows."""

    def __init__(self, space: Space, workload: Workload, choice: Choice) -> None:
        self._space = space
        self.workload = workload
        self.edits = tuple(choice.edits)
        self.samples, uneven = divmod(space.global_batch, _parallel(workload).data)
        self.micro_batches = [
            size
            for size in ([] if uneven else space.micro_batches(workload))
            if self.samples % (size * choice.accumulation_multiple) == 0
        ]

    @functools.cached_property
    def recomputation(self) -> list[Choice]:
        """The choices, the present one included, from the least recomputation to the most."""
        choices = [Choice((), {})]
        for part in self._space.parts:
            choices += part.recomputation(self.workload) if part.recomputation else ()
        # A plugin may spell out the present amount. Its choice then replaces the empty one.
        by_amount = {_amount(self.workload, each.fields or {}): each for each in choices}
        return [by_amount[amount] for amount in sorted(by_amount)]

    def sketch(self, micro_batch: int, level: int) -> Workload:
        """Return the workload without building its state again, which its time does not need."""
        return self.workload._replace(
            micro_batch=micro_batch,
            accumulation=self.samples // micro_batch,
            **self.recomputation[level].fields or {},
        )

    def candidate(self, micro_batch: int, level: int) -> Candidate:
        workload = self.sketch(micro_batch, level)
        edits = [*self.edits, *self.recomputation[level].edits]
        for part in self._space.parts:
            edits += part.batch_edits(workload) if part.batch_edits else ()
        return Candidate(workload, tuple(edits))

    def leanest(self) -> list[tuple[int, int]]:
        """Return the micro-batches and levels of recomputation that may need the least memory."""
        sizes, state = self.micro_batches[:1], self.workload.state
        # If gradients stay whole while they accumulate, a single micro-batch may need less.
        if state and state.gathering and state.gathering.defers_reduction:
            sizes += [size for size in self.micro_batches[1:] if size == self.samples]
        return [(size, len(self.recomputation) - 1) for size in sizes]


class Space:
    """The layouts of a launch, as the plugins offer them."""

    def __init__(self, launch: Launch, present: Workload, describe: Describe) -> None:
        self._launch, self._describe = launch, describe
        # The workload of each choice for which the launch has been read again.
        self._read: dict[str, Workload | None] = {}
        # Doubts are about the launch as it is. They are settled when a layout is read again.
        self.present = present._replace(doubts=())
        asked = dataclasses.replace(launch, unread=[])
        hook = launch[PLUGINS].hook.trainguard_layouts
        self.parts: Sequence[SearchSpace] = hook(launch=asked, workload=present)
        stated = filter(None, (part.global_batch for part in self.parts))
        self.global_batch: int = next(stated, present.global_batch)
        self._obstacle = next(filter(None, (part.keeps_sharding for part in self.parts)), None)
        self._may_change_batch = (
            any(part.batch_edits for part in self.parts)
            and not any(part.keeps_micro_batch for part in self.parts)
            and present.accumulation is not None
        )

    @functools.cached_property
    def splits(self) -> list[Split]:
        others = (choice for part in self.parts for choice in part.splits)
        chunks = _parallel(self.present).chunks
        multiple = _parallel(self.present).pipeline if chunks > 1 else 1
        return list(self._splits([Choice((), {}, multiple)])) + list(self._splits(others))

    @functools.cached_property
    def last_resorts(self) -> list[Split]:
        return list(self._splits(choice for part in self.parts for choice in part.last_resorts))

    def grown(self, workload: Workload, global_batch: int) -> Space:
        """Return the layouts of the same launch on the GPUs of a larger workload."""
        other = Space(self._launch, workload, self._describe)
        other.global_batch, other._read = global_batch, self._read
        return other

    def micro_batches(self, workload: Workload) -> list[int]:
        present = self.present.micro_batch or 1
        if not self._may_change_batch:
            return [present]
        # More sequences that are each split further gain nothing over fewer that are split less.
        parallel = _parallel(workload)
        samples = max(1, self.global_batch // parallel.data)
        if parallel.context > _parallel(self.present).context and samples % 2 == 0:
            return [1]
        most = _MOST_TOKENS * parallel.context // (workload.seq_len or 1)
        sizes = (*_MICRO_BATCHES, samples)
        return sorted({1, present, *(size for size in sizes if size <= most)})

    def remarks(self, workload: Workload) -> list[str]:
        remarks = [text for part in self.parts if part.remarks for text in part.remarks(workload)]
        if self._obstacle:
            remarks.append(f"The kind of sharding is left as it is, because {self._obstacle}.")
        return remarks

    def _splits(self, choices: Iterable[Choice]) -> Iterator[Split]:
        capacity = self._launch.gpu.value.capacity_bytes or 0
        # A plugin's generator stops at the first value that is not known.
        with contextlib.suppress(NotKnown):
            for choice in choices:
                workload = self._workload_of(choice)
                if workload is None or least_state_bytes(workload) > capacity:
                    continue
                if self._obstacle and _holding(workload) != _holding(self.present):
                    continue
                if (split := Split(self, workload, choice)).micro_batches:
                    yield split

    def _workload_of(self, choice: Choice) -> Workload | None:
        if choice.fields is not None:
            return self.present.with_layout(**choice.fields)
        key = repr(choice.edits)
        if key not in self._read:
            self._read[key] = None
            with contextlib.suppress(NotKnown, InputError):
                self._read[key] = self._describe(reread(self._launch, choice.edits))
        workload, world_size = self._read[key], _parallel(self.present).world_size
        return workload and on_more_gpus(workload._replace(doubts=()), world_size)


def on_more_gpus(workload: Workload, world_size: int) -> Workload | None:
    """Return the workload with more replicas, or None if whole replicas do not fill the GPUs."""
    parallel, sharding = _parallel(workload), workload.sharding or Sharding()
    if world_size == parallel.world_size:
        return workload
    replicas, uneven = divmod(world_size * parallel.data, parallel.world_size)
    if uneven:
        return None
    if sharding.stage and sharding.ranks == parallel.data * parallel.context:
        sharding = sharding._replace(ranks=replicas * parallel.context)
    return workload.with_layout(parallel=parallel._replace(data=replicas), sharding=sharding)


def _parallel(workload: Workload) -> Parallel:
    return workload.parallel or Parallel()


def _holding(workload: Workload) -> tuple[bool, bool, bool]:
    """Return whether the optimizer is sharded, the weights are sharded, and there is offload."""
    sharding, state = workload.sharding or Sharding(), workload.state
    return sharding.stage > 0, bool(state and state.gathering), sharding.offload_optimizer


def _amount(workload: Workload, fields: Mapping[str, Any]) -> tuple[bool, int, int, bool]:
    layers = fields.get("recompute", workload.recompute) or 0
    attention = fields.get("recompute_attention", workload.recompute_attention)
    parts = fields.get("recomputed_parts", workload.recomputed_parts) or ()
    return layers is True, int(layers), len(parts), bool(attention)


def least_state_bytes(workload: Workload) -> float:
    """Return a lower bound for what a GPU holds of the model. It takes only microseconds."""
    model, state, parallel = workload.model, workload.state, _parallel(workload)
    if not (model and state and model.shape_known) or workload.lora:
        return 0
    dense, experts = parameters_of_layers(model)
    held = dense / parallel.tensor + experts / parallel.expert / parallel.expert_tensor
    shares = state.weights, state.gradients, state.optimizer
    return held / parallel.pipeline * sum(each.bytes / each.ranks for each in shares)
