"""Reads the GPUs, memory and devices that a container asks for."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainguard.api import Origin, Placement, Setting, Unknown
from trainguard_jobs.readers.container import Container

if TYPE_CHECKING:
    from trainguard_jobs.readers.workload import Manifest

_GPUS = ("nvidia.com/gpu", "amd.com/gpu")
_MODEL_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator")
# On Google Cloud, the name without a size is the smaller model.
_GOOGLE_MODELS = {"nvidia-tesla-a100": "A100-40GB", "nvidia-tesla-v100": "V100-16GB"}


def placement(container: Container, manifest: Manifest) -> Placement:
    selector = container.template["spec"]["nodeSelector"]
    label = next((selector[key] for key in _MODEL_LABELS if selector[key]), None)
    model = None
    if label is not None:
        model = Setting(label.key, _GOOGLE_MODELS.get(label.text, label.text), label.origin)
    return Placement(
        gpus_per_node=_gpus(container, manifest),
        memory_per_node=_bytes(container.resources["limits"]["memory"].text),
        gpu_model=model,
    )


def _gpus(container: Container, manifest: Manifest) -> Setting[int]:
    for name in _GPUS:
        limit, request = (container.resources[key][name] for key in ("limits", "requests"))
        if request and request.count().known and request.count().raw not in (0, limit.count(0).raw):
            cause = f"requests asks for {request.count()}, but limits does not give the same number"
            manifest.refuse(
                cause, f"Set {name} under limits, and remove it from requests.", request
            )
            return request.count()
        if limit and limit.count().raw != 0:
            return limit.count()
    # With no limit, a pod may see no GPU, all GPUs, or those of a resource claim.
    stated = manifest.context.gpus_per_node
    unknown = Unknown("the container has no limit for nvidia.com/gpu", "--gpus-per-node")
    return stated if stated.known else stated.holding(unknown)


def _bytes(quantity: str) -> int | None:
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)(?:([kKMGT])(i?))?", quantity)
    if not found:
        return None
    power = "KMGT".index(found[2].upper()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power) or None


def lacks_shared_memory(container: Container) -> Origin | None:
    """Return the container's line if nothing enlarges the runtime's /dev/shm of 64 MiB."""
    pod = container.template["spec"]
    if not pod or pod["hostIPC"].value or _mounts(container) & {"/dev", "/dev/shm", "/run/shm"}:
        return None
    return container.entry.origin


def lacks_efa(container: Container) -> bool:
    entry, asked = container.entry, str(container.resources.value)
    has_devices = entry["securityContext"]["privileged"].value or any(
        path.startswith("/dev/infiniband") or path == "/dev" for path in _mounts(container)
    )
    return bool(container.resources) and not (has_devices or "efa" in asked or "claims" in asked)


def _mounts(container: Container) -> set[str]:
    return {each["mountPath"].text.rstrip("/") for each in container.entry["volumeMounts"].children}
