"""Standard input and output, and the files that redirections name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from trainguard.model.files import Document
from trainguard.model.holes import HOLE, has_hole
from trainguard.model.settings import NotKnown, Unknown
from trainguard.shell.evaluate import expansion
from trainguard.shell.evaluate.session import place
from trainguard.shell.limits import MAX_LINES
from trainguard.shell.syntax.nodes import Redirect
from trainguard.shell.syntax.text import cut, from_document, join, to_document

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell


class Input:
    __slots__ = ("position", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def rest(self) -> str:
        text, self.position = cut(self.text, self.position), len(self.text)
        return text


def read_file(shell: Shell, path: str) -> str:
    """Return a file's text, or a hole if it cannot be read here."""
    if path in ("-", "/dev/stdin"):
        return shell.input.rest()
    if path == "/dev/null":
        return ""
    files, document = shell.state.files, None
    if not files.resolve(path).startswith(("/dev/", "/proc/", "/sys/")) or path in files.written:
        try:
            document = files.read(path)
        except NotKnown:
            document = None
    if document is None or document.text.count("\n") > MAX_LINES:
        return shell.session.result(
            "the text of a file that cannot be read here", files.resolve(path)
        )
    shell.session.budget.spend(len(document.text))
    shell.session.note_file_text(document)
    return from_document(document)


def write_file(shell: Shell, path: str, text: str, append: bool = False) -> None:
    """Record what the script would write. Nothing reaches the disk."""
    if path.startswith("/dev/") and not path.startswith(("/dev/shm/", "/dev/fd/")):
        return
    if append:
        files = shell.state.files
        try:
            is_new = files.read_default(path) is None
        except NotKnown:
            is_new = files.resolve(path) not in files.written
        text = text if is_new else join([read_file(shell, path), text])
    shell.session.budget.spend(len(text))
    content: Document | Unknown = to_document(text, shell.session.origin)
    if has_hole(text) and any(_is_unknown_line(shell, line) for line in text.split("\n")):
        content = Unknown(f"what {place(shell.session.origin)} writes to {path} is not known")
    shell.session.budget.spend(len(shell.state.files.written))
    shell.state.write(path, content)


def _is_unknown_line(shell: Shell, line: str) -> bool:
    """A line that has only holes may stand for any number of lines, of any form."""
    if not has_hole(line) or line in shell.session.single_words:
        return False
    return not HOLE.sub("", line).strip(" \t,")


@contextmanager
def redirected(shell: Shell, redirects: Sequence[Redirect]) -> Iterator[None]:
    before = shell.input, shell.output
    target: tuple[str, bool] | None = None
    for descriptor, operator, word in redirects:
        text = expansion.string(shell, word)
        if operator[0] == "<":
            if descriptor in ("", "0") and operator != "<&":
                shell.input = Input(
                    read_file(shell, text)
                    if operator in ("<", "<>")
                    else join([text, "\n" if operator == "<<<" else ""])
                )
        elif descriptor in ("", "1") and text != "1":
            is_file = operator != ">&" or not (text.isdigit() or text == "-")
            target = (text, operator.endswith(">>")) if is_file else None
            shell.output = [] if is_file else None
    written = shell.output
    try:
        yield
    finally:
        shell.input, shell.output = before
        if target:
            write_file(shell, target[0], join(written or []), target[1])
