"""Faults that the readers find in a job spec itself."""

from trainguard.api import diagnostic

SPEC_REFUSED = diagnostic(
    "job-spec-refused",
    "error",
    """Kubernetes, its operator, SkyPilot or PBS refuses the job spec.

    Examples are a number in `env` or `args` where Kubernetes needs a string, a PyTorchJob with no
    container named `pytorch`, a TrainJob that sets a `PET_*` variable, a GPU request that differs
    from its limit, a misspelt SkyPilot key, and a shell variable in a `#PBS` line. Only common
    mistakes are reported, so a spec without this finding may still be refused.
    """,
    evidence="the validation in each operator's source, and SkyPilot's task schema",
)

COMMAND_NOT_SPLIT = diagnostic(
    "job-command-not-split",
    "error",
    """One item of a container's `command` or `args` holds several arguments.

    Kubernetes starts the command without a shell, so nothing splits an item at its spaces. The item
    `--nnodes 2` is one argument, which the launcher does not recognise. Write `--nnodes=2`, give
    each word its own item, or run the whole line with `bash -c`.
    """,
    evidence="Kubernetes passes command and args to the container runtime as they are",
)

ITEMS_IGNORED = diagnostic(
    "job-command-items-ignored",
    "warning",
    """A container's command has more than one item after `bash -c`.

    Bash runs only the first item. The others become its arguments `$0`, `$1` and so on, which this
    script does not use. Join the items into one script.
    """,
)

DIRECTIVE_IGNORED = diagnostic(
    "pbs-directive-ignored",
    "warning",
    """A `#PBS` line that asks for nodes comes after the first command.

    qsub stops reading directives at the first line that is neither blank nor a comment. The job
    then gets the queue's default, which is usually one node. Move the line up.
    """,
)
