"""Faults in the config files that a launch names, which any plugin's reader may report."""

from trainguard.engine.rule import diagnostic

CONFIG_NOT_FOUND = diagnostic(
    "config-not-found",
    "error",
    """A config file that the launch names does not exist.

    The launcher or the framework fails when it opens the file. This is reported only if the path
    is certain. A path is not checked if it depends on an unknown value, lies in a container, or
    may be written by an earlier command.
    """,
)

CONFIG_SYNTAX = diagnostic(
    "config-syntax",
    "error",
    """A config file is not valid in the format of the program that reads it.

    DeepSpeed reads Hjson, which allows comments and trailing commas. The Trainer and Accelerate
    read the same file as strict JSON, which allows neither of them, and no byte-order mark.
    """,
)
