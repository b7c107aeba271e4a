"""What `trainguard doctor` finds about the ranks of a job and the network between them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from trainguard.engine.rule import rule
from trainguard.model.findings import Finding, error, note, warning
from trainguard.model.launch import Launch

if TYPE_CHECKING:
    from trainguard.doctor.outcome import AllReduce, BrokenLinks, Outcome, PairTimes

_MOST_LISTED = 4
# Below this part of the estimate, the estimate's own error does not explain the gap.
_LOW_BANDWIDTH = 0.5
_CHECK_LINKS = "check the cable, routes and firewall, and name the right interface in"


def outcome_of(launch: Launch) -> Outcome:
    """The tests' results are settings of their own, since they may be unknown."""
    outcome: Outcome = launch.sections["doctor"].value("outcome")
    return outcome


def on_ranks(finding: Finding, ranks: Iterable[int]) -> Finding:
    return finding._replace(ranks=tuple(sorted(ranks)))


def _listed(items: list[str], joint: str = "; ") -> str:
    more = len(items) - _MOST_LISTED
    return joint.join(items[:_MOST_LISTED]) + (f"{joint}and {more} more" if more > 0 else "")


@rule("master-unreachable", "error", needs="doctor")
def master_unreachable(launch: Launch) -> Iterator[Finding]:
    """A rank cannot reach the store at MASTER_ADDR and MASTER_PORT, or loses it.

    A job would wait in `init_process_group` until its timeout. The rank says so on its own
    standard error, with the address and the interface that it used. "Connection refused" means that
    the host answered but nothing listens there: rank 0 is absent, or runs on another host.
    """
    outcome = outcome_of(launch)
    if outcome.master_failure:
        who = f"rank {outcome.rank} on {outcome.host_of(outcome.rank)}"
        fix = (
            "check that rank 0 runs, that MASTER_ADDR is an address of its host that every node "
            "can reach, and that MASTER_PORT is free and open"
        )
        yield on_ranks(error(f"{who} {outcome.master_failure}", fix), [outcome.rank])


@rule("rank-missing", "error", needs="doctor")
def rank_missing(launch: Launch) -> Iterator[Finding]:
    """A rank did not arrive within half of the doctor's timeout.

    A job would wait for it in `init_process_group`. It was never started, crashed at once, lacks
    trainguard, or cannot reach the master. In the last case its own log says what it tried.
    """
    outcome = outcome_of(launch)
    if outcome.missing:
        message = (
            f"{outcome.name(outcome.missing)} did not arrive in {outcome.waited:.0f} s "
            f"({len(outcome.present)} of {outcome.world_size} did)"
        )
        if outcome.silent_hosts:
            message += f"; no rank came from {_listed(outcome.silent_hosts, ', ')}"
        fix = "read the log of each missing rank; if it is only slow to start, raise --timeout"
        yield on_ranks(error(message, fix), outcome.missing.listed())


@rule("rank-dead", "error", needs="doctor")
def rank_dead(launch: Launch) -> Iterator[Finding]:
    """A rank arrived and then fell silent.

    It crashed, was killed or froze, or its host lost the network. The ranks below it in the tree
    are still heard.
    """
    outcome = outcome_of(launch)
    for step, ranks in outcome.dead.items():
        message = f"{outcome.name(ranks)} arrived, then stopped answering during the {step} step"
        fix = "read that rank's log and its host's kernel log, and check the host's network"
        yield on_ranks(error(message, fix), ranks.listed())


@rule("rank-conflict", "error", needs="doctor")
def rank_conflict(launch: Launch) -> Iterator[Finding]:
    """Two processes claim one rank, or a rank lies beyond rank 0's world size.

    Usually every node was given the same node rank, or another job uses the same port.
    """
    outcome = outcome_of(launch)
    claims = [
        f"rank {rank} on {host} is beyond the world size of {outcome.world_size}"
        if rank >= outcome.world_size
        else f"rank {rank} is claimed on {outcome.host_of(rank)} and again on {host}"
        for rank, host in sorted(outcome.extra)
    ]
    if claims:
        fix = "give each process its own RANK, the same WORLD_SIZE, and a port of this job's own"
        yield on_ranks(error(_listed(claims), fix), {rank for rank, _ in outcome.extra})


@rule("rank-unreachable", "error", needs="doctor")
def rank_unreachable(launch: Launch) -> Iterator[Finding]:
    """Ranks that are alive, and reach the master, cannot connect to each other.

    A link is cut or filtered, or a host listens on the wrong interface. Without
    GLOO_SOCKET_IFNAME, gloo listens on the address of the host's own name, which is often a
    loopback address. A failure of gloo where NCCL works is a warning: training runs, but CPU
    groups, which checkpointing and data loading often use, do not.
    """
    outcome = outcome_of(launch)
    loopback = outcome.survey.holders("gloo loopback")
    for backend, links in outcome.broken.items():
        for message, ranks in _blame(outcome, links, backend):
            fix = f"{_CHECK_LINKS} {backend.upper()}_SOCKET_IFNAME"
            if backend == "gloo" and any(rank in loopback for rank in ranks):
                fix = "gloo listens on loopback: set GLOO_SOCKET_IFNAME to the cluster's interface"
            yield on_ranks(_graded(outcome, backend, message, fix), ranks)
    for cause, failed in outcome.survey.values("gloo failure").items():
        message = f"gloo cannot start for {outcome.name(failed)}: {cause}"
        if own := [
            name for name, held in outcome.survey.values("interfaces").items() if held & failed
        ]:
            message += f" (the interfaces there are {own[0]})"
        fix = "set GLOO_SOCKET_IFNAME to an interface that has an address on that host"
        yield on_ranks(_graded(outcome, "gloo", message, fix), failed.listed())


def _graded(outcome: Outcome, backend: str, message: str, fix: str) -> Finding:
    if backend == "gloo" and outcome.nccl_works:
        return warning(f"{message}. NCCL works, so only CPU groups would fail", fix)
    return error(message, fix)


def _blame(outcome: Outcome, links: BrokenLinks, backend: str) -> Iterator[tuple[str, set[int]]]:
    """Name a host where the fault is plainly its own, and otherwise both ends of each link."""

    def address(rank: int) -> str:
        seat = outcome.seats.get(rank)
        return (seat and backend == "gloo" and seat.address) or ""

    def endpoint(rank: int) -> str:
        seat = outcome.seats.get(rank)
        where = f" ({seat.address} on {seat.interface})" if seat and address(rank) else ""
        return f"rank {rank}{f' on {seat.host}' if seat else ''}{where}"

    culprits, loopback = set(links.isolated), outcome.survey.holders("gloo loopback")
    for pair in links.pairs:
        on_loopback = [rank for rank in pair if address(rank) and rank in loopback]
        if len(on_loopback) == 1:
            culprits.update(on_loopback)
    firsts = sorted({outcome.host_mates(rank).listed()[0]: rank for rank in culprits}.values())
    cut_off = {mate for rank in culprits for mate in outcome.host_mates(rank).listed()}
    if cut_off:
        names = _listed([endpoint(rank) for rank in firsts], ", ")
        yield f"other hosts cannot connect over {backend} to the node of {names}", cut_off
    if rest := sorted(pair for pair in links.pairs if cut_off.isdisjoint(pair)):
        names = _listed([f"{endpoint(one)} and {endpoint(other)}" for one, other in rest])
        yield f"no {backend} link works between {names}", {rank for pair in rest for rank in pair}


@rule("all-reduce-failed", "error", needs="doctor")
def all_reduce_failed(launch: Launch) -> Iterator[Finding]:
    """An all-reduce over every rank failed, timed out, or gave a wrong sum.

    It runs on NCCL if every rank has a GPU, and otherwise on gloo. A wrong sum points to faulty
    memory or a faulty link. A failure that a broken link explains is left to `rank-unreachable`.
    """
    outcome = outcome_of(launch)
    result: AllReduce = launch.sections["doctor"].value("all_reduce")
    if result.wrong:
        message = (
            f"the {result.backend} all-reduce gave a wrong sum for {outcome.name(result.wrong)}"
        )
        fix = "do not train on these nodes until their GPUs and links have been tested"
        yield on_ranks(error(message, fix), result.wrong.listed())
    if result.unfinished and result.backend not in outcome.broken:
        message = f"the {result.backend} all-reduce failed for {outcome.name(result.unfinished)}"
        why = "no answer in time"
        fix = f"{_CHECK_LINKS} {result.backend.upper()}_SOCKET_IFNAME"
        if result.backend == "nccl":
            fix = "run again with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME and NCCL_IB_HCA"
        if result.failures:
            why, ranks = max(result.failures.items(), key=lambda item: len(item[1]))
            why += f" (raised by {outcome.name(ranks)})" * (ranks != result.unfinished)
        else:
            fix = f"raise --timeout if the job is large or its hosts are busy; if not, {fix}"
        yield on_ranks(error(f"{message}: {why}", fix), result.unfinished.listed())


@rule("slow-host", "warning", needs="doctor")
def slow_host(launch: Launch) -> Iterator[Finding]:
    """One host is much slower than the rest with every partner, so it sets the pace of the job.

    A host's figure is its best time with any partner, over two passes. It is slow at 1.7 times the
    median on NCCL. On gloo, which shares the CPU, it takes 4 times the median and 25 ms more.
    """
    outcome = outcome_of(launch)
    if outcome.host_count < 2:
        return
    times: PairTimes = launch.sections["doctor"].value("pair_times")
    for rank, seconds in sorted(times.slow.items()):
        mates = outcome.host_mates(rank)
        message = (
            f"{outcome.name(mates)}: an all-reduce of {times.size >> 20} MiB with any other host "
            f"takes at least {seconds * 1e3:.0f} ms; the median host takes {times.median * 1e3:.1f}"
        )
        fix = "check that host's link speed, error counters and load, or leave it out of the job"
        yield on_ranks(warning(message, fix), mates.listed())


@rule("bandwidth-low", "note", needs="doctor")
def bandwidth_low(launch: Launch) -> Iterator[Finding]:
    """The NCCL all-reduce reaches less than half of the estimated bandwidth.

    The estimate assumes the network that these GPUs usually have. If the cluster has it, NCCL has
    probably fallen back on TCP or on PCIe.
    """
    outcome = outcome_of(launch)
    if not outcome.nccl_works:
        return
    result: AllReduce = launch.sections["doctor"].value("all_reduce")
    if result.seconds and result.estimate and result.estimate / result.seconds < _LOW_BANDWIDTH:
        message = (
            f"the all-reduce's bus bandwidth is {result.bus_bandwidth(result.seconds) / 1e9:.1f}"
            f" GB/s; the estimate is {result.bus_bandwidth(result.estimate) / 1e9:.1f}"
        )
        fix = "run again with NCCL_DEBUG=INFO, and see which transport NCCL has chosen"
        yield on_ranks(note(message, fix), result.ranks.listed())
