"""How fast a GPU runs the kernels of a transformer.

The shares are round figures for each generation. docs/evidence/time.md gives their accuracy.
"""

from __future__ import annotations

from typing import NamedTuple

from trainguard.hardware.catalogue import match
from trainguard.model.gpu import Gpu
from trainguard.model.settings import NotKnown, Unknown

# The share of the data sheet's FLOP/s that a long run of large matrix products keeps up. Faster
# GPUs reach their power limit sooner.
_GEMM_SHARES = {"ampere": 0.85, "hopper": 0.70, "blackwell": 0.72, "amd": 0.50}
# The same for flash attention. Transformer Engine has kernels for Hopper and later GPUs, while
# PyTorch and flash-attn 2 run the kernels that were written for Ampere.
_TUNED_ATTENTION_SHARES = {"ampere": 0.55, "hopper": 0.50, "blackwell": 0.45, "amd": 0.25}
_COMMON_ATTENTION_SHARES = {"ampere": 0.50, "hopper": 0.30, "blackwell": 0.18, "amd": 0.20}
# A GPU that is this slow, such as the H20, does not reach its power limit.
_UNTHROTTLED_FLOPS = 200e12
_MEMORY_SHARE = 0.8
# A product of m x k and k x n takes 1 + _EDGE * (1/m + 1/n + 1/k) times as long as its FLOPs say.
# The term stands for partly filled tiles, and for reading and writing the matrices.
_EDGE = 200


class Rates(NamedTuple):
    """FLOP/s, except for `memory`, which is in bytes per second."""

    peak: float
    gemm: float
    tuned_attention: float
    common_attention: float
    memory: float

    @classmethod
    def of(cls, gpu: Gpu) -> Rates:
        """Raises NotKnown for a GPU whose speed is not known."""
        found = match(gpu.name)
        if found is None or gpu.mig:
            raise NotKnown(Unknown(f"the speed of the {gpu} is not known", "--gpu"))
        entry, generation = found[0], _generation(found[0].gpu)
        slow = entry.flops < _UNTHROTTLED_FLOPS and generation != "amd"
        shares = (_GEMM_SHARES, _TUNED_ATTENTION_SHARES, _COMMON_ATTENTION_SHARES)
        gemm, tuned, common = (
            entry.flops * each["ampere" if slow else generation] for each in shares
        )
        return cls(entry.flops, gemm, tuned, common, entry.memory_bandwidth * _MEMORY_SHARE)

    def product_seconds(self, m: float, n: float, k: float) -> float:
        return 2 * m * n * k / self.gemm * (1 + _EDGE * (1 / m + 1 / n + 1 / k))


def _generation(gpu: Gpu) -> str:
    if gpu.capability is None:
        return "amd"
    if gpu.capability < (8, 9):
        return "ampere"
    return "blackwell" if gpu.capability[0] == 10 else "hopper"
