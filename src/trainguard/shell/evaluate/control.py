"""`if`, `case`, loops, and chains of `&&` and `||`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from trainguard.shell.evaluate import expansion, variables
from trainguard.shell.evaluate.branches import Jump, Path, Status, choose, fork, landing
from trainguard.shell.evaluate.patterns import matches
from trainguard.shell.limits import MAX_ITERATIONS, LimitError
from trainguard.shell.syntax.nodes import Case, Chain, For, If, Node, While

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell


# How long a loop is followed once an unknown condition may have ended it.
_UNCERTAIN_ROUNDS = 32


def _decide(shell: Shell, condition: Node) -> tuple[Status, bool]:
    """Return a condition's status, and whether it assumes that something is absent."""
    before = shell.session.presumptions
    return shell.run(condition), shell.session.presumptions > before


def run_if(shell: Shell, node: If, start: int = 0) -> Status:
    for position in range(start, len(node.branches)):
        condition, body = node.branches[position]
        status, presumed = _decide(shell, condition)
        if status is not False or presumed:
            rest = partial(run_if, shell, node, position + 1)
            return choose(shell, status, presumed, partial(shell.run, body), rest)
    return shell.run(node.otherwise)


def run_chain(shell: Shell, node: Chain) -> Status:
    status, presumed = _decide(shell, node.first)
    position = 0
    while position < len(node.links):
        # `b && c` after an unknown `a` is one path, so that c sees what b has set.
        wanted, first = node.links[position]
        end = position + 1
        while end < len(node.links) and node.links[end][0] == wanted:
            end += 1
        taken = partial(shell.run, Chain(first, node.links[position + 1 : end]))
        skipped = partial(bool, not wanted)
        if status is None or presumed:
            status = choose(
                shell, status, presumed, *((taken, skipped) if wanted else (skipped, taken))
            )
            position = end
            continue
        if status == wanted:
            status, presumed = _decide(shell, first)
        position += 1
    return status


def run_case(shell: Shell, node: Case) -> Status:
    shell.session.origin = node.origin
    return _case_from(shell, node, expansion.string(shell, node.subject), 0)


def _case_from(shell: Shell, node: Case, subject: str, start: int) -> Status:
    paths: list[Path] = []
    for position in range(start, len(node.arms)):
        shell.session.budget.step()
        found = [matches(subject, expansion.pattern(shell, w)) for w in node.arms[position][0]]
        if True in found or None in found:
            paths.append(partial(_run_arm, shell, node, subject, position))
        if True in found:
            break
    else:
        paths.append(lambda: True)
    return paths[0]() if len(paths) == 1 else fork(shell, paths)


def _run_arm(shell: Shell, node: Case, subject: str, position: int) -> Status:
    status: Status = True
    for at, (_, body, terminator) in enumerate(node.arms[position:], position):
        status = shell.run(body)
        if terminator == ";;&":
            return _case_from(shell, node, subject, at + 1)
        if terminator != ";&":
            break
    return status


def _iterate(shell: Shell, body: Node) -> Status:
    shell.loops += 1
    try:
        with landing(shell, "continue") as end:
            shell.run(body)
    finally:
        shell.loops -= 1
    if end.jump and end.jump.levels > 1:
        raise Jump("break", levels=1 - end.jump.levels)
    return shell.status


def _leave(jump: Jump | None) -> None:
    """Pass `break 2` on to the enclosing loop, and `continue 2`, whose levels are negative."""
    if jump and jump.levels > 1:
        raise Jump("break", levels=jump.levels - 1)
    if jump and jump.levels < 0:
        raise Jump("continue", levels=-jump.levels)


def run_for(shell: Shell, node: For) -> Status:
    shell.session.origin = node.origin
    with landing(shell, "break") as end:
        for item in expansion.fields(shell, node.words):
            variables.assign(shell, node.name, item)
            if variables.is_open(shell, item):
                # It may be any number of words, so what the body counts or collects is unknown.
                fork(shell, [partial(_iterate, shell, node.body), lambda: True])
            else:
                _iterate(shell, node.body)
    _leave(end.jump)
    return end.status(shell.status)


def run_while(shell: Shell, node: While) -> Status:
    def once() -> Status:
        status = _iterate(shell, node.body)
        if node.step:
            shell.run(node.step)
        return status

    session = shell.session
    status: Status = True
    with landing(shell, "break") as end:
        for rounds in range(MAX_ITERATIONS):
            before = shell.state.copy() if node.endless or shell.jumped else shell.state
            going, commands = shell.run(node.condition), len(session.commands)
            if going is None:
                status = fork(shell, [once, lambda: True])
            if not going:
                break
            status = once()
            if shell.jumped and (node.endless or rounds >= _UNCERTAIN_ROUNDS):
                # It ends when something unknown happens, after any number of rounds.
                shell.state.merge(before, session.one_of)
                break
            if len(session.commands) > commands and node.endless:
                session.origin = node.origin
                session.skip("this loop never ends, so it was read once")
                break
        else:
            session.origin = node.origin
            raise LimitError(f"this loop goes on past the limit of {MAX_ITERATIONS:,} rounds")
    _leave(end.jump)
    return end.status(status)
