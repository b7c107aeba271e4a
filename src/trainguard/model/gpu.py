"""What is known of one GPU model."""

from __future__ import annotations

from typing import NamedTuple


class Gpu(NamedTuple):
    """A field is None where neither the catalogue nor the probe gives it."""

    name: str
    vendor: str  # "nvidia" or "amd"
    family: str | None = None  # "H100", "GB200"; None for an unlisted GPU
    # NVIDIA's compute capability. None on AMD, whose major.minor means something else.
    capability: tuple[int, int] | None = None
    # As the device reports it, never converted from the figure that it is sold under.
    memory_bytes: int | None = None
    # What joins the GPUs of a host: "nvlink" (all of them), "bridge" (some), "xgmi" or "pcie".
    link: str | None = None
    # What torch can allocate from, which is a little less than nvidia-smi's total.
    torch_memory_bytes: int | None = None
    # Of NVLink or xGMI, per GPU and direction.
    link_bytes_per_second: float | None = None
    pcie_generation: int | None = None
    # The hosts of a full rack, if NVLink reaches across it.
    rack_hosts: int | None = None
    # AMD's instruction set, such as "gfx942".
    gfx: str | None = None
    # The profile of a MIG slice, such as "1g.10gb".
    mig: str | None = None

    @property
    def capacity_bytes(self) -> int | None:
        """The most memory that a torch process can allocate on this GPU."""
        return self.torch_memory_bytes or self.memory_bytes

    def __str__(self) -> str:
        return self.name
