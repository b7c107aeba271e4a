"""Text with unknown parts.

A hole stands for text that only the running job knows, such as `$SLURM_JOB_ID`. It is kept inside
the string, between two Unicode noncharacters, so it survives concatenation, `eval`, heredocs and
`sed`, and two paths built from the same hole still compare equal.
"""

import re

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
HOLE = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")


def hole(label: str) -> str:
    """Return a hole named `label`. It is one word to the shell, to JSON and to YAML."""
    return _OPEN + re.sub(r"\W", "_", label) + _CLOSE


def has_hole(text: str) -> bool:
    return _OPEN in text


def shown(text: str) -> str:
    """Spell each hole as `${label}`, for people."""
    return HOLE.sub(r"${\1}", text) if _OPEN in text else text
