"""Reads a file or a command line into launches, by offering it to the plugins."""

from __future__ import annotations

from collections.abc import Sequence

from trainguard.model.files import Document, load
from trainguard.model.settings import NOWHERE
from trainguard.reading.context import InputContext, Options, Reading

__all__ = ["Reader", "Reading"]


class Reader(Options):
    """Reads any number of inputs with the same options."""

    def read_file(self, path: str, args: Sequence[str]) -> Reading:
        return self.read_document(load(path), args)

    def read_document(self, document: Document, args: Sequence[str]) -> Reading:
        context = InputContext(self, document, args)
        self.registry.hook.trainguard_read_input(document=document, context=context)
        return context.result()

    def read_command(self, words: Sequence[str]) -> Reading:
        if len(words) == 1 and " " in words[0]:
            words = ["bash", "-c", words[0]]  # the whole command, in one pair of quotes
        context = InputContext(self, Document("", NOWHERE))
        context.read_command(words)
        return context.result()
