"""What a plugin needs in order to write readers and rules."""

from trainguard.engine.rule import Phase, Rule, diagnostic, rule, rules_in
from trainguard.frameworks.config_files.config_file import ConfigFile, ConfigSyntaxError
from trainguard.frameworks.config_files.loading import (
    find_config,
    load_config,
    load_yaml_documents,
    read_config,
)
from trainguard.frameworks.diagnostics import CONFIG_NOT_FOUND, CONFIG_SYNTAX
from trainguard.frameworks.flag_table import CommandLine, FlagProblem, FlagTable, dest_of
from trainguard.frameworks.flags import Flag, ParsedFlags, looks_like_flag, parse_flags
from trainguard.frameworks.releases import Release, Releases
from trainguard.frameworks.script_source import ScriptSource, source_of
from trainguard.frameworks.tables import Facts, Table
from trainguard.frameworks.values import (
    INTEGER,
    NUMBER,
    TEXT,
    ValueType,
    boolean,
    invalid,
    one_of,
    value_type,
)
from trainguard.model.command import Command, Placement, Scheduler, Word
from trainguard.model.edits import Edit
from trainguard.model.files import Document, Files, InputError
from trainguard.model.findings import Finding, Repair, error, note, warning
from trainguard.model.holes import FIRST_HOST, HOLE, OWN_ADDRESS, described, has_hole, hole, shown
from trainguard.model.job import Job, NodeCommand
from trainguard.model.launch import Launch
from trainguard.model.sections import CONFIGURED_RANKS, Field, Section
from trainguard.model.settings import NOWHERE, NotKnown, Origin, Setting, Settings, Unknown, derive
from trainguard.reading.context import InputContext
from trainguard.reading.edits import edit_of, reread
from trainguard.util.redaction import is_secret_name
from trainguard.util.suggest import nearest_divisors, nearest_multiples, nearest_name
from trainguard.util.wording import counted, either, listed

__all__ = [
    "CONFIGURED_RANKS",
    "CONFIG_NOT_FOUND",
    "CONFIG_SYNTAX",
    "FIRST_HOST",
    "HOLE",
    "INTEGER",
    "NOWHERE",
    "NUMBER",
    "OWN_ADDRESS",
    "TEXT",
    "Command",
    "CommandLine",
    "ConfigFile",
    "ConfigSyntaxError",
    "Document",
    "Edit",
    "Facts",
    "Field",
    "Files",
    "Finding",
    "Flag",
    "FlagProblem",
    "FlagTable",
    "InputContext",
    "InputError",
    "Job",
    "Launch",
    "NodeCommand",
    "NotKnown",
    "Origin",
    "ParsedFlags",
    "Phase",
    "Placement",
    "Release",
    "Releases",
    "Repair",
    "Rule",
    "Scheduler",
    "ScriptSource",
    "Section",
    "Setting",
    "Settings",
    "Table",
    "Unknown",
    "ValueType",
    "Word",
    "boolean",
    "counted",
    "derive",
    "described",
    "dest_of",
    "diagnostic",
    "edit_of",
    "either",
    "error",
    "find_config",
    "has_hole",
    "hole",
    "invalid",
    "is_secret_name",
    "listed",
    "load_config",
    "load_yaml_documents",
    "looks_like_flag",
    "nearest_divisors",
    "nearest_multiples",
    "nearest_name",
    "note",
    "one_of",
    "parse_flags",
    "read_config",
    "reread",
    "rule",
    "rules_in",
    "shown",
    "source_of",
    "value_type",
    "warning",
]
