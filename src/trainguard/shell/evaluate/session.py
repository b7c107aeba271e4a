"""What one reading collects, shared by the script and every shell that it starts."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence

from trainguard.engine.rule import Rule
from trainguard.launchers.names import LauncherNames
from trainguard.model.command import Command
from trainguard.model.files import Document
from trainguard.model.findings import Finding
from trainguard.model.holes import HOLE, described, hole
from trainguard.model.settings import NOWHERE, Origin, Unknown
from trainguard.shell.limits import Budget

_MOST_FINDINGS = 50


def place(origin: Origin) -> str:
    if not origin.file:
        return "the command line"
    return f"{origin.file}:{origin.line}" if origin.line else origin.file


class Session:
    """`handlers` maps a command's name to the "module:function" that emulates it.

    A variable or argument that nothing sets is presumed absent where the script provides for that,
    as in `[ -z "$X" ]`. A `cautious` session presumes nothing.
    """

    def __init__(
        self, handlers: Mapping[str, str], launchers: LauncherNames, cautious: bool = False
    ) -> None:
        self.handlers = handlers
        self.launchers = launchers
        self.cautious = cautious
        self.budget = Budget()
        self.commands: list[Command] = []
        self.command_numbers = itertools.count(1)
        # The numbers of each job and command started with `&` since the script last waited.
        self.running: list[tuple[int, int]] = []
        self.findings: dict[Rule, list[Finding]] = {}
        self.unread: list[Unknown] = []
        # The command that is being read.
        self.origin = NOWHERE
        # How many commands so far look like the start of a job.
        self.launches = 0
        self.presumptions = 0
        # How many unknown conditions enclose the current command.
        self.uncertainty = 0
        # The functions and files that are running.
        self.calls: list[str] = []
        # Whether the script starts a launch on some nodes by hand.
        self.placed_by_hand = False
        # The texts that a hole may be, if a branch made it.
        self.choices: dict[str, Sequence[str]] = {}
        # Holes that are known to be one word each, such as the names of nodes.
        self.single_words: set[str] = set()
        # The program that each hole from `which` stands for.
        self.program_paths: dict[str, str] = {}
        # The contents of the files that the script has read.
        self.file_texts: dict[str, None] = {}
        self.absent_variables: set[str] = set()
        self._holes: dict[Hashable, str] = {}
        self._uses: dict[str, int] = {}

    def report(self, rule: Rule, finding: Finding) -> None:
        findings = self.findings.setdefault(rule, [])
        if len(findings) < _MOST_FINDINGS and all(
            each.origin != finding.origin for each in findings
        ):
            findings.append(finding)

    def note_file_text(self, document: Document) -> None:
        """Remember text that came from a file. What the script itself wrote does not count."""
        if document.start.file != self.origin.file:
            self.file_texts[document.text] = None

    def skip(self, reason: str, remedy: str | None = None) -> Unknown:
        """Record that part of the script was not read."""
        unknown = Unknown(f"{place(self.origin)}: {reason}", remedy)
        if len(self.unread) < _MOST_FINDINGS and unknown not in self.unread:
            self.unread.append(unknown)
        return unknown

    def result(self, label: str, *inputs: Hashable) -> str:
        """Return the hole for a result that `label` describes. Equal inputs give equal holes."""
        key = (label, inputs)
        if key not in self._holes:
            uses = self._uses[label] = self._uses.get(label, 0) + 1
            self._holes[key] = described(label, uses)
        return self._holes[key]

    def derived(self, label: str, *inputs: str) -> str:
        """Like `result`, but start with the first hole of `inputs`, which shows the cause."""
        cause = next(filter(None, map(HOLE.search, inputs)), None)
        return (cause[0] if cause else "") + self.result(f"the result of {label}", *inputs)

    def one_of(self, name: str, choices: Sequence[str]) -> str:
        """Return the hole for a value that depends on which branch the script takes."""
        unknown = self.result(f"the value of {name} after line {self.origin.line}", *choices)
        self.choices[unknown] = choices
        return unknown

    def absent(self, name: str) -> str:
        """The hole for a variable or argument that nothing sets."""
        unknown = hole(name)
        self.absent_variables.add(unknown)
        return unknown

    def presume(self) -> bool:
        """Return whether to assume that something which is missing here is missing for the job."""
        self.presumptions += 1
        return not self.cautious

    def is_empty(self, value: str) -> bool | None:
        if not value or HOLE.sub("", value):
            return not value
        if all(found[0] in self.absent_variables for found in HOLE.finditer(value)):
            return self.presume() or None
        return None

    def is_absent(self, value: str) -> bool:
        return value in self.absent_variables
