"""Parses the words after `accelerate launch`."""

from __future__ import annotations

from trainguard.api import CommandLine, FlagTable, Settings, Word, boolean


def read_command_line(
    table: FlagTable, words: tuple[Word, ...], settings: Settings
) -> tuple[CommandLine, list[tuple[Word, Word]]]:
    """Add the flags to `settings`. Return the line, and each switch that was given a value.

    The launcher would take such a value for the script. It is skipped here, so that the rest of
    the line is still read as the user meant it. So is the value of an unknown flag.
    """
    problems = []
    valued_switches = []
    while True:
        part = table.parse(words, stop_at_positional=True)
        settings.entries.update(part.settings.entries)
        settings.gap = settings.gap or part.settings.gap
        problems += part.problems
        if not 1 < len(part.rest) < len(words):
            break
        flag, value = words[-len(part.rest) - 1], part.rest[0]
        if any(each.is_missing_flag and each.name == flag.text for each in part.problems):
            if value.text.endswith(".py"):
                break
        elif _is_switch_with_value(table, flag, value):
            valued_switches.append((flag, value))
        else:
            break
        words = part.rest[1:]
    return CommandLine(settings, problems, part.rest), valued_switches


def _is_switch_with_value(table: FlagTable, word: Word, value: Word) -> bool:
    flag = table.flags.get(word.text)
    if flag is None or flag.nargs != 0 or flag.key in ("module", "no_python"):
        return False
    meaning = boolean().convert(value.setting(word.text))
    return meaning is not None and meaning.known
