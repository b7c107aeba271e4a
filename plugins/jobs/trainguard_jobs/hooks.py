"""What this plugin registers."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainguard.hookspecs import hookimpl

if TYPE_CHECKING:
    from trainguard.api import Document, InputContext, Launch, Rule


@hookimpl
def trainguard_rules(launch: Launch | None) -> list[Rule]:
    if launch is not None and "jobs.job" not in launch.sections:
        return []
    from trainguard.api import rules_in
    from trainguard_jobs import diagnostics, rules

    return rules_in(rules, diagnostics)


@hookimpl
def trainguard_read_input(document: Document, context: InputContext) -> bool | None:
    # The tests for a substring come first, so that other inputs pay for no import or pattern.
    text = document.text.removeprefix("\ufeff").replace("\r", "\n")
    if "#PBS" in text and "#SBATCH" not in text:
        from trainguard_jobs.readers import pbs

        if pbs.read(document, context):
            return True
    if text.startswith("#!"):
        return None
    if "apiVersion" in text and "kind" in text and _starts_as_yaml(text):
        from trainguard_jobs.readers import manifest

        return manifest.read(document, context) or None
    if "run" in text and re.search(r"(?m)^[\"']?run[\"']? *:", text) and _starts_as_yaml(text):
        from trainguard_jobs.readers import skypilot

        return skypilot.read(document, context) or None
    return None


def _starts_as_yaml(text: str) -> bool:
    """A script may hold a manifest in a here-document, but it does not start like one."""
    first = re.search(r"(?m)^[ \t]*([^#\s].*)", text)
    return bool(first and re.match(r"---|%YAML|\{|[\"']?[\w.-]+[\"']? *:(\s|$)", first[1]))
