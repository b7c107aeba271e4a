"""Matches the ranks' collectives with each other, and describes those that do not match."""

from __future__ import annotations

import linecache
import os
from collections.abc import Hashable, Iterable
from typing import Any

from trainguard.rehearsal.job import Job
from trainguard.rehearsal.protocol import Post
from trainguard.rehearsal.result import Fault, Place


def node_bytes(peaks: Iterable[int], ranks_per_node: int) -> int:
    """Estimate a node's host memory from the peaks of the live ranks.

    Only one rank is taken to reach the highest, since rank 0 often loads or saves for all.
    """
    ordered = sorted(peaks, reverse=True)[:ranks_per_node]
    return sum(ordered) + (ranks_per_node - len(ordered)) * ordered[-1] if ordered else 0


class Matcher:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.live: tuple[int, ...] = ()
        self.world_size = job.world_size
        self.host_bytes = 0
        self._posts: dict[Hashable, dict[int, Post]] = {}
        self._answered: dict[Hashable, int] = {}
        self._places: dict[int, set[Place]] = {}
        self._host_peaks: dict[int, int] = {}

    @property
    def ranks_per_node(self) -> int:
        return max(self.world_size // self._job.nodes, 1)

    def post(self, rank: int, post: Post) -> Fault | None:
        """Record one rank's call. Return a fault if it cannot work with another rank's."""
        posts = self._posts.setdefault(post.key, {})
        posts[rank] = post
        for other, theirs in posts.items():
            same_name = post.is_point_to_point or theirs.name == post.name
            if not same_name or theirs.arguments != post.arguments:
                what = "with different arguments" if same_name else "that do not match"
                headline = f"The ranks call collectives {what}, so the job hangs or crashes."
                calls = {each: call_of(posts[each]) for each in posts}
                return self.hang(headline, calls, new_line_first=not same_name)
            # Nodes are alike, so a rank on another node shows what its twin on this one does.
            if post.gpu and post.gpu == theirs.gpu and (other - rank) % self.ranks_per_node:
                return self._same_gpu(post, (min(rank, other), max(rank, other)))
        self._host_peaks[rank] = max(self._host_peaks.get(rank, 0), post.host_peak)
        if self.is_complete(post.key):
            for each, theirs in posts.items():
                self._places.setdefault(each, set()).add(theirs.place)
            if len(posts) == len(self.live):
                self.note_host_peaks({})
        return None

    def note_host_peaks(self, peaks: dict[int, int]) -> None:
        """Close a period that all live ranks have passed through together."""
        for rank, peak in peaks.items():
            self._host_peaks[rank] = max(self._host_peaks.get(rank, 0), peak)
        estimate = node_bytes(self._host_peaks.values(), self.ranks_per_node)
        self.host_bytes, self._host_peaks = max(self.host_bytes, estimate), {}

    def is_complete(self, key: Hashable) -> bool:
        posts = self._posts[key]
        members = next(iter(posts.values())).members
        return all(rank in posts for rank in self.live if rank in members)

    def take_payloads(self, key: Hashable) -> dict[int, Any]:
        posts = self._posts[key]
        self._answered[key] = self._answered.get(key, 0) + 1
        if self._answered[key] == len(posts):
            del self._posts[key], self._answered[key]
        return {rank: posts[rank].payload for rank in sorted(posts)}

    def waiting_in(self, rank: int, key: Hashable) -> tuple[Place, str]:
        return call_of(self._posts[key][rank])

    def unmatched(self) -> dict[int, tuple[Place, str]]:
        """Return the first collective that some rank began and the others never joined."""
        for key, posts in self._posts.items():
            if not self.is_complete(key) and not next(iter(posts.values())).is_point_to_point:
                return {rank: call_of(post) for rank, post in posts.items()}
        return {}

    def hang(
        self, headline: str, positions: dict[int, tuple[Place, str]], new_line_first: bool = True
    ) -> Fault:
        """`positions` has each rank's line, and what the rank does there."""
        lines = [headline]
        for rank, (place, action) in sorted(positions.items()):
            where = f" at {os.path.basename(place.file)}:{place.line}" if place.file else ""
            code = _source(place).strip()
            lines.append(f"  rank {rank} {action}{where}{f': {code}' if code else ''}")

        def suspicion(rank: int) -> tuple[bool, bool, int, int]:
            # A line that the ranks have passed together before is rarely the wrong one. Of the
            # others, the most deeply nested is the most likely to stand under a condition, and
            # the earlier line is the one that a rank has stayed behind at.
            place = positions[rank][0]
            is_new = new_line_first and all(place not in seen for seen in self._places.values())
            text = _source(place)
            return bool(place.file), is_new, len(text) - len(text.lstrip()), -(place.line or 0)

        place = positions[max(positions, key=suspicion)][0]
        return Fault("hang", "\n".join(lines), place, tuple(sorted(positions)))

    def _same_gpu(self, post: Post, ranks: tuple[int, int]) -> Fault:
        message = (
            f"Every rank of a node uses GPU {post.gpu}. NCCL stops at this {post.name} with "
            "'Duplicate GPU detected', or hangs."
        )
        return Fault("same-gpu", message, post.place, ranks)


def call_of(post: Post) -> tuple[Place, str]:
    peer = ""
    if post.is_point_to_point:
        sender, receiver = post.members
        peer = f" to rank {receiver}" if post.name == "send" else f" from rank {sender}"
    return post.place, f"calls {post.name}{post.arguments}{peer}"


def _source(place: Place) -> str:
    return linecache.getline(place.file or "", place.line or 0)
