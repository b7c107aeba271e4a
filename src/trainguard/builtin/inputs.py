"""Reads the inputs that no other plugin claims: a config file on its own, or a shell script."""

from __future__ import annotations

import re

from trainguard.model.files import Document
from trainguard.reading.context import InputContext

_SHELL_HEAD = r"\ufeff?(#!.*\b(ba|z|da|k|a)?sh\b|#SBATCH)"
_FIRST_STATEMENT = r"(?m)^[ \t\ufeff]*([^#\s\ufeff].*\s*.?)"
_DATA = r"""[{\[]\s*(["'{}\]]|//|/\*|\w+:)|//|/\*|---|["']?[\w.-]+["']?:(\s|$)"""
_PYTHON = r'''"""|import \w|from [\w.]+ import '''


def read_input(document: Document, context: InputContext) -> None:
    if not re.match(_SHELL_HEAD, document.text):
        if context.read_config(document):
            return
        if kind := _other_kind(document.text):
            context.explain_no_launch(kind)
            return
    if not context.read_script(document) and (cause := _hidden_by(document.text, context)):
        context.explain_no_launch(cause)


def _other_kind(text: str) -> str | None:
    """Say what a file is, if it is clearly not a shell script."""
    statement = re.search(_FIRST_STATEMENT, text)
    first = statement[1] if statement else ""
    if re.match(r"#!.*\bpython", text) or re.match(_PYTHON, first):
        return "this is a Python program; check the script or the command that launches it"
    if not text.strip():
        return "the file is empty"
    if first.startswith("```"):
        return "the file starts with a Markdown fence"
    if re.match(_DATA, first):
        return "this is JSON or YAML, but not a config that a plugin knows"
    return None


def _hidden_by(text: str, context: InputContext) -> str | None:
    """Name a mistake in saving or typing that keeps bash from seeing the rest of a script."""
    if "\r" in text and "\n" not in text:
        return "its lines end in a bare carriage return, so to bash they are one line"
    programs = "|".join(re.escape(each.split()[0]) for each in context.launchers.commands)
    if glued := re.search(f"({programs}|python3?)[\xa0\u3000]", text):
        return f"the space after {glued[1]} is not a plain one, so to bash it is part of the word"
    lines = text.split("\n")
    stripped = {line.strip(): number for number, line in enumerate(lines, 1)}
    for word in sorted(set(re.findall(r"""(?<!<)<<\s*["']?(\w+)""", text)).difference(lines)):
        if number := stripped.get(word):
            return f"blanks around {word} on line {number} keep it from ending its heredoc"
    return None
