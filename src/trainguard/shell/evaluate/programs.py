"""Programs that the reader cannot see into: what they are given, and what they may change."""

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
_LAUNCHER = re.compile(
    r"(?:\S*/)?(?:(?:torchrun|deepspeed|accelerate launch|accelerate-launch)(?: |$)"
    r"|python[0-9.]* (?:-\w )*-m (?:torch\.distributed|accelerate\.commands|deepspeed))"
)
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", "hostfile", "hosts", ".txt")
_READING_FLAGS = ("--deepspeed", "--deepspeed_config", "--deepspeed-config", "--fsdp_config")


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(word.rpartition("/")[2]))


def _is_launcher(words: list[str]) -> bool:
    return bool(_LAUNCHER.match(" ".join(words[:6])))


def starts_job(words: list[str]) -> bool:
    """Whether a command looks as if it starts training. The plugins have the last word."""
    if is_python(words[0]):
        return "-c" not in words[1:3] and "pip" not in words[1:3]
    return _is_launcher(words) or (words[0].endswith(".py") and "/" in words[0])


def wrapped_launch(shell: Shell, words: list[str]) -> int | None:
    """Where a launch starts among the arguments of a program that we cannot read."""
    from trainguard.shell.commands.scripts import is_script

    first, starts = 1, _is_launcher
    if _is_launcher(words):
        return None
    if is_python(words[0]):
        # A submission tool takes the job's command after `--`.
        first = words.index("--") if "--" in words else len(words)
    elif HOLE.fullmatch(words[0]):
        starts = _is_interpreter
    last = max((i for i, word in enumerate(words) if word.endswith(".py")), default=0)
    last = len(words) if starts is _is_interpreter else last
    start = next((i for i in range(first, last) if starts(words[i : i + 6])), None)
    return None if start and is_script(shell, words[0]) else start


def submitted(shell: Shell, words: list[str]) -> list[str]:
    """A submission tool rewrites the launcher's options, and hands the rest to another shell."""
    script = next(i for i, word in enumerate(words) if word.endswith(".py"))
    options = next((i for i in range(script) if words[i].startswith("--")), script)
    end = words.index("&&", script) if "&&" in words[script:] else len(words)
    rest = [
        shell.session.result("job", word) if "$" in word else word for word in words[script:end]
    ]
    return [*words[:options], shell.session.result("launcher_options"), *rest]


def _is_interpreter(words: list[str]) -> bool:
    return _is_launcher(words) or is_python(words[0])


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
    if not _is_launcher(words):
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
    command = Command(arguments, env, state.files, shell.placement, python=python)
    session.commands.append(command._replace(alongside=_alongside(shell, command)))
    if starts_job(words):
        session.launches += 1
        for slip in typos.stray_arguments(words):
            session.report(slip.rule, typos.describe(slip))
        for finding in typos.lookalikes(words):
            session.report(diagnostics.LOOKALIKE_CHARACTER, finding)
        for finding in typos.unexported(state):
            session.report(diagnostics.VARIABLE_NOT_EXPORTED, finding)


def _alongside(shell: Shell, command: Command) -> tuple[tuple[Word, ...], ...]:
    running, certain = shell.session.running, not shell.session.uncertainty
    others = tuple(each.words for job, each in running[-16:] if certain and job != shell.background)
    if not shell.background:
        running.clear()  # they may be over by the time that this one is
    elif certain and all(job != shell.background for job, _ in running[-1:]):
        running.append((shell.background, command))
    return others


def may_write(shell: Shell, words: list[str]) -> None:
    """A program may make any file, and may change the configs that it is told about."""
    shell.state.suspect(f"{named(shell, words)} may make it")
    _mark_configs(shell, words)
    if is_python(words[0]) and (len(words) == 1 or words[1] in ("-", "-c")):
        code = " ".join(words[2:]) + shell.input.text
        _mark_configs(shell, [words[0], *re.split(r"""[\s'"]""", code)])


def named(shell: Shell, words: list[str]) -> str:
    return f"`{shown(words[0]).partition('=')[0][:60]}` at {place(shell.session.origin)}"


def _mark_configs(shell: Shell, words: list[str]) -> None:
    for flag, word in pairwise(words):
        name, _, path = word.rpartition("=")
        if path.endswith(_CONFIG_SUFFIXES) and (name or flag) not in _READING_FLAGS:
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
        shell.print(shell.session.result(f"output_of_{label}", *inputs), "\n")
    return None


def forget_placement(shell: Shell) -> None:
    shell.placement = shell.placement.anywhere()
