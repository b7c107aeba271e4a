"""The number formats that a GPU computes in."""

from __future__ import annotations

from trainguard.model.gpu import Gpu
from trainguard.model.settings import NotKnown, Unknown

# The first compute capability with each. From "fp8" on, these are Transformer Engine's own tests.
_SINCE = {
    "fp16": (5, 3),
    "bf16": (8, 0),
    "tf32": (8, 0),
    "fp8": (8, 9),
    "fp8-blockwise": (9, 0),
    "mxfp8": (10, 0),
    "fp4": (10, 0),
}
FEATURES = tuple(_SINCE)

# What is missing here depends on the ROCm release or on a port of the library.
_AMD = {
    "gfx90a": {"fp16": True, "bf16": True} | dict.fromkeys(FEATURES[2:], False),
    "gfx942": dict.fromkeys(FEATURES[:4], True) | {"mxfp8": False, "fp4": False},
    "gfx950": {"fp16": True, "bf16": True, "fp8": True},
}


def supports(gpu: Gpu, feature: str) -> bool:
    """Whether the hardware has one of FEATURES. Raises NotKnown where that cannot be known."""
    since = _SINCE[feature]
    if gpu.capability is None:
        answer = _AMD.get(gpu.gfx or "", {}).get(feature)
    elif feature == "mxfp8" and gpu.capability >= (12, 0):
        answer = False if gpu.capability[0] == 12 else None
    else:
        answer = gpu.capability >= since
    if answer is None:
        raise NotKnown(Unknown(f"it is not known whether the {gpu} supports {feature}"))
    return answer
