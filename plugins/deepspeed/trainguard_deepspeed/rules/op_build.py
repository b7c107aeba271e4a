"""DeepSpeed's ops, which it compiles when they are first used."""

from trainguard.api import diagnostic

OP_CANNOT_COMPILE = diagnostic(
    "deepspeed-op-cannot-compile",
    "error",
    """DeepSpeed must compile an op, such as FusedAdam or CPUAdam, and the node lacks the tools.

    It needs a C++ compiler, ninja and, for a GPU op, a CUDA toolkit of the same major version as
    torch's. This is reported only in a running job, because the login node may have other tools.
    """,
)
