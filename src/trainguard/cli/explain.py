"""`trainguard explain`."""

import argparse

from trainguard.engine.registry import load_registry
from trainguard.engine.rule_docs import page_of
from trainguard.model.files import InputError
from trainguard.util.suggest import did_you_mean


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", metavar="RULE", help="an id that `trainguard rules` lists")


def run(options: argparse.Namespace) -> int:
    rules = load_registry().rules
    name = options.rule.strip().lower().replace("_", "-")
    if name not in rules:
        raise InputError(f"no rule is named {options.rule!r}{did_you_mean(name, rules)}")
    print(f"{name}\n\n{page_of(rules[name])}\n\nTo silence it: # trainguard: ignore[{name}]")
    return 0
