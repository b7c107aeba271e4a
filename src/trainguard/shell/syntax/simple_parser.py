"""Reads simple commands: assignments, words, redirections and here-documents."""

from __future__ import annotations

import re
from typing import NoReturn

from trainguard.shell.limits import MAX_LINES, Budget
from trainguard.shell.syntax.nodes import Assignment, Literal, Parts, Redirect, Simple, plain
from trainguard.shell.syntax.scanner import Scanner
from trainguard.shell.syntax.text import cut, lines_of, unlines
from trainguard.shell.syntax.typos import find_typo

DECLARATIONS = frozenset({"export", "declare", "typeset", "local", "readonly"})

_BLANKS = re.compile(r"(?:[ \t]+|\\\n|\\\Z)*(#.*)?")
_REDIRECT = re.compile(r"([0-9]*)(<<<|<<-?|&>>?|>>|[<>]&|>\||<>|[<>](?!\())")
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(?=(?:\[[^\n=]{0,200}\])?\+?=)")
_KEYED_ITEM = re.compile(r"\[[^\n=]{0,200}\]=")


class SimpleParser(Scanner):
    def __init__(self, text: str, budget: Budget, depth: int = 0) -> None:
        super().__init__(text, budget, depth)
        # Here-documents whose bodies start on the next line, each with its delimiter.
        self.awaited: list[tuple[Redirect, str]] = []

    def skip_blanks(self) -> None:
        self.scan(_BLANKS)

    def skip_lines(self) -> None:
        self.scan(_BLANKS)
        while self.take("\n"):
            if self.awaited:
                self._read_documents()
            self.scan(_BLANKS)

    def simple(self) -> Simple:
        command = Simple([], [], [], [], self.origin(), None)
        assigned: list[Assignment] | None = command.assignments
        start = end = self.position
        while True:
            if redirect := self.redirect():
                command.redirects.append(redirect)
            elif assigned is not None and (found := self.scan(_ASSIGNMENT)):
                assigned.append(self._assignment(found[1]))
            elif word := self.word():
                if not command.words:
                    assigned = command.declared if plain(word) in DECLARATIONS else None
                command.words.append(word)
            else:
                break
            end = self.position
            self.scan(_BLANKS)
        if end == start:
            self.unexpected()
        typo = find_typo(self.text, start, end, self.position) if command.words else None
        return command._replace(typo=typo) if typo else command

    def unexpected(self) -> NoReturn:
        # Only an operator or a keyword is quoted, since other text may hold a secret.
        found = re.compile(r"[;&|()<>{}]{1,3}|(?:then|elif|else|fi|do|done|esac)\b")
        token = found.match(self.text, self.position)
        other = "text" if self.text[self.position :].strip() else "end of the script"
        self.fail(f"unexpected {repr(token[0]) if token else other}")

    def redirect(self) -> Redirect | None:
        found = _REDIRECT.match(self.text, self.position)
        if not found or self.at_placeholder():
            return None
        self.position = found.end()
        self.skip_blanks()
        start = self.position
        redirect = Redirect(found[1], found[2], self.word())
        if not redirect.target:
            self.fail(f"{found[2]} has no file after it")
        if found[2] in ("<<", "<<-"):
            redirect.target.clear()
            self.awaited.append((redirect, self.text[start : self.position]))
        return redirect

    def _assignment(self, name: str) -> Assignment:
        origin, start = self.origin(), self.position
        index = self.subscript()
        append = self.take("+")
        if not self.take("="):
            self.unexpected()
        if not self.take("("):
            return Assignment(name, index, append, self.word(), None, origin)
        items: list[tuple[Parts | None, Parts]] = []
        self.skip_lines()
        while not self.take(")"):
            key = self.subscript() if _KEYED_ITEM.match(self.text, self.position) else None
            if key is not None:
                self.take("=")
            word = self.word()
            if key is None and not word:
                if self.position == len(self.text):
                    self.fail("this ( is never closed", start)
                self.unexpected()
            items.append((key, word))
            self.skip_lines()
        return Assignment(name, index, append, [], items, origin)

    def _read_documents(self) -> None:
        awaited, self.awaited = self.awaited, []
        for redirect, spelt in awaited:
            delimiter = re.sub(r"""['"\\]""", "", spelt)
            indent = "\t*" if redirect.operator == "<<-" else ""
            last_line = re.compile(rf"^{indent}{re.escape(delimiter)}(?:\n|\Z|(?=\)))|\Z", re.M)
            found = last_line.search(self.text, self.position)
            assert found
            body = cut(self.text, self.position, found.start())
            self.position = found.end()
            if indent and body.count("\n") <= MAX_LINES:
                body = unlines(
                    cut(line, len(line) - len(line.lstrip("\t"))) for line in lines_of(body)
                )
            redirect.target.extend(
                self.document(body) if delimiter == spelt else [Literal(body, True)]
            )
