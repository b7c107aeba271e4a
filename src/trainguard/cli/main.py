"""Picks the command. Each is a module with `configure(parser)` and `run(options) -> int`."""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from trainguard import __version__
from trainguard.model.files import InputError
from trainguard.util.suggest import did_you_mean

COMMANDS = {
    "check": "judge a launch script or config before it is submitted",
    "rehearse": "run the training program without a GPU, before the job is queued",
    "estimate": "estimate GPU memory, or the time of a collective",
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
    parser = argparse.ArgumentParser(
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
    parse = command.parse_intermixed_args if name == "check" else command.parse_args
    options = parse(words[1:cut])
    options.trailing = words[cut + 1 :]
    try:
        return int(module.run(options))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except InputError as error:
        print(f"trainguard: {error}", file=sys.stderr)
        return 2
