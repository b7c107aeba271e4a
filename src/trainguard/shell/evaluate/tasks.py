"""Reads a command that runs as many tasks, by comparing the first task with the last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from trainguard.launchers.addresses import is_own_host
from trainguard.model.command import Command, Placement, Word
from trainguard.model.holes import described, has_hole
from trainguard.model.settings import Setting, Settings
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.simple_command import execute

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_LAST_HOST = described("the name of the last node")


def run_tasks(
    shell: Shell, words: list[str], placement: Placement, prepare: Callable[[Shell, bool], None]
) -> Status:
    """`prepare` gives a shell the variables of the first task, or with True, of the last."""
    shell.session.launches += not words or not words[0].strip()

    def run(task: Shell, last: bool) -> Status:
        prepare(task, last)
        return execute(task, words)

    several = placement.nodes.raw != 1 or placement.tasks_per_node.raw != 1
    return run_first_and_last(shell, placement, run, several)


def run_first_and_last(
    shell: Shell, placement: Placement, run: Callable[[Shell, bool], Status], several: bool
) -> Status:
    """Run the first task and, if there are `several`, mark what the last one does differently."""
    session, before = shell.session, shell.state.copy()
    start, steps, origin = len(session.commands), session.budget.steps, session.origin
    with shell.subshell() as first:
        first.placement = placement
        first.status = run(first, False)
    status, after, output = shell.status, shell.state, shell.output
    middle = len(session.commands)
    if several:
        shell.state, session.origin = before, origin
        with shell.subshell() as last:
            last.placement, last.output = placement, None
            if placement.nodes.raw != 1:
                last.host = _LAST_HOST
            run(last, True)
        shell.state = after
        session.commands[start:] = _compare(
            session.commands[start:middle], session.commands[middle:]
        )
        if output is not None:
            # Every task prints, and we have followed only one of them.
            shell.print(session.result("the output of the other tasks", steps), "\n")
    return status


def _compare(firsts: list[Command], lasts: list[Command]) -> list[Command]:
    waiting: dict[str, list[Command]] = {}
    for command in reversed(lasts):
        waiting.setdefault(command.words[0].text, []).append(command)
    commands = []
    for first in firsts:
        if others := waiting.get(first.words[0].text):
            last = others.pop()
            words = _mark_words(first.words, last.words)
            commands.append(first._replace(words=words, env=_mark_env(first.env, last.env)))
        else:
            commands.append(first._replace(placement=first.placement.anywhere()))
    only_last = (each for others in waiting.values() for each in others)
    return commands + [each._replace(placement=each.placement.anywhere()) for each in only_last]


def _mark_words(words: tuple[Word, ...], others: Sequence[Word]) -> tuple[Word, ...]:
    texts = [each.text for each in others]
    if texts == [each.text for each in words]:
        return words
    if len(words) == len(others):
        differs = [_differ(word.text, text) for word, text in zip(words, texts, strict=True)]
    else:
        # A word is the same if it follows the same word.
        pairs = set(zip(["", *texts], texts, strict=False))
        mine = [each.text for each in words]
        differs = [pair not in pairs for pair in zip(["", *mine], mine, strict=False)]
    marked = zip(words, differs, strict=True)
    return tuple(word._replace(varies=True) if varies else word for word, varies in marked)


def _differ(first: str, last: str) -> bool:
    """The first node may use its own name where the others use an unknown name for it."""
    if is_own_host(first) and has_hole(last) and not is_own_host(last) and _LAST_HOST not in last:
        return False
    return first != last


def _mark_env(env: Settings, other: Settings) -> Settings:
    for name, each in env.entries.items():
        last = other.entries.get(name)
        if last is not each and (
            last is None or _differ(str(each.raw), str(last.raw)) or last.varies
        ):
            env[name] = Setting(each.name, each.raw, each.origin, given=each.given, varies=True)
    return env
