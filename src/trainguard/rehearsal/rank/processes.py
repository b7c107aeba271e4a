"""Lets the processes that the program starts itself become ranks, as with `mp.spawn`.

They are always forked, since a new interpreter would not have the stand-ins.
"""

from __future__ import annotations

import multiprocessing
import os
import random
import subprocess
import sys
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.multiprocessing

from trainguard.rehearsal.protocol import ChildStarted, Joining, Report, Restart
from trainguard.rehearsal.rank import channel, gpu_random
from trainguard.rehearsal.rank.channel import Channel
from trainguard.rehearsal.rank.ending import end_process
from trainguard.rehearsal.rank.frames import calling_frame, is_user_frame, module_of
from trainguard.rehearsal.rank.patching import wrap
from trainguard.rehearsal.rank.state import rank


def seed_differently(number: int) -> None:
    """Give this process random states of its own, as a new interpreter has, but repeatable ones."""
    seed = 982_451_653 + 7919 * number
    torch.default_generator.manual_seed(seed)
    gpu_random.generator.manual_seed(seed + 1)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _while_joining(original: Any, *args: Any, **kwargs: Any) -> Any:
    channel.tell(Joining(True))
    try:
        return original(*args, **kwargs)
    finally:
        channel.tell(Joining(False))


def _arguments_of_restart(command: Any, environment: Any) -> tuple[str, ...] | None:
    """Return the program's arguments, if the command starts this same program as another rank."""
    if not (isinstance(command, (list, tuple)) and environment and rank.channel):
        return None
    if all(environment.get(name) == os.environ.get(name) for name in ("RANK", "LOCAL_RANK")):
        return None
    words, main = [str(word) for word in command], sys.modules["__main__"]
    if main.__spec__:
        targets = [["-m", main.__spec__.name]]
    else:
        targets = [[sys.argv[0]], [str(main.__file__)]]
    for target in targets:
        if words[: 1 + len(target)] == [sys.executable, *target]:
            return tuple(words[1 + len(target) :])
    return None


def install(spare: dict[int, Connection]) -> None:
    """`spare` holds the connections to the supervisor that children may use, by their number."""
    contexts = multiprocessing.context
    for kind in (contexts.SpawnProcess, contexts.ForkServerProcess):
        kind._Popen = staticmethod(contexts.ForkProcess._Popen)  # type: ignore[assignment]

    @wrap(BaseProcess, "start")
    def _(original: Any, self: Any) -> None:
        caller = calling_frame()
        may_be_rank = is_user_frame(caller) or module_of(caller).endswith(("spawn", "launchers"))
        if not (may_be_rank and spare and rank.channel) or torch.distributed.is_initialized():
            original(self)
            return
        number = min(spare)
        connection, run = spare.pop(number), self.run
        is_new_interpreter = (self._start_method or multiprocessing.get_start_method()) != "fork"

        def run_as_rank() -> None:
            spare.clear()
            rank.channel = Channel(connection)
            rank.report = Report(rank.report.rank, traits={*rank.report.traits, "spawns"})
            if is_new_interpreter:
                seed_differently(1000 + number)
            try:
                if module_of(caller) == "torch.multiprocessing.spawn":
                    # Its own wrapper would turn an exception into text for the parent.
                    function, index, args = self._args[:3]
                    function(index, *args)
                else:
                    run()
            except BaseException as error:
                end_process(error)
            end_process(None)

        self.run = run_as_rank
        original(self)
        channel.tell(ChildStarted(number, self.pid))

    @wrap(subprocess.Popen, "__init__")
    def _(original: Any, self: Any, args: Any, *others: Any, **options: Any) -> None:
        arguments = _arguments_of_restart(args, options.get("env"))
        if arguments is not None:
            directory = os.path.abspath(options.get("cwd") or ".")
            channel.tell(Restart(arguments, dict(options["env"]), directory))
            # The supervisor runs the rank. The program gets a child that ends with no error.
            args = [sys.executable, "-S", "-c", ""]
        original(self, args, *others, **options)

    @wrap(BaseProcess, "join")
    def _(original: Any, self: Any, timeout: float | None = None) -> Any:
        return _while_joining(original, self) if timeout is None else original(self, timeout)

    wrap(torch.multiprocessing.ProcessContext, "join")(_while_joining)
    os.register_at_fork(after_in_child=lambda: setattr(rank, "channel", None))
