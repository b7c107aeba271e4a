"""Merges a recipe file and a command line into a tool's settings, and reports what it refuses."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from trainguard.api import (
    ConfigFile,
    Document,
    Files,
    Finding,
    FlagProblem,
    Launch,
    NotKnown,
    Origin,
    Setting,
    Unknown,
    Word,
    dest_of,
    error,
    find_config,
    has_hole,
    listed,
    looks_like_flag,
    note,
    parse_flags,
    read_config,
    warning,
)
from trainguard_recipes.diagnostics import DUPLICATE_KEY, INVALID_VALUE, UNKNOWN_KEY
from trainguard_recipes.readers.schema import Schema
from trainguard_recipes.readers.values import Conversion
from trainguard_recipes.releases import TRL_RELEASES
from trainguard_recipes.sections import ToolSettings

# Keys that people bring from an older release or from another tool, and what replaces them.
_RENAMED = {
    "max_seq_length": ("max_length", "cutoff_len", "sequence_len"),
    "max_length": ("cutoff_len", "sequence_len"),
    "evaluation_strategy": ("eval_strategy",),
    "torch_dtype": ("dtype",),
    "dtype": ("torch_dtype",),
    "warmup_ratio": ("warmup_steps",),
    "sft_type": ("tuner_type", "train_type"),
    "train_type": ("tuner_type",),
    "tuner_type": ("train_type",),
    "model_id_or_path": ("model",),
    "model_name_or_path": ("model", "base_model"),
    "batch_size": ("per_device_train_batch_size",),
    "per_device_train_batch_size": ("micro_batch_size",),
    "per_device_eval_batch_size": ("eval_batch_size",),
    "num_train_epochs": ("num_epochs",),
    "optim": ("optimizer",),
    "lr_scheduler_type": ("lr_scheduler",),
    "lora_rank": ("lora_r",),
    "lora_r": ("lora_rank",),
    "lora_target_modules": ("target_modules", "lora_target"),
}
_PLACEHOLDER = r"\$\{?\w|\{\{|^<.*>$"
_MOST_NAMED = 5


class Fate(NamedTuple):
    """What happens to a job that has an unknown key. `outcome` completes "..., so ..."."""

    severity: Callable[..., Finding]
    outcome: str


REFUSED = Fate(error, "the job stops when it reads its arguments")
DROPPED = Fate(warning, "it is ignored and the job trains without it")
# The user has allowed unknown keys, so only one that looks like a mistake is worth a warning.
TOLERATED = Fate(note, DROPPED.outcome)

# For a recipe that is checked alone: the module that would run it, and that module's arguments.
LoneProgram = tuple[str, list[Word]]


class Arguments:
    """What is added later overrides what was added before. `finish` adds the defaults."""

    def __init__(self, launch: Launch, schema: Schema, origin: Origin) -> None:
        self.launch = launch
        self.schema = schema
        self.title = schema.release.releases.title
        self.settings = ToolSettings(origin=origin)
        self._has_file = False
        self._unjudged: list[str] = []

    def give_up(self, reason: Unknown) -> None:
        """Record that some settings were not read, so that none is taken to be absent."""
        self.settings.gap = self.settings.gap or reason

    @contextlib.contextmanager
    def unless_unknown(self) -> Iterator[None]:
        """Leave the block, and give up, if something in it is not known."""
        try:
            yield
        except NotKnown as stop:
            self.give_up(stop.unknown)

    def open(self, files: Files, path: Setting[str], *, omegaconf: bool = False) -> ConfigFile:
        """Return the recipe that a setting names. Raises NotKnown if it cannot be read."""
        self._has_file = True
        return self.load(find_config(self.launch, files, path), omegaconf=omegaconf)

    def load(self, document: Document, *, omegaconf: bool = False) -> ConfigFile:
        self._has_file = True
        self.settings.origin = document.start
        is_json = (document.start.file or "").endswith(".json")
        config = read_config(self.launch, document, "json" if is_json else "yaml", self.title)
        refuses = omegaconf and not is_json and self.schema.release.version is not None
        for path in config.duplicates:
            message = f"{path[-1]} is set twice"
            fix = f"Keep one line for {path[-1]}."
            if refuses:
                message += f", and {self.title} refuses a file with a duplicate key."
                self.launch.report(DUPLICATE_KEY, error(message, fix, config.origin(*path)))
            else:
                message += ", and only the last value can take effect."
                self.launch.report(DUPLICATE_KEY, note(message, fix, config.origin(*path)))
        return config

    def add_keys(
        self, keys: Iterable[tuple[str, Setting[Any]]], convert: Conversion
    ) -> list[Setting[Any]]:
        """Add the settings whose key the parser knows, and return the others."""
        leftovers = []
        for key, setting in keys:
            if key not in self.schema.facts:
                leftovers.append(setting)
                continue
            if is_placeholder(self.launch, setting.raw):
                reason = Unknown(f"{key} holds a placeholder", "check the rendered file")
                setting = setting.holding(reason)
            if setting.known and setting.raw is not None:
                setting, fault = convert(key, setting, self.schema)
                if fault:
                    self.launch.report(INVALID_VALUE, fault)
            self.settings[key] = setting
        return leftovers

    def add_flags(self, words: Sequence[Word]) -> list[Word]:
        """Add what HfArgumentParser makes of a command line, and return the words left over."""
        table = self.schema.flag_table
        parsed = parse_flags(words, table.flags, abbreviations=True)
        leftovers = [*parsed.unrecognized, *parsed.rest]
        for word, cause in parsed.malformed:
            if cause.startswith("could match"):  # a prefix of several flags is none of them
                leftovers.append(word)
                continue
            if not self.schema.doubt:
                message = f"{name_of(word)} {cause}, so {REFUSED.outcome}."
                fix = f"Give {name_of(word)} a valid value, and check that no variable is empty."
                self.launch.report(INVALID_VALUE, error(message, fix, word.origin))
            else:
                self._unjudged.append(name_of(word))
            self.give_up(Unknown(f"{name_of(word)} {cause}"))
        for key, setting in parsed.settings.entries.items():
            self.settings[key] = self._typed(key, setting)
        if parsed.settings.gap:
            self.give_up(parsed.settings.gap)
        left = set(map(id, leftovers))
        return [word for word in words if id(word) in left]

    def _typed(self, key: str, setting: Setting[Any]) -> Setting[Any]:
        problems: list[FlagProblem] = []
        typed = self.schema.flag_table.typed(key, setting, problems)
        for refused, expected in filter(None, (problem.refused for problem in problems)):
            # From 1.6, TRL's copy of the parser takes these words for an optional value.
            is_trl = self.schema.release.releases is TRL_RELEASES
            if is_trl and str(refused.raw).lower() in ("none", "null"):
                return setting.holding(None)
            # A release that is not known may have more choices.
            if not (expected.choices and self.schema.doubt):
                message, fix = expected.refusal(refused)
                self.launch.report(INVALID_VALUE, error(message, fix, refused))
        return typed

    def reject_words(self, words: Sequence[Word], fate: Fate) -> None:
        """Report the words that the parser leaves over."""
        flags = [word for word in words if looks_like_flag(word.text)]
        for word in flags:
            self.reject(Setting(name_of(word), True, word.origin), fate)
        if words and not flags and not self.schema.unseen and not self.settings.gap:
            stray = words[0]
            # The shell reader reports a space after a backslash.
            if not (has_hole(stray.text) or stray.text.isspace()):
                message = f"The word '{stray.text}' belongs to no flag, so {fate.outcome}."
                fix = "Remove it, or put it in quotes together with the value before it."
                finding = fate.severity(message, fix, stray.origin)
                self.launch.report(UNKNOWN_KEY, finding)

    def reject(self, setting: Setting[Any], fate: Fate) -> None:
        """Report a key or a flag that the parser does not know."""
        name, key, schema = setting.name, dest_of(setting.name), self.schema
        if not name.startswith("-"):
            key = name
        history = schema.history(key)
        renamed = next((new for new in _RENAMED.get(key, ()) if new in schema.facts), None)
        meant = renamed or (None if history else schema.nearest(key, 0.9 if schema.doubt else 0.8))
        if meant and name.startswith("-"):
            meant = f"--{meant}"
        fix = f"Write {meant} in its place." if meant else f"Remove {name}."
        if history and not meant:
            fix = f"Remove {name}, or install a release that has it."
        if schema.doubt is None:
            message = f"{schema.release} does not know {name}, so {fate.outcome}."
            is_mistake = fate is TOLERATED and (history or meant)
            severity = warning if is_mistake else fate.severity
        elif schema.was_removed(key) or (meant and not renamed and not _extends(key, meant)):
            exception = "the script defines it" if schema.unseen else "the job's release has it"
            message = f"{self.title} does not know {name}. Unless {exception}, {fate.outcome}."
            severity = warning
        else:
            self._unjudged.append(name)
            return
        if history:
            message += f" {history[0].upper()}{history[1:]}."
        self.launch.report(UNKNOWN_KEY, severity(message, fix, setting))

    def finish(self, command: str = "") -> ToolSettings:
        settings, schema = self.settings, self.schema
        settings.command = command
        if settings.gap:
            self.launch.unread.append(settings.gap)
        else:
            prefix = "" if self._has_file else "--"
            for key in schema.facts:
                if key not in settings:
                    default = schema.default(key)
                    settings[key] = Setting(prefix + key, default, settings.origin, given=False)
        if doubt := schema.doubt:
            names = self._unjudged[:_MOST_NAMED]
            if len(self._unjudged) > _MOST_NAMED:
                names.append(f"{len(self._unjudged) - _MOST_NAMED} more")
            if names:
                reason = f"{listed(names)} may or may not be accepted: {doubt.reason}"
                self.launch.unread.append(doubt._replace(reason=reason))
            elif not schema.unseen:
                reason = f"the job's release may lack some of these settings: {doubt.reason}"
                self.launch.unread.append(doubt._replace(reason=reason))
        return settings


def is_placeholder(launch: Launch, value: object) -> bool:
    """A lone file may be a template that something fills in before the job reads it."""
    return launch.is_lone_config and isinstance(value, str) and bool(re.search(_PLACEHOLDER, value))


def path_word(document: Document) -> Word:
    return Word(document.start.file or "", document.start)


def name_of(flag: Word) -> str:
    """Return a flag's name as the user wrote it, which may be a key in a file."""
    return flag.spelling or flag.flag_name


def keys_in(config: ConfigFile, *path: str) -> list[tuple[str, Setting[Any]]]:
    """Return the keys of the file's top level, or of one of its blocks."""
    block = config.get(*path)
    return [
        (str(key), Setting(str(key), value, config.origin(*path, str(key))))
        for key, value in (block.items() if isinstance(block, dict) else ())
    ]


def _extends(key: str, meant: str) -> bool:
    """A longer name, such as dataset_configs, is more likely another key than a typo."""
    return key != dest_of(meant) and dest_of(meant) in key
