"""Flags that Megatron's parser will refuse, each with what was probably meant."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from packaging.version import Version

from trainguard.api import (
    Finding,
    ParsedFlags,
    Word,
    error,
    has_hole,
    looks_like_flag,
    nearest_name,
    note,
)
from trainguard_megatron.args import Program
from trainguard_megatron.readers.schema import every_flag, legacy_flags, table

_EXITS = "so every rank exits at argument parsing"


def name_of(word: Word) -> str:
    return word.text.partition("=")[0]


def in_no_release(word: Word) -> bool:
    name = name_of(word)
    return looks_like_flag(word.text) and not has_hole(name) and name not in every_flag()


def intended(name: str) -> str | None:
    """The flag that `name` misspells or abbreviates."""
    flags = every_flag()
    plain = "--" + name.lstrip("-").lower().replace("_", "-")
    if plain in flags:
        return plain
    if len(plain) < 9 or name in legacy_flags():
        return None
    longer = [each for each in flags if each.startswith(plain)]
    if len(longer) == 1:
        return longer[0]
    # Comparing with a thousand flags is slow, and a slip keeps the length and one of the ends.
    near = [
        each
        for each in flags
        if abs(len(each) - len(plain)) <= 1 and (each[:6] == plain[:6] or each[-4:] == plain[-4:])
    ]
    return nearest_name(plain, near, cutoff=0.92)


def unknown_flags(words: Iterable[Word], meant: dict[str, str], program: Program) -> list[Finding]:
    findings = []
    for word in words:
        name = name_of(word)
        if name not in meant:
            message = f"No Megatron release defines {name}, so the script itself must."
            findings.append(note(message, f"If it does not, remove {name}.", word.origin))
            continue
        certain = program.kind == "stock"
        message = (
            f"Megatron has no flag {name}, and takes no abbreviations or underscores, {_EXITS}."
            if certain
            else f"Megatron has no flag {name}; it fails unless the script defines it."
        )
        fix = f"Write {meant[name]}."
        if name == "--local_rank":
            fix += " If the deepspeed launcher adds it, give that --no_local_rank, or use torchrun."
        findings.append((error if certain else note)(message, fix, word.origin))
    return findings


def out_of_release(word: Word, release: Version, *, stock: bool) -> Finding:
    """A flag that some release has, and this one lacks."""
    name = name_of(word)
    if removed := table().removed_in(name, release):
        history = f"was removed in Megatron-Core {removed}"
        fix = f"Remove {name}, or use a release before {removed}."
    elif name in legacy_flags():
        history = f"was removed before Megatron-Core {table().releases[0]}"
        fix = f"Remove {name}, or use the flag that replaced it."
    else:
        added = table().added_in(name, release)
        history = f"first appears in Megatron-Core {added}"
        fix = f"Remove {name}, or use {added} or later."
    if stock:
        return error(f"{name} {history} and this is {release}, {_EXITS}.", fix, word.origin)
    message = f"{name} {history} and this is {release}; it fails unless the script defines it."
    return note(message, fix, word.origin)


def malformed(words: Sequence[Word], parsed: ParsedFlags) -> list[Finding]:
    """`words` start with the program."""
    findings = [
        error(f"{name_of(word)} {cause}, {_EXITS}.", "Correct its values.", word.origin)
        for word, cause in parsed.malformed
    ]
    if parsed.unrecognized or parsed.malformed or parsed.settings.gap:
        return findings
    stray = set(map(id, parsed.rest))
    for before, word in itertools.pairwise(words):
        # A blank word comes from a space after a backslash, which has a rule of its own.
        if id(word) in stray and word.text.strip():
            message = f"{word.text!r} after {before.text} is the value of no flag, {_EXITS}."
            return [error(message, "Remove it. A switch takes no value.", word.origin)]
    return []
