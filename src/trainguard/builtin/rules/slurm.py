"""Requests that Slurm refuses or passes over."""

from collections.abc import Iterable

from trainguard.engine.rule import rule
from trainguard.model.findings import Finding
from trainguard.model.launch import Launch


@rule("slurm-no-interpreter", "error")
def no_interpreter(launch: Launch) -> Iterable[Finding]:
    """A batch script's first line does not start with `#!`.

    sbatch refuses it with "This does not look like a batch script". Not even a blank line or a
    comment may come first. If the file has no `#!` line at all, this is a warning.
    """
    return launch.noticed.get("slurm-no-interpreter", ())


@rule("slurm-directive-ignored", "warning")
def directive_ignored(launch: Launch) -> Iterable[Finding]:
    """An `#SBATCH` line for nodes, tasks or GPUs is one that sbatch does not read.

    sbatch reads only lines that start with exactly `#SBATCH`, and stops at the first that is
    neither blank nor a comment. The job then gets the default instead. A late line is not reported
    if an earlier one sets the same option.
    """
    return launch.noticed.get("slurm-directive-ignored", ())


@rule("slurm-directive-variable", "error")
def directive_variable(launch: Launch) -> Iterable[Finding]:
    """An `#SBATCH` line takes a count of nodes, tasks or GPUs from a shell variable.

    To the shell the line is a comment, and sbatch reads it as plain text, so it refuses the value.
    Write the number, or give the option on sbatch's command line.
    """
    return launch.noticed.get("slurm-directive-variable", ())


@rule("slurm-directive-invalid", "error")
def directive_invalid(launch: Launch) -> Iterable[Finding]:
    """An `#SBATCH` line holds a word that is neither an option nor its value.

    sbatch refuses the script with "Invalid directive found in batch script". The usual causes are
    spaces around `=`, a job name with a space, and a comment that does not start with `#`. It also
    refuses an option with underscores or capitals, such as `--ntasks_per_node`, and
    `--gres=GPU:2`.
    """
    return launch.noticed.get("slurm-directive-invalid", ())


@rule("slurm-task-count", "error")
def task_count(launch: Launch) -> Iterable[Finding]:
    """`--ntasks` is more than `--nodes` times `--ntasks-per-node`.

    The three cannot all hold. sbatch refuses the job with "Requested node configuration is not
    available". Leave `--ntasks` out, and Slurm works it out.
    """
    return launch.noticed.get("slurm-task-count", ())


@rule("slurm-step-exceeds-job", "error")
def step_exceeds_job(launch: Launch) -> Iterable[Finding]:
    """`srun` asks for more nodes or GPUs than the job has.

    A step runs inside its job's allocation, so srun fails at once, after the job has queued. Leave
    `--nodes` and `--gres` off the step, and it takes all that the job has.
    """
    return launch.noticed.get("slurm-step-exceeds-job", ())
