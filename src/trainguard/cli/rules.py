"""`trainguard rules`."""

import argparse
import json

from trainguard.engine.registry import load_registry
from trainguard.engine.rule_docs import facts_of, summary_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(options: argparse.Namespace) -> int:
    registry = load_registry()
    rules = [(registry.plugin_of(rule), rule) for _, rule in sorted(registry.rules.items())]
    if options.format == "json":
        print(json.dumps([facts_of(plugin, rule) for plugin, rule in rules], indent=2))
        return 0
    width = max(len(rule.id) for _, rule in rules)
    for _, rule in rules:
        print(f"{rule.id:{width}}  {rule.severity:7}  {summary_of(rule)}")
    return 0
