"""Chooses the command. Each one is a module with `configure(parser)` and `run(options) -> int`."""

import argparse
import contextlib
import errno
import gc
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from trainguard import __version__
from trainguard.model.files import InputError
from trainguard.util.suggest import did_you_mean

COMMANDS = {
    "check": "judge a launch script, job spec or recipe before it is submitted",
    "rehearse": "run the training program without a GPU, before the job is queued",
    "estimate": "estimate GPU memory, step time, or the time of a collective",
    "plan": "find the fastest layout that fits, and print the edit for it",
    "doctor": "test the nodes of a job, in place of its training script",
    "status": "show the mode, the plugins and the guards that attach",
    "rules": "list the rules",
    "explain": "explain one rule",
    "gpu": "show a GPU of the catalogue",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # `deepspeed --module` and torch.distributed.launch put this before the program's own words.
    if words and words[0].startswith(("--local_rank=", "--local-rank=")):
        del words[0]
    parser = _Parser(
        prog="trainguard", description="Checks and repairs distributed training launches."
    )
    parser.add_argument("--version", action="version", version=f"trainguard {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    name = words[0] if words else "-"
    if name not in COMMANDS:
        if not name.startswith("-"):
            parser.error(f"no command {name!r}{did_you_mean(name, COMMANDS)}")
        for each, summary in COMMANDS.items():
            commands.add_parser(each, help=summary)
        if words:
            parser.parse_args(words)
        parser.print_help(sys.stderr)
        return 2

    # A command makes many objects and little garbage, so frequent collections only cost time.
    gc.set_threshold(100_000)
    # Only the chosen command is imported.
    module = importlib.import_module(f"trainguard.cli.{name}")
    command = commands.add_parser(name, description=COMMANDS[name])
    module.configure(command)
    cut = words.index("--") if "--" in words else len(words)
    # Files may stand on both sides of an option.
    parse = command.parse_intermixed_args if name in ("check", "plan") else command.parse_args
    options = parse(words[1:cut])
    options.trailing = words[cut + 1 :]
    return _run(module.run, options, words)


def _formatter(prog: str) -> argparse.HelpFormatter:
    # argparse would import shutil for the terminal's width, which adds 2% to a cold `check`.
    return argparse.HelpFormatter(prog, width=80)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**{"formatter_class": _formatter, **options})

    def error(self, message: str) -> NoReturn:
        # These may be a whole launch command, with its tokens, if the user forgot the `--`.
        if message.startswith("unrecognized arguments:"):
            flags = [word.partition("=")[0] for word in message.split() if word.startswith("-")]
            message = f"unrecognized arguments: {' '.join(flags) or 'too many words'}"
            message += " (a launch command, or a script's arguments, go after --)"
        super().error(_safe_to_print(message, sys.argv))


def _run(
    run: Callable[[argparse.Namespace], int], options: argparse.Namespace, words: list[str]
) -> int:
    if sys.stdout is None:  # it was closed, so only the exit status is wanted
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    try:
        status = int(run(options))
        sys.stdout.flush()
        return status
    except InputError as error:
        complain(_safe_to_print(str(error), words))
        return 2
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF):
            raise
        # Python would otherwise try the same write again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:  # as under `| head`
            return 1
        complain(f"cannot write the output: {error.strerror}")
        return 2


def complain(text: str) -> None:
    """Print a line on standard error, which may be closed or full."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(f"trainguard: {text}", file=sys.stderr)


def _safe_to_print(text: str, words: Sequence[str]) -> str:
    from trainguard.util.redaction import Secrets

    return Secrets([" ".join(words)], os.environ).hide(text)
