"""Slips in a shell script that break its launch."""

from collections.abc import Iterable

from trainguard.engine.rule import rule
from trainguard.model.findings import Finding
from trainguard.model.launch import Launch


@rule("shell-space-after-backslash", "error")
def space_after_backslash(launch: Launch) -> Iterable[Finding]:
    """A space follows the backslash that should continue a launch command.

    The backslash then escapes the space, not the line end. The launch starts without the lines
    below, and with a stray argument. Delete everything after the backslash. Where no line is lost,
    this is a warning.
    """
    return launch.noticed.get("shell-space-after-backslash", ())


@rule("shell-comment-in-continuation", "error")
def comment_in_continuation(launch: Launch) -> Iterable[Finding]:
    """A comment stands between the lines of a launch command.

    A comment ends the command, even if it ends in a backslash itself, so the launch starts without
    the arguments below it. Move the comment, or keep the arguments in an array, where comments are
    safe. A comment after the last argument is harmless and is not reported.
    """
    return launch.noticed.get("shell-comment-in-continuation", ())


@rule("shell-missing-backslash", "error")
def missing_backslash(launch: Launch) -> Iterable[Finding]:
    """A line of flags follows a launch command and is not joined to it.

    The launch starts without those flags, and bash then tries to run them as a command. Add the
    backslash, and leave no blank line after it. Flags that a blank line sets apart from a finished
    command are a warning.
    """
    return launch.noticed.get("shell-missing-backslash", ())


@rule("shell-assignment-as-command", "error")
def assignment_as_command(launch: Launch) -> Iterable[Finding]:
    """`NAME=value` stands where the name of a launch's program should.

    Bash takes it for an assignment only where it is written at the start of a command. Out of a
    variable, as in `CMD="A=1 torchrun ..."; $CMD`, or after `srun`, it is looked up as a program
    and not found. Put `env` before it, or export it.
    """
    return launch.noticed.get("shell-assignment-as-command", ())


@rule("shell-spaced-assignment", "error")
def spaced_assignment(launch: Launch) -> Iterable[Finding]:
    """An assignment has a space next to its `=`.

    Bash takes `GPUS = 8` for a command, does not find it, and goes on without the value. It is an
    error if the script needs the variable and nothing else has set it, and otherwise a warning.
    """
    return launch.noticed.get("shell-spaced-assignment", ())


@rule("shell-lookalike-character", "error")
def lookalike_character(launch: Launch) -> Iterable[Finding]:
    """A launch command holds a typographic dash, space or quote in place of the plain one.

    They come with text that is pasted from a web page or a document. To bash and to the program
    they are letters, so the flag is not seen as one. Curly quotes stay in the value, which is a
    warning. Retype the character.
    """
    return launch.noticed.get("shell-lookalike-character", ())


@rule("shell-variable-not-exported", "note")
def variable_not_exported(launch: Launch) -> Iterable[Finding]:
    """CUDA_VISIBLE_DEVICES or an NCCL variable is assigned, but never exported or used.

    The launch does not get it, unless the job's environment already exports the same name. Write
    `export` before it, or put it on the launch's own line.
    """
    return launch.noticed.get("shell-variable-not-exported", ())


@rule("shell-crlf", "error")
def crlf(launch: Launch) -> Iterable[Finding]:
    """A script has Windows line ends.

    sbatch refuses such a script. Bash keeps the carriage return in each line's last word, so
    paths are not found and no line continues. Convert the file with `dos2unix`. The rest of the
    script is checked as if that had been done. It is a warning in a sourced file, and where only
    the last arguments of commands are affected.
    """
    return launch.noticed.get("shell-crlf", ())


@rule("shell-byte-order-mark", "error")
def byte_order_mark(launch: Launch) -> Iterable[Finding]:
    """A script starts with a byte-order mark.

    The mark hides the `#!` line, so sbatch refuses the script. Bash fails on the first line and
    goes on, which is a warning. Save the file as UTF-8 without the mark.
    """
    return launch.noticed.get("shell-byte-order-mark", ())


@rule("shell-syntax", "error")
def syntax(launch: Launch) -> Iterable[Finding]:
    """A script has a syntax error after a launch.

    Bash runs the commands before the error and then stops with a failure. `bash -n FILE` shows it
    too. An error before any launch makes the file unusable input instead.
    """
    return launch.noticed.get("shell-syntax", ())
