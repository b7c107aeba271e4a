"""A job as a scheduler runs it. A plugin makes one from a job spec, for the shell reader."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainguard.model.command import Placement, Word
from trainguard.model.files import Document
from trainguard.model.settings import Setting


class NodeCommand(NamedTuple):
    """What the scheduler runs on one node."""

    # A bash script, or the words of a command that runs without a shell.
    run: Document | Sequence[Word]
    # The variables that the node gets. Findings use each setting's own name and line.
    env: Mapping[str, Setting[str]] = {}
    # The node's host name, if the spec decides it.
    host: str | None = None


class Job(NamedTuple):
    first: NodeCommand
    placement: Placement
    # What the last node runs. Comparing it with the first shows which values differ between nodes.
    last: NodeCommand | None = None
    # Whether the job sees this machine's files and Python packages, as on a shared file system.
    shares_files: bool = False
    # Whether the job gets the variables of the shell that submits it.
    inherits_env: bool = False
    # Whether a source that cannot be read here may set any variable.
    has_unseen_env: bool = False
    # Variables that the node's image or profile will not set, although it may set others.
    never_preset: frozenset[str] = frozenset()
    # The folder on this machine that corresponds to the job's working directory, or its path there.
    directory: str | None = None
    # Files that the scheduler provides, by path.
    files: Mapping[str, Document] = {}
    # The holes that stand for one host each, so that lists of them can be counted and cut.
    hosts: Sequence[str] = ()
