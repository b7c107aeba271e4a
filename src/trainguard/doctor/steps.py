"""The tests of a run, in order, and what their answers mean."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from trainguard.doctor import pairs
from trainguard.doctor.outcome import AllReduce, BrokenLinks, Outcome, PairTimes
from trainguard.doctor.probes.guard_status import FAILED, GUARD
from trainguard.doctor.protocol.leader import Leader
from trainguard.doctor.protocol.merged_facts import OTHERS, Summary
from trainguard.doctor.protocol.rank_sets import RankSet
from trainguard.doctor.protocol.worker import ALL_REDUCE_BYTES, WRONG_SUM
from trainguard.model.settings import Unknown

_MOST_HOSTS_NAMED = 64
_INTERRUPTED = Unknown("a rank was told to terminate before this test ended")
_NO_GLOO = Unknown("gloo does not connect every rank", "mend the links first")


def examine(leader: Leader) -> None:
    outcome = leader.outcome
    outcome.survey = _collect(leader, "survey")
    on_gpus = outcome.survey.values("backend").get("nccl") == outcome.survey.heard
    outcome.all_reduce = _all_reduce(leader, "nccl" if on_gpus else "gloo")
    # Where NCCL fails, gloo may still show which host is cut off.
    outcome.pair_times = _pair_times(leader, "nccl" if outcome.nccl_works else "gloo")
    # Last, since importing the frameworks would disturb the timings.
    outcome.guards = _guards(leader)
    outcome.interrupted = leader.clock.hurried
    for backend, links in list(outcome.broken.items()):
        # A link to a dead rank is no fault of the network.
        alive = {pair for pair in links.pairs if all(rank in leader.members for rank in pair)}
        links.pairs.intersection_update(alive)
        if not alive:
            del outcome.broken[backend]


def _collect(leader: Leader, task: str, seconds: float = 0, **details: object) -> Summary:
    summary = leader.collect(task, seconds, **details)
    _note_broken(leader, "gloo", _links(leader, summary, "no link"))
    return summary


def _links(leader: Leader, summary: Summary, topic: str) -> set[tuple[int, int]]:
    """The links between living ranks of which `topic` complains. Its values are the far ends."""
    return {
        (min(int(peer), rank), max(int(peer), rank))
        for peer, ranks in summary.values(topic).items()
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
    summary = _collect(leader, "all-reduce", seconds, backend=backend)
    finished = summary.holders("sum")
    if finished != members and clock.hurried:
        return _INTERRUPTED
    if leader.members != members:
        return Unknown("a rank died during the all-reduce")
    return AllReduce(
        backend,
        ALL_REDUCE_BYTES[backend],
        members,
        seconds=next(map(float, summary.values("seconds")), None),
        wrong=summary.values("sum").get(WRONG_SUM, RankSet()),
        unfinished=members - finished,
        failures=summary.values("failure"),
    )


def _pair_times(leader: Leader, backend: str) -> PairTimes | Unknown:
    outcome, clock, trial = leader.outcome, leader.clock, pairs.TRIALS[backend]
    if outcome.host_count < 2:
        return Unknown("there is only one node")
    if backend == "gloo" and outcome.survey.values("gloo failure"):
        return _NO_GLOO

    def time_hosts(**details: float) -> Summary:
        least = trial.shortest_round * pairs.round_count(outcome.host_count, backend)
        seconds = max(clock.step(min(clock.left / 3, clock.timeout / 4)), least)
        hosts = outcome.host_count
        return _collect(leader, "pairs", seconds, backend=backend, hosts=hosts, **details)

    summary = Summary() if clock.hurried else time_hosts()
    median, worst = pairs.median_and_worst(summary.counts)
    limit = pairs.slow_from(median, backend)
    if not clock.hurried and (worst >= limit or _links(leader, summary, "no answer")):
        # Time them all again. A host that was only busy improves; the others now name themselves.
        summary = time_hosts(slow=limit)
    if clock.hurried:
        return _INTERRUPTED
    _note_broken(leader, backend, _links(leader, summary, "no answer"))
    if backend in outcome.broken and "pairs" not in outcome.dead:
        outcome.broken[backend].isolated.update(summary.holders("isolated").listed())
    if not summary.counts:
        return Unknown("no pair of hosts could be timed")
    # If the second pass was slower for every host, the limit rises with it.
    median = max(median, pairs.median_and_worst(summary.counts)[0])
    slow: dict[int, float] = {}
    for step, ranks in summary.values("slow").items():
        seconds = limit if step == OTHERS else max(limit, pairs.seconds_in(step))
        if seconds >= pairs.slow_from(median, backend):
            slow.update(dict.fromkeys(ranks.listed(), seconds))
    return PairTimes(backend, trial.size, median, slow)


def _guards(leader: Leader) -> Summary | Unknown:
    clock = leader.clock
    if clock.hurried:
        return _INTERRUPTED
    summary = _collect(leader, "guards", clock.step(clock.left * 3 / 4))
    answered = any(topic.startswith(GUARD) for topic in summary.topics)
    return _INTERRUPTED if clock.hurried and not answered else summary


def look_up_hosts(leader: Leader, runs: Sequence[str], allocation: Sequence[str]) -> None:
    """Read the seats of the ranks that stand out, from this run or an earlier leader's."""
    outcome, board = leader.outcome, leader.board
    outcome.extra = [tuple(json.loads(line)) for line in board.lines(f"{leader.run}/extra")]
    for ranks, exactly in _standing_out(outcome):
        looked_up = 0
        for rank in ranks.listed():
            if rank in outcome.seats or (outcome.host_of(rank) and not exactly):
                continue
            for run in runs:
                if seat := board.seat(run, rank):
                    outcome.seats[rank] = seat
                    mates = outcome.ranks_on.get(seat.node, RankSet())
                    outcome.ranks_on[seat.node] = mates | board.ranks_on(run, seat.node)
                    break
            if (looked_up := looked_up + 1) == _MOST_HOSTS_NAMED:
                break
    if outcome.missing:
        silent = [host for host in allocation if not board.has_host(leader.run, host)]
        # Hosts may go by other names than Slurm's, and then none would seem to have come.
        if len(allocation) - len(silent) == outcome.host_count:
            outcome.silent_hosts = silent


def _standing_out(outcome: Outcome) -> Iterator[tuple[RankSet, bool]]:
    """Sets of ranks, each with whether a finding needs their own seats and not just their hosts."""
    yield RankSet.of([outcome.rank, *(rank for rank, _ in outcome.extra)]), False
    yield RankSet.union(outcome.dead.values()), False
    for links in outcome.broken.values():
        yield RankSet.of([*links.isolated, *(rank for pair in links.pairs for rank in pair)]), True
    if isinstance(outcome.pair_times, PairTimes):
        yield RankSet.of(outcome.pair_times.slow), False
    if isinstance(result := outcome.all_reduce, AllReduce):
        for ranks in (*result.failures.values(), result.wrong, result.unfinished):
            yield ranks, False
    if isinstance(outcome.guards, Summary):
        for states in outcome.guards.topics.values():
            yield RankSet.union(r for state, r in states.items() if state.startswith(FAILED)), False
    for values in outcome.survey.topics.values():
        groups = [*values.values(), outcome.survey.heard - RankSet.union(values.values())]
        commonest = max(map(len, groups))
        tied = sum(len(ranks) == commonest for ranks in groups) > 1
        yield RankSet.union(ranks for ranks in groups if tied or len(ranks) < commonest), False
