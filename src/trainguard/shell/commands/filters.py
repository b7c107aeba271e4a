"""Text filters. Each raises Unsupported where its result cannot be known."""

from __future__ import annotations

import re
from itertools import groupby
from typing import TYPE_CHECKING

from trainguard.model.holes import HOLE, has_hole
from trainguard.shell.commands.options import short_options
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.patterns import Regex, posix_tokens, required_text
from trainguard.shell.evaluate.streams import read_file, write_file
from trainguard.shell.syntax.text import (
    Masks,
    Unsupported,
    integer,
    join,
    known,
    lines_of,
    unescape,
    unlines,
)

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_CLASSES = {"[:upper:]": "A-Z", "[:lower:]": "a-z", "[:digit:]": "0-9", "[:space:]": " \t\n\r"}


def text_of(shell: Shell, paths: list[str]) -> str:
    text = join([read_file(shell, path) for path in paths or ["-"]])
    shell.session.budget.spend(len(text))
    return text


def countable(shell: Shell, text: str) -> str:
    """Return `text` if each of its holes is one word. Otherwise raise Unsupported."""
    if any(found[0] not in shell.session.single_words for found in HOLE.finditer(text)):
        raise Unsupported
    return text


def cat(shell: Shell, words: list[str]) -> Status:
    if shell.output is not None:
        shell.print(text_of(shell, short_options(words, "")[1]))
    return True


def tee(shell: Shell, words: list[str]) -> Status:
    options, paths = short_options(words, "ai", anywhere=True)
    text = shell.input.rest()
    for path in paths:
        write_file(shell, path, text, "a" in options)
    shell.print(text)
    return True


def wc(shell: Shell, words: list[str]) -> Status:
    options, paths = short_options(words, "lwc")
    text = countable(shell, text_of(shell, paths))
    if len(options) != 1 or len(paths) > 1 or ("c" in options and has_hole(text)):
        raise Unsupported
    counts = {
        "l": text.count("\n"),
        "w": len(text.split()),
        "c": len(text.encode(errors="replace")),
    }
    shell.print(" ".join([str(counts[next(iter(options))]), *paths]), "\n")
    return True


def head(shell: Shell, words: list[str]) -> Status:
    options, paths = short_options([re.sub(r"^-(?=\d)", "-n", each) for each in words], "", "n")
    spelt = options.get("n", "10")
    count, lines = integer(spelt), lines_of(text_of(shell, paths))
    if count != 1 or words[0] != "head":
        countable(shell, unlines(lines))
    elif lines:
        countable(shell, lines[0])
    if words[0] == "head":
        kept = lines[:count]
    else:
        kept = lines[max(0, count - 1 if spelt[0] == "+" else len(lines) - abs(count)) :]
    shell.print(unlines(kept))
    return True


def cut_fields(shell: Shell, words: list[str]) -> Status:
    options, paths = short_options(words, "", "dfc", anywhere=True)
    text, divider = text_of(shell, paths), options.get("d", "\t")
    if "c" in options or divider not in " \t\n,":
        known(text)
    countable(shell, text)
    spans = []
    for span in options.get("f", options.get("c", "")).split(",", 20):
        first, dash, last = span.partition("-")
        spans.append((integer(first or "1"), integer(last or "9" * 9) if dash else integer(first)))
    if len(divider) != 1:
        raise Unsupported
    for line in lines_of(text):
        fields = list(line) if "c" in options else line.split(divider)
        kept = [each for i, each in enumerate(fields, 1) if any(a <= i <= b for a, b in spans)]
        whole = "c" not in options and len(fields) == 1
        shell.print(line if whole else ("" if "c" in options else divider).join(kept), "\n")
    return True


def _characters(spelt: str) -> str:
    for name, members in _CLASSES.items():
        spelt = spelt.replace(name, members)
    if "[:" in spelt or not spelt.isascii() or len(spelt) > 200:
        raise Unsupported

    def spread(found: re.Match[str]) -> str:
        return "".join(map(chr, range(ord(found[1]), ord(found[2]) + 1)))

    return re.sub(r"(.)-(.)", spread, unescape(spelt))


def tr(shell: Shell, words: list[str]) -> Status:
    options, operands = short_options(words, "ds")
    sets, masks = [_characters(each) for each in operands], Masks()
    text = masks.hide(countable(shell, text_of(shell, [])))
    if len(sets) == 1 and "d" in options:
        text = text.translate(dict.fromkeys(map(ord, sets[0])))
    elif len(sets) == 2 and sets[1] and "d" not in options:
        padded = sets[1].ljust(len(sets[0]), sets[1][-1])
        text = text.translate(dict(zip(map(ord, sets[0]), padded, strict=False)))
    elif len(sets) != 1 or "s" not in options:
        raise Unsupported
    if "s" in options:
        text = "".join(each if each in sets[-1] else "".join(run) for each, run in groupby(text))
    shell.print(masks.reveal(text))
    return True


def grep(shell: Shell, words: list[str]) -> Status:
    options, operands = short_options(words, "qcvoiEF")
    if not 1 <= len(operands) <= 2:
        raise Unsupported
    pattern, text = operands[0], text_of(shell, operands[1:])
    # Plain words that are found in the known part of each line are found whatever the rest holds.
    known(pattern, "" if re.fullmatch(r"\^?[\w :]+", pattern) else text)
    countable(shell, text)
    extended = "E" in options or words[0] == "egrep"
    tokens = list(map(re.escape, pattern)) if "F" in options else posix_tokens(pattern, extended)
    regex = Regex(tokens, re.I if "i" in options else 0)
    literal = "" if "i" in options else required_text(tokens)
    kept = []
    for line in lines_of(text):
        shell.session.budget.step()
        found = literal in line and bool(regex.on(line).search(HOLE.sub("\0", line)))
        if not found or "o" in options:
            known(line)
        if found != ("v" in options):
            kept.append(line)
    if "c" in options:
        shell.print(f"{len(kept)}\n")
    elif "o" in options:
        shell.print(unlines(m[0] for line in kept for m in regex.on(line).finditer(line) if m[0]))
    elif "q" not in options:
        shell.print(unlines(kept))
    return bool(kept)


def sort(shell: Shell, words: list[str]) -> Status:
    """`sort` and `uniq`. The names of nodes already come in order."""
    options, paths = short_options(words, "u" if words[0] == "sort" else "")
    text = countable(shell, text_of(shell, paths))
    lines = lines_of(text)
    if words[0] == "sort" and not has_hole(text):
        lines.sort()
    if options or words[0] == "uniq":
        lines = [line for line, _ in groupby(lines)]
    shell.print(unlines(lines))
    return True


def paste(shell: Shell, words: list[str]) -> Status:
    options, paths = short_options(words, "s", "d")
    if "s" not in options or len(options.get("d", "\t")) != 1:
        raise Unsupported
    lines = lines_of(countable(shell, text_of(shell, paths)))
    shell.print(join(lines, options.get("d", "\t")), "\n")
    return True
