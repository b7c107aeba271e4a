"""Recognises tokens and passwords by their name or their form, and masks them.

This is the one definition of a secret, for `check`, for running jobs and for plugins. No such list
is complete, so `check` also masks every value that it does not know. See `checking.excerpts`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

MASK = "***"

# Every secret name contains one of these. Most texts contain none, which saves the full search.
_HINT = r"(?i:token|secret|pass|pwd|key|credential|webhook|auth|cookie|dsn|pat\b)"
_ALWAYS_SECRET = ("secret", "password", "passwd", "passphrase", "credential", "apikey", "webhook")
_SECRET_AT_THE_END = ("key", "pass", "sshpass", "pwd", "pat", "auth", "cookie", "dsn")
# These may follow the telling word, as in HF_TOKEN_WRITE.
_QUALIFIERS = r"\d+|write|read|ro|rw|base|b|id|value|prod|dev|test|old|new"
# In training, a token is more often a piece of text.
_TEXT_TOKEN = (
    r"\b(eos|eod|bos|pad|unk|sep|cls|mask|image|start|stop|end|per|max|num) token"
    r"|token (dispatcher|drop|loss|limit|len|length|count|budget|type|level)\b"
)

_VALUE = r"""\\?("[^"$\n]{1,4000}"|'[^'\n]{1,4000}'|["']?[^\s"'$\\-][^\s"'}]*)"""
_BLANK = r"(?:[ \t]|\\\r?\n)+"
# What comes before X in `--hub_token X`, `TOKEN=X`, `${TOKEN:-X}` or `"token": "X"`.
_NAME = (
    rf"(?<![\w.-])(?=[\w.-]{{0,80}}?{_HINT})"
    rf"""(?:(--?[\w.-]{{1,80}}){_BLANK}|([\w.-]{{1,80}})\\?["']?[ \t]*[=:]-?[ \t]*)"""
)
_LOGIN = (
    rf"(?:wandb login{_BLANK}(?:--\w+{_BLANK})*|(?:sshpass|docker login)\b[^\n]{{0,80}}?-p ?)"
    + _VALUE
)
_KEY_PREFIXES = [
    *("hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "sk-", "nvapi-"),
    *("xoxa-", "xoxb-", "xoxp-", "wandb_v1_"),
]
# The forms that give a secret away. A pattern is compiled only if a text has one of its marks. Its
# group is the text that stays.
_KNOWN_FORMS = (
    (["@"], r"""(://?)(?:[^\s/:@]{0,300}:[^\s"']{1,300}|[^\s/@]{1,300})(?=@)"""),
    (["?", "&"], r"""([?&][\w.-]{1,40}=)[^\s&"']+"""),
    (["hook"], r"""(//?hooks\.[\w.-]{1,80}/|/webhook\w{0,9}/)[^\s"']+"""),
    (["Bearer ", "Basic "], r"(\b(?:Bearer|Basic) )[\w.~+/=-]{8,}"),
    (
        _KEY_PREFIXES,
        rf"(\b(?:{'|'.join(_KEY_PREFIXES)}))(?=[\w-]{{0,99}}[A-Z\d])[\w-]{{20,300}}(?![\w.-])",
    ),
    (["AKIA", "ASIA"], r"(\bA[KS]IA)[A-Z\d]{16}"),
    (["eyJ"], r"(\beyJ)[\w-]{8,999}\.eyJ[\w.-]+"),
    # YAML takes an unquoted password that starts with * or ! for an alias or a tag, and quotes it.
    (["alias '", "tag '"], r"((?:alias|tag) '!?)(?=[^']{0,99}\d)[^'\s/]{8,}"),
    ([""], r"(?<![\w/@])()[\da-f]{40}\b"),
)
_SHORTEST_VALUE = 4
_LONGEST_PIECE = 64


def is_secret_name(name: str) -> bool:
    """Return whether a variable, flag or key, such as `HF_TOKEN` or `comet.api_key`, is a secret.

    Never print the value of such a setting, and never send it to another rank.
    """
    if not re.search(_HINT, name) or name in ("PWD", "OLDPWD"):
        return False
    if any(each in name.lower() for each in _ALWAYS_SECRET):
        return True
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]
    if re.search(_TEXT_TOKEN, " ".join(words)):
        return False
    while len(words) > 1 and re.fullmatch(_QUALIFIERS, words[-1]):
        words.pop()
    if words[-1] in _SECRET_AT_THE_END or words[-1].endswith("token"):
        return True
    return name.isupper() and "token" in words


class Secrets:
    """The secret values that have been seen, so that they are masked wherever they appear again.

    texts: scripts, configs or command lines, which are searched for values with a secret name.
    env: variables, of which those with a secret name are remembered.
    """

    def __init__(self, texts: Iterable[str] = (), env: Mapping[str, str] | None = None) -> None:
        self._values: set[str] = set()
        # The lengths of the values by their first characters. With this index, the time that
        # `hide` takes does not grow with the number of values.
        self._lengths: dict[str, set[int]] = {}
        for text in texts:
            self.learn_from(text)
        for name, value in (env or {}).items():
            self.learn(name, value)

    def learn_from(self, text: str) -> None:
        """Remember the values that `text` gives to secret names."""
        for name, (start, end) in _named_values(text):
            self._add_unless_ordinary(name, text[start:end].strip("\"'").lstrip("*&!"))

    def learn(self, name: str, value: str) -> None:
        """Remember `value` if `name` is that of a secret."""
        if is_secret_name(name):
            self._add_unless_ordinary(name, value.strip())

    def _add_unless_ordinary(self, name: str, value: str) -> None:
        # `--prompt_key question` names a column of a data set.
        is_column = name.endswith("key") and re.fullmatch("[a-z_]+", value)
        if is_column and not re.search("api|access|secret|private", name):
            return
        # A number, or a short word such as `True` or `text`, would be masked all over a message.
        if not value.isdigit() and len(value) >= (8 if value.isalpha() else 6):
            self.add(value)

    def add(self, value: str) -> None:
        """Mask `value` from now on, unless it has fewer than four characters."""
        # A long value is kept in pieces, which bounds the work for each position of a text.
        for start in range(0, len(value), _LONGEST_PIECE):
            end = start + _LONGEST_PIECE
            is_last = len(value) - end < _LONGEST_PIECE
            piece = value[start:] if is_last else value[start:end]
            if len(piece) >= _SHORTEST_VALUE:
                self._values.add(piece)
                self._lengths.setdefault(piece[:_SHORTEST_VALUE], set()).add(len(piece))
            if is_last:
                return

    def hide(self, text: str) -> str:
        """Return a message with stars in place of every secret."""
        text = _masked(text, self._occurrences(text))
        for marks, pattern in _KNOWN_FORMS:
            if any(mark in text for mark in marks):
                text = re.sub(pattern, rf"\g<1>{MASK}", text)
        # In a sentence, only `name=value` is certainly a value. "--hub_token needs a value" is not.
        named = _named_values(text) if "=" in text else ()
        return _masked(text, (span for _, span in named if text[span[0] - 1] == "="))

    def hide_in_source(self, line: str) -> str:
        """Return a line of a script or config with stars in place of every secret."""
        return self.hide(_masked(line, (span for _, span in _named_values(line))))

    def _occurrences(self, text: str) -> Iterator[tuple[int, int]]:
        for start in range(len(text)) if self._values else ():
            lengths = self._lengths.get(text[start : start + _SHORTEST_VALUE])
            # What follows two dashes is the name of a flag.
            if not lengths or text.endswith("--", 0, start):
                continue
            for end in (start + length for length in lengths):
                if text[start:end] in self._values and not _is_part_of_word(text, start, end):
                    yield start, end


def _is_part_of_word(text: str, start: int, end: int) -> bool:
    """A secret that is a short, ordinary word is not masked inside a longer name."""
    if end - start > 12 or not text[start:end].isalpha():
        return False
    return any(
        each.isalnum() or each == "_" for each in text[start - 1 : start] + text[end : end + 1]
    )


def _named_values(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield each secret name or login command, with the start and end of its value."""
    if re.search(_HINT, text):
        end = 0
        for found in re.finditer(_NAME, text):
            name = found[1] or found[2]
            # A key that is just called `key` usually selects something, as in Kubernetes.
            is_secret = found.start() >= end and name != "key" and is_secret_name(name)
            if is_secret and (value := re.compile(_VALUE).match(text, found.end())):
                end = value.end()
                yield name, value.span(1)
    if "login" in text or "sshpass" in text:
        yield from (("login", found.span(1)) for found in re.finditer(_LOGIN, text))


def _masked(text: str, spans: Iterable[tuple[int, int]]) -> str:
    pieces: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not pieces:
            pieces += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*pieces, text[position:]])
