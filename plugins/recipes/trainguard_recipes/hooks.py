"""What this plugin registers."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from trainguard.hookspecs import Framework, Launcher, hookimpl

if TYPE_CHECKING:
    from trainguard.api import Command, Document, InputContext, Launch, Rule
    from trainguard.cost import Workload
    from trainguard.planning import SearchSpace

BUILDS_ON = ("transformers",)

# The rules of each tool, by the name of its section.
_RULES = {"trl": "trl", "llamafactory": "llamafactory", "ms-swift": "swift", "axolotl": "axolotl"}


@hookimpl
def trainguard_frameworks() -> list[Framework]:
    return [
        Framework("axolotl", "0.12.0", "0.21.0"),
        Framework("llamafactory", "0.9.0", "0.9.5"),
        Framework("ms-swift", "3.0.0", "4.6.0"),
        Framework("trl", "0.13.0", "1.21.0"),
    ]


@hookimpl
def trainguard_launchers() -> list[Launcher]:
    from trainguard_recipes.recognition import read_commands

    modules = ("axolotl.cli", "llamafactory.", "swift.cli", "trl.scripts")
    return [Launcher(read_commands(), modules, ("--config", "--accelerate_config"))]


@hookimpl
def trainguard_read_input(document: Document, context: InputContext) -> bool | None:
    from trainguard_recipes.recognition import tool_of_recipe, top_level_keys

    keys = top_level_keys(document.text)
    if (tool := tool_of_recipe(keys)) is None:
        return None
    from trainguard_recipes.readers.lone import read_recipe

    read_recipe(document, context, tool, keys)
    return True


@hookimpl
def trainguard_expand_command(command: Command, launch: Launch) -> Command | None:
    from trainguard_recipes.recognition import tool_command

    found = tool_command(command)
    if found is None or found.reader is None:
        return None
    reader = importlib.import_module(f"trainguard_recipes.readers.{found.reader}")
    subcommand = (
        f"megatron-{found.subcommand}" if found.executable == "megatron" else found.subcommand
    )
    expanded: Command | None = reader.expand(command, subcommand, found.arguments, launch)
    if expanded is not None:
        launch.tool = str(found)
    return expanded


@hookimpl
def trainguard_read_launcher(command: Command, launch: Launch) -> bool | None:
    """A tool's command that was not expanded is still a launch, and is listed as not checked."""
    from trainguard.api import Unknown
    from trainguard_recipes.recognition import tool_command

    if (found := tool_command(command)) is None:
        return None
    launch.launcher = str(found)
    form = "this form of " if found.reader else ""
    launch.unread.append(Unknown(f"trainguard does not read the settings of {form}{found}"))
    return True


@hookimpl(tryfirst=True)
def trainguard_read_program(launch: Launch) -> None:
    from trainguard_recipes.readers.programs import read_program

    if launch.program is not None and launch.program.words and not launch.is_lone_config:
        read_program(launch, launch.program)


@hookimpl
def trainguard_rules(launch: Launch | None) -> list[Rule]:
    from trainguard.api import rules_in

    names = [
        f"rules.{each}" for name, each in _RULES.items() if not launch or name in launch.sections
    ]
    if names:
        names.append("rules.presets")
    if launch is None or launch.reader_findings:
        names.append("diagnostics")
    return rules_in(*(importlib.import_module(f"trainguard_recipes.{name}") for name in names))


@hookimpl
def trainguard_layouts(launch: Launch, workload: Workload) -> SearchSpace | None:
    if not _RULES.keys() & launch.sections.keys():
        return None
    from trainguard_recipes.layouts import search_space

    return search_space(launch, workload)
