"""The facts of many ranks, in a size that does not depend on their number."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from collections.abc import Mapping

from trainguard.doctor.protocol.rank_sets import RankSet

MAX_VALUES = 16
MAX_TEXT = 240
# This replaces the rarest values of a topic that has too many.
OTHERS = "(one of several other values)"


class MergedFacts:
    """`topics` gives the ranks that have each value. `counts` is a histogram, with no ranks."""

    def __init__(self) -> None:
        self.ranks = RankSet()
        self.topics: dict[str, dict[str, RankSet]] = {}
        self.counts: Counter[str] = Counter()

    @classmethod
    def of(cls, rank: int, values: Mapping[str, str] | None = None) -> MergedFacts:
        merged = cls()
        merged.ranks = RankSet.of([rank])
        for topic, value in (values or {}).items():
            merged.record(topic, value)
        return merged

    def record(self, topic: str, value: str) -> None:
        """Record that every rank in `ranks` has this value."""
        if len(value) > MAX_TEXT:  # The checksum tells apart values that differ after the cut.
            value = f"{value[:MAX_TEXT]}... ({zlib.crc32(ascii(value).encode()):08x})"
        self.topics.setdefault(topic, {})[value] = self.ranks

    def merge(self, other: MergedFacts) -> None:
        self.ranks |= other.ranks
        self.counts += other.counts
        for topic, theirs in other.topics.items():
            values = self.topics.setdefault(topic, {})
            for value, ranks in theirs.items():
                values[value] = values.get(value, RankSet()) | ranks
            commonest = sorted(values.keys() - {OTHERS}, key=lambda v: (-len(values[v]), v))
            for value in commonest[MAX_VALUES:]:
                values[OTHERS] = values.get(OTHERS, RankSet()) | values.pop(value)

    def values(self, topic: str) -> dict[str, RankSet]:
        return self.topics.get(topic, {})

    def ranks_with(self, topic: str) -> RankSet:
        return RankSet.union(self.values(topic).values())

    def encode(self) -> str:
        topics = {
            # Most values are the same on all ranks, so that case is encoded as an empty text.
            topic: {
                value: "" if ranks == self.ranks else ranks.encode()
                for value, ranks in values.items()
            }
            for topic, values in self.topics.items()
        }
        return json.dumps([self.ranks.encode(), topics, self.counts], separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> MergedFacts:
        ranks, topics, counts = json.loads(text)
        merged = cls()
        merged.ranks, merged.counts = RankSet.decode(ranks), Counter(counts)
        merged.topics = {
            topic: {
                value: RankSet.decode(ranks) if ranks else merged.ranks
                for value, ranks in values.items()
            }
            for topic, values in topics.items()
        }
        return merged
