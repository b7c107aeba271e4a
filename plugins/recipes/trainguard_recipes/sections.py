"""What this plugin stores on a launch. Other plugins may import this module."""

from __future__ import annotations

from trainguard.api import Section, Settings


class ToolSettings(Settings):
    """A tool's settings by its own keys, from its file and its flags, with its defaults."""

    # The subcommand or method, such as "sft", "grpo" or "megatron-sft". It may be empty.
    command = ""


TRL = Section[ToolSettings]("trl")
LLAMAFACTORY = Section[ToolSettings]("llamafactory")
SWIFT = Section[ToolSettings]("ms-swift")
AXOLOTL = Section[ToolSettings]("axolotl")
