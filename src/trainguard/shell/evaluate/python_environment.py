"""Works out which Python environment a command runs in."""

from __future__ import annotations

import os
import re
import sys
from typing import TYPE_CHECKING

from trainguard.model.command import PythonEnvironment
from trainguard.model.holes import HOLE, has_hole, hole, shown
from trainguard.model.settings import Unknown
from trainguard.shell.evaluate.session import place

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

# Folders that scripts add to PATH for other tools than Python.
_TOOL_FOLDER = r"(?i)cuda|rocm|mpi|efa|slurm|gcc|cmake|nsight|cargo|pdsh|/\.local/bin"
_CONDA_ROOTS = ("miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba", ".conda")


def select(shell: Shell, environment: PythonEnvironment) -> None:
    """Make `environment` the active one. It hides whatever PATH holds at this point."""
    shell.state.python, shell.state.search_path = environment, shell.state.scalar("PATH") or ""


def unseen(shell: Shell, cause: str) -> PythonEnvironment:
    """Return an environment that cannot be inspected. `cause` completes "the job runs in ..."."""
    origin = shell.session.origin
    return PythonEnvironment(None, Unknown(f"the job runs in {cause} ({place(origin)})"), origin)


def at_prefix(shell: Shell, prefix: str) -> PythonEnvironment:
    """Return the environment whose `bin` folder is in `prefix`."""
    state = shell.state
    full = state.files.locate(prefix)
    if state.elsewhere:
        return state.python if state.python.unknown else unseen(shell, "another machine's files")
    if has_hole(full) or not os.path.isdir(full):
        return unseen(shell, f"the environment {shown(prefix)}, which cannot be found here")
    if os.path.realpath(full) == os.path.realpath(sys.prefix):
        return PythonEnvironment()
    return PythonEnvironment(full, None, shell.session.origin)


def conda_named(shell: Shell, name: str) -> PythonEnvironment:
    """Return the conda environment with this name or path."""
    if "/" in name:
        return at_prefix(shell, name)
    value = shell.state.scalar
    folders = [*(value("CONDA_ENVS_PATH") or "").split(":")]
    roots = [shell.state.conda_root, _two_up(value("CONDA_EXE") or ""), value("MAMBA_ROOT_PREFIX")]
    if home := value("HOME"):
        roots += [os.path.join(home, each) for each in _CONDA_ROOTS]
    if shell.state.conda_root and not os.path.isdir(shell.state.conda_root):
        roots, folders = [], []  # the script uses an installation that is not on this machine
    if name == "base":
        candidates = [root for root in roots[:3] if root]
    else:
        folders += [os.path.join(root, "envs") for root in roots if root]
        candidates = [os.path.join(folder, name) for folder in folders if folder]
    if found := next(filter(os.path.isdir, candidates), None):
        return at_prefix(shell, found)
    return unseen(shell, f"the conda environment {shown(name)}, which cannot be found here")


def source_activation(shell: Shell, path: str, arguments: list[str]) -> None:
    """Follow `source` of an activation script, without reading the script itself."""
    folder, name = os.path.split(path)
    if name in ("conda.sh", "mamba.sh"):
        shell.state.conda_root = _two_up(folder)
    elif name == "deactivate":
        select(shell, unseen(shell, "whichever environment is left after deactivate"))
    elif name == "activate" and (arguments or not folder):
        shell.state.conda_root = os.path.dirname(folder) or shell.state.conda_root
        select(shell, conda_named(shell, arguments[0] if arguments else "base"))
    elif name == "activate":
        select(shell, at_prefix(shell, _two_up(path) or "."))


def of_command(shell: Shell, program: str) -> PythonEnvironment:
    """Return the environment of a command whose first word is `program`."""
    environment = _found_by_path(shell, program)
    if program.startswith("python3.") and not environment.unknown:
        prefix = environment.prefix or sys.prefix
        if not os.path.exists(os.path.join(prefix, "bin", program)):
            return unseen(shell, f"the environment of {shown(program)}, which cannot be found here")
    return environment


def _found_by_path(shell: Shell, program: str) -> PythonEnvironment:
    if "/" in program and not program.endswith(".py"):
        return at_prefix(shell, _two_up(program) or ".")
    if HOLE.fullmatch(program):
        return unseen(shell, f"the environment of {shown(program)}, which is not known")
    path = shell.state.scalar("PATH") or ""
    if path == shell.state.search_path:
        return shell.state.python
    earlier = {*shell.state.search_path.split(":"), hole("PATH")}
    for folder in filter(None, path.split(":")):
        if folder in earlier:
            break
        full = shell.state.files.resolve(folder)
        if any(os.path.exists(os.path.join(full, name)) for name in ("python", program)):
            return at_prefix(shell, os.path.dirname(full))
        if not os.path.isdir(full) and not re.search(_TOOL_FOLDER, folder):
            return unseen(shell, f"whichever environment {shown(folder)} in PATH selects")
    return shell.state.python


def _two_up(path: str) -> str:
    return os.path.dirname(os.path.dirname(path))
