"""Merges each rank's facts up the tree, over gloo links or else through the store."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING

from trainguard.doctor.protocol.clock import Background
from trainguard.doctor.protocol.merged_facts import MergedFacts
from trainguard.doctor.protocol.store import Step
from trainguard.topology.fanout import FanoutTree

if TYPE_CHECKING:
    from trainguard.doctor.protocol.process_groups import Group, ProcessGroups


def neighbours(step: Step, rank: int) -> tuple[int | None, list[int]]:
    """Return a rank's parent and children, in a tree that holds only the living ranks."""
    members = step.ranks.listed()
    if members[0] != step.leader:
        members = [step.leader, *(each for each in members if each != step.leader)]
    whole = step.ranks.listed() == range(step.shape[0] * step.shape[1])
    tree = FanoutTree(step.shape if whole else [len(members)], step.fanout)
    parent, children = tree.family(members.index(rank))
    return None if parent is None else members[parent], [members[i] for i in children]


class Merger:
    def __init__(self, rank: int, groups: ProcessGroups) -> None:
        self._rank, self._groups = rank, groups
        self._links: dict[tuple[int, int], Background[Group]] = {}
        self._second_tries: dict[int, Background[Group]] = {}

    def unreached(self) -> list[int]:
        """Return the ranks to which a link failed twice. A short stall can make it fail once."""
        tries = self._second_tries.copy()
        return [peer for peer, link in tries.items() if not link.finished() or link.failure]

    def merge(self, step: Step, own: MergedFacts, deadline: float) -> MergedFacts:
        """Merge the facts of this rank's subtree, send them to its parent, and return them."""
        parent, children = neighbours(step, self._rank)
        for peer in children if parent is None else [parent, *children]:
            self._open(step, peer, deadline)
        merged = MergedFacts()
        merged.merge(own)
        # The leader sees any failure here as ranks whose facts are missing.
        for each in [
            Background(functools.partial(self._receive, step, child, deadline))
            for child in children
        ]:
            with contextlib.suppress(RuntimeError, OSError):
                merged.merge(MergedFacts.decode(each.result(deadline)))
        if parent is not None:
            with contextlib.suppress(RuntimeError, OSError):
                self._send(step, parent, merged.encode(), deadline)
        return merged

    def _open(self, step: Step, peer: int, deadline: float) -> None:
        if step.links is None or (step.links, peer) in self._links:
            return
        name = f"{step.links}/link/{min(self._rank, peer)}-{max(self._rank, peer)}"
        link = Background(
            lambda: self._groups.open(name, int(self._rank > peer), 2, "gloo", deadline)
        )
        self._links[step.links, peer] = link
        if step.of != step.number:
            self._second_tries[peer] = link

    def _receive(self, step: Step, child: int, deadline: float) -> str:
        if step.links is None:
            return self._groups.store.fetch(f"{step.number}/mail/{child}", deadline).decode()
        return self._links[step.links, child].result(deadline).receive()

    def _send(self, step: Step, parent: int, text: str, deadline: float) -> None:
        if step.links is None:
            self._groups.store.put(f"{step.number}/mail/{self._rank}", text)
        else:
            link = self._links[step.links, parent].result(deadline)
            Background(lambda: link.send(text)).result(deadline)
