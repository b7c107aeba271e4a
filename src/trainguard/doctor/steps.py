"""The tests of a run, in order, and what their answers mean."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from trainguard.doctor import pairs
from trainguard.doctor.outcome import AllReduce, BrokenLinks, Outcome, PairTimes
from trainguard.doctor.probes.guard_status import FAILED, GUARD
from trainguard.doctor.protocol.leader import Leader
from trainguard.doctor.protocol.merged_facts import OTHERS, MergedFacts
from trainguard.doctor.protocol.rank_sets import RankSet
from trainguard.doctor.protocol.worker import ALL_REDUCE_BYTES, WRONG_SUM
from trainguard.model.settings import Unknown

_MOST_HOSTS_NAMED = 64
_INTERRUPTED = Unknown("a rank was told to terminate before this test ended")
_NO_GLOO = Unknown("gloo does not connect every rank", "fix the links first")


def run_tests(leader: Leader) -> None:
    outcome = leader.outcome
    outcome.survey = _collect(leader, "survey")
    on_gpus = outcome.survey.values("backend").get("nccl") == outcome.survey.ranks
    outcome.all_reduce = _all_reduce(leader, "nccl" if on_gpus else "gloo")
    # Where NCCL fails, gloo may still show which host is cut off.
    outcome.pair_times = _pair_times(leader, "nccl" if outcome.nccl_works else "gloo")
    # This comes last, since importing the frameworks would disturb the timings.
    outcome.guards = _guards(leader)
    outcome.interrupted = leader.clock.hurried
    for backend, links in list(outcome.broken.items()):
        # A link to a dead rank is no fault of the network.
        alive = {pair for pair in links.pairs if all(rank in leader.members for rank in pair)}
        links.pairs.intersection_update(alive)
        if not alive:
            del outcome.broken[backend]


def _collect(leader: Leader, task: str, seconds: float = 0, **details: object) -> MergedFacts:
    merged = leader.collect(task, seconds, **details)
    _note_broken(leader, "gloo", _links(leader, merged, "no link"))
    return merged


def _links(leader: Leader, merged: MergedFacts, topic: str) -> set[tuple[int, int]]:
    """Return the links between living ranks that `topic` lists. Its values are the other ends."""
    return {
        (min(int(peer), rank), max(int(peer), rank))
        for peer, ranks in merged.values(topic).items()
        if peer != OTHERS and int(peer) in leader.members
        for rank in ranks.listed()
    }


def _note_broken(leader: Leader, backend: str, links: set[tuple[int, int]]) -> None:
    if links:
        leader.outcome.broken.setdefault(backend, BrokenLinks(set(), set())).pairs.update(links)


def _all_reduce(leader: Leader, backend: str) -> AllReduce | Unknown:
    outcome, clock, members = leader.outcome, leader.clock, leader.members
    if clock.hurried:
        return _INTERRUPTED
    if backend == "gloo" and (outcome.broken or outcome.survey.values("gloo failure")):
        return _NO_GLOO
    seconds = max(clock.step(clock.left / 2), pairs.TRIALS[backend].shortest_round * 2)
    merged = _collect(leader, "all-reduce", seconds, backend=backend)
    finished = merged.ranks_with("sum")
    if finished != members and clock.hurried:
        return _INTERRUPTED
    if leader.members != members:
        return Unknown("a rank died during the all-reduce")
    return AllReduce(
        backend,
        ALL_REDUCE_BYTES[backend],
        members,
        seconds=next(map(float, merged.values("seconds")), None),
        wrong=merged.values("sum").get(WRONG_SUM, RankSet()),
        unfinished=members - finished,
        failures=merged.values("failure"),
    )


def _pair_times(leader: Leader, backend: str) -> PairTimes | Unknown:
    outcome, clock, trial = leader.outcome, leader.clock, pairs.TRIALS[backend]
    if outcome.host_count < 2:
        return Unknown("there is only one node")
    if backend == "gloo" and outcome.survey.values("gloo failure"):
        return _NO_GLOO

    def time_hosts(**details: float) -> MergedFacts:
        least = trial.shortest_round * pairs.round_count(outcome.host_count, backend)
        seconds = max(clock.step(min(clock.left / 3, clock.timeout / 4)), least)
        hosts = outcome.host_count
        return _collect(leader, "pairs", seconds, backend=backend, hosts=hosts, **details)

    merged = MergedFacts() if clock.hurried else time_hosts()
    median, worst = pairs.median_and_worst(merged.counts)
    limit = pairs.slow_from(median, backend)
    if not clock.hurried and (worst >= limit or _links(leader, merged, "no answer")):
        # In a second pass, a host that was only busy improves, and a slow one records itself.
        merged = time_hosts(slow=limit)
    if clock.hurried:
        return _INTERRUPTED
    _note_broken(leader, backend, _links(leader, merged, "no answer"))
    if backend in outcome.broken and "pairs" not in outcome.dead:
        outcome.broken[backend].isolated.update(merged.ranks_with("isolated").listed())
    if not merged.counts:
        return Unknown("no pair of hosts could be timed")
    # If the second pass was slower for every host, the limit rises with it.
    median = max(median, pairs.median_and_worst(merged.counts)[0])
    slow: dict[int, float] = {}
    for time_bucket, ranks in merged.values("slow").items():
        seconds = limit if time_bucket == OTHERS else max(limit, pairs.seconds_in(time_bucket))
        if seconds >= pairs.slow_from(median, backend):
            slow.update(dict.fromkeys(ranks.listed(), seconds))
    return PairTimes(backend, trial.size, median, slow)


def _guards(leader: Leader) -> MergedFacts | Unknown:
    clock = leader.clock
    if clock.hurried:
        return _INTERRUPTED
    merged = _collect(leader, "guards", clock.step(clock.left * 3 / 4))
    answered = any(topic.startswith(GUARD) for topic in merged.topics)
    return _INTERRUPTED if clock.hurried and not answered else merged


def look_up_hosts(leader: Leader, runs: Sequence[str], allocation: Sequence[str]) -> None:
    """Read the locations of the ranks that a finding may name, from this run or an earlier one."""
    outcome, store = leader.outcome, leader.store
    outcome.extra = [tuple(json.loads(line)) for line in store.lines(f"{leader.run}/extra")]
    for ranks, exactly in _ranks_to_name(outcome):
        looked_up = 0
        for rank in ranks.listed():
            if rank in outcome.locations or (outcome.host_of(rank) and not exactly):
                continue
            for run in runs:
                if location := store.location(run, rank):
                    outcome.locations[rank] = location
                    same_node = outcome.ranks_on.get(location.node, RankSet())
                    outcome.ranks_on[location.node] = same_node | store.ranks_on(run, location.node)
                    break
            if (looked_up := looked_up + 1) == _MOST_HOSTS_NAMED:
                break
    if outcome.missing:
        silent = [host for host in allocation if not store.has_host(leader.run, host)]
        # If the hosts' names differ from Slurm's, all of them would seem to be missing.
        if len(allocation) - len(silent) == outcome.host_count:
            outcome.silent_hosts = silent


def _ranks_to_name(outcome: Outcome) -> Iterator[tuple[RankSet, bool]]:
    """Yield sets of ranks, each with whether a finding needs their addresses as well as hosts."""
    yield RankSet.of([outcome.rank, *(rank for rank, _ in outcome.extra)]), False
    yield RankSet.union(outcome.dead.values()), False
    for links in outcome.broken.values():
        yield RankSet.of([*links.isolated, *(rank for pair in links.pairs for rank in pair)]), True
    if isinstance(outcome.pair_times, PairTimes):
        yield RankSet.of(outcome.pair_times.slow), False
    if isinstance(result := outcome.all_reduce, AllReduce):
        for ranks in (*result.failures.values(), result.wrong, result.unfinished):
            yield ranks, False
    if isinstance(outcome.guards, MergedFacts):
        for states in outcome.guards.topics.values():
            yield RankSet.union(r for state, r in states.items() if state.startswith(FAILED)), False
    for values in outcome.survey.topics.values():
        groups = [*values.values(), outcome.survey.ranks - RankSet.union(values.values())]
        commonest = max(map(len, groups))
        tied = sum(len(ranks) == commonest for ranks in groups) > 1
        yield RankSet.union(ranks for ranks in groups if tied or len(ranks) < commonest), False
