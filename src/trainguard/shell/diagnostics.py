"""Faults that the shell reader finds while it reads a script."""

from trainguard.engine.rule import diagnostic

SPACE_AFTER_BACKSLASH = diagnostic(
    "shell-space-after-backslash",
    "error",
    """A space follows the backslash that should continue a launch command.

    The backslash then escapes the space, not the line end. The launch starts without the lines
    below, and with a stray argument. Delete everything after the backslash. Where no line is lost,
    this is a warning.
    """,
)

COMMENT_IN_CONTINUATION = diagnostic(
    "shell-comment-in-continuation",
    "error",
    """There is a comment between the lines of a launch command.

    A comment ends the command, even if it ends in a backslash itself, so the launch starts without
    the arguments below it. Move the comment, or keep the arguments in an array, where comments are
    safe. A comment after the last argument is harmless and is not reported.
    """,
)

MISSING_BACKSLASH = diagnostic(
    "shell-missing-backslash",
    "error",
    """A line of flags follows a launch command and is not joined to it.

    The launch starts without those flags, and bash then tries to run them as a command. Add the
    backslash, and leave no blank line after it. If a blank line separates the flags from a complete
    command, this is a warning.
    """,
)

ASSIGNMENT_AS_COMMAND = diagnostic(
    "shell-assignment-as-command",
    "error",
    """`NAME=value` is in the place where bash expects the name of a program.

    Bash treats it as an assignment only if it is written at the start of a command. If it comes
    from a variable, as in `CMD="A=1 torchrun ..."; $CMD`, or follows `srun`, it is looked up as a
    program and not found. Put `env` before it, or export it.
    """,
)

SPACED_ASSIGNMENT = diagnostic(
    "shell-spaced-assignment",
    "error",
    """An assignment has a space next to its `=`.

    Bash treats `GPUS = 8` as a command, does not find it, and continues without the value. It is an
    error if the script needs the variable and nothing else has set it, and otherwise a warning.
    """,
)

LOOKALIKE_CHARACTER = diagnostic(
    "shell-lookalike-character",
    "error",
    """A launch command contains a typographic dash, space or quote instead of the plain one.

    Such characters come with text that is pasted from a web page or a document. Bash and the
    program treat them as letters, so the flag is not recognised. Curly quotes stay in the value,
    which is a warning. Retype the character.
    """,
)

VARIABLE_NOT_EXPORTED = diagnostic(
    "shell-variable-not-exported",
    "note",
    """CUDA_VISIBLE_DEVICES or an NCCL variable is assigned, but never exported or used.

    The launch does not get it, unless the job's environment already exports the same name. Write
    `export` before it, or put it on the launch's own line.
    """,
)

CRLF = diagnostic(
    "shell-crlf",
    "error",
    """A script has Windows line ends.

    sbatch refuses such a script. Bash keeps the carriage return in each line's last word, so
    paths are not found and no line continues. Convert the file with `dos2unix`. The rest of the
    script is checked as if that had been done. It is a warning in a sourced file, and where only
    the last arguments of commands are affected.
    """,
)

BYTE_ORDER_MARK = diagnostic(
    "shell-byte-order-mark",
    "error",
    """A script starts with a byte-order mark.

    The mark hides the `#!` line, so sbatch refuses the script. Bash fails on the first line and
    continues, which is a warning. Save the file as UTF-8 without the mark.
    """,
)

SHELL_SYNTAX = diagnostic(
    "shell-syntax",
    "error",
    """A script has a syntax error after a launch.

    Bash runs the commands before the error and then stops with a failure. `bash -n FILE` shows it
    too. If the error comes before any launch, trainguard refuses the file instead.
    """,
)

SLURM_NO_INTERPRETER = diagnostic(
    "slurm-no-interpreter",
    "error",
    """A batch script's first line does not start with `#!`.

    sbatch refuses it with "This does not look like a batch script". Not even a blank line or a
    comment may come first. If the file has no `#!` line at all, this is a warning.
    """,
)

SLURM_DIRECTIVE_IGNORED = diagnostic(
    "slurm-directive-ignored",
    "warning",
    """sbatch does not read an `#SBATCH` line that asks for nodes, tasks or GPUs.

    sbatch reads only lines that start with exactly `#SBATCH`, and stops at the first that is
    neither blank nor a comment. The job then gets the default instead. A late line is not reported
    if an earlier one sets the same option.
    """,
)

SLURM_DIRECTIVE_VARIABLE = diagnostic(
    "slurm-directive-variable",
    "error",
    """An `#SBATCH` line takes a count of nodes, tasks or GPUs from a shell variable.

    To the shell the line is a comment, and sbatch reads it as plain text, so it refuses the value.
    Write the number, or give the option on sbatch's command line.
    """,
)

SLURM_DIRECTIVE_INVALID = diagnostic(
    "slurm-directive-invalid",
    "error",
    """An `#SBATCH` line contains a word that is neither an option nor its value.

    sbatch refuses the script with "Invalid directive found in batch script". The usual causes are
    spaces around `=`, a job name with a space, and a comment that does not start with `#`. It also
    refuses an option with underscores or capitals, such as `--ntasks_per_node`, and
    `--gres=GPU:2`.
    """,
)

SLURM_TASK_COUNT = diagnostic(
    "slurm-task-count",
    "error",
    """`--ntasks` is more than `--nodes` times `--ntasks-per-node`.

    The three options contradict each other. sbatch refuses the job with "Requested node
    configuration is not available". Remove `--ntasks`, and Slurm computes it.
    """,
)

SLURM_STEP_EXCEEDS_JOB = diagnostic(
    "slurm-step-exceeds-job",
    "error",
    """`srun` asks for more nodes or GPUs than the job has.

    A step runs inside its job's allocation, so srun fails at once, after the job has queued. Remove
    `--nodes` and `--gres` from the step, and it uses everything that the job has.
    """,
)

MPIRUN_EXCEEDS_JOB = diagnostic(
    "mpirun-exceeds-job",
    "error",
    """mpirun is told to start more tasks than fit on the job's nodes.

    With `-npernode` or `--map-by ppr:N:node`, Open MPI refuses a count that needs more nodes than
    the job has. The usual cause is `wc -l < $PBS_NODEFILE`, which counts slots and not hosts.
    """,
    evidence="Open MPI's manual on -npernode and ppr mapping",
)
