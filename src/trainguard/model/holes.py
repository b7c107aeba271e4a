"""Text with unknown parts.

A hole stands for text that only the running job knows, such as `$SLURM_JOB_ID`. It is kept inside
the string, between two Unicode noncharacters, so it survives concatenation, `eval`, heredocs and
`sed`, and two paths built from the same hole still compare equal.
"""

import re

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
HOLE = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")

# These count as letters, so a label with them is still one word. In the label of a described hole,
# the first stands before each word, and the second before a number that makes the label unique.
_SPACE, _NUMBER = "\u02cd", "\u02d0"


def hole(label: str) -> str:
    """Return a hole named `label`. It is one word to the shell, to JSON and to YAML."""
    return _OPEN + re.sub(r"\W", "_", label) + _CLOSE


def described(phrase: str, number: int = 1) -> str:
    """Return a hole for something other than a variable, such as "the output of awk".

    Holes with the same phrase stand for the same text only if their numbers are equal too.
    """
    words = "".join(_SPACE + word for word in phrase.split())
    return hole(words if number == 1 else f"{words}{_NUMBER}{number}")


def description(label: str) -> str | None:
    """Return the phrase in the label of a described hole, or None for a variable's label."""
    if not label.startswith(_SPACE):
        return None
    return label[1:].partition(_NUMBER)[0].replace(_SPACE, " ")


def has_hole(text: str) -> bool:
    return _OPEN in text


def shown(text: str) -> str:
    """Spell each hole for people: as `${label}`, or as `<phrase>` if it is described."""
    return HOLE.sub(_spelling, text) if _OPEN in text else text


def _spelling(found: re.Match[str]) -> str:
    phrase = description(found[1])
    return f"<{phrase}>" if phrase else f"${{{found[1]}}}"


# What `hostname` prints on the first node, and the phrases of holes that rules need to recognise.
FIRST_HOST = hole("hostname")
OWN_ADDRESS = "the address of the node itself"
RANDOM_VALUE = "a random value"


def mentions(text: str, phrase: str) -> bool:
    """Return whether `text` holds a hole with this description."""
    return any(description(label) == phrase for label in HOLE.findall(text))
