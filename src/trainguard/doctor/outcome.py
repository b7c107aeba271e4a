"""What a run found out. The rules read it as the section "doctor"."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from trainguard.cost.collectives.estimate import bus_bytes
from trainguard.doctor.protocol.merged_facts import MergedFacts
from trainguard.doctor.protocol.rank_sets import RankSet
from trainguard.doctor.protocol.store import RankLocation
from trainguard.model.settings import Unknown
from trainguard.topology.outliers import name_ranks

UNFINISHED = Unknown("the run ended before this test")


class AllReduce(NamedTuple):
    backend: str
    size: int
    ranks: RankSet
    # This is None unless the leader's call returned.
    seconds: float | None
    wrong: RankSet
    unfinished: RankSet
    # The ranks that got each error message. The other unfinished ranks only waited.
    failures: dict[str, RankSet]
    # What the cost model expects, on GPUs that it knows.
    estimate: float | None = None

    def bus_bandwidth(self, seconds: float) -> float:
        """Return the bandwidth in bytes per second, as nccl-tests defines it."""
        return bus_bytes("all_reduce", self.size, len(self.ranks)) / seconds


class PairTimes(NamedTuple):
    """Each host's best time, in seconds, for an all-reduce of `size` bytes with one partner."""

    backend: str
    size: int
    median: float
    # The time of each slow host, by its first rank.
    slow: dict[int, float]


class BrokenLinks(NamedTuple):
    pairs: set[tuple[int, int]]
    # The first rank of each host that reached none of its partners.
    isolated: set[int]


@dataclass
class Outcome:
    world_size: int
    # The rank that reports.
    rank: int
    timeout: float
    # If the rank could not reach the master or lost it, this completes "rank 3 on node-1 ...".
    master_failure: str | None = None
    # Whether the run was stopped from outside before its last test.
    interrupted: bool = False
    present: RankSet = field(default_factory=RankSet)
    missing: RankSet = field(default_factory=RankSet)
    waited: float = 0
    # The ranks that stopped answering, by the step in which they did.
    dead: dict[str, RankSet] = field(default_factory=dict)
    # Processes whose rank was taken or out of range, as (rank, host).
    extra: list[tuple[int, str]] = field(default_factory=list)
    host_count: int = 0
    # Hosts of the allocation from which no rank came.
    silent_hosts: list[str] = field(default_factory=list)
    survey: MergedFacts = field(default_factory=MergedFacts)
    # Whether the GPUs may be of a kind whose NVLink joins the hosts of a rack.
    may_have_racks: bool = False
    broken: dict[str, BrokenLinks] = field(default_factory=dict)
    all_reduce: AllReduce | Unknown = UNFINISHED
    pair_times: PairTimes | Unknown = UNFINISHED
    # These come from the first rank of each node.
    guards: MergedFacts | Unknown = UNFINISHED
    # These two hold only the ranks and hosts that a finding may name.
    locations: dict[int, RankLocation] = field(default_factory=dict)
    ranks_on: dict[str, RankSet] = field(default_factory=dict)

    @property
    def nccl_works(self) -> bool:
        result = self.all_reduce
        return isinstance(result, AllReduce) and result.backend == "nccl" and not result.unfinished

    def host_of(self, rank: int) -> str | None:
        locations = self.locations.values()
        return next(
            (location.host for location in locations if rank in self.ranks_on[location.node]), None
        )

    def ranks_on_same_node(self, rank: int) -> RankSet:
        """Return the ranks of this rank's node, as far as they are known."""
        return next((each for each in self.ranks_on.values() if rank in each), RankSet.of([rank]))

    def name(self, ranks: RankSet) -> str:
        """Name the ranks. Add their hosts only if all are known, or the list would mislead."""
        known = not ranks - RankSet.union(self.ranks_on.values())
        return name_ranks(ranks.listed(), self.host_of if known else None)
