"""What a plugin needs in order to make its framework run in a rehearsal.

A plugin names its stand-ins in the hook `trainguard_stand_ins`. Each is a function that is given a
module of the framework as soon as that module has been imported, and patches it. Stand-ins run in
the job's own interpreter, so they may import only the standard library, torch, their framework and
this module. A real job never loads them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from trainguard.rehearsal.job import Job
from trainguard.rehearsal.rank import training, weights
from trainguard.rehearsal.rank.checkpoints import write_empty_safetensors
from trainguard.rehearsal.rank.computing import not_computed
from trainguard.rehearsal.rank.frames import user_place
from trainguard.rehearsal.rank.loops import Loop, shorten_loops_in
from trainguard.rehearsal.rank.patching import always, nothing, wrap
from trainguard.rehearsal.rank.progress import enter_phase
from trainguard.rehearsal.rank.state import Unsupported, rank, refuse
from trainguard.rehearsal.rank.updates import updates
from trainguard.rehearsal.rank.values import is_full_size
from trainguard.rehearsal.rank.wrappers import declare_replicas

__all__ = [
    "Loop",
    "Unsupported",
    "all_ranks_live",
    "always",
    "declare_replicas",
    "enter_phase",
    "is_full_size",
    "job",
    "not_computed",
    "note_loop_cut",
    "note_not_checked",
    "note_out_of_memory_is_caught",
    "nothing",
    "optimizer_step",
    "refuse",
    "scratch_folder",
    "shorten_loops_in",
    "whole_epochs",
    "wrap",
    "write_empty_safetensors",
]


def job() -> Job:
    return rank.job


def all_ranks_live() -> bool:
    """Whether every rank runs. If not, a check that needs each rank's true data must be skipped."""
    return rank.all_live


def scratch_folder() -> str:
    """Return a folder that the ranks share, and that is removed after the rehearsal."""
    return rank.folder


def note_loop_cut() -> None:
    """Note that a stand-in has ended a loop early, so that a later failure may be its doing."""
    departures = rank.report.departures
    departures.loop_cut = departures.loop_cut or user_place()


def note_not_checked(kind: str, reason: str) -> None:
    """Say why a kind of fault, such as "gpu-memory", cannot be looked for in this program."""
    rank.report.not_checked[kind] = reason


def note_out_of_memory_is_caught() -> None:
    """Have a full GPU raise OutOfMemoryError, because the framework recovers from it."""
    rank.report.traits.add("catches_out_of_memory")


@contextlib.contextmanager
def optimizer_step(parameters: Iterable[Any] = ()) -> Iterator[None]:
    """Count one step of an optimizer that updates the model from copies of its own.

    The steps of torch optimizers inside it are not counted again.
    """
    updates.by_framework = weights.weights.has_optimizer = True
    with training.optimizer_step():
        yield


@contextlib.contextmanager
def whole_epochs() -> Iterator[None]:
    """Leave training loops as long as they are, because the framework ends its loop by itself."""
    before, rank.whole_epochs = rank.whole_epochs, True
    try:
        yield
    finally:
        rank.whole_epochs = before
