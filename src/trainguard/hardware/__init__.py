"""GPUs: the catalogue, their capabilities, and the one device probe."""

from trainguard.hardware.capabilities import supports
from trainguard.hardware.catalogue import find_gpu
from trainguard.hardware.probe import gpu_from_properties, probe_gpu
from trainguard.model.gpu import Gpu

__all__ = ["Gpu", "find_gpu", "gpu_from_properties", "probe_gpu", "supports"]
