"""For programs that read a recipe only if it is their first or their only argument."""

from __future__ import annotations

from collections.abc import Sequence

from trainguard.api import Launch, Unknown, Word, error, has_hole
from trainguard_deepspeed.sections import DEEPSPEED_LAUNCHER
from trainguard_recipes.diagnostics import MISPLACED_ARGUMENT
from trainguard_recipes.readers.arguments import Arguments


def adds_local_rank(launch: Launch) -> bool:
    return DEEPSPEED_LAUNCHER in launch and launch[DEEPSPEED_LAUNCHER].adds_local_rank


def report_file_not_alone(
    arguments: Arguments, reader: str, path: Word, words: Sequence[Word], place: str = "only"
) -> None:
    """`place` says which argument the file must be: the "only" or the "first"."""
    launch, other = arguments.launch, next((word for word in words if word is not path), None)
    rule = f"{reader} reads {path.text} only if it is the {place} argument"
    if adds_local_rank(launch) or (other and other.text.startswith("--local")):
        message = f"{rule}, but {launch.launcher} puts --local_rank before it, so the job stops."
        fix = "Start it with torchrun"
        fix += ", or give deepspeed --no_local_rank." if adds_local_rank(launch) else "."
    else:
        message = f"{rule}, but the command also has {other and other.text}, so the job stops."
        fix = f"Move the other settings into {path.text}."
    if not (other and has_hole(other.text) and not adds_local_rank(launch)):
        launch.report(MISPLACED_ARGUMENT, error(message, fix, path.origin))
    arguments.give_up(Unknown(f"{path.text} is not the {place} argument"))
