"""Finds the Megatron that a script imports, and tells stock scripts from extensions and forks."""

from __future__ import annotations

import os
import re
from typing import Literal

from packaging.version import InvalidVersion, Version

from trainguard.api import Command, Launch, Release, Unknown, source_of
from trainguard_megatron.readers.recognition import has_stock_name
from trainguard_megatron.releases import FORK, MEGATRON_CORE, legacy_flags
from trainguard_megatron.sections import Script

_PACKAGE = MEGATRON_CORE.package
_FORK_PATH = re.compile(r"deepspeed|patch|mindspeed|swift|bigscience|flagscale", re.IGNORECASE)
_FORK_FLAG = re.compile(r"deepspeed|zero-stage|^--ds-|patch-|pp-partition")
# `from megatron import` is the layout before 0.6, which most forks keep.
_FORK_IMPORT = (
    r"(?m)^(from megatron import|(from|import) (deepspeed|megatron_patch|mindspeed|flagscale))"
)
_ADDS_FLAGS = r"add_argument\(|extra_args_provider=(?!add_modelopt_args)"
# A training script adds a few flags, which seldom concern the model's layout. A fork has many.
_MOST_OWN_FLAGS, _MOST_LAYOUT_FLAGS = 6, 2
_LAYOUT_FLAG = re.compile(r"parallel|pipeline|layer|stage|expert|moe|batch|seq|head|fused|comm")
_MOST_FOLDERS = 20


def identify(launch: Launch, command: Command, own_flags: set[str]) -> Script:
    """`own_flags` are those that no tested release has, and that are not misspellings."""
    path, source = command.words[0].text, source_of(launch)
    release, named = release_of(launch), has_stock_name(path)
    kind = kind_of(launch, release)
    known = kind == "extended" and launch.versions.text(_PACKAGE) is not None
    if known and source.mentions(r"megatron\.training"):
        own_flags = own_flags - legacy_flags()  # an old launch line for a new Megatron
    own_world = _own_world(launch, named, own_flags)
    most = _MOST_LAYOUT_FLAGS if any(map(_LAYOUT_FLAG.search, own_flags)) else _MOST_OWN_FLAGS
    if (
        (len(own_flags) > (most if known else 0) and kind != "newer")
        or own_flags & legacy_flags()
        or any(map(_FORK_FLAG.search, own_flags))
        or _FORK_PATH.search(path)
        or source.mentions(_FORK_IMPORT)
    ):
        return Script(MEGATRON_CORE.unknown(FORK), "fork", True, own_world)
    if kind != "extended":
        return Script(release, kind, True, own_world)
    # If the release is not known, a script with a stock name may come from any copy of Megatron.
    stock = named and known and not own_flags and not source.mentions(_ADDS_FLAGS)
    return Script(release, "stock" if stock else "extended", True, own_world, pretrains=named)


def kind_of(launch: Launch, release: Release) -> Literal["extended", "fork", "newer"]:
    """Return the kind of a script that shows no sign of a fork."""
    if not release.untested:
        return "extended"
    try:
        newer = Version(launch.versions.text(_PACKAGE) or "") > MEGATRON_CORE.versions[-1]
    except InvalidVersion:
        return "fork"
    return "newer" if newer else "fork"


def release_of(launch: Launch) -> Release:
    """Return the job's release. A checkout that the script imports wins over the installed one."""
    if launch.program and (found := _checkout(launch, launch.program)):
        version, file = found
        stated = launch.versions.text(_PACKAGE) or ""
        if not re.match(rf"{re.escape(version.rpartition('.')[0])}\.[1-9]", stated):
            launch.versions = launch.versions.assuming(_PACKAGE, version, f"read from {file}")
    return MEGATRON_CORE.of(launch)


def _checkout(launch: Launch, program: Command) -> tuple[str, str] | None:
    """Return the version of the checkout that the program imports, and the file that shows it."""
    python_path = launch.env.setting("PYTHONPATH").raw
    folders = python_path.split(":")[:_MOST_FOLDERS] if isinstance(python_path, str) else []
    for folder in dict.fromkeys([os.path.dirname(program.words[0].text), *folders, ""]):
        file = os.path.join(folder, "megatron/core/package_info.py")
        text = program.files.text_at_hand(file) or ""
        numbers = dict(re.findall(r"(?m)^(MAJOR|MINOR|PATCH) = (\d{1,4})\b", text))
        if {"MAJOR", "MINOR"} <= set(numbers):
            patch = numbers.get("PATCH", "0")
            # The main branch has the number X.Y.0 both before and after that release is made.
            commit = "+unknown" if patch == "0" else ""
            return f"{numbers['MAJOR']}.{numbers['MINOR']}.{patch}{commit}", file
        file = os.path.join(folder, "megatron/arguments.py")
        if program.files.text_at_hand(file):
            return "0.0.0", file  # the layout from before Megatron-Core
    return None


def _own_world(launch: Launch, named: bool, own_flags: set[str]) -> Unknown | None:
    for name in sorted(own_flags):
        if re.search("parallel|hetero", name) and name != "--no-pipeline-parallel":
            return Unknown(f"{name} may divide the ranks in its own way")
    if launch.launcher == "python" and not named:
        return Unknown("the program may start ranks of its own")
    return None
