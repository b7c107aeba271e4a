"""Chooses the reader for the program that each rank runs."""

from __future__ import annotations

import re

from trainguard.api import Command, Launch, Unknown, source_of
from trainguard_recipes.recognition import RECIPE_SUFFIXES, tool_of_recipe, top_level_keys
from trainguard_recipes.sections import TRL


def read_program(launch: Launch, program: Command) -> None:
    """Each reader is imported only if it is needed."""
    module = program.words[0].text.removesuffix(".py").replace("/", ".")
    source = source_of(launch)
    if launch.tool:
        from trainguard_recipes.readers.launcher_line import settle_topology

        settle_topology(launch)
    if TRL in launch:  # `trl` has read the arguments before it started the launcher
        return
    if found := re.search(r"\bswift\.cli\.(_megatron\.)?(sft|pt|rlhf)$", module):
        from trainguard_recipes.readers import swift

        swift.read_program(launch, program, f"megatron-{found[2]}" if found[1] else found[2])
    elif module.endswith("axolotl.cli.train"):
        from trainguard_recipes.readers import axolotl

        axolotl.read_program(launch, program)
    elif module.endswith("llamafactory.launcher") or _calls_llamafactory(source.text):
        from trainguard_recipes.readers import llamafactory

        llamafactory.read_program(launch, program)
    elif "TrlParser" in source.text:
        from trainguard_recipes.readers import scripts

        scripts.read_trl_program(launch, program)
    elif "parse_yaml_file" in source.text or "parse_json_file" in source.text:
        if any(word.text.endswith(RECIPE_SUFFIXES) for word in program.words[1:3]):
            from trainguard_recipes.readers import scripts

            scripts.read_file_argument(launch, program)
    elif found := re.search(r"\btrl\.scripts\.(\w+)$", module):
        from trainguard_recipes.readers import trl

        trl.read_own_script(launch, program, found[1])
    elif not source:
        _read_unseen_script(launch, program)


def _calls_llamafactory(script: str) -> bool:
    return "llamafactory" in script and "run_exp()" in script and "argv" not in script


def _read_unseen_script(launch: Launch, program: Command) -> None:
    """The script is not here, but its recipe or its flags may show which tool it uses."""
    texts = [word.text for word in program.words]
    after_config = texts[texts.index("--config") + 1 :][:1] if "--config" in texts else []
    path = next(iter(after_config or texts[1:2]), "")
    keys: frozenset[str] = frozenset()
    if path.endswith(RECIPE_SUFFIXES):
        keys = top_level_keys(program.files.text_at_hand(path) or "")
    tool = tool_of_recipe(keys)
    if tool == "trl" and after_config:
        from trainguard_recipes.readers import scripts

        scripts.read_unseen_trl_program(launch, program, keys)
    elif (tool == "llamafactory" and not after_config) or {"--stage", "--finetuning_type"} <= {
        *texts
    }:
        from trainguard_recipes.readers import llamafactory

        # src/train.py is LLaMA-Factory's own. Another script may belong to a fork.
        stock = texts[0].endswith("src/train.py")
        unseen = Unknown(f"{texts[0]} was not read", "check where the script is")
        llamafactory.read_program(launch, program, None if stock else unseen)
