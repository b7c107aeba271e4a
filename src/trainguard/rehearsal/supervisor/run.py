"""One run of the program: forks the live ranks, answers them, and notices when they are stuck."""

from __future__ import annotations

import contextlib
import os
import pickle
import posix
import signal
import tempfile
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from trainguard.rehearsal import protocol
from trainguard.rehearsal.job import Job
from trainguard.rehearsal.protocol import LoopAnswer, LoopQuestion, Plan, Report, Wait
from trainguard.rehearsal.rank import program
from trainguard.rehearsal.rank.ending import report_path
from trainguard.rehearsal.result import Fault, Place, Progress
from trainguard.rehearsal.supervisor import pacing
from trainguard.rehearsal.supervisor.matching import Matcher

# How many ranks each process of the launcher may start itself.
_MOST_CHILDREN = 16
# How long the other ranks, or other threads, may take to reach the point where one has stopped.
_GRACE_SECONDS = 5.0
_OUTPUT_BYTES = 6000


@dataclass
class _Process:
    connection: Connection
    # The launcher's process that this one is, or descends from.
    origin: int
    pid: int | None = None
    parent: _Process | None = None
    rank: int | None = None
    is_parent: bool = False
    joining: bool = False
    ended: bool = False
    has_threads: bool = False
    report: Report | None = None
    # The requests that await an answer, by their number, and the number of the main thread's.
    requests: dict[int, Any] = field(default_factory=dict)
    main_request: int = 0


class Run:
    def __init__(
        self, job: Job, plan: Plan, deadline: float, on_progress: Callable[[Progress], None]
    ) -> None:
        self.job, self.plan = job, plan
        self.matcher = Matcher(job)
        self.steps = 0
        self.phases = {"loading"}
        self.backend = ""
        # What ended the run, if its processes did not all end by themselves.
        self.fault: Fault | None = None
        self.needs: protocol.NeedsRanks | None = None
        self.interruption: str | None = None
        self.failed: list[Report] = []
        self.reports: list[Report] = []
        self.output = ""

        self._began, self._deadline = time.monotonic(), deadline
        self._on_progress = on_progress
        self._folder = tempfile.mkdtemp(prefix="rehearsal-")
        self._channels: list[_Process] = []
        self._decisions: dict[Hashable, LoopAnswer] = {}
        self._last_message = self._last_check = self._began
        self._failed_at: float | None = None

    @property
    def _processes(self) -> list[_Process]:
        return [process for process in self._channels if process.pid]

    def execute(self) -> Run:
        try:
            for number in self.plan.live:
                self._fork(number)
            while not self._is_over():
                self._receive()
                self._resolve()
        finally:
            self._stop()
        return self

    def _fork(self, number: int, restart: protocol.Restart | None = None) -> None:
        pipes = [Pipe() for _ in range(1 + _MOST_CHILDREN)]
        first = len(self._channels)
        main = _Process(pipes[0][0], number)
        self._channels += [main, *(_Process(ours, number, parent=main) for ours, _ in pipes[1:])]
        main.pid = os.fork()
        if not main.pid:
            try:
                os.setpgid(0, 0)
                for process in self._channels:
                    process.connection.close()
                log = os.open(self._log_path(number), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(log, 1)
                os.dup2(log, 2)
                spare = {first + index: pipes[index][1] for index in range(1, len(pipes))}
                program.run(self.job, self.plan, number, self._folder, pipes[0][1], spare, restart)
            finally:
                posix._exit(1)  # The rank has replaced os._exit.
        for _, theirs in pipes:
            theirs.close()

    def _log_path(self, number: int) -> str:
        return os.path.join(self._folder, f"output-{number}")

    def _is_over(self) -> bool:
        now = time.monotonic()
        if now - self._last_check > 0.25:
            self._last_check = now
            self._check_processes()
        if now > self._deadline and not self.failed:
            self.interruption = f"It did not end within {self.job.timeout_seconds:g} seconds."
        if self._failed_at and now - self._failed_at > _GRACE_SECONDS:
            return True
        stopped = self.fault or self.needs or self.interruption
        return bool(stopped) or all(process.ended for process in self._processes)

    def _check_processes(self) -> None:
        resident = 0
        for process in self._processes:
            with contextlib.suppress(OSError), open(f"/proc/{process.pid}/statm") as file:
                _, pages, shared = map(int, file.read().split()[:3])
                resident += (pages - shared) * os.sysconf("SC_PAGE_SIZE")
            if process.parent is None and not process.ended and process.pid:
                options = os.WEXITED | os.WNOHANG | os.WNOWAIT
                status = os.waitid(os.P_PID, process.pid, options)
                if status and not process.connection.poll():
                    self._note_death(process, status)
        if resident > self.job.real_memory_bytes:
            limit = self.job.real_memory_bytes / 2**30
            self.interruption = f"It needs more than {limit:.1f} GiB of real memory."

    def _note_death(self, process: _Process, status: Any) -> None:
        self._note_end(process)
        if not process.report and not self.failed:
            signalled = status.si_code != os.CLD_EXITED
            how = (
                signal.Signals(status.si_status).name if signalled else f"status {status.si_status}"
            )
            self.interruption = f"The process of rank {process.origin} ended abruptly, with {how}."

    def _note_end(self, process: _Process) -> None:
        process.ended = True
        self._read_report(process)
        if process.report and process.report.failure:
            self.failed.append(process.report)
            self._failed_at = self._failed_at or time.monotonic()

    def _read_report(self, process: _Process) -> None:
        path = report_path(self._folder, process.pid or 0)
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            process.report = pickle.load(file)

    def _receive(self) -> None:
        listening = {each.connection: each for each in self._processes if not each.ended}
        for connection in wait(list(listening), timeout=0.1):
            process = listening[connection]  # type: ignore[index]
            try:
                number, is_main, process.has_threads, message = process.connection.recv()
            except (EOFError, OSError):
                if process.parent is None and process.pid:
                    self._note_death(
                        process, os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
                    )
                process.ended = True
                continue
            self._last_message = time.monotonic()
            if number:
                process.requests[number] = message
                process.main_request = number if is_main else process.main_request
            self._note(process, message)

    def _note(self, process: _Process, message: Any) -> None:
        if isinstance(message, protocol.Post) and process.rank is not None:
            self.fault = self.fault or self.matcher.post(process.rank, message)
        elif isinstance(message, Progress):
            self.phases.add(message.phase)
            self.steps = max(self.steps, message.steps)
            self._on_progress(Progress(message.phase, self.steps))
        elif isinstance(message, protocol.ChildStarted):
            process.is_parent, self._channels[message.channel].pid = True, message.pid
        elif isinstance(message, protocol.Restart):
            self._fork(process.origin, message)
        elif isinstance(message, protocol.Joining):
            process.joining = message.waiting
        elif isinstance(message, protocol.NeedsRanks):
            self.needs = message
        elif isinstance(message, protocol.Ended):
            self._note_end(process)

    def _answer(self, process: _Process, number: int, answer: Any) -> None:
        del process.requests[number]
        with contextlib.suppress(OSError):
            process.connection.send((number, answer))

    def _requests(self, kind: type) -> list[tuple[_Process, int, Any]]:
        return [
            (process, number, message)
            for process in self._processes
            for number, message in process.requests.items()
            if isinstance(message, kind) and not process.ended
        ]

    def _workers(self) -> list[_Process]:
        """Return the running processes, without those that only look after their children."""
        running = [process for process in self._processes if not process.ended]
        has_children = {id(process.parent) for process in running}
        ranks_known = any(process.rank is not None for process in running)
        return [
            process
            for process in running
            if process.rank is not None
            or not (id(process) in has_children and (process.joining or ranks_known))
        ]

    def _resolve(self) -> None:
        """Answer what can be answered. If nothing can and nothing runs, the job hangs."""
        if self.fault:
            return
        for process, number, message in self._requests(Wait):
            if self.matcher.is_complete(message.key):
                self._answer(process, number, self.matcher.take_payloads(message.key))
        workers = self._workers()
        stuck = all(process.main_request in process.requests for process in workers)
        quiet = time.monotonic() - self._last_message > _GRACE_SECONDS
        if self._answer_rendezvous(stuck) or self._answer_loops(len(workers), stuck or quiet):
            return
        optional = [request for request in self._requests(Wait) if request[2].optional]
        if optional and (stuck or quiet):
            for process, number, _ in optional:
                self._answer(process, number, None)
        elif stuck and workers and (quiet or not any(each.has_threads for each in workers)):
            if self.failed:
                self._failed_at = -_GRACE_SECONDS
            elif not self.needs:
                self.fault = self._deadlock(workers)

    def _answer_rendezvous(self, stuck: bool) -> bool:
        joining = self._requests(protocol.Rendezvous)
        if not joining:
            return False
        world_size = joining[0][2].world_size
        ranks = [message.rank for _, _, message in joining]
        if len(set(ranks)) < len(ranks) or len({each[2].world_size for each in joining}) > 1:
            headline = "The processes disagree about their ranks, so the job never starts."
            positions = {
                process.origin + index * bool(process.parent): (
                    message.place,
                    f"calls init_process_group as rank {message.rank} of {message.world_size}",
                )
                for index, (process, _, message) in enumerate(joining)
            }
            self.fault = self.matcher.hang(headline, positions)
            return True
        # Each process of the launcher must have a rank in the group, or a child that has one.
        represented = {process.origin for process, _, _ in joining} == set(self.plan.live)
        whole_job_runs = len(self.plan.live) == self.job.world_size
        if len(ranks) < world_size and not (stuck and represented and not whole_job_runs):
            return False
        self.matcher.live, self.matcher.world_size = tuple(sorted(ranks)), world_size
        self.backend = joining[0][2].backend
        for process, number, message in joining:
            process.rank = message.rank
            self._answer(process, number, self.matcher.live)
        return True

    def _answer_loops(self, workers: int, without_the_rest: bool) -> bool:
        by_key: dict[Hashable, list[tuple[_Process, int, LoopQuestion]]] = {}
        for request in self._requests(LoopQuestion):
            by_key.setdefault(request[2].key, []).append(request)
        answered = False
        for key, requests in by_key.items():
            if key in self._decisions:
                answers = [self._decisions[key]] * len(requests)
            elif len(requests) >= workers or without_the_rest:
                late = time.monotonic() > (self._began + self._deadline) / 2
                answers = pacing.decide([each[2] for each in requests], self.job, self.plan, late)
                self._decisions[key] = min(answers, key=lambda answer: answer.stop_after or 0)
            else:
                continue
            for (process, number, _), answer in zip(requests, answers, strict=True):
                self._answer(process, number, answer)
            answered = True
        return answered

    def _deadlock(self, workers: list[_Process]) -> Fault | None:
        positions: dict[int, tuple[Place, str]] = {}
        for process in self._processes:
            if process in workers:
                request = process.requests[process.main_request]
                if isinstance(request, Wait) and process.rank is not None:
                    positions[process.rank] = self.matcher.waiting_in(process.rank, request.key)
                else:
                    action = f"waits in init_process_group for {request.world_size} ranks"
                    positions[request.rank] = (request.place, action)
            elif process.ended and not process.is_parent:
                number = process.origin if process.rank is None else process.rank
                positions.setdefault(number, (Place(), "has reached the end of the program"))
        if all("init_process_group" in action for _, action in positions.values()):
            self.interruption = (
                "The program waits for more ranks than the launch is known to start."
            )
            return None
        return self.matcher.hang(
            "The job hangs, because a rank waits for a call that never comes.", positions
        )

    def _stop(self) -> None:
        """Have the remaining processes report, and leave none of them running."""
        remaining = [process for process in self._processes if not process.ended]
        for process in remaining:
            with contextlib.suppress(OSError):
                os.kill(process.pid or os.getpid(), program.STOP_SIGNAL)
        until = time.monotonic() + 3
        while remaining and time.monotonic() < until:
            time.sleep(0.01)
            for process in remaining:
                self._read_report(process)
            remaining = [process for process in remaining if not process.report]
        for process in self._channels:
            process.connection.close()
            if process.parent is None and process.pid:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                os.kill(process.pid, signal.SIGKILL)
                os.waitpid(process.pid, 0)
        ranks = [each for each in self._processes if each.rank is not None or not each.is_parent]
        self.reports = sorted((each.report for each in ranks if each.report), key=lambda r: r.rank)
        self.matcher.note_host_peaks(
            {report.rank: report.last_host_peak for report in self.reports}
        )
        failed = (each.origin for each in self._processes if each.report in self.failed[:1])
        log = self._log_path(next(failed, self.plan.live[0]))
        with contextlib.suppress(OSError), open(log, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _OUTPUT_BYTES, 0))
            self.output = file.read().decode(errors="replace")
