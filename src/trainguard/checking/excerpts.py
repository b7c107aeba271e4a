"""Quotes a line of a script or config, with stars in place of the values that are not known.

The line may be shell, JSON or YAML. It is split into names with values, and single words. What does
not fit this pattern is masked too, so a mistake here hides too much rather than too little.
"""

from __future__ import annotations

import re

from trainguard.checking.masking import KnownSettings, plain_name
from trainguard.util.redaction import MASK

_WORD = r"""(?:\\"[^"]*\\"|"(?:[^"\\]|\\.)*"|'[^']*'|\$?\([^()]*\)|\\[^\s"]|[^\s"'\\;|&<>()])+"""
_NAME = r"[A-Za-z_][\w.-]*"
_PIECE = (
    # `NAME=value`, `--flag=value` or `--flag value`
    rf"""(?P<name>[+~-]{{0,2}}{_NAME})(?P<sign>\+?=(?![=(]))(?P<value>{_WORD})?"""
    rf"""|(?P<flag>--?{_NAME})(?:(?P<blank>\ +)(?!-)(?P<argument>{_WORD}))?"""
    # `key:` or `"key":`, with a value that is quoted or is one word
    rf"""|(?P<key>{_NAME})(?P<colon>\\?["']\ *:\ *|:\ +|:$|\+?=(?=\())"""
    r"""(?P<item>\\"[^"]*\\"|"(?:[^"\\]|\\.)*"|'[^']*'|[^\s"'\\,(){}\[\]]+)?"""
    r"""|(?P<word>(?:\$\{[^{}]*\}|[^\s"'`\\;|&<>(){}\[\],])+)"""
)
# A command, a config or an assignment inside a value.
_NESTED = r"""\s--?\w|^["']--|[{,]\s*\\?["']\w+\\?["']\s*:|^"?\$\(|^["']?(-\w\ )?\w+="""
_MOST_NESTED = 4
_VARIABLE = r"\$\(\([^$]*?\)\)|\$\{?[#!]?\w+(\[.\])?"
# Numbers, sizes and lists of them. A long run of digits may be a key.
_NUMERIC = r"(?:\d{1,12}(?!\d)(?:[eE](?=[-+\d])|[kKMGT]i?B?\b)?|[-+*/%.,:=@#$!{}()\[\]\\'\" ])*"
_PLAIN_WORDS = frozenset(
    """true false null none yes no on off auto if then elif else fi for in do done while case esac
    export local declare source set unset eval exec env cd echo cat tee time timeout nohup bash sh
    python python3 torchrun srun sbatch mpirun run exec launch activate conda uv docker apptainer
    singularity scontrol show hostname hostnames head tail eof #sbatch #pbs""".split()  # noqa: SIM905
)
# The schedulers' options and the frameworks' variables, which are not kept as settings.
_KNOWN_NAME = (
    r"(nccl|cuda|hip|rocr|gloo|omp|torch|pytorch|master|fsdp|accelerate)_\w+"
    r"|gres|gpus\w*|mem\w*|time|partition|constraint|job_name|nodelist"
)


def masked_line(line: str, known: KnownSettings, finding_text: str) -> str:
    """`finding_text` is the message and the fix. The values that they quote stay visible."""
    quoted = set(re.findall(r"""[^\s"'=]+""", finding_text))
    quoted |= {word.rstrip(".,;:?)").lstrip("(") for word in quoted}

    def is_visible(text: str) -> bool:
        bare = text.strip("\\\"'")
        if bare in known.values or bare in quoted or bare.lower() in _PLAIN_WORDS:
            return True
        if bare.rpartition("/")[2] in known.values and "/bin/" in bare:
            return True
        return re.fullmatch(_NUMERIC, re.sub(_VARIABLE, "", bare)) is not None

    def value_of(name: str, value: str, depth: int) -> str:
        key = plain_name(name)
        # The value of a known setting, such as a config in JSON, may hold settings that are not.
        if re.search(_NESTED, value):
            return mask(value, depth + 1) if depth < _MOST_NESTED else MASK
        is_known = key in known.names or re.fullmatch(_KNOWN_NAME, key)
        return value if is_known or is_visible(value) else MASK

    def piece(found: re.Match[str], depth: int) -> str:
        if word := found["word"]:
            starts_command = found.string[: found.start()].rstrip().endswith(("$(", "|", "&&"))
            is_command = starts_command and re.fullmatch(r"[a-z][a-z_-]{0,15}|[A-Z_]+", word)
            return word if is_command or is_visible(word) else MASK
        name, sign, value = (each or "" for each in _name_sign_value(found))
        is_random = all(re.search(kind, name) for kind in ("[a-z]", "[A-Z]", r"\d"))
        if is_random and name not in quoted:
            return MASK
        return name + sign + value_of(name, value, depth)

    def mask(text: str, depth: int) -> str:
        return re.sub(_PIECE, lambda found: piece(found, depth), text)

    return re.sub(r"\*\*\*(?: +\*\*\*)+", MASK, mask(line, 0))


def masked_python_line(line: str, finding_text: str) -> str:
    """Mask the strings and the comment in a line of Python. Names, such as keys, stay visible."""

    def piece(found: re.Match[str]) -> str:
        quote, text = found[1], found[2]
        if not quote:
            return f"# {MASK}"
        is_visible = text in finding_text or re.fullmatch(r"[a-z_.:-]{0,40}\d{0,2}|[A-Z_]+", text)
        return found[0] if is_visible else quote + MASK + quote

    return re.sub(r"""#.*|(["'])((?:\\.?|(?!\1)[^\\])*)(?:\1|$)""", piece, line)


def _name_sign_value(found: re.Match[str]) -> tuple[str | None, ...]:
    if found["name"]:
        return found.group("name", "sign", "value")
    if found["flag"]:
        return found.group("flag", "blank", "argument")
    return found.group("key", "colon", "item")
