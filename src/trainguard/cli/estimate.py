"""`trainguard estimate`: picks what to estimate."""

from __future__ import annotations

import argparse
import importlib

from trainguard.model.files import InputError
from trainguard.util.suggest import did_you_mean
from trainguard.util.wording import either

_CHOICES = ("memory", "time", "all_reduce", "all_gather", "reduce_scatter", "alltoall")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", metavar="|".join(_CHOICES))
    rest = parser.add_argument("words", nargs=argparse.REMAINDER, metavar="OPTIONS")
    rest.required, rest.help = False, "as `trainguard estimate memory --help` lists them"


def run(options: argparse.Namespace) -> int:
    what = options.what.replace("-", "_")
    if what not in _CHOICES:
        hint = did_you_mean(what, _CHOICES)
        raise InputError(f"cannot estimate {options.what!r}, only {either(_CHOICES)}{hint}")
    # Only the chosen estimate is imported.
    name = what if what in ("memory", "time") else "collective"
    module = importlib.import_module(f"trainguard.cli.estimate_{name}")
    parser = argparse.ArgumentParser(f"trainguard estimate {what}", description=module.__doc__)
    module.configure(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")
    chosen = argparse.Namespace(what=what, trailing=options.trailing)
    return int(module.run(parser.parse_intermixed_args(options.words, chosen)))
