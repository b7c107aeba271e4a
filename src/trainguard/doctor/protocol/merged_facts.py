"""What a subtree has to say, in a size that does not depend on how many ranks it holds."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from collections.abc import Mapping

from trainguard.doctor.protocol.rank_sets import RankSet

MAX_VALUES = 16
MAX_TEXT = 240
# Stands for the rarest values of a topic that has too many.
OTHERS = "(one of several other values)"


class Summary:
    """`topics` gives the ranks that hold each value. `counts` is a histogram, with no ranks."""

    def __init__(self) -> None:
        self.heard = RankSet()
        self.topics: dict[str, dict[str, RankSet]] = {}
        self.counts: Counter[str] = Counter()

    @classmethod
    def of(cls, rank: int, values: Mapping[str, str] | None = None) -> Summary:
        summary = cls()
        summary.heard = RankSet.of([rank])
        for topic, value in (values or {}).items():
            summary.record(topic, value)
        return summary

    def record(self, topic: str, value: str) -> None:
        """Say that every rank heard so far holds `value`."""
        if len(value) > MAX_TEXT:  # the checksum keeps apart values that differ past the cut
            value = f"{value[:MAX_TEXT]}... ({zlib.crc32(ascii(value).encode()):08x})"
        self.topics.setdefault(topic, {})[value] = self.heard

    def merge(self, other: Summary) -> None:
        self.heard |= other.heard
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

    def holders(self, topic: str) -> RankSet:
        return RankSet.union(self.values(topic).values())

    def encode(self) -> str:
        topics = {
            # Nearly every value is held by all, so that case is spelt as nothing.
            topic: {
                value: "" if ranks == self.heard else ranks.encode()
                for value, ranks in values.items()
            }
            for topic, values in self.topics.items()
        }
        return json.dumps([self.heard.encode(), topics, self.counts], separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> Summary:
        heard, topics, counts = json.loads(text)
        summary = cls()
        summary.heard, summary.counts = RankSet.decode(heard), Counter(counts)
        summary.topics = {
            topic: {
                value: RankSet.decode(ranks) if ranks else summary.heard
                for value, ranks in values.items()
            }
            for topic, values in topics.items()
        }
        return summary
