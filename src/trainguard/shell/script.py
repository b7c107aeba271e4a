"""Reads a launch script, or one command line, into the commands that it would run."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from trainguard.engine.rule import Rule
from trainguard.launchers.names import LauncherNames
from trainguard.model.command import Command, Placement
from trainguard.model.files import Document, Files, InputError
from trainguard.model.findings import Finding, error
from trainguard.model.holes import shown
from trainguard.model.job import Job
from trainguard.model.settings import NOWHERE, Origin, Unknown
from trainguard.model.workdir import WorkdirGuess
from trainguard.shell import diagnostics
from trainguard.shell.commands.handlers import HANDLERS
from trainguard.shell.commands.slurm import job
from trainguard.shell.commands.slurm.faults import check_unseen
from trainguard.shell.evaluate.branches import Jump, Status
from trainguard.shell.evaluate.encoding import normalize
from trainguard.shell.evaluate.interpreter import Shell
from trainguard.shell.evaluate.session import Session, place
from trainguard.shell.evaluate.simple_command import execute
from trainguard.shell.evaluate.state import State, Variable
from trainguard.shell.evaluate.tasks import run_first_and_last
from trainguard.shell.limits import LimitError
from trainguard.shell.syntax.parser import parse
from trainguard.shell.syntax.text import embedded, from_document

# Bash sets these itself.
_NOT_INHERITED = frozenset({"PWD", "IFS", "HOSTNAME", "RANDOM", "OPTIND", "BASH_SOURCE"})
# A scheduler sets these for a job even if it does not pass on the environment.
_LOGIN_VARIABLES = ("HOME", "USER", "LOGNAME")


class ScriptReading(NamedTuple):
    commands: list[Command]
    # Faults of the script itself.
    findings: dict[Rule, list[Finding]]
    # The parts of the script that could not be followed.
    unread: list[Unknown]
    # What the script read from other files.
    file_texts: tuple[str, ...] = ()


def read_script(
    document: Document,
    args: Sequence[str],
    env: Mapping[str, str],
    placement: Placement,
    launchers: LauncherNames,
) -> ScriptReading:
    """Read a script. The counts in `placement` override what the script asks Slurm for.

    Raises InputError if the script is not valid shell or exceeds a limit.
    """

    def run(shell: Shell) -> None:
        session, batch = shell.session, job.is_batch_script(document)
        script = normalize(session, document, batch=batch)
        shell.name = shell.source = document.start.file or "bash"
        shell.state.arguments, shell.open_arguments = list(args), True
        check_unseen(session, script)
        if batch:
            job.start_job(shell, script)
        elif re.search(r"srun|\$\{?SLURM_(JOB_NUM_|N)NODES(?!:?-)", script.text):
            job.assume_job(shell)
        _run_script(shell, from_document(script))

    tree = WorkdirGuess.around(document.start.file or "", document.text)
    return _read(run, document.start, env, placement, launchers, tree)


def read_command_line(
    words: Sequence[str],
    env: Mapping[str, str],
    placement: Placement,
    launchers: LauncherNames,
    start: Origin = NOWHERE,
) -> ScriptReading:
    """Read one command. The user's shell has expanded `words`, so they are taken literally."""

    def run(shell: Shell) -> None:
        execute(shell, ["env", *words])

    tree = WorkdirGuess(os.getcwd(), (), " ".join(words))
    if start.file:
        tree = WorkdirGuess.around(start.file, tree.text)
    return _read(run, start, env, placement, launchers, tree)


def read_job(
    spec: Job, source: Document, env: Mapping[str, str], launchers: LauncherNames
) -> ScriptReading:
    """Read what a job's first and last node run. `source` is the file that describes the job."""
    from trainguard.shell.commands.containers import enter_container

    def run_node(shell: Shell, last: bool) -> Status:
        node = spec.last if last and spec.last else spec.first
        shell.host = node.host or shell.host
        for name, setting in node.env.items():
            shell.state.export(name, str(setting.raw), setting.origin, setting.given)
            shell.state.variables[name].setting = setting
        if isinstance(node.run, Document):
            script = normalize(shell.session, node.run)
            shell.open_arguments = script.start == source.start
            if shell.open_arguments:  # the file is itself the script
                shell.name = shell.source = source.start.file or "bash"
                return _run_script(shell, from_document(script))
            return _run_script(shell, embedded(script.text, script.start, source))
        words = []
        for word in node.run:
            shell.session.budget.check_time()
            words.append(embedded(word.text, word.origin, source))
        return execute(shell, ["env", "--", *words])

    def run(shell: Shell) -> None:
        state = shell.state
        shell.session.single_words.update(spec.hosts)
        if not spec.shares_files:
            enter_container(shell, (), spec.directory)
        elif spec.directory:
            state.files = state.files._replace(cwd=state.files.resolve(spec.directory))
        if not spec.inherits_env:
            state.gap = state.gap or Unknown("the job's nodes may set more environment variables")
        state.any_variable_may_be_set, state.never_preset = spec.has_unseen_env, spec.never_preset
        for path, content in spec.files.items():
            state.write(path, content)
        run_first_and_last(shell, spec.placement, run_node, several=spec.last is not None)

    if not spec.inherits_env:
        env = {name: env[name] for name in _LOGIN_VARIABLES if name in env and spec.shares_files}
    tree = WorkdirGuess.around(source.start.file or "", source.text)
    return _read(run, source.start, env, spec.placement, launchers, tree)


def _run_script(shell: Shell, text: str) -> Status:
    session = shell.session
    body, fault = parse(text, session.budget)
    status = shell.run(body)
    if fault and not session.launches:
        raise InputError(f"{place(fault.origin)}: not valid shell: {shown(str(fault))}")
    if fault:
        message = f"Bash stops here with a syntax error: {fault}."
        finding = error(message, "Correct the syntax. `bash -n` shows the error.", fault.origin)
        session.report(diagnostics.SHELL_SYNTAX, finding)
    return status


def _read(
    run: Callable[[Shell], None],
    start: Origin,
    env: Mapping[str, str],
    placement: Placement,
    launchers: LauncherNames,
    tree: WorkdirGuess,
) -> ScriptReading:
    def attempt(cautious: bool) -> tuple[Session, bool]:
        session = Session(HANDLERS, launchers, cautious)
        session.origin = start
        try:
            run(_shell(session, env, placement, tree))
        except Jump as jump:
            if not session.launches:
                session.skip(
                    "the script exits here, before any launch", "give its arguments after --"
                )
            return session, jump.status is False
        except LimitError as limit:
            raise InputError(f"{place(session.origin)}: {limit}") from None
        except RecursionError:
            raise InputError(f"{place(session.origin)}: the script nests too deeply") from None
        return session, False

    session, failed = attempt(cautious=False)
    if session.presumptions and (failed or not session.launches):
        # What the script lacks may be an argument, a variable or a file that the job will have.
        with suppress(InputError):
            second, _ = attempt(cautious=True)
            session = second if second.launches > session.launches else session
    texts = tuple(session.file_texts)
    commands = [each._replace(file_texts=texts) for each in session.commands]
    if session.placed_by_hand:
        commands = [each._replace(placement=_by_hand(each.placement)) for each in commands]
    return ScriptReading(commands, session.findings, session.unread, texts)


def _by_hand(placement: Placement) -> Placement:
    """If a script starts some nodes over ssh, its own launcher is only one of several."""
    return placement if placement.spawner else placement.anywhere()


@functools.lru_cache(maxsize=1)  # a thousand scripts then share one environment
def _inherited(env: tuple[tuple[str, str], ...]) -> dict[str, Variable]:
    return {name: Variable(text, "x") for name, text in env if name not in _NOT_INHERITED}


def _shell(
    session: Session, env: Mapping[str, str], placement: Placement, tree: WorkdirGuess
) -> Shell:
    variables = _inherited(tuple(env.items())).copy()
    variables["IFS"] = Variable(" \t\n")
    variables["OPTIND"] = Variable("1")
    return Shell(session, State(variables, Files(tree.start, tree=tree)), placement)
