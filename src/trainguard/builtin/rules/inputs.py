"""Faults in the files that a launch names."""

from collections.abc import Iterable

from trainguard.engine.rule import rule
from trainguard.model.findings import Finding
from trainguard.model.launch import Launch


@rule("config-not-found", "error")
def config_not_found(launch: Launch) -> Iterable[Finding]:
    """A config file that the launch names does not exist.

    The launcher or the framework raises when it opens the file. This is reported only where the
    path is certain. One that depends on an unknown value, lies in a container, or may be written
    by an earlier command is not checked.
    """
    return launch.noticed.get("config-not-found", ())


@rule("config-syntax", "error")
def config_syntax(launch: Launch) -> Iterable[Finding]:
    """A config file does not parse in the grammar of the program that reads it.

    DeepSpeed reads Hjson, which allows comments and trailing commas. The Trainer and Accelerate
    read the same file as strict JSON, which allows neither, nor a byte-order mark.
    """
    return launch.noticed.get("config-syntax", ())
