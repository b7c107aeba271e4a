"""What the supervisor and the processes of the program say to each other."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from trainguard.rehearsal.result import Fault, Place


@dataclass(frozen=True)
class Plan:
    """How one run of the program is made. A failure is confirmed by a run with another plan."""

    # The processes of the launcher that really run. They stand for the others.
    live: tuple[int, ...]
    has_gpus: bool = True
    # The number that the program sees wherever it reads a float that was not computed.
    invented_value: float = 1.0
    # True if loops run for as long as time allows.
    patient: bool = False


@dataclass
class Departures:
    """Where a run first departed from the real job, in each way that can change its course."""

    loop_cut: Place | None = None
    value_invented: Place | None = None
    # Files of a checkpoint are missing, because the ranks that write them did not run.
    files_missing: Place | None = None
    # The rehearsal raised Unsupported, which the program may have caught.
    unsupported: Place | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())


# Messages that the supervisor does not answer.


@dataclass(frozen=True)
class ChildStarted:
    """The program has started a process that may become a rank. It uses this spare channel."""

    channel: int
    pid: int


@dataclass(frozen=True)
class Restart:
    """The program starts itself again as a further rank, as Lightning does."""

    arguments: tuple[str, ...]
    environment: dict[str, str]
    directory: str


@dataclass(frozen=True)
class Joining:
    """The process has begun, or has finished, waiting for its children."""

    waiting: bool


@dataclass(frozen=True)
class NeedsRanks:
    """The program cannot go on without data that only these absent ranks have."""

    ranks: tuple[int, ...]
    place: Place


@dataclass(frozen=True)
class Ended:
    """The process has written its Report."""


@dataclass(frozen=True)
class Post:
    """One rank's part in a collective, or in a send and its receive."""

    # The group and the call's position among the group's calls. Matching calls have equal keys.
    key: Hashable
    members: tuple[int, ...]
    name: str
    # Sizes, types and the root. Every member must give the same.
    arguments: str
    place: Place
    payload: Any = None
    # The GPU that NCCL would use.
    gpu: str | None = None
    # The most host memory held in tensors since the rank's last collective.
    host_peak: int = 0
    is_point_to_point: bool = False


# Requests, which the supervisor answers.


@dataclass(frozen=True)
class Rendezvous:
    """The process joins the default group. The answer is the ranks that are live."""

    rank: int
    world_size: int
    backend: str
    place: Place


@dataclass(frozen=True)
class Wait:
    """The answer is each live member's payload, by rank."""

    key: Hashable
    # The call is asynchronous. The answer is None if the ranks cannot otherwise go on.
    optional: bool = False


@dataclass(frozen=True)
class LoopQuestion:
    """A loop asks whether to go on. Ranks that ask with equal keys get one decision."""

    key: Hashable
    site: Place
    is_training: bool
    steps: int
    iterations: int
    # The iterations that the real loop has left, if that is known.
    remaining: int | None
    # The work done in this loop and in the whole run, in seconds of a typical machine.
    loop_cost: float
    total_cost: float
    full_size: bool
    can_break: bool
    # True if the loop contains another training loop, as a loop over epochs does.
    is_outer: bool
    # True if this loop has been cut before, in an earlier epoch.
    was_cut: bool
    # True if memory grows so fast that it would run out before the loop ends.
    growing: bool
    # True if the loop holds a condition such as `step % 500 == 0` that has not yet been true.
    has_periodic_work: bool


@dataclass(frozen=True)
class LoopAnswer:
    # None to go on. Otherwise the loop ends after this many more iterations.
    stop_after: int | None = None
    run_periodic_work: bool = False


# What a process has observed when it ends.


@dataclass(frozen=True)
class Failure:
    """An exception that ended a process."""

    # The names of its class and of that class's bases.
    classes: tuple[str, ...]
    text: str
    place: Place
    # Why the rehearsal itself is the likely cause, if it is.
    doubt: str | None = None
    # True if no departure from the real job can explain it.
    independent: bool = False
    # True if it is what a short loop or an invented value typically causes, such as an assertion.
    depends_on_values: bool = False
    needs_gpu: bool = False


@dataclass
class ParameterHistory:
    """The fingerprints of one parameter that may have replicas on other ranks."""

    name: str
    shape: tuple[int, ...]
    # The ranks that the program has declared to hold equal copies.
    group: tuple[int, ...] | None = None
    # True if it is in a wrapped module, but the wrapper does not know it.
    missed_by_wrapper: bool = False
    # By step: just after the step, and just before the next one. Step 0 is the initial value.
    after_step: dict[int, Hashable] = field(default_factory=dict)
    before_next_step: dict[int, Hashable] = field(default_factory=dict)
    gradients: dict[int, Hashable] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    """What a data-parallel model was given in one optimizer step."""

    inputs: int
    loss: int
    # True if the inputs were selected from a larger body of data, and not made up on the spot.
    from_dataset: bool
    # True if random numbers were drawn before the forward pass, as in choosing the samples.
    drawn: bool
    # True if the forward pass drew random numbers, as dropout does.
    random: bool


@dataclass(frozen=True)
class Save:
    path: str
    place: Place
    # The names of the tensors that hold nothing, and of those that hold one rank's shard.
    empty: tuple[str, ...]
    partial: tuple[str, ...]
    by_user: bool
    has_tensors: bool = True


@dataclass
class Report:
    rank: int
    place: Place = field(default_factory=Place)
    failure: Failure | None = None
    departures: Departures = field(default_factory=Departures)
    # The step and operator at which the rank stopped computing large tensors, if it did.
    full_size_since: tuple[int, int] | None = None
    gpu_peak: int = 0
    host_peak: int = 0
    last_host_peak: int = 0
    host_peak_place: Place = field(default_factory=Place)
    faults: list[Fault] = field(default_factory=list)
    # Faults that count only if every rank that trains has them.
    update_faults: list[Fault] = field(default_factory=list)
    parameters: list[ParameterHistory] = field(default_factory=list)
    # By step: the learning rates of the first optimizer that stepped.
    learning_rates: dict[int, list[float]] = field(default_factory=dict)
    batches: list[Batch] = field(default_factory=list)
    # The rank's position among the ranks that should read different data.
    data_position: tuple[int, ...] | None = None
    # For each DataLoader that fed training: its line, and a fingerprint of its first indices.
    loaders: list[tuple[Place, int]] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    forward_place: Place = field(default_factory=Place)
    step_place: Place = field(default_factory=Place)
    # What the program was seen to do or to declare, such as "no_sync". See `rank.state.Rank`.
    traits: set[str] = field(default_factory=set)
