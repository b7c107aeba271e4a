"""Works out which GPUs a process sees, and builds the topology from that."""

from __future__ import annotations

import re
from typing import NamedTuple

from trainguard.model.command import Placement
from trainguard.model.settings import Setting, Settings, derive
from trainguard.model.topology import Rendezvous, Topology

# In torch's order of precedence on ROCm. A CUDA build of torch ignores the other two.
_CUDA_MASK = "CUDA_VISIBLE_DEVICES"
_MASKS = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", _CUDA_MASK)


class DeviceList(NamedTuple):
    """The valid entries of CUDA_VISIBLE_DEVICES, and the invalid one that ends the list."""

    devices: tuple[int | str, ...]
    stopped_at: str | None = None
    # "invalid", "repeated" or "absent".
    cause: str | None = None


def parse_devices(text: str, present: int | None) -> DeviceList:
    """Read the list as torch.cuda does, for a process that could see `present` GPUs."""
    prefix = text[:4] if text.startswith(("GPU-", "MIG-")) else None
    devices: dict[int | str, None] = {}
    for entry in text.split(","):
        device: int | str | None
        if prefix:
            device = entry if entry.startswith(prefix) else None
        else:
            digits = re.match(r"\s*([+-]?[0-9]{1,9})", entry)
            device = int(digits[1]) if digits and int(digits[1]) >= 0 else None
        if device is None:
            return DeviceList(tuple(devices), entry, "invalid")
        if device in devices:
            return DeviceList((), entry, "repeated")
        devices[device] = None
    for index, each in enumerate(devices):
        if isinstance(each, int) and present is not None and each >= present:
            return DeviceList(tuple(devices)[:index], str(each), "absent")
    return DeviceList(tuple(devices))


def device_mask(env: Settings, placement: Placement) -> Setting[str] | None:
    """Return the variable that hides GPUs, if one is known to be set."""
    cuda = env.entries.get(_CUDA_MASK)
    rocm = next((env[name] for name in _MASKS if name in env), None)
    if placement.gpu_vendor == "nvidia" or rocm is None:
        return cuda
    if placement.gpu_vendor == "amd" or cuda is None:
        return rocm
    # Either may apply, so take the one that shows more GPUs and can cause no false alarm.
    return max(cuda, rocm, key=lambda mask: (not mask.known, str(mask.raw).count(",")))


def granted_gpus(placement: Placement) -> Setting[int]:
    """Return how many GPUs one task has, before any variable hides some."""
    return placement.gpus_per_task or placement.gpus_per_node


def visible_gpus(placement: Placement, env: Settings) -> Setting[int]:
    """Return how many GPUs one task sees. The setting is named after what decides that."""
    granted = granted_gpus(placement)
    mask = device_mask(env, placement)
    if mask is None:
        return granted
    present = granted.value if granted.known else None
    return derive(
        f"GPUs in {mask.name}", lambda: len(parse_devices(mask.value, present).devices), mask.origin
    )


def build_topology(
    placement: Placement,
    env: Settings,
    nodes: Setting[int],
    ranks_per_node: Setting[int],
    rendezvous: Rendezvous | None = None,
) -> Topology:
    """Build a topology from the launcher's two counts and the environment of its workers."""
    world_size = derive(
        "world size", lambda: nodes.value * ranks_per_node.value, ranks_per_node.origin
    )
    return Topology(
        nodes=nodes,
        ranks_per_node=ranks_per_node,
        world_size=world_size,
        gpus_per_node=placement.gpus_per_node,
        visible_gpus=visible_gpus(placement, env),
        rendezvous=rendezvous,
    )
