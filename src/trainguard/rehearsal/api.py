"""`trainguard.rehearse`: checks a launch, and then runs its program without a GPU."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trainguard.checking import api as checking
from trainguard.checking.report import Report
from trainguard.engine.config import UserConfig
from trainguard.engine.registry import installed_plugins
from trainguard.model.files import InputError, load, short_path
from trainguard.model.findings import Finding, NotChecked
from trainguard.model.holes import shown
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Origin
from trainguard.reading.commands import PLUGINS
from trainguard.rehearsal import plugins, rules
from trainguard.rehearsal.confinement import run as confinement
from trainguard.rehearsal.confinement.plan import Mode, Plan
from trainguard.rehearsal.confinement.scratch import scratch_folder
from trainguard.rehearsal.from_launch import Doubt, Preparation, prepare
from trainguard.rehearsal.job import Job, supervisor_command
from trainguard.rehearsal.report import Rehearsal, RehearsalReport
from trainguard.rehearsal.result import Incomplete, Place, Progress, Result, read_message
from trainguard.util.redaction import Secrets

DEFAULT_TIMEOUT_SECONDS = 300.0
# The supervisor keeps to the limits itself, and then says where the program was. The confinement
# steps in only if it has not done so.
_GRACE_SECONDS = 10
_MEMORY_MARGIN = 1.25
_MEMORY_ESTIMATE = "gpu-memory"
_MOST_REAL_MEMORY = 32 << 30


def rehearse(
    file: checking.Path | None = None,
    *,
    args: Sequence[str] = (),
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    gpu: str | None = None,
    assume: Mapping[str, str] | Iterable[str] | None = None,
    env: Mapping[str, str] | None = None,
    steps: int | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    unconfined: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> RehearsalReport:
    """Check the launches in `file`, or the command in `args`, and rehearse the program of each.

    The arguments up to `env` are those of `check`.

    steps: the optimizer steps to take. The default is three, or more for a cheap program.
    timeout: the seconds that all rehearsals together may take.
    unconfined: run even if this machine cannot stop the program from changing real files.
    on_progress: it is called when the program reaches another phase or takes a step.

    Raises InputError if the input holds no launch, or if the program cannot be confined.
    """
    if steps is not None and steps < 1:
        raise InputError(f"--steps {steps}: expected a number of at least 1")
    if not (timeout > 0 and math.isfinite(timeout)):
        raise InputError(f"--timeout {timeout:g}: expected a number of seconds above 0")
    env = dict(os.environ if env is None else env)
    if env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        # This keeps programs off the GPUs of a login node, and says nothing about the job.
        del env["CUDA_VISIBLE_DEVICES"]
    rehearser = _Rehearser(
        env,
        steps,
        time.monotonic() + timeout,
        unconfined,
        on_progress,
    )
    checked = checking.check(
        *([] if file is None else [file]),
        args=args,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        gpu=gpu,
        assume=assume,
        env=env,
        on_launch=rehearser.rehearse,
    )
    if not rehearser.rehearsals and not any(f.severity == "error" for f in checked.findings):
        reasons = [each.reason for each in checked.not_checked if not each.rule]
        if checked.launches:
            reasons = ["a config alone names no program; give the script that launches it"]
        raise InputError(f"{file or 'the command'}: {'; '.join(reasons)}")
    not_checked = _not_checked(checked, rehearser.rehearsals, UserConfig(env))
    findings = [_after_measuring(each, rehearser.rehearsals) for each in checked.findings]
    checked = checked._replace(findings=findings, not_checked=not_checked)
    return RehearsalReport(checked, [_redacted(r, checked.secrets) for r in rehearser.rehearsals])


def _after_measuring(finding: Finding, rehearsals: list[Rehearsal]) -> Finding:
    """An estimate of GPU memory is no error if the program has been seen to fit."""
    if (finding.rule, finding.severity) != (_MEMORY_ESTIMATE, "error") or not all(
        each.is_complete and each.job and 0 < each.result.tensor_bytes <= each.job.gpu.memory_bytes
        for each in rehearsals
    ):
        return finding
    remark = "This is an estimate. The rehearsed batches did fit, but longer ones may not."
    return finding._replace(severity="warning", message=f"{finding.message}\n  {remark}")


def _not_checked(
    checked: Report, rehearsals: list[Rehearsal], config: UserConfig
) -> list[NotChecked]:
    # Once the peak has been measured, it does not matter that `check` could not estimate it.
    measured = all(each.is_complete for each in rehearsals)
    found = [
        each for each in checked.not_checked if not (measured and each.rule == _MEMORY_ESTIMATE)
    ]
    for rehearsal in rehearsals:
        for rule, reason, remedy, _ in rules.not_checked(rehearsal.result):
            if rule not in config.disabled:
                reason = checked.secrets.hide(reason)
                found.append(NotChecked(rule, reason, remedy, rehearsal.launch.origin))
    return found


class _Rehearser:
    def __init__(
        self,
        env: Mapping[str, str],
        steps: int | None,
        deadline: float,
        unconfined: bool,
        on_progress: Callable[[Progress], None] | None,
    ) -> None:
        self._env = env
        self._steps = steps
        self._deadline = deadline
        self._unconfined = unconfined
        self._on_progress = on_progress
        self._seen: list[Preparation] = []
        self.rehearsals: list[Rehearsal] = []

    def rehearse(self, launch: Launch) -> None:
        """Rehearse a launch, and add the findings to it for `check` to report."""
        if launch.is_lone_config and launch.program is None:
            return
        try:
            prepared = prepare(launch, self._env)
        except NotKnown as stop:
            reason, remedy = stop.unknown
            advice = "" if not remedy else f"; pass {remedy}" if remedy[0] == "-" else f"; {remedy}"
            self._skip(launch, f"{shown(reason)}{advice}")
            return
        # A script that starts one launcher for each node names the same job several times.
        if prepared in self._seen:
            return
        self._seen.append(prepared)
        if time.monotonic() >= self._deadline:
            self._skip(launch, "no time was left for it; pass a larger --timeout")
            return

        job = self._completed(prepared.job, launch)
        result, mode = self._run(job, prepared)
        doubts = prepared.doubts
        if self.rehearsals:
            reason = "an earlier launch in the script may make a file that this one needs"
            doubts = [*doubts, Doubt(reason, ("OSError",))]
        result = _without_doubtful_faults(result, doubts)
        launch.unread += prepared.left_out
        for rule, finding in rules.findings(result):
            file, line = finding.origin
            origin = Origin(file and short_path(file), line)
            # A report shows a further line of a message only if that line is indented.
            message = re.sub(r"\n+(  )?", "\n  ", finding.message).replace(f"{os.getcwd()}/", "")
            launch.report(rule, finding._replace(message=message, origin=origin))
        self.rehearsals.append(Rehearsal(launch, result, job, mode))

    def _skip(self, launch: Launch, cause: str) -> None:
        stop = Incomplete(f"The program was not started, because {cause}.", Place(*launch.origin))
        self.rehearsals.append(Rehearsal(launch, Result(incomplete=stop)))

    def _completed(self, job: Job, launch: Launch) -> Job:
        stand_ins, packages = plugins.stand_ins(
            set(installed_plugins()) - set(launch[PLUGINS].plugins)
        )
        physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return replace(
            job,
            steps=self._steps,
            timeout_seconds=self._deadline - time.monotonic(),
            real_memory_bytes=min(physical_memory // 2, _MOST_REAL_MEMORY),
            stand_ins=stand_ins,
            packages=packages,
        )

    def _run(self, job: Job, prepared: Preparation) -> tuple[Result, Mode]:
        messages: list[Progress | Result] = []

        def receive(line: str) -> None:
            # The job's interpreter may print something of its own as it starts.
            with contextlib.suppress(ValueError):
                messages.append(read_message(line))
            if self._on_progress and messages and isinstance(messages[-1], Progress):
                self._on_progress(messages[-1])

        with scratch_folder() as scratch:
            job_file = Path(scratch, "job.json")
            job_file.write_text(job.to_json())
            plan = Plan(
                supervisor_command(job, str(job_file)),
                job.directory,
                prepared.environment,
                scratch,
                job.timeout_seconds + _GRACE_SECONDS,
                int(job.real_memory_bytes * _MEMORY_MARGIN),
                prepared.folders,
                prepared.links,
            )
            try:
                last_resort: list[Mode] = ["unconfined"] if self._unconfined else []
                run = confinement.run(plan, confinement.confining_modes() + last_resort, receive)
            except confinement.Unavailable as cause:
                raise InputError(
                    f"this machine cannot confine the program ({cause}). Without confinement, a"
                    " rehearsal replaces real checkpoints with empty ones. Use another machine,"
                    " or pass --unconfined in a container that you will throw away."
                ) from None
        result = next((each for each in messages if isinstance(each, Result)), None)
        return result or _result_of_lost_supervisor(run, messages), run.mode


def _result_of_lost_supervisor(run: confinement.Run, messages: list[Progress | Result]) -> Result:
    status = run.ending.status or 0
    reasons = {
        "time": "The time ran out. Pass a larger --timeout.",
        "memory": "The rehearsal needed more real memory than it may use on this machine.",
        "not started": f"The job's interpreter could not be started: {run.ending.detail}.",
    }
    how = f"with status {status}" if status >= 0 else f"on a signal ({signal.strsignal(-status)})"
    reason = reasons.get(run.ending.cause, f"The rehearsal ended unexpectedly {how}.")
    progress = [each for each in messages if isinstance(each, Progress)]
    return Result(
        steps=max((each.steps for each in progress), default=0),
        phases=tuple(dict.fromkeys(each.phase for each in progress)),
        incomplete=Incomplete(reason),
        output=run.errors,
    )


def _without_doubtful_faults(result: Result, doubts: list[Doubt]) -> Result:
    """Make the outcome incomplete if a failure may come from what the rehearsal did not know."""
    for fault in result.faults:
        if doubt := next((each for each in doubts if each.explains(fault)), None):
            reason = f"{fault.message}\nThe real job may not fail here: {shown(doubt.reason)}."
            # What the other ranks did after this exception proves nothing either.
            return replace(result, faults=(), incomplete=Incomplete(reason, fault.place))
    return result


def _redacted(rehearsal: Rehearsal, secrets: Secrets) -> Rehearsal:
    result, stop = rehearsal.result, rehearsal.result.incomplete
    if job := rehearsal.job:
        for text in job.generated_files.values():
            secrets.learn_from(text)
        with contextlib.suppress(InputError):
            secrets.learn_from(load(job.program).text)
    if stop:
        place = Place(stop.place.file and short_path(stop.place.file), stop.place.line)
        stop = Incomplete(secrets.hide(stop.reason), place)
    # The output helps only to understand an exception, or why the rehearsal stopped.
    output = result.output if stop or any(fault.exception for fault in result.faults) else ""
    result = replace(
        result,
        faults=tuple(replace(f, message=secrets.hide(f.message)) for f in result.faults),
        incomplete=stop,
        output="\n".join(map(secrets.hide_in_source, output.splitlines())),
    )
    return replace(rehearsal, result=result)
