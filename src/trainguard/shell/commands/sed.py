"""The part of `sed` that fills in templates: `s`, `d` and `p`, with one address."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from trainguard.model.holes import HOLE
from trainguard.model.settings import Unknown
from trainguard.shell.commands.filters import text_of
from trainguard.shell.evaluate import programs
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.patterns import Regex, posix_tokens
from trainguard.shell.evaluate.streams import write_file
from trainguard.shell.limits import check_length
from trainguard.shell.syntax.text import Masks, Unsupported, join, lines_of, origin_of, placed

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_EDIT = (
    r"(?s)\s*(?:(?P<line>\d{1,9})|/(?P<address>(?:\\.|[^/\\])+)/)?\s*(?:(?P<verb>[dp])|s(?P<mark>[^\\\n])"
    r"(?P<pattern>(?:\\.|(?!(?P=mark))[^\\])+)(?P=mark)(?P<by>(?:\\.|(?!(?P=mark))[^\\])*)(?P=mark)"
    r"(?P<flags>[gpI]*))[ \t]*(?:[;\n]\s*|\Z)"
)


class Edit(NamedTuple):
    address: int | Regex | None
    # "d", "p", or the flags of a substitution.
    flags: str
    pattern: Regex | None
    replacement: str


def sed(shell: Shell, words: list[str]) -> Status:
    scripts, paths, options = [], [], ""
    rest = iter(words[1:])
    for word in rest:
        if word.startswith(("-i", "--in-place")):
            options += "i"
        elif word.startswith("-"):
            options += word[1:]
            scripts += [next(rest, "")] if re.fullmatch("-[a-zE]*e", word) else []
        else:
            paths.append(word)
    if not scripts:
        scripts, paths = paths[:1], paths[1:]
    try:
        if set(options) - set("ienEr"):
            raise Unsupported
        edits = _parse("\n".join(scripts), "E" in options or "r" in options)
        if "i" not in options:
            shell.print(_edit(shell, text_of(shell, paths), edits, "n" in options))
        for path in paths if "i" in options else ():
            write_file(shell, path, _edit(shell, text_of(shell, [path]), edits, "n" in options))
    except Unsupported:
        for path in paths if "i" in options else ():
            shell.state.write(path, Unknown(f"what sed makes of {path} is not known"))
        return programs.unknown_result(shell, words)
    return True


def _parse(script: str, extended: bool) -> list[Edit]:
    edits: list[Edit] = []
    position, script = 0, script.strip()
    while position < len(script):
        found = re.compile(_EDIT).match(script, position) if len(script) < 8192 else None
        if not found:
            raise Unsupported
        position = found.end()
        address: int | Regex | None = int(found["line"]) if found["line"] else None
        if found["address"]:
            address = Regex(posix_tokens(found["address"], extended))
        pattern = None
        if found["mark"]:
            tokens = posix_tokens(found["pattern"], extended)
            pattern = Regex(tokens, re.I if "I" in found["flags"] else 0)
        edits.append(Edit(address, found["verb"] or found["flags"], pattern, found["by"] or ""))
    return edits


def _edit(shell: Shell, text: str, edits: list[Edit], quiet: bool) -> str:
    masks = Masks()
    printed: list[str] = []
    end = -1
    for number, original in enumerate(lines_of(text), 1):
        shell.session.budget.step()
        end += len(original) + 1
        if HOLE.fullmatch(original) and original not in shell.session.single_words:
            raise Unsupported
        line, copies = masks.hide(original), []
        for address, flags, pattern, replacement in edits:
            shell.session.budget.check_time()
            if isinstance(address, Regex):
                if not address.on(line).search(line):
                    continue
            elif address not in (None, number):
                continue
            if flags == "d":
                break
            count = 1
            if pattern:
                line, count = _substitute(pattern, masks.hide(replacement), line, "g" in flags)
                shell.session.budget.spend(len(line))
            if count and "p" in flags:
                copies.append(line)
        else:
            copies += [] if quiet else [line]
        # A value may come from anywhere, so the line is where its end was written.
        origin = origin_of(text, end)
        printed += [placed(masks.reveal(each) + "\n", origin) for each in copies]
    return join(printed)


def _substitute(pattern: Regex, replacement: str, line: str, everywhere: bool) -> tuple[str, int]:
    length = 0

    def fill(found: re.Match[str]) -> str:
        def piece(mark: re.Match[str]) -> str:
            nonlocal length
            check_length(length := length + len(found[0]))
            escaped = mark[1]
            if escaped is None:
                return found[0]
            if escaped in "0123456789" and int(escaped) <= found.re.groups:
                return found[int(escaped)] or ""
            if escaped.isalnum() and escaped not in "nt":
                raise Unsupported
            return {"n": "\n", "t": "\t"}.get(escaped, escaped)

        nonlocal length
        check_length(length := length + len(replacement))
        return re.sub(r"(?s)&|\\(.)", piece, replacement)

    return pattern.on(line).subn(fill, line, 0 if everywhere else 1)
