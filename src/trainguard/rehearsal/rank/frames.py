"""Tells the user's own code from libraries, and finds the user's line on the stack."""

from __future__ import annotations

import functools
import glob
import os
import sys
import sysconfig
from types import FrameType

from trainguard.rehearsal.rank.state import rank
from trainguard.rehearsal.result import Place

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")


@functools.cache
def _library_names() -> frozenset[str]:
    with_stand_ins = {module.partition(".")[0] for module, _ in rank.job.stand_ins}
    return frozenset({"torch", "trainguard", *rank.job.packages, *with_stand_ins})


@functools.cache
def is_user_code(module: str, path: str) -> bool:
    """A framework is a library even when it is a checkout beside the user's script."""
    package = module.partition(".")[0]
    if path.startswith("<") or package in _library_names():
        return False
    if module == "__main__" or (rank.job.is_module and package == rank.job.program.split(".")[0]):
        return True
    if path.startswith(_STANDARD_LIBRARY) or "-packages/" in path:
        return False
    root, found, _ = path.rpartition(f"/{package}/")
    return not (found and _holds_installed_packages(root))


@functools.cache
def _holds_installed_packages(folder: str) -> bool:
    """Whether the folder was filled by `pip install --target`."""
    return folder != rank.job.directory and bool(glob.glob("*.dist-info", root_dir=folder))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_user_frame(frame: FrameType) -> bool:
    return is_user_code(module_of(frame), frame.f_code.co_filename)


def is_our_frame(frame: FrameType) -> bool:
    package = module_of(frame).partition(".")[0]
    return package == "trainguard" or package in rank.job.packages


def user_place() -> Place:
    """Return the innermost line of the user's code that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_user_frame(frame):
            return Place(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return Place()


def calling_frame() -> FrameType:
    """Return the innermost frame that is not the rehearsal's own."""
    frame = sys._getframe(1)
    while frame.f_back and is_our_frame(frame):
        frame = frame.f_back
    return frame


def note_invented_value() -> None:
    departures = rank.report.departures
    departures.value_invented = departures.value_invented or user_place()
