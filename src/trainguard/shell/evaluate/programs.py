"""Records the programs that a script runs, and what each of them may change."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import TYPE_CHECKING

from trainguard.model.command import Command, Word
from trainguard.model.holes import HOLE, shown
from trainguard.model.settings import Unknown
from trainguard.shell import diagnostics
from trainguard.shell.evaluate import python_environment
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.session import place
from trainguard.shell.limits import MAX_COMMANDS, LimitError
from trainguard.shell.syntax import typos
from trainguard.shell.syntax.text import origin_of

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_PYTHON = re.compile(r"python[0-9.]*")
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", "hostfile", "hosts", ".txt")


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(word.rpartition("/")[2]))


def starts_job(shell: Shell, words: list[str]) -> bool:
    """Return whether a command seems to start training. The plugins decide that later."""
    if is_python(words[0]):
        return "-c" not in words[1:3] and "pip" not in words[1:3]
    return shell.session.launchers.is_launcher(words) or (
        words[0].endswith(".py") and "/" in words[0]
    )


def wrapped_launch(shell: Shell, words: list[str]) -> int | None:
    """Return the index at which a launch starts among the arguments of an unknown program."""
    from trainguard.shell.commands.scripts import is_script

    is_launcher = shell.session.launchers.is_launcher
    if is_launcher(words):
        return None
    first = 1
    if is_python(words[0]):
        # A submission tool takes the job's command after `--`.
        first = words.index("--") if "--" in words else len(words)
    # Behind an unknown word, plain Python counts as a launch too.
    unknown = bool(HOLE.fullmatch(words[0]))
    last = max((i for i, word in enumerate(words) if word.endswith(".py")), default=0)
    starts = (
        i
        for i in range(first, len(words) if unknown else last)
        if is_launcher(words[i : i + 6]) or (unknown and is_python(words[i]))
    )
    start = next(starts, None)
    return None if start and is_script(shell, words[0]) else start


def submitted(shell: Shell, words: list[str]) -> list[str]:
    """A submission tool rewrites the launcher's options, and hands the rest to another shell."""
    script = next(i for i, word in enumerate(words) if word.endswith(".py"))
    options = next((i for i in range(script) if words[i].startswith("--")), script)
    end = words.index("&&", script) if "&&" in words[script:] else len(words)
    rest = [
        shell.session.result("a value of the submitted job", word) if "$" in word else word
        for word in words[script:end]
    ]
    return [*words[:options], shell.session.result("the list of launcher options"), *rest]


def run_program(shell: Shell, words: list[str]) -> Status:
    from trainguard.shell.commands import host_commands, scripts

    if is_python(words[0]) and (printed := host_commands.python_output(shell, words)) is not None:
        shell.print(printed, "\n")
        return True
    if re.match(r"\S*(pip3?|python[0-9.]* -m pip) (-\S+ )*install ", " ".join(words[:6])):
        cause = "an environment that `pip install` changes"
        python_environment.select(shell, python_environment.unseen(shell, cause))
    if scripts.is_script(shell, words[0]):
        return scripts.bash(shell, ["bash", *words])
    if words[0].startswith("-"):
        return False
    _record(shell, words)
    if not shell.session.launchers.is_launcher(words):
        may_write(shell, words)
    return unknown_result(shell, words)


def _record(shell: Shell, words: list[str]) -> None:
    session, state = shell.session, shell.state
    if len(session.commands) >= MAX_COMMANDS:
        raise LimitError(f"the script runs more than the limit of {MAX_COMMANDS:,} commands")
    session.budget.spend(len(state.variables) + len(words))
    env = state.environment()
    if "CUDA_VISIBLE_DEVICES" in env and not env["CUDA_VISIBLE_DEVICES"].given:
        # The placement says as much, and nobody asked for these GPUs by number.
        del env.entries["CUDA_VISIBLE_DEVICES"]
    origins = (origin_of(word) for word in words)
    arguments = tuple(
        Word(str(word), origin if origin.file else session.origin)
        for word, origin in zip(words, origins, strict=True)
    )
    python = python_environment.of_command(shell, words[0])
    number = next(session.command_numbers)
    unset = frozenset(() if state.any_variable_may_be_set else session.absent_variables)
    session.budget.spend(len(unset))
    session.commands.append(
        Command(
            arguments,
            env,
            state.files,
            shell.placement,
            alongside=_alongside(shell, number),
            number=number,
            unset_variables=unset,
            python=python,
        )
    )
    if starts_job(shell, words):
        session.launches += 1
        for typo in typos.stray_arguments(words):
            session.report(typo.rule, typos.describe(typo))
        for finding in typos.lookalikes(words):
            session.report(diagnostics.LOOKALIKE_CHARACTER, finding)
        for finding in typos.unexported(state):
            session.report(diagnostics.VARIABLE_NOT_EXPORTED, finding)


def _alongside(shell: Shell, number: int) -> tuple[int, ...]:
    running, certain = shell.session.running, not shell.session.uncertainty
    others = tuple(each for job, each in running[-16:] if certain and job != shell.background)
    if not shell.background:
        running.clear()  # they may be over by the time that this one is
    elif certain and all(job != shell.background for job, _ in running[-1:]):
        running.append((shell.background, number))
    return others


def may_write(shell: Shell, words: list[str]) -> None:
    """A program may make any file, and may change the configs that it is told about."""
    shell.state.allow_unseen_files(f"{named(shell, words)} may make it")
    _mark_configs(shell, words)
    if is_python(words[0]) and (len(words) == 1 or words[1] in ("-", "-c")):
        code = " ".join(words[2:]) + shell.input.text
        _mark_configs(shell, [words[0], *re.split(r"""[\s'"]""", code)])


def named(shell: Shell, words: list[str]) -> str:
    return f"`{shown(words[0]).partition('=')[0][:60]}` at {place(shell.session.origin)}"


def _mark_configs(shell: Shell, words: list[str]) -> None:
    for flag, word in pairwise(words):
        name, _, path = word.rpartition("=")
        if (
            path.endswith(_CONFIG_SUFFIXES)
            and (name or flag) not in shell.session.launchers.config_flags
        ):
            shell.session.budget.spend(len(shell.state.files.written))
            shell.state.write(path, Unknown(f"{named(shell, words)} may change {path}"))


def utility(shell: Shell, words: list[str]) -> Status:
    """A well-known tool, which only prints unless it is told to edit a file in place."""
    if "-i" in words or (words[0] == "sort" and "-o" in words):
        _mark_configs(shell, words)
    return unknown_result(shell, words)


def unknown_result(shell: Shell, words: list[str]) -> Status:
    if shell.output is not None:
        label = shown(words[0]).partition("=")[0].rpartition("/")[2].lower()[:40]
        inputs = (*words, shell.input.text, shell.state.files.cwd, shell.session.origin)
        phrase = f"the path of {words[-1]}" if label == "which" else f"the output of {label}"
        result = shell.session.result(phrase, *inputs)
        if label == "which" and len(words) == 2:
            shell.session.program_paths[result] = words[1]
        shell.print(result, "\n")
    return None


def forget_placement(shell: Shell) -> None:
    shell.placement = shell.placement.anywhere()
