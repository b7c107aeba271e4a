"""A recipe file that is checked without its launch."""

from __future__ import annotations

import importlib
import os
import re

from trainguard.api import Command, Document, Files, InputContext, Settings, Unknown, Word
from trainguard.launchers import build_topology

# Keys with which a recipe starts its own ranks, so that its command is known.
_LAUNCH_KEYS = r"""(?m)^(accelerate_config|num_processes|nproc_per_node):|\bNPROC_PER_NODE["']?:"""
_ALONE = Unknown(
    "the recipe is checked without its launch", "check from the directory that the job starts in"
)


def read_recipe(document: Document, context: InputContext, tool: str, keys: frozenset[str]) -> None:
    """With --nodes and --gpus-per-node, the job is taken to run one rank on each GPU."""
    reader = importlib.import_module(f"trainguard_recipes.readers.{tool}")
    launch, path = context.new_launch(), document.start.file or ""
    starts_ranks = tool in ("trl", "swift") and re.search(_LAUNCH_KEYS, document.text)
    if (context.args or starts_ranks) and os.path.isfile(path):
        context.read_command([*reader.command_for(launch, path, keys), *context.args])
        return

    launch.topology = build_topology(
        launch.placement, Settings(), context.nodes, context.gpus_per_node
    )
    files = Files(os.getcwd(), doubt=_ALONE, opened=set())
    module, arguments = reader.read_lone(document, launch, files, keys)
    words = (Word(module, document.start), *arguments)
    launch.program = Command(words, launch.env, files, launch.placement)
    launch.mark_read(*arguments)
    context.add_launch(launch)
