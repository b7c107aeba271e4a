"""The environment that the `deepspeed` launcher passes to other hosts."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator

from trainguard.api import Document, Finding, Launch, error, has_hole, listed, rule, warning
from trainguard_deepspeed.readers.hosts import is_utf8, lines_of
from trainguard_deepspeed.readers.resources import SELECTION, Selection
from trainguard_deepspeed.sections import DEEPSPEED_LAUNCHER

_FORWARDED = ("NCCL", "PYTHON", "MLFLOW", "MV2", "UCX")
# Variables that libraries read inside a worker. Others may be meant only for the script.
_READ_BY_WORKERS = (
    r"(HF|HUGGINGFACE|TRANSFORMERS|TOKENIZERS|WANDB|TORCH|PYTORCH|CUDA|CUBLAS|CUDNN|OMP|MKL|GLOO"
    r"|TRITON|NVTE|FI|DS|XDG)_\w+|LD_LIBRARY_PATH|LD_PRELOAD"
)
_READ_BY_THE_LAUNCHER = ("CUDA_VISIBLE_DEVICES", "DS_ENV_FILE")


def _environment_files(selection: Selection) -> Iterator[Document]:
    env, files = selection.command.env, selection.command.files
    name = env["DS_ENV_FILE"].value if "DS_ENV_FILE" in env else ".deepspeed_env"
    home = [env["HOME"].value] if "HOME" in env else []
    for path in dict.fromkeys(files.resolve(os.path.join(each, name)) for each in (*home, ".")):
        if document := files.read_default(path):
            yield document


@rule("deepspeed-env-file", "error", needs=DEEPSPEED_LAUNCHER)
def env_file(launch: Launch) -> Iterable[Finding]:
    """A line of `.deepspeed_env` is not `NAME=value`.

    With several nodes, the launcher splits every line at `=`, so a blank line or a comment raises
    a `ValueError`. With pdsh, a comment that contains `=` comments out the rest of the remote
    command, and the job ends at once with status 0. After a byte-order mark, the first variable
    is lost.
    """
    selection = launch[SELECTION]
    if selection.backend is None:
        return
    through_shell = selection.backend == "pdsh"
    for document in _environment_files(selection):
        for number, line in enumerate(lines_of(document), 1):
            if fault := _line_fault(line, through_shell=through_shell):
                message = f"Line {number} of .deepspeed_env {fault[0]}."
                yield error(message, fault[1], document.at(number))
                break
        if document.text.startswith("\ufeff"):
            message = ".deepspeed_env starts with a byte-order mark, so its first variable is lost."
            yield warning(message, "Save the file without the mark.", document.start)


def _line_fault(line: str, *, through_shell: bool) -> tuple[str, str] | None:
    if not is_utf8(line):
        return "is not UTF-8, so the launcher fails to read it", "Save the file as UTF-8."
    if "=" not in line and not has_hole(line):
        kind = "has no `=`" if line.strip() else "is blank"
        return f"{kind}, so the launcher raises a ValueError", "Delete the line."
    if through_shell and line.lstrip().startswith("#"):
        return "comments out the command that pdsh runs, so no rank starts", "Delete the line."
    return None


@rule("deepspeed-env-not-forwarded", "warning", needs=DEEPSPEED_LAUNCHER)
def env_not_forwarded(launch: Launch) -> Iterable[Finding]:
    """A variable that the script exports does not reach the workers of a multi-node job.

    The launcher starts every rank through ssh or MPI, and forwards only names that start with
    `NCCL`, `PYTHON`, `MLFLOW`, `MV2` or `UCX`. Put the others in `.deepspeed_env`.
    """
    selection = launch[SELECTION]
    if selection.backend in (None, "slurm"):
        return
    if selection.flags.get("venv_script"):
        return  # that script runs on every host, and it may set the variables
    lost = [
        (name, setting)
        for name, setting in selection.command.env.entries.items()
        if setting.origin.file and setting.given and re.fullmatch(_READ_BY_WORKERS, name)
        if name not in _READ_BY_THE_LAUNCHER and not name.startswith(_FORWARDED)
    ]
    in_files = "\n".join(each.text for each in _environment_files(selection)) if lost else ""
    lost = [each for each in lost if not re.search(rf"(?m)^\W*(export )?{each[0]}\s*=", in_files)]
    if lost and not has_hole(re.sub("=.*", "", in_files)):
        names = listed(name for name, _ in lost)
        message = f"The deepspeed launcher does not forward {names} to the workers."
        yield warning(message, "Add a line NAME=value for each to .deepspeed_env.", lost[0][1])
