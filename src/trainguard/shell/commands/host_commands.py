"""Commands that ask about the machine, answered from what is known of the job's nodes."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainguard.model.holes import OWN_ADDRESS, RANDOM_VALUE, has_hole
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.syntax.text import Unsupported, unlines

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

_MAX_GPUS = 64
_GPU_COUNT = r"import torch ?[;\n] ?print\(torch\.cuda\.device_count\(\)\);?"


def hostname(shell: Shell, words: list[str]) -> Status:
    name = shell.host if len(words) == 1 else shell.session.result(OWN_ADDRESS, shell.host, *words)
    # `hostname -I` may list several addresses, but scripts take only the first.
    shell.session.single_words.add(name)
    shell.print(name, "\n")
    return True


def volatile(shell: Shell, words: list[str]) -> Status:
    """A command whose result differs from call to call."""
    name = words[0].rpartition("/")[2]
    label = RANDOM_VALUE if name in ("shuf", "uuidgen") else f"the output of {name}"
    shell.print(shell.session.result(label, shell.session.budget.steps), "\n")
    return True


def _gpu_count(shell: Shell) -> int | None:
    count = (shell.placement.gpus_per_task or shell.placement.gpus_per_node).raw
    return count if isinstance(count, int) and count <= _MAX_GPUS else None


def nvidia_smi(shell: Shell, words: list[str]) -> Status:
    """List the job's GPUs. nvidia-smi ignores CUDA_VISIBLE_DEVICES."""
    options, count = " ".join(words[1:]), _gpu_count(shell)
    query = re.search(r"--query-gpu=(\S+)", options)
    if count is None or not (query or options in ("-L", "--list-gpus")) or "-i" in words:
        raise Unsupported
    lines = [query[1]] if query and "noheader" not in options else []
    for index in range(count):
        name = shell.session.result("the name of a GPU", options, index)
        shell.session.single_words.add(name)
        answers = {"index": str(index), "count": str(count)}
        lines.append(
            answers.get(query[1], name) if query else f"GPU {index}: {name} (UUID: {name})"
        )
    shell.print(unlines(lines))
    return True


def python_output(shell: Shell, words: list[str]) -> str | None:
    """Return what `python -c` prints, if it counts GPUs or does arithmetic."""
    if len(words) != 3 or words[1] != "-c":
        return None
    code = words[2].strip()
    if re.fullmatch(_GPU_COUNT, code):
        count, visible = _gpu_count(shell), shell.state.exported().get("CUDA_VISIBLE_DEVICES")
        if visible and not has_hole(listed := str(visible.value)):
            return str(min(len(re.findall("[^,]+", listed)), count or _MAX_GPUS))
        return (
            shell.session.result("the number of GPUs") if visible or count is None else str(count)
        )
    if code.startswith("print(") and code.endswith(")"):
        from trainguard.shell.commands.calculators import evaluate

        try:
            return str(evaluate(code[5:]))
        except Unsupported:
            return None
    return None
