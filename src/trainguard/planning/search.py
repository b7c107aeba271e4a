"""Finds the fastest layouts that fit.

Time is much cheaper to estimate than memory, and both are cheaper than reading a launch again. So
the layouts are ordered by time, and only those at the front are looked at more closely.
"""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from trainguard.cost.collectives.network import Network
from trainguard.cost.memory.fit import FITS, Fit, fit_of
from trainguard.cost.time.step import StepTime, step_time
from trainguard.cost.workload import Parallel, Sharding, Workload
from trainguard.model.edits import Edit
from trainguard.model.findings import Finding
from trainguard.model.launch import Launch
from trainguard.planning.candidates import Describe, Space, Split, least_state_bytes, on_more_gpus
from trainguard.planning.verification import Verifier

MOST_LAYOUTS = 5
_NOTABLE_GAIN = 1.02
# A safer layout needs at most this share of the tensor memory of the fastest.
SAFER_SHARE = 0.8
# The search gives up after this many layouts have been turned down when they were read again.
_MOST_REJECTIONS = 40
# A split that was turned down is tried again this often, with another batch or recomputation.
_MOST_RETRIES = 2
# On more nodes, it tries only this many of the splits that hold the least state.
_MOST_LEAN_SPLITS = 40
# It suggests at most this many times the present nodes.
MOST_GROWTH = 64
_GROWTH_IN_HALVES = (3, 4, 6, 8, 12, 16, 24, 32, 64, 128)


class Layout(NamedTuple):
    workload: Workload
    time: StepTime
    fit: Fit
    edits: tuple[Edit, ...] = ()
    # The errors and warnings that the launch has now, and would keep.
    faults: Sequence[Finding] = ()


class Growth(NamedTuple):
    """A larger job on which some layout fits."""

    nodes: int
    # It is larger than the present one only if there would be more replicas than sequences.
    global_batch: int
    workload: Workload


class Plan(NamedTuple):
    present: Layout
    global_batch: int
    # Returns what the user should know before changing to a layout.
    remarks: Callable[[Workload], list[str]]
    # Those that fit with a margin and add no finding, the fastest first.
    layouts: Sequence[Layout] = ()
    # One of `layouts` that needs clearly less memory than the first.
    safer: Layout | None = None
    # If nothing fits without offload, what would.
    growth: Growth | None = None
    # If there is no layout although some were expected to fit, the reasons as clauses.
    objections: Sequence[str] = ()

    @property
    def doubts(self) -> tuple[str, ...]:
        """The clauses that say why the job may not run, or may need another amount of memory."""
        if not self.layouts:
            return self.present.workload.doubts
        best = self.layouts[0]
        errors = dict.fromkeys(each.rule for each in best.faults if each.severity == "error")
        return (*best.workload.doubts, *(f"the error {rule} remains" for rule in errors))


def plan(launch: Launch, workload: Workload, network: Network, describe: Describe) -> Plan:
    """Raises NotKnown if the GPU's speed is not known."""
    space = Space(launch, workload, describe)
    verifier = Verifier(launch, workload, describe, space.global_batch)
    search = _Search(network, verifier)
    present = Layout(
        workload,
        step_time(workload, network),
        fit_of(workload, network.gpu),
        faults=verifier.present_faults,
    )
    found = Plan(present, space.global_batch, space.remarks)
    if workload.omissions:  # the real job needs more than is counted, by an unknown amount
        return found._replace(objections=workload.omissions)
    splits, growth, objections = space.splits, None, None
    if present.faults:  # of two equal layouts, the edited one may be a repair, so it comes first
        splits = splits[1:] + splits[:1]
    layouts = search.fastest(splits, MOST_LAYOUTS)
    if not layouts and not search.has_given_up:
        if not verifier.objections:
            growth = _smallest_growth(space, network)
        objections = list(verifier.objections)
        splits = space.last_resorts
        layouts = search.fastest(splits, MOST_LAYOUTS)
    if not layouts:
        # If only offload was turned down, the answer is that the job needs more nodes.
        objections = list(verifier.objections) if objections is None else objections
        return found._replace(growth=growth, objections=objections)
    if not layouts[0].fit.memory.host_bytes:
        growth = None
    fewest = min(map(_flaws, layouts))
    layouts = [each for each in layouts if _flaws(each) == fewest]
    layouts = _without_marginal_gains(layouts, workload)
    safer = search.safer_than(layouts, splits)
    if safer and safer not in layouts:
        layouts.append(safer)
    layouts.sort(key=lambda each: each.time.seconds)
    return found._replace(layouts=layouts, safer=safer, growth=growth)


def _without_marginal_gains(layouts: list[Layout], present: Workload) -> list[Layout]:
    """Drop the layouts of another kind that are hardly faster than the best of the present kind."""
    for index, layout in enumerate(layouts):
        if _kind_of(layout.workload) == _kind_of(present):
            limit = layout.time.seconds / _NOTABLE_GAIN
            return [each for each in layouts[:index] if each.time.seconds < limit] + layouts[index:]
    return layouts


def _flaws(layout: Layout) -> tuple[int, int]:
    return len(layout.workload.doubts), len(layout.faults)


class _Search:
    def __init__(self, network: Network, verifier: Verifier) -> None:
        self._network, self._verifier = network, verifier
        self._rejected: collections.Counter[Split] = collections.Counter()
        self._seconds: dict[tuple[Split, int, int], float] = {}
        self._sizes: dict[tuple[Split, int, int], float] = {}

    @property
    def has_given_up(self) -> bool:
        return self._rejected.total() >= _MOST_REJECTIONS

    def fastest(
        self, splits: Sequence[Split], count: int, most_bytes: float = 2**63
    ) -> list[Layout]:
        found = itertools.islice(self._in_order(splits, most_bytes), count)
        return sorted(found, key=lambda each: each.time.seconds)

    def safer_than(self, layouts: Sequence[Layout], splits: Sequence[Split]) -> Layout | None:
        best = layouts[0]
        for share in (SAFER_SHARE, 0.98):
            for found in self.fastest(splits, 1, share * best.fit.tensor_bytes):
                if _flaws(found) <= _flaws(best):
                    return next((each for each in layouts if each.edits == found.edits), found)
        return None

    def _in_order(self, splits: Sequence[Split], most_bytes: float) -> Iterator[Layout]:
        """Yield the best layout of each kind, the fastest first."""
        queue = [
            (self._time(split, size, 0), index, size, 0)
            for index, split in enumerate(splits)
            for size in split.micro_batches
        ]
        heapq.heapify(queue)
        finished: set[tuple[Any, ...]] = set()
        while queue and not self.has_given_up:
            _, index, size, level = heapq.heappop(queue)
            split = splits[index]
            last_level = len(split.recomputation) - 1
            if _kind_of(split.workload) in finished or self._rejected[split] > _MOST_RETRIES:
                continue
            if all(self._size(split, *each) > most_bytes for each in split.leanest()):
                continue
            fits = self._size(split, size, level) <= most_bytes
            if fits and (layout := self._verified(split, size, level, most_bytes)):
                finished.add(_kind_of(split.workload))
                yield layout
            elif level < last_level:
                heapq.heappush(queue, (self._time(split, size, level + 1), index, size, level + 1))

    def _time(self, split: Split, size: int, level: int) -> float:
        key = split, size, level
        if key not in self._seconds:
            self._seconds[key] = step_time(split.sketch(size, level), self._network).seconds
        return self._seconds[key]

    def _size(self, split: Split, size: int, level: int) -> float:
        """Return the bytes of the tensors, or infinity if they do not fit with a margin."""
        key = split, size, level
        if key not in self._sizes:
            fit = fit_of(split.sketch(size, level).with_layout(), self._network.gpu)
            self._sizes[key] = fit.tensor_bytes if fit.verdict == FITS else float("inf")
        return self._sizes[key]

    def _verified(self, split: Split, size: int, level: int, most_bytes: float) -> Layout | None:
        found = self._verifier.verify(split.candidate(size, level).edits)
        if found is None or found.fit.tensor_bytes > most_bytes:
            self._rejected[split] += 1
            return None
        time = step_time(found.workload, self._network)
        return Layout(found.workload, time, found.fit, found.edits, found.faults)


def _kind_of(workload: Workload) -> tuple[Any, ...]:
    """The table shows only the best of the layouts that differ in nothing but details."""
    parallel, sharding = workload.parallel or Parallel(), workload.sharding or Sharding()
    gathers = bool(workload.state and workload.state.gathering)
    return *parallel[:4], gathers, sharding if sharding.stage > 1 else sharding.offload_optimizer


def _smallest_growth(space: Space, network: Network) -> Growth | None:
    """Return the fewest nodes that keep the global batch, or else the fewest with a larger one."""
    workload, nodes, batch = space.present, network.nodes, space.global_batch
    counts = {*range(nodes + 1, 17), *(nodes * halves // 2 for halves in _GROWTH_IN_HALVES)}
    with_larger_batch = None
    for count in sorted(each for each in counts if nodes < each <= nodes * MOST_GROWTH):
        grown = on_more_gpus(workload, count * network.gpus_per_node)
        if grown is None:
            continue
        if found := _first_that_fits(space.grown(grown, batch).splits, network):
            return Growth(count, batch, found)
        replicas = (grown.parallel or Parallel()).data
        if batch < replicas:
            if with_larger_batch:
                break
            if found := _first_that_fits(space.grown(grown, replicas).splits, network):
                with_larger_batch = Growth(count, replicas, found)
    return with_larger_batch


def _first_that_fits(splits: Sequence[Split], network: Network) -> Workload | None:
    splits = sorted(splits, key=lambda split: least_state_bytes(split.workload))[:_MOST_LEAN_SPLITS]
    leanest = (split.sketch(*each).with_layout() for split in splits for each in split.leanest())
    return next((each for each in leanest if fit_of(each, network.gpu).verdict == FITS), None)
