"""The GPU's random number generator. As in CUDA, its state is a seed and an offset."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

import torch

from trainguard.rehearsal.rank.storages import CPU

_MASK = (1 << 64) - 1


class GpuGenerator:
    def __init__(self) -> None:
        self.manual_seed(0)

    def manual_seed(self, seed: int) -> GpuGenerator:
        self._seed, self._offset = int(seed) & _MASK, 0
        return self

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        self._offset = offset

    def get_state(self) -> torch.Tensor:
        state = struct.pack("QQ", self._seed, self._offset)
        return torch.tensor(list(state), dtype=torch.uint8, device=CPU)

    def set_state(self, state: torch.Tensor) -> None:
        self._seed, self._offset = struct.unpack("QQ", bytes(state.tolist()[-16:]))

    def draw(self) -> int:
        """Advance the generator, and return a number that identifies what it would have drawn."""
        self._offset += 4
        return hash((self._seed, self._offset)) & _MASK


generator = GpuGenerator()


@contextlib.contextmanager
def drawing_on_gpu() -> Iterator[None]:
    """Make CPU kernels draw from the GPU's generator, and leave the host's as it was."""
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(generator.draw())
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def draw(on_gpu: bool, own_generator: Any) -> int:
    """Advance the generator of an operator that is skipped, and return its fingerprint."""
    if on_gpu and own_generator is None:
        return generator.draw()
    return int(torch.randint(1 << 62, (), generator=own_generator, device=CPU))
