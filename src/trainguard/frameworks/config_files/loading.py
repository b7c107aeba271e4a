"""Finds and parses the config files that a launch names, and reports their faults."""

from __future__ import annotations

from typing import Literal

from trainguard.frameworks.config_files.config_file import ConfigFile, ConfigSyntaxError, name_of
from trainguard.frameworks.diagnostics import CONFIG_NOT_FOUND, CONFIG_SYNTAX
from trainguard.model.files import Document, Files, InputError
from trainguard.model.findings import error
from trainguard.model.holes import has_hole
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Setting, Unknown

Grammar = Literal["yaml", "json", "hjson"]

_TITLES = {"yaml": "YAML", "json": "strict JSON", "hjson": "JSON or Hjson"}
_FIXES = {
    "yaml": "Correct the YAML syntax.",
    "json": "Make it plain JSON: no comments, trailing commas, single quotes or bare words.",
    "hjson": "Correct the syntax.",
}


def load_config(document: Document, grammar: Grammar) -> ConfigFile:
    """Parse a file that holds one block of keys.

    Raises ConfigSyntaxError, InputError if the file exceeds a limit, or NotKnown if a part of the
    text that only the job knows is a key or may be what breaks the syntax.
    """
    try:
        if grammar == "yaml":
            config, *others = load_yaml_documents(document) or [
                ConfigFile(None, document.start, {})
            ]
            if others:
                raise ConfigSyntaxError("it holds more than one document", others[0].origin())
        else:
            from trainguard.frameworks.config_files import from_json

            config = from_json.load(document, strict=grammar == "json")
        if not isinstance(config.data, dict):
            raise ConfigSyntaxError("it holds no keys", document.start)
    except ConfigSyntaxError:
        if has_hole(document.text):
            raise NotKnown(Unknown.within(document.text)) from None
        raise
    if has_hole(document.text) and (key := next(filter(has_hole, config.settings()), None)):
        raise NotKnown(Unknown.within(key))
    return config


def load_yaml_documents(document: Document) -> list[ConfigFile]:
    """Parse every document of a YAML file. Raises ConfigSyntaxError or InputError."""
    from trainguard.frameworks.config_files import from_yaml  # PyYAML is slow to import

    return from_yaml.load_documents(document)


def read_config(
    launch: Launch, document: Document, grammar: Grammar, reader: str, name: str | None = None
) -> ConfigFile:
    """Parse a file as `reader`, such as "The Trainer", does.

    A syntax error is reported on the launch, and raises NotKnown. `name` is what messages call
    the text, if it is not a whole file.
    """
    name = name or name_of(document)
    try:
        return load_config(document, grammar)
    except InputError as excess:
        if launch.live:
            raise NotKnown(Unknown(str(excess))) from None
        raise
    except ConfigSyntaxError as fault:
        message = f"{reader} reads {name} as {_TITLES[grammar]}, and fails: {fault}."
        launch.report(CONFIG_SYNTAX, error(message, _FIXES[grammar], fault.origin))
        raise NotKnown(Unknown(f"{name} has a syntax error")) from None


def find_config(launch: Launch, files: Files, path: Setting[str]) -> Document:
    """Return the file that a setting names.

    Raises NotKnown if it cannot be read. If it is certainly missing, that is also reported.
    """
    document = files.read(path.raw if isinstance(path.raw, str) else path.value)
    if document is None:
        message = f"{path} names a file that does not exist, so the job fails when it opens it."
        fix = f"Correct the path. The job looks for the file at {files.resolve(path.value)}."
        if near := files.lookalike(path.value):
            fix = f"Did you mean {near}?"
        launch.report(CONFIG_NOT_FOUND, error(message, fix, path))
        raise NotKnown(Unknown(f"{path.value} does not exist"))
    return document
