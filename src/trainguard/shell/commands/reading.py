"""`read`, `mapfile` and `getopts`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainguard.model.holes import HOLE, has_hole
from trainguard.shell.commands.options import short_options
from trainguard.shell.evaluate import expansion
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.evaluate.state import UNSET
from trainguard.shell.evaluate.variables import Binding, assign, bind, is_open
from trainguard.shell.limits import check_items
from trainguard.shell.syntax.text import Masks, cut, join, lines_of

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell


def read(shell: Shell, words: list[str]) -> Status:
    options, names = short_options(words, "rse", "adpntuN")
    source, names = shell.input, names or ["REPLY"]
    end = source.text.find(options.get("d", "\n")[:1] or "\0", source.position)
    line = cut(source.text, source.position, end if end >= 0 else len(source.text))
    # Unknown input may hold any number of lines, so it is never used up.
    unknown = options.keys() & set("nuN") or (HOLE.fullmatch(line) and is_open(shell, line))
    if unknown:
        line = shell.session.result("a line of input", shell.session.budget.steps)
    else:
        source.position = end + 1 if end >= 0 else len(source.text)
    if "r" not in options and "\\" in line:
        line = re.sub(r"(?s)\\\n|\\(.)", r"\1", line)
    fields = _fields(shell, line, None if "a" in options else len(names))
    if "a" in options:
        bind(shell, Binding(options["a"], [(None, each) for each in fields]))
    else:
        for position, name in enumerate(names):
            if position < len(fields):
                value = fields[position]
            else:
                value = shell.session.derived("field", line, name) if has_hole(line) else ""
            assign(shell, name, value)
    return None if unknown else end >= 0


def _fields(shell: Shell, line: str, most: int | None) -> list[str]:
    ifs, masks = expansion.separators(shell), Masks()
    blanks = "".join(each for each in ifs if each in " \t\n")
    line = masks.hide(line)
    position, end = len(line) - len(line.lstrip(blanks)), len(line.rstrip(blanks))
    fields: list[str] = []
    for found in expansion.delimiter(ifs).finditer(line, position, end):
        if len(fields) + 1 == most and found.end() < end:
            break
        fields.append(cut(line, position, found.start()))
        check_items(len(fields))
        position = found.end()
    if position < end:
        fields.append(cut(line, position, end))
    return [masks.reveal(each) for each in fields]


def mapfile(shell: Shell, words: list[str]) -> Status:
    options, names = short_options(words, "t")
    lines = lines_of(shell.input.rest())
    items = [line if "t" in options else join([line, "\n"]) for line in lines]
    bind(shell, Binding(names[0] if names else "MAPFILE", [(None, each) for each in items]))
    return True


def getopts(shell: Shell, words: list[str]) -> Status:
    if len(words) < 3:
        return False
    letters, name, arguments = words[1], words[2], words[3:] or shell.state.arguments
    counter = shell.state.scalar("OPTIND") or "1"
    index = int(counter) - 1 if re.fullmatch("[1-9][0-9]{0,5}", counter) else None
    word = arguments[index] if index is not None and index < len(arguments) else ""
    missing = not arguments and shell.open_arguments and not shell.session.presume()
    if index is None or missing or HOLE.match(word):
        for each in (name, "OPTARG", "OPTIND"):
            assign(shell, each, shell.session.result(f"the value of {each}", shell.session.origin))
        return None
    if not word.startswith("-") or word in ("-", "--"):
        assign(shell, "OPTIND", str(index + 1 + (word == "--")))
        assign(shell, name, "?")
        return False
    offset = shell.option_offset if shell.option_offset < len(word) else 1
    letter, rest, value = word[offset], cut(word, offset + 1), None
    silent = letters.startswith(":")
    if letter == ":" or letter not in letters:
        letter, value = "?", letter if silent else None
    elif letter + ":" in letters:
        if rest:
            value, rest = rest, ""
        elif index + 1 < len(arguments):
            index += 1
            value = arguments[index]
        else:
            letter, value = (":", letter) if silent else ("?", None)
    shell.option_offset = offset + 1 if rest else 1
    assign(shell, "OPTIND", str(index + 1 + (not rest)))
    assign(shell, name, letter)
    if value is None:
        shell.state.variables["OPTARG"] = UNSET
    else:
        assign(shell, "OPTARG", value)
    return True
