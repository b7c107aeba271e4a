"""What `trainguard doctor` finds about each host by itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainguard.doctor.rules.ranks import on_ranks, outcome_of
from trainguard.engine.rule import rule
from trainguard.model.findings import Finding, error, note, warning
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Unknown

if TYPE_CHECKING:
    from trainguard.doctor.protocol.rank_sets import RankSet

# In MiB. Docker's default is 64.
_LEAST_SHARED_MEMORY = 512
# In MiB. The usual defaults are 64 KiB and 8 MiB.
_LEAST_LOCKED_MEMORY = 1024


@rule("gpu-unusable", "error", needs="doctor", evidence="the error that torch raised on that rank")
def gpu_unusable(launch: Launch) -> Iterator[Finding]:
    """A rank cannot use its GPU, or sees no GPU although the other ranks of its role have one.

    The node has fewer GPUs than ranks, the driver is down or too old for this build of torch, or
    the device is in use or has failed.
    """
    from trainguard.doctor.probes.host_facts import MUST_AGREE, NO_GPU

    outcome = outcome_of(launch)
    survey = outcome.survey
    failures = survey.values("gpu failure").copy()
    models = survey.values(MUST_AGREE + "GPU")
    if NO_GPU in models and len(models) > 1 and len(survey.values(MUST_AGREE + "role")) < 2:
        failures["torch sees no GPU there, although other ranks have one"] = models[NO_GPU]
    for cause, ranks in failures.items():
        fix = "Check nvidia-smi and CUDA_VISIBLE_DEVICES on that host."
        yield on_ranks(
            error(f"No GPU works for {outcome.name(ranks)}: {cause}.", fix), ranks.listed()
        )


@rule("interface-wrong", "error", needs="doctor", evidence="NCCL's manual on NCCL_SOCKET_IFNAME")
def interface_wrong(launch: Launch) -> Iterator[Finding]:
    """A host is set to use a network interface that it lacks, or that no other host can reach.

    NCCL fails to start if NCCL_SOCKET_IFNAME selects no interface. On a host without GPUs that is
    only a warning. It is also a warning if gloo listens on the loopback address on some hosts but
    not on others. Such a host works only while gloo happens to let it open every connection, so
    the job may fail on another set of hosts.
    """
    outcome, survey = outcome_of(launch), outcome_of(launch).survey
    for mismatch, ranks in survey.values("nccl mismatch").items():
        make_finding = error if ranks & survey.ranks_with("backend") else warning
        message = f"NCCL cannot start for {outcome.name(ranks)}, because {mismatch}."
        fix = "Set NCCL_SOCKET_IFNAME to an interface of that host, or to a prefix that all share."
        yield on_ranks(make_finding(message, fix), ranks.listed())
    elsewhere = (
        survey.ranks - survey.ranks_with("gloo loopback") - survey.ranks_with("gloo failure")
    )
    if outcome.host_count > 1 and elsewhere and "gloo" not in outcome.broken:
        for address, ranks in survey.values("gloo loopback").items():
            message = (
                f"For {outcome.name(ranks)}, gloo listens on {address}, which no other host can "
                "reach. Connections to that host will fail."
            )
            fix = "On that host, set GLOO_SOCKET_IFNAME to the interface that joins the hosts."
            yield on_ranks(warning(message, fix), ranks.listed())


@rule("shared-memory-small", "warning", needs="doctor")
def shared_memory_small(launch: Launch) -> Iterator[Finding]:
    """/dev/shm holds less than 512 MiB, as it does by default in a container.

    NCCL and the workers of a DataLoader keep their buffers there, and crash with a bus error when
    it is full. On hosts without GPUs this is only a note.
    """
    outcome = outcome_of(launch)
    make_finding = warning if outcome.survey.values("backend") else note
    for size, ranks in outcome.survey.values("shared memory").items():
        if size.isdecimal() and int(size) < _LEAST_SHARED_MEMORY:
            message = (
                f"For {outcome.name(ranks)}, /dev/shm holds {size} MiB. NCCL and data loaders "
                "crash with a bus error if they fill it."
            )
            fix = "Start the container with --shm-size=1g or more, or with --ipc=host."
            yield on_ranks(make_finding(message, fix), ranks.listed())


@rule("locked-memory-low", "warning", needs="doctor")
def locked_memory_low(launch: Launch) -> Iterator[Finding]:
    """A host with GPUs and active RDMA ports limits locked memory to less than 1 GiB.

    NCCL pins the buffers that it gives to the network card, and `ibv_reg_mr` or `ibv_create_qp`
    fails at the limit. Slurm passes the submitting shell's limit on to the job.
    """
    outcome = outcome_of(launch)
    at_risk = outcome.survey.ranks_with("backend") & outcome.survey.ranks_with("RDMA ports")
    for ports, ranks in outcome.survey.values("RDMA ports").items():
        if ports.startswith("0 "):
            at_risk -= ranks
    for limit, ranks in outcome.survey.values("locked memory").items():
        exposed = ranks & at_risk
        if exposed and limit.isdecimal() and int(limit) < _LEAST_LOCKED_MEMORY:
            size = f"{limit} MiB" if int(limit) else "less than 1 MiB"
            message = (
                f"For {outcome.name(exposed)}, locked memory is limited to {size}. NCCL needs more "
                "for RDMA, and fails when it reaches the limit."
            )
            fix = "Set `ulimit -l unlimited`, or start the container with --ulimit memlock=-1."
            yield on_ranks(warning(message, fix), exposed.listed())


@rule("guard-not-attached", "warning", needs="doctor")
def guard_not_attached(launch: Launch) -> Iterator[Finding]:
    """A guard does not attach on some node, so a job there would run without it.

    The framework fails to import, or no longer has the function that the guard wraps. A guard is
    not reported if it is skipped on purpose, or if its framework is not installed.
    """
    from trainguard.doctor.probes.guard_status import FAILED, GUARD, LATE

    outcome, guards = outcome_of(launch), launch.sections["doctor"].value("guards")
    failed: dict[RankSet, dict[str, str]] = {}
    for topic, states in guards.topics.items():
        for state, ranks in states.items():
            if topic.startswith(GUARD) and state.startswith(FAILED):
                failed.setdefault(ranks, {})[topic.removeprefix(GUARD)] = state
    for ranks, states in failed.items():
        (name, state), *others = sorted(states.items())
        message = f"For {outcome.name(ranks)}, the guard {name!r} {state}. Jobs run without it."
        if others:
            message += f" {len(others)} more failed too."
        fix = "Run `trainguard status` on that host."
        yield on_ranks(warning(message, fix), ranks.listed())
    if late := guards.ranks_with(LATE):
        reason = f"{outcome.name(late)} did not import the frameworks in time"
        raise NotKnown(Unknown(reason, "raise --timeout"))
