"""Reads a launch script, or one command line, into the commands that it would run."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from trainguard.engine.rule import Rule
from trainguard.model.command import UNKNOWN_GPU_COUNT, UNKNOWN_NODE_COUNT, Command, Placement
from trainguard.model.files import Document, Files, InputError
from trainguard.model.findings import Finding, error
from trainguard.model.holes import shown
from trainguard.model.settings import Origin, Setting, Unknown
from trainguard.model.workdir import WorkdirGuess
from trainguard.shell import diagnostics
from trainguard.shell.commands.handlers import HANDLERS
from trainguard.shell.commands.slurm import job
from trainguard.shell.commands.slurm.faults import check_unseen
from trainguard.shell.evaluate.branches import Jump
from trainguard.shell.evaluate.encoding import tidy
from trainguard.shell.evaluate.interpreter import Shell
from trainguard.shell.evaluate.session import Session, place
from trainguard.shell.evaluate.simple_command import execute
from trainguard.shell.evaluate.state import State, Variable
from trainguard.shell.limits import LimitError
from trainguard.shell.syntax.parser import parse
from trainguard.shell.syntax.text import from_document

# Bash sets these itself.
_NOT_INHERITED = frozenset({"PWD", "IFS", "HOSTNAME", "RANDOM", "OPTIND", "BASH_SOURCE"})


class Cluster(NamedTuple):
    """What the user says of the job. `nodes` overrides what the script asks Slurm for."""

    nodes: int | None = None
    gpus_per_node: int | None = None


class ScriptReading(NamedTuple):
    commands: list[Command]
    # Faults of the script itself.
    findings: dict[Rule, list[Finding]]
    # The parts of the script that could not be followed.
    unread: list[Unknown]
    # What the script read from other files.
    file_texts: tuple[str, ...] = ()


def read_script(
    document: Document, args: Sequence[str], env: Mapping[str, str], cluster: Cluster
) -> ScriptReading:
    """Raises InputError if the script is not valid shell or passes a limit."""

    def run(shell: Shell) -> None:
        session, batch = shell.session, job.is_batch_script(document)
        script = tidy(session, document, batch=batch)
        shell.name = shell.source = document.start.file or "bash"
        shell.state.arguments, shell.open_arguments = list(args), True
        check_unseen(session, script)
        if batch:
            job.start_job(shell, script)
        elif re.search(r"srun|\$\{?SLURM_(JOB_NUM_|N)NODES(?!:?-)", script.text):
            job.assume_job(shell)
        body, fault = parse(from_document(script), session.budget)
        shell.run(body)
        if fault and not session.launches:
            raise InputError(f"{place(fault.origin)}: not valid shell: {shown(str(fault))}")
        if fault:
            message = f"bash stops with a syntax error: {fault}"
            session.report(
                diagnostics.SHELL_SYNTAX, error(message, "Check it with bash -n.", fault.origin)
            )

    tree = WorkdirGuess.around(document.start.file or "", document.text)
    return _read(run, document.start, env, cluster, tree)


def read_command_line(
    words: Sequence[str], env: Mapping[str, str], cluster: Cluster
) -> ScriptReading:
    """`words` have been through the user's shell, so nothing in them is expanded."""

    def run(shell: Shell) -> None:
        execute(shell, ["env", *words])

    return _read(run, Origin(), env, cluster, WorkdirGuess(os.getcwd(), (), " ".join(words)))


def _read(
    run: Callable[[Shell], None],
    start: Origin,
    env: Mapping[str, str],
    cluster: Cluster,
    tree: WorkdirGuess,
) -> ScriptReading:
    def attempt(wary: bool) -> tuple[Session, bool]:
        session = Session(HANDLERS, wary)
        session.origin = start
        try:
            run(_shell(session, env, cluster, tree))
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

    session, failed = attempt(wary=False)
    if session.presumptions and (failed or not session.launches):
        # What the script lacks may be an argument, a variable or a file that the job will have.
        with suppress(InputError):
            second, _ = attempt(wary=True)
            session = second if second.launches > session.launches else session
    texts = tuple(session.file_texts)
    commands = [each._replace(file_texts=texts) for each in session.commands]
    if session.placed_by_hand:
        commands = [each._replace(placement=_by_hand(each.placement)) for each in commands]
    return ScriptReading(commands, session.findings, session.unread, texts)


def _by_hand(placement: Placement) -> Placement:
    """Where some nodes are started over ssh, the script's own launcher is one among them."""
    return placement if placement.spawner else placement.anywhere()


@functools.lru_cache(maxsize=1)  # a thousand scripts then share one environment
def _inherited(env: tuple[tuple[str, str], ...]) -> dict[str, Variable]:
    return {name: Variable(text, "x") for name, text in env if name not in _NOT_INHERITED}


def _shell(session: Session, env: Mapping[str, str], cluster: Cluster, tree: WorkdirGuess) -> Shell:
    variables = _inherited(tuple(env.items())).copy()
    variables["IFS"] = Variable(" \t\n")
    variables["OPTIND"] = Variable("1")
    nodes, gpus = cluster
    placement = Placement(
        allocated_nodes=Setting("--nodes", nodes) if nodes else UNKNOWN_NODE_COUNT,
        gpus_per_node=Setting("--gpus-per-node", gpus) if gpus else UNKNOWN_GPU_COUNT,
    )
    return Shell(session, State(variables, Files(tree.start, tree=tree)), placement)
