"""Finds the faults that raise nothing, by comparing the reports of the ranks."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import replace

from trainguard.rehearsal.protocol import Report, Save
from trainguard.rehearsal.result import Fault
from trainguard.rehearsal.supervisor.replicas import find_drift

_NAME_OF_A_SHARD = re.compile(r"(?i)(rank|shard|part|[tpem]p)[_-]?\d")


def find(reports: list[Report], can_run_longer: bool) -> tuple[list[Fault], dict[str, str]]:
    """Return the faults, and the reason for each kind of fault that could not be looked for."""
    pairs = list(itertools.combinations(reports, 2))
    comparable = [pair for pair in pairs if pair[0].full_size_since == pair[1].full_size_since]
    faults = [
        *_most_certain(find_drift(*pair, can_run_longer) for pair in comparable),
        *_most_certain(_same_samples(*pair) for pair in pairs),
        *_never_updated(reports),
    ]
    not_checked = {}
    groups = {history.group for report in reports for history in report.parameters if history.group}
    if groups and pairs:
        if not any(a.rank in group and b.rank in group for a, b in pairs for group in groups):
            not_checked["replicas-drift"] = "no two ranks that ran hold replicas of each other"
        elif not comparable:
            not_checked["replicas-drift"] = "some ranks computed their weights, and others did not"
    return faults, not_checked


def _most_certain(faults: Iterator[Fault | None]) -> list[Fault]:
    return sorted(filter(None, faults), key=lambda fault: not fault.certain)[:1]


def _same_samples(first: Report, second: Report) -> Fault | None:
    if None in (first.data_position, second.data_position):
        return None
    batches = list(zip(first.batches, second.batches, strict=False))
    if first.data_position == second.data_position or len(batches) < 2:
        return None
    inputs = {mine.inputs for mine, _ in batches}
    # One batch that is used again and again is a benchmark or a test, not a dataset.
    if len(inputs) < 2 or any(mine.inputs != theirs.inputs for mine, theirs in batches):
        return None
    traits = first.traits | second.traits
    # In sequence parallelism the ranks are given one batch, and the model then splits it.
    same_work = all(mine.loss == theirs.loss or mine.random for mine, theirs in batches)
    if not same_work or "exchanges_in_forward" in traits:
        return None
    if first.loaders and first.loaders != second.loaders:
        return None  # The ranks read different samples, which happen to be equal.
    last = batches[-1][0]
    reads_dataset = bool(first.loaders) or "reads_arrays" in traits
    if not reads_dataset and not last.from_dataset:
        return None
    message = (
        f"Ranks {first.rank} and {second.rank} train on exactly the same batches in all "
        f"{len(batches)} steps. The data is not split between the ranks, so every GPU repeats the "
        "work of the first."
    )
    place = first.loaders[0][0] if first.loaders else first.forward_place
    # Slices of a tensor that the program made itself may be a benchmark's made-up data.
    certain = reads_dataset or last.drawn
    return Fault("same-samples", message, place, (first.rank, second.rank), certain)


def _never_updated(reports: list[Report]) -> list[Fault]:
    """A parameter that only some ranks leave alone may be another rank's to update."""
    places = [{fault.place for fault in report.update_faults} for report in reports]
    everywhere = set.intersection(*places) if places else set()
    return (
        [fault for fault in reports[0].update_faults if fault.place in everywhere]
        if reports
        else []
    )


def hollow_checkpoints(reports: list[Report], all_live: bool) -> list[Fault]:
    faults = []
    for report in reports:
        last_saves = {save.path: save for save in report.saves}
        # The other ranks' shards are safe if those ranks write files of their own.
        others_save = any(
            (save.empty or save.partial) and save.path not in last_saves
            for other in reports
            for save in other.saves
        )
        for save in last_saves.values():
            if not save.has_tensors and _another_rank_fills(save, report, reports):
                message = (
                    f"Rank {report.rank} saves a state with no tensors to the file in which "
                    "another rank saves the model. The last rank to write overwrites the others."
                )
                faults.append(Fault("partial-checkpoint", message, save.place, (report.rank,)))
            named_as_shard = not all_live and _NAME_OF_A_SHARD.search(os.path.basename(save.path))
            only_placeholders = save.empty and save.by_user and not save.partial
            if only_placeholders or (
                (save.empty or save.partial) and not others_save and not named_as_shard
            ):
                faults.append(replace(_describe_save(save), ranks=(report.rank,)))
    return faults[:1]


def _another_rank_fills(save: Save, report: Report, reports: list[Report]) -> bool:
    return any(
        theirs.has_tensors and (theirs.path, theirs.place) == (save.path, save.place)
        for other in reports
        if other is not report
        for theirs in other.saves
    )


def _describe_save(save: Save) -> Fault:
    names = save.partial or save.empty
    which = (names[0] or "the tensor") + (f" and {len(names) - 1} more" if len(names) > 1 else "")
    holds = "only one rank's shard of" if save.partial else "empty tensors in place of"
    message = (
        f"The checkpoint {os.path.basename(save.path)} holds {holds} {which}. It is written "
        "without an error, but the training cannot be restored from it."
    )
    return Fault("partial-checkpoint", message, save.place)
