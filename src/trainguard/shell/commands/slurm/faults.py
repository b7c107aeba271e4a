"""Reports requests that Slurm refuses or ignores."""

from __future__ import annotations

import re

from trainguard.model.files import Document
from trainguard.model.findings import error, warning
from trainguard.model.holes import has_hole
from trainguard.model.settings import Origin, Setting
from trainguard.shell import diagnostics
from trainguard.shell.commands.slurm.layout import counted
from trainguard.shell.commands.slurm.options import USED, Options
from trainguard.shell.evaluate.session import Session

_COUNTS = ("nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task", "gres")


def check_first_line(session: Session, script: Document) -> None:
    if not script.text.startswith("#!"):
        # With no #! line at all, the file may be meant for bash alone.
        misplaced = re.search(r"(?m)^[ \t]*#!", script.text.partition("#SBATCH")[0])
        message = "The first line does not start with #!, so sbatch refuses the script."
        fix = "Make #!/bin/bash the very first line."
        finding = (error if misplaced else warning)(message, fix, script.start)
        session.report(diagnostics.SLURM_NO_INTERPRETER, finding)


def check_directives(session: Session, live: Options, late: Options) -> None:
    for name in _COUNTS:
        if name in late and name not in live:
            message = f"{late[name]} comes after the first command, so sbatch ignores it."
            finding = warning(message, "Move it above the first command.", late[name])
            session.report(diagnostics.SLURM_DIRECTIVE_IGNORED, finding)
        if name in live and re.search(r"\$[{(A-Za-z_0-9]", str(live[name].raw)):
            message = f"sbatch does not expand variables in {live[name]}, so it refuses the value."
            fix = f"Write the number, or pass it on the command line: sbatch --{name}=..."
            session.report(diagnostics.SLURM_DIRECTIVE_VARIABLE, error(message, fix, live[name]))
    if "gres" in live and re.search(r"(^|,)GPU\b", str(live["gres"].raw)):
        message = f"{live['gres']} does not name a resource, so sbatch refuses the script."
        finding = error(message, "Write --gres=gpu:COUNT.", live["gres"])
        session.report(diagnostics.SLURM_DIRECTIVE_INVALID, finding)
    for name, setting in live.items():
        if name not in USED and (meant := name.lower().replace("_", "-")) in USED:
            message = f"sbatch has no option --{name}, so it refuses the script."
            session.report(
                diagnostics.SLURM_DIRECTIVE_INVALID, error(message, f"Write --{meant}.", setting)
            )


def check_unseen(session: Session, script: Document) -> None:
    """Report lines that are meant as directives, but that sbatch treats as comments."""
    for number, line in enumerate(script.text.split("\n", 200)[:200], 1):
        if line.strip()[:1] not in ("", "#"):
            return
        found = re.match(r"(?i)[ \t]*#sbatch[ \t]+(-[NnG]|--(nodes|ntasks|gpus|gres)\b)", line)
        if found and not line.startswith("#SBATCH"):
            message = f"sbatch treats the line with {found[1]} as a comment, and ignores it."
            fix = "Write #SBATCH in capitals, at the very start of the line."
            session.report(
                diagnostics.SLURM_DIRECTIVE_IGNORED, warning(message, fix, script.at(number))
            )


def check_leftover(session: Session, words: list[str], leftover: str, origin: Origin) -> None:
    # `<your account>` or `{ account }` is waiting to be filled in.
    if not any("<" in word or "{" in word or has_hole(word) for word in words):
        message = f"{leftover[:40]!r} does not belong to any option, so sbatch refuses the script."
        fix = "Quote a value that has spaces, put no space around =, and start a comment with #."
        session.report(diagnostics.SLURM_DIRECTIVE_INVALID, error(message, fix, origin))


def check_request(session: Session, options: Options, nodes: Setting[int]) -> None:
    tasks, per_node = counted(options, "ntasks"), counted(options, "ntasks-per-node")
    if not (tasks and per_node and tasks.known and per_node.known and nodes.known):
        return
    room = nodes.value * per_node.value
    if tasks.value > room and "nodes" in options:
        message = f"{tasks} is more than the {room} tasks that {nodes} and {per_node} allow"
        message += ", so sbatch refuses the job."
        fix = f"Set --ntasks={room}, or leave it out."
        session.report(diagnostics.SLURM_TASK_COUNT, error(message, fix, tasks))


def check_step(session: Session, wanted: Setting[int], held: Setting[int], what: str) -> None:
    if wanted.known and held.known and wanted.value > held.value:
        message = f"{wanted} asks for more {what} than the job has ({held}), so srun fails."
        fix = f"Ask for at most {held.value}, or allocate {wanted.value}."
        session.report(diagnostics.SLURM_STEP_EXCEEDS_JOB, error(message, fix, wanted))
