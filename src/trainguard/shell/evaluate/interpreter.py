"""One shell process, as far as it can be known without running it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trainguard.model.command import Placement
from trainguard.model.holes import FIRST_HOST, described, has_hole
from trainguard.model.settings import Unknown
from trainguard.shell.evaluate import (
    arithmetic,
    conditions,
    control,
    expansion,
    simple_command,
    streams,
)
from trainguard.shell.evaluate.branches import Jump, Status, landing, negate
from trainguard.shell.evaluate.session import Session
from trainguard.shell.evaluate.state import State, Variable
from trainguard.shell.limits import MAX_CALL_DEPTH, LimitError
from trainguard.shell.syntax import nodes
from trainguard.shell.syntax.text import cut, join


class Shell:
    def __init__(self, session: Session, state: State, placement: Placement) -> None:
        self.session = session
        self.state = state
        self.placement = placement
        self.functions: dict[str, nodes.Node] = {}
        # `$0`, and the file that is being read.
        self.name = self.source = "bash"
        self.host = FIRST_HOST
        # Whether the user may pass more arguments than we were given.
        self.open_arguments = False
        self.shifted = 0
        # Whether the current command's words came from "$@".
        self.forwarding = False
        self.exports_all = False
        # Names that were exported before anything set them.
        self.exported_early: frozenset[str] = frozenset()
        # The number of the background job that this shell is part of, or 0.
        self.background = 0
        self.loops = 0
        # Where getopts is within a word such as `-abc`.
        self.option_offset = 1
        self.status: Status = True
        self.input = streams.Input(described("the standard input"))
        # What has been printed, if anything reads it.
        self.output: list[str] | None = None
        # What the running function's local variables hide.
        self.hidden: dict[str, Variable | None] | None = None
        self.jumped: list[tuple[Jump, State]] = []

    def run(self, node: nodes.Node) -> Status:
        self.session.budget.step()
        self.status = _RUNNERS[type(node)](self, node)
        return self.status

    def print(self, *texts: str) -> None:
        if self.output is not None:
            self.session.budget.spend(sum(map(len, texts)))
            self.output += texts

    @contextmanager
    def subshell(self) -> Iterator[Shell]:
        """A copy of this shell. Only the files that it writes, and its status, come back."""
        child = copy.copy(self)
        child.state, child.functions, child.jumped = self.state.copy(), self.functions.copy(), []
        child.hidden = None if self.hidden is None else {}
        with landing(child, "exit", "return", "break", "continue") as end:
            yield child
        self.status = end.status(child.status)
        files = child.state.files
        if files is not self.state.files:
            if child.state.elsewhere and not self.state.elsewhere:
                # The container's or the other host's own files are not seen from here.
                made = Unknown("an earlier command may make it")
                files = files._replace(doubt=self.state.files.doubt or made)
            self.state.files = files._replace(cwd=self.state.files.cwd)

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        calls = self.session.calls
        if len(calls) >= MAX_CALL_DEPTH:
            cause = f"{name} calls itself, and " if name in calls else ""
            raise LimitError(f"{cause}calls nest deeper than the limit of {MAX_CALL_DEPTH} levels")
        calls.append(name)
        try:
            yield
        finally:
            calls.pop()

    def passes_on(self, arguments: list[str]) -> bool:
        """Whether a call with these arguments would also get those that the user may add."""
        same = bool(arguments) and arguments == list(self.state.arguments)
        return self.open_arguments and (self.forwarding or same)

    def may_recurse_forever(self, name: str) -> bool:
        """Whether `name` calls itself again and again under conditions that are not known."""
        return self.session.uncertainty > 0 and self.session.calls.count(name) > 1

    def substitute(self, part: nodes.Substitution) -> str:
        origin = self.session.origin
        printed: list[str] = []
        with self.subshell() as child:
            child.output = printed
            child.run(part.body)
        self.session.origin = origin
        text = join(printed)
        if part.as_file:
            path = f"/dev/fd/{self.session.budget.steps}"
            streams.write_file(self, path, text)
            return path
        return cut(text, 0, len(text.rstrip("\n")))


def _block(shell: Shell, node: nodes.Block) -> Status:
    status: Status = True
    for each in node.body:
        status = shell.run(each)
    return status


def _subshell(shell: Shell, node: nodes.Subshell) -> Status:
    with shell.subshell() as child:
        child.background = child.background or node.background * (shell.session.budget.steps + 1)
        child.run(node.body)
    return node.background or shell.status


def _pipeline(shell: Shell, node: nodes.Pipeline) -> Status:
    if len(node.stages) == 1:
        shell.run(node.stages[0])
    else:
        piped = shell.input
        for stage in node.stages:
            printed = shell.output if stage is node.stages[-1] else []
            with shell.subshell() as child:
                child.input, child.output = piped, printed
                child.run(stage)
            if stage is not node.stages[-1]:
                piped = streams.Input(join(printed or []))
    return negate(shell.status) if node.negated else shell.status


def _arithmetic(shell: Shell, node: nodes.Arithmetic) -> Status:
    shell.session.origin = node.origin
    value = arithmetic.calculate(shell, expansion.string(shell, node.expression))
    return None if has_hole(value) else value != "0"


def _function(shell: Shell, node: nodes.Function) -> Status:
    shell.functions[node.name] = node.body
    return True


def _redirected(shell: Shell, node: nodes.Redirected) -> Status:
    with streams.redirected(shell, node.redirects):
        return shell.run(node.body)


_RUNNERS: dict[type, Callable[[Shell, Any], Status]] = {
    nodes.Simple: simple_command.run_simple,
    nodes.Block: _block,
    nodes.Subshell: _subshell,
    nodes.Pipeline: _pipeline,
    nodes.Chain: control.run_chain,
    nodes.If: control.run_if,
    nodes.While: control.run_while,
    nodes.For: control.run_for,
    nodes.Case: control.run_case,
    nodes.Test: conditions.double_brackets,
    nodes.Arithmetic: _arithmetic,
    nodes.Function: _function,
    nodes.Redirected: _redirected,
}
