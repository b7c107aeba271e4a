"""The one device probe."""

from __future__ import annotations

import sys
from typing import Any

from trainguard.hardware.catalogue import match
from trainguard.model.gpu import Gpu


def gpu_from_properties(properties: Any) -> Gpu:
    """Read `torch.cuda.get_device_properties`. What the device says overrides the catalogue."""
    name = str(properties.name)
    found = match(name)
    gpu = found[1]._replace(name=name) if found else Gpu(name, "nvidia")
    # CUDA builds of torch have gcnArchName too, and put the device's name in it.
    architecture = str(getattr(properties, "gcnArchName", "")).partition(":")[0]
    gfx = architecture if architecture.startswith("gfx") else gpu.gfx
    rocm = getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None)
    if gfx or isinstance(rocm, str) or {"amd", "radeon", "instinct"} & set(name.lower().split()):
        gpu = gpu._replace(vendor="amd", capability=None, gfx=gfx)
    else:
        gpu = gpu._replace(capability=(properties.major, getattr(properties, "minor", 0)))
    total = getattr(properties, "total_memory", None)
    if isinstance(total, int):
        gpu = gpu._replace(memory_bytes=total, torch_memory_bytes=total)
    return gpu


def probe_gpu() -> Gpu | None:
    """This process's current GPU. None until the job has initialised CUDA, which we never do."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return None
    return gpu_from_properties(cuda.get_device_properties(cuda.current_device()))
