"""Merges each rank's summary up the tree, over gloo links or else through the store."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING

from trainguard.doctor.protocol.clock import Background
from trainguard.doctor.protocol.merged_facts import Summary
from trainguard.doctor.protocol.store import Order
from trainguard.topology.fanout import FanoutTree

if TYPE_CHECKING:
    from trainguard.doctor.protocol.process_groups import Fabric, Group


def neighbours(order: Order, rank: int) -> tuple[int | None, list[int]]:
    """The rank's parent and children. The tree spans only the members, so no subtree is cut off."""
    members = order.ranks.listed()
    if members[0] != order.leader:
        members = [order.leader, *(each for each in members if each != order.leader)]
    whole = order.ranks.listed() == range(order.shape[0] * order.shape[1])
    tree = FanoutTree(order.shape if whole else [len(members)], order.fanout)
    parent, children = tree.family(members.index(rank))
    return None if parent is None else members[parent], [members[i] for i in children]


class Merger:
    def __init__(self, rank: int, fabric: Fabric) -> None:
        self._rank, self._fabric = rank, fabric
        self._links: dict[tuple[int, int], Background[Group]] = {}
        self._second_tries: dict[int, Background[Group]] = {}

    def unreached(self) -> list[int]:
        """The ranks to which no link opens. A first failure is forgiven, as a stall causes one."""
        tries = self._second_tries.copy()
        return [peer for peer, link in tries.items() if not link.finished() or link.failure]

    def merge(self, order: Order, own: Summary, deadline: float) -> Summary:
        """Return the summary of all that were heard in this subtree, having sent it up."""
        parent, children = neighbours(order, self._rank)
        for peer in children if parent is None else [parent, *children]:
            self._open(order, peer, deadline)
        merged = Summary()
        merged.merge(own)
        # Whatever goes wrong shows at the leader, as ranks that were not heard.
        for each in [
            Background(functools.partial(self._receive, order, child, deadline))
            for child in children
        ]:
            with contextlib.suppress(RuntimeError, OSError):
                merged.merge(Summary.decode(each.result(deadline)))
        if parent is not None:
            with contextlib.suppress(RuntimeError, OSError):
                self._send(order, parent, merged.encode(), deadline)
        return merged

    def _open(self, order: Order, peer: int, deadline: float) -> None:
        if order.links is None or (order.links, peer) in self._links:
            return
        name = f"{order.links}/link/{min(self._rank, peer)}-{max(self._rank, peer)}"
        link = Background(
            lambda: self._fabric.open(name, int(self._rank > peer), 2, "gloo", deadline)
        )
        self._links[order.links, peer] = link
        if order.of != order.number:
            self._second_tries[peer] = link

    def _receive(self, order: Order, child: int, deadline: float) -> str:
        if order.links is None:
            return self._fabric.board.fetch(f"{order.number}/mail/{child}", deadline).decode()
        return self._links[order.links, child].result(deadline).receive()

    def _send(self, order: Order, parent: int, text: str, deadline: float) -> None:
        if order.links is None:
            self._fabric.board.put(f"{order.number}/mail/{self._rank}", text)
        else:
            link = self._links[order.links, parent].result(deadline)
            Background(lambda: link.send(text)).result(deadline)
