"""Keeps tokens and passwords out of what is printed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

_NAME = r"(?:token|secret|passw(?:or)?d|credentials?|api-?key|[_-]key)"
# A value that its place gives away, as in `--hub_token X`, `TOKEN=${TOKEN:-X}` or `wandb login X`.
_NAMED = (
    rf"(?i)((?:{_NAME}[\"']?(?:[ \t]*[=:]-?[ \t]*|[ \t]+)|wandb login[ \t]+(?:--\w+[ \t]+)*"
    r"|(?:sshpass|docker login)\b[^\n]{0,80}?-p ?)\\?)"
    r"""("[^"$\n]+"|'[^'\n]+'|["']?[^\s"'$\\-][^\s"'}]*)"""
)
# A value that its form gives away. Each alternative has one group, for the text that stays.
_SHAPED = (
    r"(://?)[^\s/@]{1,300}(?=@)"
    r"|([?&][\w.-]{1,40}=)[^\s&\"']+"
    r"|(\b(?:Bearer|Basic) )[\w.~+/=-]{8,}"
    r"|(\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|nvapi-|wandb_v1_))(?=[\w-]{0,99}[A-Z\d])"
    r"[\w-]{20,300}(?![\w.-])"
    r"|(\bA[KS]IA)[A-Z\d]{16}"
    r"|((?<![\w/@]))[\da-f]{40}\b"
)
# Shorter values, such as `True` or `text`, are also ordinary words.
_SHORTEST = 8
_MOST_REMEMBERED = 100


class Secrets:
    """The values that scripts and the environment give to names such as HF_TOKEN."""

    def __init__(self, texts: Iterable[str] = (), env: Mapping[str, str] | None = None) -> None:
        values = {v for name, v in (env or {}).items() if re.search(f"(?i){_NAME}$", name)}
        for text in texts:
            values.update(found[2].strip("\"'") for found in re.finditer(_NAMED, text))
        likely = (each for each in values if len(each) >= _SHORTEST and not each.isdigit())
        self._values = sorted(likely, key=lambda each: (-len(each), each))[:_MOST_REMEMBERED]

    def hide(self, text: str) -> str:
        """`text`, with stars for these values and for whatever has the form of a secret."""
        for each in self._values:
            text = text.replace(each, "***")
        return re.sub(_SHAPED, lambda found: found[found.lastindex or 0] + "***", text)

    def hide_in_source(self, line: str) -> str:
        return re.sub(_NAMED, r"\1***", self.hide(line))
