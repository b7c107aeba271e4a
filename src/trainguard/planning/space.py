"""What a plugin says about the layouts that its framework can run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from trainguard.model.edits import Edit

if TYPE_CHECKING:
    from trainguard.cost.workload import Workload


class Choice(NamedTuple):
    """One alternative to what the launch does now, with the edits that express it."""

    edits: Sequence[Edit]
    # What the edits change, as the arguments of `Workload.with_layout`. If this is None, the launch
    # is read again to find out. That takes milliseconds, so it suits only a few choices.
    fields: Mapping[str, Any] | None = None
    # The number of micro-batches in a step must be a multiple of this.
    accumulation_multiple: int = 1


class SearchSpace(NamedTuple):
    """One plugin's part of the search. Every combination of the plugins' parts is considered.

    A plugin need not be certain that an edit works on the job's release. Each layout is read
    again and checked before it is offered. The functions get the workload that is being tried.
    """

    # Other ways to divide the model and its state among the same GPUs.
    splits: Iterable[Choice] = ()
    # Splits that are tried only if no other layout fits, such as those that offload.
    last_resorts: Iterable[Choice] = ()
    # Returns the other amounts of recomputation, the smallest first. Each must have `fields`.
    recomputation: Callable[[Workload], Iterable[Choice]] | None = None
    # Returns the edits that give the launch the workload's micro-batch and accumulation.
    batch_edits: Callable[[Workload], Iterable[Edit]] | None = None
    # Whether another micro-batch would change the mathematics, as it does for a contrastive loss.
    keeps_micro_batch: bool = False
    # A clause that says why the job may break if it starts or stops sharding or offloading.
    keeps_sharding: str | None = None
    # Returns what the user should know before changing to the layout, in full sentences.
    remarks: Callable[[Workload], Iterable[str]] | None = None
    # The global batch that the launch states. The present layout may be unable to divide it.
    global_batch: int | None = None
