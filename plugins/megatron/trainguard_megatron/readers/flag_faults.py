"""Reports the flags that Megatron's parser will refuse, each with what was probably meant."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from trainguard.api import CommandLine, FlagProblem, Launch, Unknown, Word, error, note
from trainguard_megatron.diagnostics import FLAG_NOT_IN_RELEASE, FLAG_VALUE, UNKNOWN_FLAG
from trainguard_megatron.releases import FORK, MEGATRON_CORE, flags_of, legacy_flags
from trainguard_megatron.sections import SCRIPT

_EXITS = "Every rank exits while it parses its arguments."
_MAY_DEFINE = "The job fails unless the script defines this flag."
# A shorter name is too often a flag of the script's own.
_SHORTEST_TYPO = 9


def intended_flag(name: str) -> str | None:
    """Return the flag that `name` misspells or abbreviates."""
    table = flags_of(MEGATRON_CORE.unknown(FORK))
    plain = "--" + name.lstrip("-").lower().replace("_", "-")
    if plain in table.entries:
        return plain
    if len(plain) < _SHORTEST_TYPO or name in legacy_flags():
        return None
    longer = [each for each in table.entries if each.startswith(plain)]
    if len(longer) == 1:
        return longer[0]
    nearest = table.nearest(plain, cutoff=0.91)
    return nearest if nearest and abs(len(nearest) - len(plain)) <= 1 else None


def report_faults(
    launch: Launch, words: Sequence[Word], line: CommandLine, meant: dict[str, str]
) -> None:
    """`words` start with the program. `meant` maps each misspelt flag to the real one."""
    script = launch[SCRIPT]
    stock, release = script.kind == "stock", script.release
    if not script.is_upstream:
        reason, remedy = release.not_exact if release.untested else FORK
        launch.unread.append(Unknown(f"Megatron's own limits were left out, as {reason}", remedy))
        return
    if release.version is None:
        reason, remedy = release.not_exact
        launch.unread.append(Unknown(f"some of Megatron's flags were skipped: {reason}", remedy))
    for word in {each.flag_name: each for each in words if each.flag_name in meant}.values():
        _report_typo(launch, word, meant[word.flag_name], stock and release.version is not None)
    for problem in line.problems:
        if problem.is_missing_flag and problem.name not in meant:
            _report_missing(launch, problem, stock)
        elif problem.refused and (stock or not problem.refused[1].choices):
            launch.report(FLAG_VALUE, error(*flags_of(release).explain(problem), problem.origin))
        elif problem.kind == "malformed" and stock:
            message, fix = flags_of(release).explain(problem)
            launch.report(FLAG_VALUE, error(f"{message} {_EXITS}", fix, problem.origin))
    if stock and not line.settings.gap and all(each.refused for each in line.problems):
        _report_stray_word(launch, words, line)


def _report_typo(launch: Launch, word: Word, meant: str, certain: bool) -> None:
    name, fix = word.flag_name, f"Write {meant}."
    if name == "--local_rank":
        fix += " If the deepspeed launcher adds it, pass --no_local_rank, or use torchrun."
    message = f"Megatron has no flag {name}, and it accepts no abbreviations or underscores."
    if certain:
        launch.report(UNKNOWN_FLAG, error(f"{message} {_EXITS}", fix, word.origin))
    else:
        launch.report(UNKNOWN_FLAG, note(f"{message} {_MAY_DEFINE}", fix, word.origin))


def _report_missing(launch: Launch, problem: FlagProblem, stock: bool) -> None:
    name, release = problem.name, launch[SCRIPT].release
    if problem.kind != "unknown":
        message, fix = flags_of(release).explain(problem)
    elif name in legacy_flags():
        message = f"{name} was removed before Megatron-Core {MEGATRON_CORE.versions[0]}."
        fix = f"Remove {name}, or use the flag that replaced it."
    else:
        message = f"No Megatron release defines {name}. {_MAY_DEFINE}"
        fix = f"If the script does not define {name}, remove it."
        launch.report(UNKNOWN_FLAG, note(message, fix, problem.origin))
        return
    if stock:
        launch.report(FLAG_NOT_IN_RELEASE, error(f"{message} {_EXITS}", fix, problem.origin))
    else:
        launch.report(FLAG_NOT_IN_RELEASE, note(f"{message} {_MAY_DEFINE}", fix, problem.origin))


def _report_stray_word(launch: Launch, words: Sequence[Word], line: CommandLine) -> None:
    stray = set(map(id, line.rest))
    for before, word in itertools.pairwise(words):
        # A blank word comes from a space after a backslash, which has a rule of its own.
        if id(word) in stray and word.text.strip():
            message = f"{word.text!r} after {before.flag_name} belongs to no flag. {_EXITS}"
            fix = "Remove it. A switch takes no value."
            launch.report(FLAG_VALUE, error(message, fix, word.origin))
            return
