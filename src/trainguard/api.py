"""What a plugin needs in order to write readers and rules."""

from trainguard.engine.rule import Rule, rule, rules_in
from trainguard.frameworks.flags import Flag, ParsedFlags, looks_like_flag, parse_flags
from trainguard.frameworks.tables import Table
from trainguard.model.command import Command, Placement, Word
from trainguard.model.files import Document, Files, InputError
from trainguard.model.findings import Finding, Repair, error, note, warning
from trainguard.model.holes import HOLE, has_hole, hole, shown
from trainguard.model.launch import Launch
from trainguard.model.settings import NOWHERE, NotKnown, Origin, Setting, Settings, Unknown, derive
from trainguard.util.suggest import either, nearest_divisors, nearest_multiples, nearest_name

__all__ = [
    "HOLE",
    "NOWHERE",
    "Command",
    "Document",
    "Files",
    "Finding",
    "Flag",
    "InputError",
    "Launch",
    "NotKnown",
    "Origin",
    "ParsedFlags",
    "Placement",
    "Repair",
    "Rule",
    "Setting",
    "Settings",
    "Table",
    "Unknown",
    "Word",
    "derive",
    "either",
    "error",
    "has_hole",
    "hole",
    "looks_like_flag",
    "nearest_divisors",
    "nearest_multiples",
    "nearest_name",
    "note",
    "parse_flags",
    "rule",
    "rules_in",
    "shown",
    "warning",
]
