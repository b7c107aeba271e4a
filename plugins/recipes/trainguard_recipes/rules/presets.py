"""A preset of one tool, used with another."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trainguard.api import Finding, Launch, error, rule, source_of
from trainguard_recipes.sections import LLAMAFACTORY, SWIFT
from trainguard_transformers.sections import RECIPE


@rule("recipe-deepspeed-not-a-file", "error", needs=RECIPE, when=lambda launch: SWIFT not in launch)
def deepspeed_not_a_file(launch: Launch) -> Iterable[Finding]:
    """`deepspeed` holds a name such as `zero2`, but the tool takes only the path of a config.

    Only ms-swift has DeepSpeed presets. In TRL, those names belong to `accelerate_config`.
    """
    recipe, program = launch[RECIPE], launch.program
    deepspeed = recipe.trainer.setting("deepspeed")
    name = re.fullmatch(r"(default-)?(zero|z)[0-3]\w*", str(deepspeed.raw))
    # A script of the user's own may translate the name.
    if not (name and program) or (source_of(launch) and LLAMAFACTORY not in launch):
        return
    if not recipe.trainer.gap and program.files.text_at_hand(name[0]) is None:
        yield error(
            f"{recipe.tool} has no DeepSpeed presets, and {deepspeed} names no file, so the job "
            "stops with a ValueError.",
            f"Set {deepspeed.name} to the path of a DeepSpeed config.",
            deepspeed,
        )
