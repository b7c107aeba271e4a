"""Runs a simple command: finds the function, emulation or program that its first word names."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING

from trainguard.model.holes import has_hole, shown
from trainguard.model.settings import Unknown
from trainguard.shell import diagnostics
from trainguard.shell.commands import declarations
from trainguard.shell.evaluate import expansion, programs, python_environment, streams, variables
from trainguard.shell.evaluate.branches import Status, fork, landing
from trainguard.shell.evaluate.state import Variable
from trainguard.shell.syntax import typos
from trainguard.shell.syntax.nodes import Simple, Substitution
from trainguard.shell.syntax.text import Unsupported, cut, origin_of, placed

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell


def run_simple(shell: Shell, node: Simple) -> Status:
    session = shell.session
    session.origin, launches = node.origin, session.launches
    shell.forwarding = False
    words = expansion.fields(shell, node.words)
    if node.redirects:
        with streams.redirected(shell, node.redirects):
            status = _run(shell, node, words)
            session.origin = node.origin
            if not node.words and not node.assignments and node.redirects[0].operator == "<":
                # `$(<file)`
                shell.print(shell.input.rest())
    else:
        status = _run(shell, node, words)
    if node.typo and session.launches > launches:
        session.report(node.typo.rule, typos.describe(node.typo))
    return status


def _run(shell: Shell, node: Simple, words: list[str]) -> Status:
    if name := typos.spaced_name(node, words):
        tree, unset = shell.state.files.tree, shell.state.scalar(name) is None
        needed = unset and tree and re.search(rf"\$\{{?{name}\b(?!:?[-=])", tree.text)
        finding = typos.spaced_assignment(name, bool(needed), node.origin)
        shell.session.report(diagnostics.SPACED_ASSIGNMENT, finding)
    if node.declared:
        bindings = [expansion.binding(shell, each) for each in node.declared]
        return declarations.declare(shell, words, bindings)
    if not words:
        for each in node.assignments:
            variables.bind(shell, expansion.binding(shell, each))
        parts = (part for each in node.assignments for part in each.value)
        return shell.status if any(isinstance(part, Substitution) for part in parts) else True
    hidden = {each.name: shell.state.variables.get(each.name) for each in node.assignments}
    for each in node.assignments:
        variables.bind(shell, expansion.binding(shell, each))
        declarations.set_flags(shell, each.name, "x")
    commands, first = shell.session.commands, len(shell.session.commands)
    try:
        if words[0] in shell.functions:
            return _call(shell, words)
        return execute(shell, words)
    finally:
        _restore(shell, hidden)
        commands[first:] = [c._replace(callers=(*c.callers, node.origin)) for c in commands[first:]]


def _restore(shell: Shell, hidden: dict[str, Variable | None]) -> None:
    for name, variable in hidden.items():
        if variable is None:
            shell.state.variables.pop(name, None)
        else:
            shell.state.variables[name] = variable


def _call(shell: Shell, words: list[str]) -> Status:
    if shell.may_recurse_forever(words[0]):
        return None
    outer = shell.state.arguments, shell.open_arguments, shell.shifted, shell.hidden
    hidden: dict[str, Variable | None] = {}
    shell.open_arguments = shell.passes_on(words[1:])
    shell.state.arguments, shell.hidden = words[1:], hidden
    try:
        with shell.calling(words[0]), landing(shell, "return") as end:
            shell.run(shell.functions[words[0]])
    finally:
        shell.state.arguments, shell.open_arguments, shell.shifted, shell.hidden = outer
        _restore(shell, hidden)
    return end.status(shell.status)


@cache
def _handler(reference: str) -> Callable[[Shell, list[str]], Status]:
    module, _, name = reference.partition(":")
    handler: Callable[[Shell, list[str]], Status] = getattr(
        import_module(f"trainguard.shell.{module}"), name
    )
    return handler


def execute(shell: Shell, words: list[str]) -> Status:
    """Run `words` as a command. Like a wrapper, this ignores the shell's functions."""
    if not words:
        return True
    shell.session.budget.step()
    if re.match(r"[A-Za-z_][A-Za-z0-9_]*=", words[0]):
        return _execute_assignment(shell, words)
    if has_hole(words[0]) and words[0] in shell.session.program_paths:
        words = [placed(shell.session.program_paths[words[0]], origin_of(words[0])), *words[1:]]
    name = words[0].rpartition("/")[2]
    if has_hole(name):
        return _execute_unknown(shell, words)
    reference = shell.session.handlers.get(name)
    if reference:
        try:
            return _handler(reference)(shell, words)
        except Unsupported:
            return programs.utility(shell, words)
    return _execute_program(shell, words)


def _execute_assignment(shell: Shell, words: list[str]) -> Status:
    """Report an assignment that bash runs as a command, and continue as if it had worked."""
    session, origin, launches = shell.session, shell.session.origin, shell.session.launches
    execute(shell, ["env", *words])
    if session.launches > launches:
        finding = typos.misplaced_assignment(words[0].partition("=")[0], origin)
        session.report(diagnostics.ASSIGNMENT_AS_COMMAND, finding)
    return None


def _execute_unknown(shell: Shell, words: list[str]) -> Status:
    """Run a command whose name is unknown. If a branch set it, try each possible name."""
    choices: Sequence[str] = shell.session.choices.get(words[0], ())
    if not choices:
        return _execute_program(shell, words)
    lines = [[cut(each, *m.span()) for m in re.finditer(r"\S+", each)] for each in choices]
    with shell.calling("a command in a variable"):
        # Under eval, a choice may start with assignments, which env takes too.
        return fork(shell, [partial(execute, shell, ["env", *each, *words[1:]]) for each in lines])


def _execute_program(shell: Shell, words: list[str]) -> Status:
    start = programs.wrapped_launch(shell, words)
    if start is None:
        return programs.run_program(shell, words)
    # The wrapper may be a profiler or the site's own srun, so the launch may run anywhere.
    with shell.subshell() as child:
        reason = f"{programs.named(shell, words)} starts the launch, and cannot be read"
        child.state.gap, child.state.never_preset = child.state.gap or Unknown(reason), frozenset()
        child.state.allow_unseen_files(reason)
        programs.forget_placement(child)
        wrapper = f"whichever environment `{shown(words[0])[:60]}` provides"
        python_environment.select(child, python_environment.unseen(shell, wrapper))
        launch = words[start:]
        child.status = execute(
            child, programs.submitted(shell, launch) if programs.is_python(words[0]) else launch
        )
    return None
