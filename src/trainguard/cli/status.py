"""`trainguard status` shows what would guard a job that starts here."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from trainguard import __version__, _boot
from trainguard.engine.registry import installed_plugins
from trainguard.model.settings import NotKnown
from trainguard.model.versions import Versions
from trainguard.runtime import reporter, session
from trainguard.runtime.guard_status import attached_guards


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=["text", "json"], default="text")


def run(options: argparse.Namespace) -> int:
    status = _gather()
    print(json.dumps(status, indent=2) if options.format == "json" else "\n".join(_lines(status)))
    return 0


def _gather() -> dict[str, Any]:
    config, registry = session.current().config, session.current().registry
    hooked = any(isinstance(finder, _boot.Finder) for finder in sys.meta_path)
    problems = [*config.problems, *config.misspelt_names()]
    for problem in problems:
        reporter.mark_text_printed(f"trainguard: {problem}")
    if not hooked and config.mode != "off":
        problems.append("trainguard.pth did not run, so a job must call trainguard.activate()")
    versions = Versions(registry.frameworks)
    packages = ["torch", *(each.package for each in registry.frameworks)]
    return {
        "version": __version__,
        "mode": config.mode,
        "mode_source": config.mode_source,
        "config_file": config.file,
        "disabled": sorted(config.disabled),
        "rule_modes": config.rule_modes,
        "import_hook": hooked,
        "plugins": {name: _plugin_state(name) for name in installed_plugins()},
        "frameworks": {package: _version_state(versions, package) for package in packages},
        "guards": attached_guards(),
        "problems": problems,
    }


def _plugin_state(name: str) -> str:
    if name in session.current().config.disabled:
        return "disabled"
    if other := session.current().registry.disabled_with.get(name):
        return f"disabled, because it builds on {other}"
    return "loaded" if name in session.current().registry.plugins else "failed to load"


def _version_state(versions: Versions, package: str) -> str:
    text = versions.text(package)
    if text is None:
        return "not installed"
    try:
        versions.of(package)
    except NotKnown:
        return f"{text} (untested: rules that depend on the version are not checked)"
    return text


def _lines(status: dict[str, Any]) -> Iterator[str]:
    yield f"trainguard {status['version']}"
    yield f"mode: {status['mode']} (from {status['mode_source']})"
    if status["config_file"]:
        yield f"config file: {status['config_file']}"
    if status["disabled"]:
        yield f"disabled: {', '.join(status['disabled'])}"
    for title in ("rule_modes", "plugins", "frameworks", "guards"):
        if rows := status[title]:
            yield f"\n{title.replace('_', ' ')}:"
            width = max(map(len, rows))
            yield from (f"  {name:{width}}  {state}" for name, state in rows.items())
    for problem in status["problems"]:
        yield f"\nwarning: {problem}"
