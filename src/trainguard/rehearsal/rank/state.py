"""What one process of the program knows about itself."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, NoReturn

from trainguard.rehearsal.job import Job
from trainguard.rehearsal.protocol import Plan, Report
from trainguard.rehearsal.result import Place

if TYPE_CHECKING:
    from trainguard.rehearsal.rank.channel import Channel
    from trainguard.rehearsal.rank.memory import Pool


class Rank:
    """The state of this process. There is one instance, `rank`.

    `report.traits` holds these words:
      no_sync              gradient averaging was switched off for a whole optimizer step
      local_updates        a communication hook replaces DDP's averaging of gradients
      exchanges_tensors    the program's own collectives moved more than a few floats in training
      exchanges_in_forward the same, during the forward pass
      distributed_sampler  a DistributedSampler split the data between ranks
      sharded              a framework holds the parameters in shards
      wrapper_called       a DistributedDataParallel wrapper ran a forward pass
      loss_scaling         a GradScaler may have skipped steps
    and the keys of `source.TOPICS` that the user's code mentions.
    """

    job: Job
    plan: Plan
    report: Report
    folder: str
    # None in a helper process, such as a worker of a pool, which the supervisor does not know.
    channel: Channel | None = None
    # The ranks of the default group that really run, and how many there are in the real job.
    live: tuple[int, ...] = ()
    world_size = 1

    steps = 0
    optimizer_calls = 0
    backward_calls = 0
    forward_calls = 0
    random_calls = 0
    operators = 0
    # The sum of the calls above that make a loop worth cutting. One comparison tells a change.
    activity = 0
    last_module = 0
    # The value of `operators` when the running optimizer step began.
    step_began: int | None = None
    # True while a framework ends the training loop by itself.
    whole_epochs = False
    has_chosen_gpu = False

    @property
    def all_live(self) -> bool:
        return len(self.live) >= self.world_size


class ThreadState(threading.local):
    # Where the Python call that is running has asked for its result to be.
    requested: Pool | None = None
    # Where C++ code, which sees only CPU tensors, means the tensors that it creates to be.
    implied: Pool | None = None
    current_gpu = 0
    module_depth = 0
    in_reducer = False
    in_loader_worker = False


rank = Rank()
thread = ThreadState()


class Unsupported(Exception):
    """The rehearsal cannot follow the program here. This says nothing about the real job."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        rank.report.departures.unsupported = Place()


def refuse(error: Exception, *, needs_gpu: bool = True) -> NoReturn:
    """Raise an exception that the real job would raise here."""
    vars(error)["_trainguard_needs_gpu"] = needs_gpu
    raise error
