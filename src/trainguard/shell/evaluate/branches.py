"""Follows both sides of a condition that cannot be decided."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from trainguard.shell.evaluate.state import State, merge_texts
from trainguard.shell.syntax.text import join

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

# Whether a command succeeded, or None if that is not known.
Status: TypeAlias = "bool | None"
Path: TypeAlias = Callable[[], Status]


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`, which leaves `levels` loops."""

    def __init__(self, kind: str, status: Status = True, levels: int = 1) -> None:
        self.kind = kind
        self.status = status
        self.levels = levels


def negate(status: Status) -> Status:
    return None if status is None else not status


def choose(shell: Shell, status: Status, presumed: bool, yes: Path, no: Path) -> Status:
    """Take the path that `status` selects.

    The choice may depend on a variable or file that is `presumed` absent. If the script then exits,
    the real job must have that variable or file, so the other path is taken.
    """
    if status is None:
        return fork(shell, [yes, no])
    chosen, other = (yes, no) if status else (no, yes)
    if not presumed:
        return chosen()
    before, launches = shell.state.copy(), shell.session.launches
    try:
        return chosen()
    except Jump as jump:
        if jump.kind != "exit" or shell.session.launches > launches:
            raise
    shell.state = before
    return other()


def fork(shell: Shell, paths: Sequence[Path]) -> Status:
    """Follow every path from the same state, and keep what they agree on.

    A path that jumps away is set aside in `shell.jumped`, to rejoin where it lands.
    """
    session, before, output, origin = shell.session, shell.state, shell.output, shell.session.origin
    ends: list[tuple[State, Status]] = []
    jumps: list[tuple[Jump, State]] = []
    printed: list[str] = []
    session.uncertainty += 1
    try:
        for path in paths:
            session.budget.step()
            shell.state, shell.output = before.copy(), None if output is None else []
            try:
                status = path()
                ends.append((shell.state, status))
            except Jump as jump:
                jumps.append((jump, shell.state))
                if jump.kind == "exit" and jump.status is False:
                    continue
            printed.append(join(shell.output or []))
    finally:
        session.uncertainty -= 1
        shell.output = output
    last_origin, session.origin = session.origin, origin
    if output is not None and printed:
        for other in printed[1:]:
            printed[0] = merge_texts("output", printed[0], other, session.one_of)
        output.append(printed[0])
    if not ends:
        # An exit is taken last, since the script goes on if any other path does.
        jumps.sort(key=lambda each: each[0].kind != "exit")
        taken, shell.state = jumps.pop()
        shell.jumped += jumps
        session.origin = last_origin
        raise taken
    shell.jumped += jumps
    shell.state, status = ends[0]
    for state, other_status in ends[1:]:
        shell.state.merge(state, session.one_of)
        status = status if status == other_status else None
    return status


class Landing:
    """How a block ended: certainly by `jump`, or perhaps by one of the jumps in `possible`."""

    __slots__ = ("jump", "possible")

    def __init__(self) -> None:
        self.jump: Jump | None = None
        self.possible: list[Jump] = []

    def status(self, otherwise: Status) -> Status:
        status = self.jump.status if self.jump else otherwise
        return status if all(each.status == status for each in self.possible) else None


@contextmanager
def landing(shell: Shell, *kinds: str) -> Iterator[Landing]:
    """Catch the jumps of these kinds, and rejoin the paths that took them."""
    result, outer = Landing(), shell.jumped
    shell.jumped = []
    try:
        yield result
    except Jump as jump:
        # A path that returned earlier is still alive when a later one exits.
        alive = next((each for each in shell.jumped if each[0].kind in kinds), None)
        if jump.kind in kinds:
            result.jump = jump
        elif alive and jump.kind == "exit":
            result.jump, shell.state = alive[0], alive[1].copy()
        else:
            raise
    finally:
        for each, state in shell.jumped:
            if each.kind not in kinds:
                outer.append((each, state))
            elif each.kind != "exit" or each.status is not False:
                shell.state.merge(state, shell.session.one_of)
                result.possible.append(each)
        shell.jumped = outer
