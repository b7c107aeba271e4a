"""What `trainguard doctor` finds about the ranks of a job and the network between them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from trainguard.engine.rule import rule
from trainguard.model.findings import Finding, error, note, warning
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Unknown

if TYPE_CHECKING:
    from trainguard.doctor.outcome import AllReduce, BrokenLinks, Outcome, PairTimes

_MOST_LISTED = 4
# The estimate assumes InfiniBand. Healthy clusters with other networks reach a fifth of it.
_LOW_BANDWIDTH = 1 / 6
_CHECK_LINKS = "Check the cable, routes and firewall, and name the right interface in"


def outcome_of(launch: Launch) -> Outcome:
    """Return the outcome. Read a test's result from its own setting, since it may be unknown."""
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

    A job would wait in `init_process_group` until its timeout. The rank prints this on its own
    standard error, with the address and the interface that it used. "Connection refused" means that
    the host answered but nothing listens there: rank 0 is absent, or runs on another host.
    """
    outcome = outcome_of(launch)
    if outcome.master_failure:
        who = f"rank {outcome.rank} on {outcome.host_of(outcome.rank)}"
        fix = (
            "Check that rank 0 runs, that MASTER_ADDR is an address of its host that every node "
            "can reach, and that MASTER_PORT is free and open."
        )
        message = f"The job cannot run, because {who} {outcome.master_failure}."
        yield on_ranks(error(message, fix), [outcome.rank])


@rule("rank-missing", "error", needs="doctor")
def rank_missing(launch: Launch) -> Iterator[Finding]:
    """A rank did not arrive within half of the doctor's timeout.

    A job would wait for it in `init_process_group`. It was never started, crashed at once, lacks
    trainguard, or cannot reach the master. In the last case its own log says what it tried.
    """
    outcome = outcome_of(launch)
    if outcome.missing:
        message = (
            f"The job would hang, because {outcome.name(outcome.missing)} did not arrive in "
            f"{outcome.waited:.0f} s "
            f"({len(outcome.present)} of {outcome.world_size} did)."
        )
        if outcome.silent_hosts:
            message += f" No rank came from {_listed(outcome.silent_hosts, ', ')}."
        fix = "Read the log of each missing rank. If it is only slow to start, raise --timeout."
        yield on_ranks(error(message, fix), outcome.missing.listed())


@rule("rank-dead", "error", needs="doctor")
def rank_dead(launch: Launch) -> Iterator[Finding]:
    """A rank arrived and then stopped answering.

    It crashed, was killed or froze, or its host lost the network. The other ranks are still tested.
    """
    outcome = outcome_of(launch)
    for step, ranks in outcome.dead.items():
        message = (
            f"The job would hang, because {outcome.name(ranks)} arrived, then stopped answering "
            f"during the {step} step."
        )
        fix = "Read that rank's log and its host's kernel log, and check the host's network."
        yield on_ranks(error(message, fix), ranks.listed())


@rule("rank-conflict", "error", needs="doctor")
def rank_conflict(launch: Launch) -> Iterator[Finding]:
    """Two processes claim one rank, or a rank is too high for rank 0's world size.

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
        fix = "Give each process its own RANK, the same WORLD_SIZE, and a port only for this job."
        message = f"The ranks cannot form one job, because {_listed(claims)}."
        yield on_ranks(error(message, fix), {rank for rank, _ in outcome.extra})


@rule("rank-unreachable", "error", needs="doctor")
def rank_unreachable(launch: Launch) -> Iterator[Finding]:
    """Some ranks are alive and reach the master, but cannot connect to each other.

    A link is cut or filtered, or a host listens on the wrong interface. Without
    GLOO_SOCKET_IFNAME, gloo listens on the address of the host's own name, which is often a
    loopback address. If gloo fails but NCCL works, this is only a warning. Training then runs, but
    CPU groups fail, and checkpointing and data loading often use them.
    """
    outcome = outcome_of(launch)
    loopback = outcome.survey.ranks_with("gloo loopback")
    for backend, links in outcome.broken.items():
        for message, ranks in _describe_broken_links(outcome, links, backend):
            fix = f"{_CHECK_LINKS} {backend.upper()}_SOCKET_IFNAME."
            if backend == "gloo" and any(rank in loopback for rank in ranks):
                fix = "gloo listens on loopback. Set GLOO_SOCKET_IFNAME to the right interface."
            yield on_ranks(_with_severity(outcome, backend, message, fix), ranks)
    for cause, failed in outcome.survey.values("gloo failure").items():
        message = f"gloo cannot start for {outcome.name(failed)}: {cause}"
        if own := [
            name for name, held in outcome.survey.values("interfaces").items() if held & failed
        ]:
            message += f" (the interfaces there are {own[0]})"
        fix = "set GLOO_SOCKET_IFNAME to an interface that has an address on that host."
        yield on_ranks(_with_severity(outcome, "gloo", message, fix), failed.listed())


def _with_severity(outcome: Outcome, backend: str, message: str, fix: str) -> Finding:
    if backend == "gloo" and outcome.nccl_works:
        return warning(f"{message}. NCCL works, so only CPU groups would fail.", fix)
    return error(f"{message}.", fix)


def _describe_broken_links(
    outcome: Outcome, links: BrokenLinks, backend: str
) -> Iterator[tuple[str, set[int]]]:
    """Name the host if the fault is clearly there, and otherwise both ends of each link."""

    def address(rank: int) -> str:
        location = outcome.locations.get(rank)
        return (location and backend == "gloo" and location.address) or ""

    def endpoint(rank: int) -> str:
        if (location := outcome.locations.get(rank)) is None:
            return f"rank {rank}"
        where = f" ({location.address} on {location.interface})" if address(rank) else ""
        return f"rank {rank} on {location.host}{where}"

    at_fault, loopback = set(links.isolated), outcome.survey.ranks_with("gloo loopback")
    for pair in links.pairs:
        on_loopback = [rank for rank in pair if address(rank) and rank in loopback]
        if len(on_loopback) == 1:
            at_fault.update(on_loopback)
    firsts = sorted(
        {outcome.ranks_on_same_node(rank).listed()[0]: rank for rank in at_fault}.values()
    )
    cut_off = {mate for rank in at_fault for mate in outcome.ranks_on_same_node(rank).listed()}
    if cut_off:
        names = _listed([endpoint(rank) for rank in firsts], ", ")
        yield f"Other hosts cannot connect over {backend} to the node of {names}", cut_off
    if rest := sorted(pair for pair in links.pairs if cut_off.isdisjoint(pair)):
        names = _listed([f"{endpoint(one)} and {endpoint(other)}" for one, other in rest])
        yield f"No {backend} link works between {names}", {rank for pair in rest for rank in pair}


@rule("all-reduce-failed", "error", needs="doctor")
def all_reduce_failed(launch: Launch) -> Iterator[Finding]:
    """An all-reduce over every rank failed, timed out, or gave a wrong sum.

    It runs on NCCL if every rank has a GPU, and otherwise on gloo. A wrong sum points to faulty
    memory or a faulty link. If a link is broken, `rank-unreachable` is reported instead.
    """
    outcome = outcome_of(launch)
    result: AllReduce = launch.sections["doctor"].value("all_reduce")
    if result.wrong:
        message = (
            f"The {result.backend} all-reduce gave a wrong sum for {outcome.name(result.wrong)}."
        )
        fix = "Do not train on these nodes until their GPUs and links have been tested."
        yield on_ranks(error(message, fix), result.wrong.listed())
    if result.unfinished and result.backend not in outcome.broken:
        message = f"The {result.backend} all-reduce failed for {outcome.name(result.unfinished)}"
        why = "no answer in time"
        fix = f"{_CHECK_LINKS} {result.backend.upper()}_SOCKET_IFNAME"
        if result.backend == "nccl":
            fix = "Run again with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME and NCCL_IB_HCA."
        if result.failures:
            why, ranks = max(result.failures.items(), key=lambda item: len(item[1]))
            if ranks != result.unfinished:
                why += f" (raised by {outcome.name(ranks)})"
        else:
            fix += " If the job is large or its hosts are busy, raise --timeout."
        yield on_ranks(error(f"{message}: {why}.", fix), result.unfinished.listed())


@rule("slow-host", "warning", needs="doctor")
def slow_host(launch: Launch) -> Iterator[Finding]:
    """One host is much slower than the rest with every partner, so it slows down the whole job.

    A host is judged by its best time with any partner, over two passes. On NCCL it is slow if that
    is 1.7 times the median. gloo shares the CPU with other work, so there it must be 4 times the
    median, and at least 25 ms more.

    Where NVLink joins the hosts of a rack, as on a GB200, a healthy host looks slow if its
    partners are in other racks. Such a host is listed as not checked.
    """
    outcome = outcome_of(launch)
    if outcome.host_count < 2:
        return
    times: PairTimes = launch.sections["doctor"].value("pair_times")
    if times.slow and times.backend == "nccl" and outcome.may_have_racks:
        who = _listed(
            [outcome.host_of(rank) or f"rank {rank}" for rank in sorted(times.slow)], ", "
        )
        reason = f"the time was long for {who}, but the partners may have been in other racks"
        raise NotKnown(Unknown(reason, "test one rack at a time, and compare the times"))
    for rank, seconds in sorted(times.slow.items()):
        same_node = outcome.ranks_on_same_node(rank)
        message = (
            f"For {outcome.name(same_node)}, an all-reduce of {times.size >> 20} MiB with any "
            f"other host takes at least {seconds * 1e3:.0f} ms, while the median host takes "
            f"{times.median * 1e3:.1f} ms. This host will slow down the whole job."
        )
        fix = "Check that host's link speed, error counters and load, or leave it out of the job."
        yield on_ranks(warning(message, fix), same_node.listed())


@rule("bandwidth-low", "note", needs="doctor")
def bandwidth_low(launch: Launch) -> Iterator[Finding]:
    """The NCCL all-reduce reaches less than a sixth of the estimated bandwidth.

    The estimate assumes one InfiniBand card for each GPU. Other fast networks reach a fifth of it
    or more, so NCCL is probably using TCP or PCIe instead of the fast links.
    """
    outcome = outcome_of(launch)
    if not outcome.nccl_works:
        return
    result: AllReduce = launch.sections["doctor"].value("all_reduce")
    if result.seconds and result.estimate and result.estimate / result.seconds < _LOW_BANDWIDTH:
        if outcome.may_have_racks and outcome.host_count > 1:
            raise NotKnown(Unknown("the estimate assumes full racks, but the racks are not known"))
        message = (
            f"The all-reduce's bus bandwidth is {result.bus_bandwidth(result.seconds) / 1e9:.1f}"
            f" GB/s, but the estimate is {result.bus_bandwidth(result.estimate) / 1e9:.1f} GB/s. "
            "NCCL is probably not using the fastest links."
        )
        fix = "Run again with NCCL_DEBUG=INFO, and see which transport NCCL has chosen."
        yield on_ranks(note(message, fix), result.ranks.listed())
