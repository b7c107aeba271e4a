"""Faults that the reader finds while it parses Megatron's flags."""

from trainguard.api import diagnostic

UNKNOWN_FLAG = diagnostic(
    "megatron-unknown-flag",
    "error",
    """A flag is misspelt, or no release defines it.

    Megatron's parser accepts neither abbreviations nor underscores: it accepts `--local-rank`, but
    not `--local_rank`. A misspelling of a real flag is an error in one of Megatron-LM's own scripts
    on a known release. Any other unknown flag is a note, because a script may add flags.
    """,
)

FLAG_NOT_IN_RELEASE = diagnostic(
    "megatron-flag-not-in-release",
    "error",
    """A flag was removed before this release, or was added after it.

    The parser exits with status 2 on every rank. Remove the flag or change the release. In a
    script that is not one of Megatron-LM's own this is a note, because the script may define the
    flag.
    """,
)

FLAG_VALUE = diagnostic(
    "megatron-flag-value",
    "error",
    """A flag has no value, a value of the wrong type, or a choice that the release does not have.

    Counts must be written as whole numbers (`1000000`, not `1e6`), sizes must be positive, and a
    switch takes no value.
    """,
)
