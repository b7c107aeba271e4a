"""Number formats that the GPU does not support."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import (
    Finding,
    Launch,
    rule,
    warning,
)
from trainguard.hardware import supports
from trainguard_accelerate.phases import (
    TRAINING_ARGUMENTS_SET,
)
from trainguard_accelerate.sections import (
    caller_arguments,
)


@rule("accelerate-precision-unsupported", "warning", phases=[TRAINING_ARGUMENTS_SET])
def precision_unsupported(launch: Launch) -> Iterator[Finding]:
    """The GPU does not support the number format of `mixed_precision` or of the Trainer's `bf16`.

    Below compute capability 8.9, Accelerate trains in fp16 instead of fp8. Below 8.0, torch
    emulates bf16. The frameworks accept that, but the job does not use the tensor cores.
    """
    asked = launch.env.entries.get("ACCELERATE_MIXED_PRECISION")
    precision = str(asked.raw).lower() if asked else None
    if of_caller := caller_arguments(launch).precision:
        precision, asked = of_caller
    if asked is None or precision not in ("bf16", "fp8"):
        return
    gpu = launch.gpu.value
    if gpu.vendor != "nvidia" or supports(gpu, precision):
        return
    if precision == "fp8":
        message = f"The {gpu} does not support FP8, so with {asked} the job trains in fp16 instead."
        instead = "bf16" if supports(gpu, "bf16") else "fp16"
        yield warning(message, f"Ask for {instead}, or use an Ada, Hopper or later GPU.", asked)
    else:
        message = (
            f"The {gpu} does not support bf16, so with {asked.describe()} torch emulates it and"
            " does not use the tensor cores."
        )
        yield warning(message, "Ask for fp16, or use an Ampere or later GPU.", asked)
