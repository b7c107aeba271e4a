"""Faults that the readers find while they convert values."""

from trainguard.api import diagnostic
from trainguard_accelerate.phases import FSDP_OPTIONS_SET, SIZES_SET

FSDP_INVALID_VALUE = diagnostic(
    "fsdp-invalid-value",
    "error",
    """An FSDP setting has a value that Accelerate does not accept.

    Every worker fails when it builds the FSDP plugin. Under FSDP2, `fsdp_reshard_after_forward`
    must be true or false; it cannot be a strategy or a group size. `fsdp_min_num_params` must be
    written in digits, because `1e8` reaches Python's `int()` as text.
    """,
    phases=[FSDP_OPTIONS_SET],
)

PARALLELISM_INVALID_VALUE = diagnostic(
    "accelerate-parallelism-value",
    "error",
    """A parallel size is not a whole number of at least 1.

    Accelerate never infers a size, so every worker raises ValueError for -1 or `auto`. It also
    raises ValueError for a `cp_comm_strategy` other than `allgather` or `alltoall`.
    """,
    phases=[SIZES_SET],
)
