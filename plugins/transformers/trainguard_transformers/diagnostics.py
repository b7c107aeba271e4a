"""Faults that the readers find while they convert values."""

from trainguard.api import diagnostic

FSDP_OPTION = diagnostic(
    "trainer-fsdp-option",
    "error",
    """The Trainer does not accept the options of its `fsdp` setting.

    The options are written in lower case. On the command line they must be one quoted word, as in
    `--fsdp "full_shard auto_wrap"`. Since transformers 5.10 the Trainer uses FSDP2 by default,
    and then it does not accept `hybrid_shard`, `hybrid_shard_zero2` or `no_shard`.
    """,
)
