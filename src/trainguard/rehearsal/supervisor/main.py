"""Rehearses a job: runs the program, and runs it again where a failure may be the rehearsal's."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from trainguard.rehearsal.job import Job
from trainguard.rehearsal.protocol import Plan
from trainguard.rehearsal.result import Incomplete, Progress, Result, write_message

if TYPE_CHECKING:
    from trainguard.rehearsal.supervisor.verdict import Verdict

# Every rank of a job up to this size runs. A larger job has its first and its last rank run.
_ALL_LIVE = 4
_MOST_LIVE = 8
_OLDEST_TORCH = (2, 4)


def supervise(job: Job) -> NoReturn:
    deadline = time.monotonic() + job.timeout_seconds
    _send(Progress("loading", 0))
    _send(_prepare(job) or Rehearsal(job, deadline).result())
    os._exit(0)


def _send(message: Progress | Result) -> None:
    print(write_message(message), flush=True)


def _prepare(job: Job) -> Result | None:
    """Write the job's files, and import what all ranks need. Return a Result if that fails."""
    try:
        for path, text in job.generated_files.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        return Result(incomplete=Incomplete(f"A file of the launch could not be written: {error}"))
    gc.disable()
    try:
        version = importlib.import_module("torch").__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
            reason = f"A rehearsal needs torch 2.4 or newer, and {sys.executable} has {version}."
            return Result(incomplete=Incomplete(reason))
        # Dynamo must see the true torch.cuda as it loads. Optimizers and DDP import it anyway.
        importlib.import_module("torch._dynamo")
        importlib.import_module("trainguard.rehearsal.supervisor.verdict")
    except ImportError as error:
        return Result(incomplete=Incomplete(f"{sys.executable} cannot import torch: {error}"))
    gc.freeze()  # A collection in a rank would copy the pages that the ranks share.
    gc.enable()
    return None


class Rehearsal:
    def __init__(self, job: Job, deadline: float) -> None:
        self._job, self._deadline = job, deadline
        size = job.world_size
        live = tuple(range(size)) if size <= _ALL_LIVE else (0, size - 1)
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or job.visible_gpus == 0
        self._plan = Plan(live, has_gpus=not hidden)
        self._backend = ""

    def result(self) -> Result:
        first = self._run()
        if self._may_be_a_cpu_job(first):
            plan, self._plan = self._plan, replace(self._plan, has_gpus=False)
            on_cpu = self._run()
            if (
                on_cpu.result.finished
                or on_cpu.result.steps > first.result.steps
                or (on_cpu.crash and not first.crash)
            ):
                if first.crash:
                    on_cpu.result.not_checked["exception"] = (
                        "the launch names no GPU, so the program ran on the CPU. With GPUs it "
                        f"would stop at {first.crash.place}. {first.crash.message.splitlines()[0]}"
                    )
                first = on_cpu
            else:
                self._plan = plan
        if first.failure and first.failure.doubt and self._can_run_every_rank(first):
            self._plan = replace(self._plan, live=tuple(range(self._job.world_size)))
            first = self._run()
        return self._confirm(first) if first.needs_confirming else first.result

    def _run(self) -> Verdict:
        from trainguard.rehearsal.supervisor.run import Run
        from trainguard.rehearsal.supervisor.verdict import judge

        while True:
            run = Run(self._job, self._plan, self._deadline, _send).execute()
            self._backend = run.backend
            live = tuple(sorted({*self._plan.live, *(run.needs.ranks if run.needs else ())}))
            # A program that starts its ranks itself numbers them differently from the launcher.
            numbered_alike = run.matcher.world_size == self._job.world_size
            if live == self._plan.live or len(live) > _MOST_LIVE or not numbered_alike:
                return judge(run)
            self._plan = replace(self._plan, live=live)

    def _may_be_a_cpu_job(self, verdict: Verdict) -> bool:
        """Whether the run failed on GPUs that neither the launch nor the program asked for."""
        job = self._job
        asked = job.gpu.stated or job.visible_gpus or "nccl" in self._backend
        on_gpu = verdict.failure.needs_gpu if verdict.failure else False
        if verdict.crash and verdict.crash.kind == "same-gpu":
            on_gpu = True
        return self._plan.has_gpus and not asked and on_gpu

    def _can_run_every_rank(self, verdict: Verdict) -> bool:
        return not verdict.full_size and len(self._plan.live) < self._job.world_size <= _MOST_LIVE

    def _confirm(self, first: Verdict) -> Result:
        """Run again with longer loops, other invented values and, if that is cheap, every rank."""
        self._plan = replace(
            self._plan, patient=bool(first.departures.loop_cut), invented_value=7.5
        )
        if self._can_run_every_rank(first):
            self._plan = replace(self._plan, live=tuple(range(self._job.world_size)))
        second = self._run()
        if not first.crash:
            return second.result if second.result.finished else first.result
        if not second.departures and (second.crash or second.result.finished):
            return second.result
        if not _same_crash(first, second) or (first.failure and first.failure.depends_on_values):
            return first.in_doubt(first.describe_departures())
        return first.result


def _same_crash(first: Verdict, second: Verdict) -> bool:
    if not first.crash or not second.crash or first.crash.kind != second.crash.kind:
        return False
    if first.failure and second.failure:
        # A length or a value in the message changes with the run if the rehearsal is the cause.
        texts = (each.text.partition(" at 0x")[0] for each in (first.failure, second.failure))
        return first.crash.place == second.crash.place and len(set(texts)) == 1
    return first.crash.place == second.crash.place
