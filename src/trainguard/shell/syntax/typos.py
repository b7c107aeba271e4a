"""Finds and describes typos that end a command early or change its arguments."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from trainguard.model.findings import Finding, error, note, warning
from trainguard.model.holes import HOLE
from trainguard.model.settings import Origin
from trainguard.shell import diagnostics
from trainguard.shell.evaluate.state import State
from trainguard.shell.syntax.nodes import Simple, Typo
from trainguard.shell.syntax.text import Text, origin_of

SPACE = diagnostics.SPACE_AFTER_BACKSLASH
COMMENT = diagnostics.COMMENT_IN_CONTINUATION
MISSING = diagnostics.MISSING_BACKSLASH

_NEXT_CODE = re.compile(r"\n((?:[ \t]*(?:#.*)?\n){0,50})([ \t]*)([^\s=#]{0,60})")
_FLAG = re.compile(r"--?[A-Za-z]")
_BLANK = "[\xa0\u2002-\u200b\u202f\u3000]"
# Each has one group, for the character. A value that is prose, or a dash within a name, has none.
_LOOKALIKE = (
    rf"^-?([\u2010-\u2015\u2212\uff0d])-?[A-Za-z][\w-]*(?:=|$)|({_BLANK})--[A-Za-z]|^({_BLANK})\S*$"
    rf"|^--[\w-]+({_BLANK})|^(?:--[\w-]+=)?([\u2018\u201c])[!-~]+[\u2019\u201d]$"
)
_CAUSES = {
    SPACE: ("A space follows the backslash", "Delete everything after the backslash."),
    COMMENT: (
        "A comment is inside the continued command",
        "Move the comment above the command, or keep the arguments in an array.",
    ),
    MISSING: (
        "This line is not joined to the next argument",
        "End every line except the last with a backslash, and leave no blank line between them.",
    ),
}


def find_typo(text: str, start: int, end: int, stop: int) -> Typo | None:
    """The command's words span `start` to `end`. Blanks and a comment follow, up to `stop`."""
    tail = text[end:stop]
    comment = end + tail.find("#") if "#" in tail else None
    if comment is not None and (lost := _joined_to_comment(text, comment, stop)):
        return Typo(COMMENT, origin_of(text, comment), lost, True)
    following = _NEXT_CODE.match(text, stop)
    if not following:
        return None
    between, indent, lost = following.groups()
    is_flag = bool(_FLAG.match(lost))
    space = None
    if text.find("\\", start, end) >= 0:
        last_line = max(start, text.rfind("\n", start, end))
        space = re.compile(r"(?<!\\)\\[ \t](#.*)?$").search(text, last_line, end)
    if not (is_flag or space or "\\\n" in tail):
        return None
    # Other than a flag, only a line that is indented under the command surely belongs to it.
    column = start - text.rfind("\n", 0, start) - 1
    belongs = bool(lost) and _adjacent(between) and (len(indent) > column or lost.endswith(".py"))
    if space:
        broken = is_flag or belongs
        return Typo(SPACE, origin_of(text, space.start()), lost * broken, broken)
    if comment is not None and (is_flag or belongs):
        return Typo(COMMENT, origin_of(text, comment), lost, _adjacent(between))
    if is_flag:
        return Typo(MISSING, origin_of(text, end - 1), lost, "\\" in tail or _adjacent(between))
    return None


def _adjacent(between: str) -> bool:
    """Arguments below a blank line may have been set aside on purpose."""
    return all(line.strip() for line in between.splitlines())


def _joined_to_comment(text: str, start: int, stop: int) -> str | None:
    """`eval` and `bash -c` get a string's continued lines as one, which a comment then ends."""
    if isinstance(text, Text) and origin_of(text, start) != origin_of(text, stop - 1):
        for found in re.compile(r"(?<=[^#\s])\s+(--[A-Za-z][\w-]*)").finditer(text, start, stop):
            if origin_of(text, found.start(1)) != origin_of(text, start):
                return found[1]
    return None


def describe(typo: Typo) -> Finding:
    cause, fix = _CAUSES[typo.rule]
    if typo.lost:
        effect = f"the launch command ends here, without `{typo.lost}` and what follows it"
    else:
        effect = "the launch gets a stray argument"
    return (error if typo.certain else warning)(f"{cause}, so {effect}.", fix, typo.origin)


def misplaced_assignment(name: str, origin: Origin) -> Finding:
    return error(
        f"{name}=... comes from a variable or follows another command. It is then treated as the"
        " name of the program to run, so the launch fails.",
        f"Write `env {name}=...`, or export {name} beforehand.",
        origin,
    )


def spaced_name(node: Simple, words: Sequence[str]) -> str | None:
    """The name in `NAME = value`, `export NAME = value` or `NAME= 8`."""
    if len(words) == 1 and words[0].isdigit() and node.assignments:
        return None if node.assignments[-1].value else node.assignments[-1].name
    name, sign = [*words[words[:1] == ["export"] :][:2], "", ""][:2]
    return name if sign[:1] == "=" and re.fullmatch("[A-Z][A-Z0-9_]*", name) else None


def spaced_assignment(name: str, needed: bool, origin: Origin) -> Finding:
    message = f"There is a space next to the = after {name}, so bash does not assign the variable."
    return (error if needed else warning)(message, f"Write {name}=VALUE, with no space.", origin)


def stray_arguments(words: Sequence[str]) -> Iterator[Typo]:
    """The same typos inside a string or an array leave an argument behind instead."""
    for before, word, after in zip(words, words[1:], [*words[2:], ""], strict=False):
        if word == "\\" or (word.startswith(" --") and " " not in word[1:]):
            yield Typo(SPACE, origin_of(word), "", word != "\\" or after.startswith("--"))
        elif (word == "#" or word.startswith("#--")) and origin_of(before) != origin_of(word):
            yield Typo(COMMENT, origin_of(word), "", word != "#" or after.startswith("--"))


def lookalikes(words: Sequence[str]) -> Iterator[Finding]:
    for word in words:
        plain = word.isascii() or " " in word or HOLE.sub("", word).isascii()
        if not plain and (found := re.search(_LOOKALIKE, word)):
            import unicodedata

            group = found.lastindex or 0
            character = f"U+{ord(found[group]):04X} ({unicodedata.name(found[group]).lower()})"
            quote = "QUOTATION" in unicodedata.name(found[group])
            effect = "the quotes stay in the value" if quote else "the argument is misread"
            yield (warning if quote else error)(
                f"{word.partition('=')[0][:40]} contains {character}, so {effect}.",
                "Retype it with plain dashes, spaces and quotes.",
                origin_of(word, found.start(group)),
            )


def unexported(state: State) -> Iterator[Finding]:
    tree = state.files.tree
    if state.gap or not tree:
        return
    meant = [n for n in state.variables if n == "CUDA_VISIBLE_DEVICES" or n.startswith("NCCL_")]
    for name in meant[:50]:
        variable = state.variables[name]
        lost = "x" not in variable.flags and isinstance(variable.value, str)
        if lost and tree.text.count(name) == 1:
            message = f"{name} is assigned but not exported, so the launch does not get it."
            yield note(message, f"Write export {name}=...", variable.origin)
