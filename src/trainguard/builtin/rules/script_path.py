"""Whether the training script exists."""

from __future__ import annotations

import os
from collections.abc import Iterator

from trainguard.engine.rule import rule
from trainguard.model.files import Files, short_path
from trainguard.model.findings import Finding, error
from trainguard.model.holes import has_hole
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown


@rule("script-not-found", "error")
def script_not_found(launch: Launch) -> Iterator[Finding]:
    """The training script does not exist, but a file with nearly the same name does.

    A missing script alone is not reported, because the job may run in another directory or on
    another machine. Nor is a script in a container, or one that an earlier command may create.
    """
    program = launch.program
    if launch.live or launch.tool or not program or not program.words:
        return
    script, files = program.words[0], program.files
    if not script.text.endswith(".py") or has_hole(files.resolve(script.text)) or files.doubt:
        return
    try:
        if files.read_default(files.locate(script.text)) is not None:
            return
    except NotKnown:
        return
    if meant := _near_name(files, script.text):
        yield error(
            f"The training script {script.text} does not exist, so every rank fails at once.",
            f"Did you mean {meant}?",
            script.origin,
        )


def _near_name(files: Files, path: str) -> str | None:
    folder, name = os.path.split(files.resolve(path))
    found = files.lookalike(path)
    # The same name in another folder may only mean that the job starts there.
    if found and os.path.basename(found) != name:
        return found
    # In a short name, one changed letter makes another name, as in dpo.py and ppo.py. A letter that
    # is swapped or doubled is still a typo.
    stem = name.removesuffix(".py")
    swapped = [stem[:i] + stem[i + 1] + stem[i] + stem[i + 2 :] for i in range(len(stem) - 1)]
    undoubled = [stem[:i] + stem[i + 1 :] for i in range(1, len(stem)) if stem[i] == stem[i - 1]]
    for each in (*swapped, *undoubled) if stem.isalpha() and len(stem) < 8 else ():
        if os.path.isfile(candidate := os.path.join(folder, f"{each}.py")):
            return short_path(candidate)
    return None
