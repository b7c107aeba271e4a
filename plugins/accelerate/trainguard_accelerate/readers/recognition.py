"""Recognises this plugin's commands and files, before any reader is imported."""

from __future__ import annotations

import re

from trainguard.api import Command, Word
from trainguard.launchers import launcher_arguments
from trainguard_accelerate.releases import RELEASES


def launch_arguments(command: Command) -> tuple[Word, ...] | None:
    """Return the words after `accelerate launch`, in any of its spellings."""
    words = launcher_arguments(command, "accelerate", "accelerate.commands.accelerate_cli")
    if words is not None:
        return words[1:] if words and words[0].text == "launch" else None
    return launcher_arguments(command, "accelerate-launch", "accelerate.commands.launch")


def is_accelerate_config(text: str) -> bool:
    """Return whether the text is a mapping whose keys are mostly Accelerate's."""
    if "distributed_type" not in text and "compute_environment" not in text:
        return False
    lines = (line.strip() for line in text.lstrip("\ufeff").splitlines())
    first = next((line for line in lines if line and not line.startswith(("#", "---"))), "")
    if first.startswith("{"):
        return bool(re.search(r'"(distributed_type|compute_environment)"\s*:', text))
    if not re.match(r"""["']?[\w-]+["']?[ \t]*:(\s|$)""", first):
        return False
    keys = re.findall(r"""^\ufeff?["']?(\w+)["']?[ \t]*:""", text, re.MULTILINE)
    ours = sum(f"key:{key}" in RELEASES.table for key in keys)
    named = {"distributed_type", "compute_environment"} & set(keys)
    return "compute_environment" in named or (bool(named) and 2 * ours >= len(keys))
